"""Fills the page's template."""

from collections.abc import Sequence
from functools import cache
from importlib.metadata import version
from typing import NamedTuple

import jinja2

from hwexport.bundle.manifest import Manifest
from hwexport.bundle.results import KernelTime, Results
from hwexport.ir.model import Model
from hwexport.report import dataflow, tables
from hwexport.report.verdict import cards
from hwexport.wording import layer_totals, shortened


class _Load(NamedTuple):
    """What each box of the graph costs, and the box that sets the speed."""

    unit: str
    amounts: list[int]
    worst: int | None


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("hwexport.report", ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"styled": format, "shortened": shortened}
    return environment.get_template("page.html")


def _load(manifest: Manifest, boxes: Sequence[dataflow.Box]) -> _Load:
    design = manifest.design
    unit = "MACs"
    amounts = [box.macs for box in boxes]
    if manifest.target == "verilog":
        totals = layer_totals(design["stages"])
        key, unit = ("cycles", "cycles") if design["ii_cycles"] > 1 else ("lut", "LUTs")
        amounts = [0 if box.port else totals.get(box.name, {}).get(key, 0) for box in boxes]
    named = [not box.port and box.name == design.get("bottleneck") for box in boxes]
    worst = max(range(len(boxes)), key=lambda row: (named[row], amounts[row]))
    return _Load(unit, amounts, worst if amounts[worst] else None)


def render(
    manifest: Manifest, model: Model, kernels: Sequence[KernelTime], results: Results
) -> bytes:
    design = manifest.design
    boxes = dataflow.boxes_of(model)
    if manifest.target == "spirv":
        title = f"SPIR-V kernels for the {design['profile']} profile"
        costs = [tables.kernels(results.bench.kernels if results.bench else kernels)]
    else:
        title = f"Verilog core {manifest.top}"
        costs = [tables.resources(design, results.synth), tables.hardware(design)]
    every = [*costs, tables.errors(model.error_report), tables.ports(manifest)]
    links, room = dataflow.links_of(boxes)
    text = _template().render(
        title=title,
        version=version("hwexport"),
        options=manifest.options,
        cards=list(cards(manifest, model, results)),
        warnings=[*model.warnings, *manifest.warnings],
        boxes=boxes,
        links=links,
        room=room,
        pitch=dataflow.PITCH,
        height=dataflow.HEIGHT,
        load=_load(manifest, boxes),
        tables=[table for table in every if len(table.filled) > 2],
        results=results.model_dump(mode="json"),
    )
    return text.encode(errors="replace")
