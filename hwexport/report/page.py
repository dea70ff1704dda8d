"""Renders `report.html` from a manifest, a model, and the section that the target gives."""

from collections.abc import Sequence
from functools import cache
from importlib.metadata import version
from typing import NamedTuple

import jinja2

from hwexport.bundle.manifest import F, Manifest
from hwexport.bundle.results import RecordedResults
from hwexport.ir.model import Model
from hwexport.report import dataflow, tables
from hwexport.report.curve import loss_curve, training_card
from hwexport.report.section import LayerCosts, TargetSection
from hwexport.report.verdict import accuracy_card, bits_card
from hwexport.wording import shortened


class _Load(NamedTuple):
    """What each box of the graph costs, and the row of the box to highlight."""

    unit: str
    amounts: list[int]
    worst: int | None


@cache
def template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("hwexport.report", ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"styled": format, "shortened": shortened}
    return environment.get_template(name)


def _load(costs: LayerCosts | None, boxes: Sequence[dataflow.Box]) -> _Load:
    costs = costs or LayerCosts("MACs", {box.name: box.macs for box in boxes if not box.port})
    amounts = [0 if box.port else costs.amounts.get(box.name, 0) for box in boxes]
    named = [not box.port and box.name == costs.bottleneck for box in boxes]
    worst = max(range(len(boxes)), key=lambda row: (named[row], amounts[row]))
    return _Load(costs.unit, amounts, worst if amounts[worst] else None)


def render(
    manifest: Manifest[F],
    model: Model,
    section: TargetSection,
    warnings: Sequence[str],
    results: RecordedResults,
) -> bytes:
    boxes = dataflow.boxes_of(model)
    every = [*section.tables, tables.errors(model.error_report), tables.ports(manifest)]
    links, room = dataflow.links_of(boxes)
    cards = [accuracy_card(model.error_report), *section.cards, bits_card(results.verify)]
    if results.train:
        cards[0].notes.append("This is the quantization's error, from before training.")
        cards.insert(0, training_card(results.train))
        warnings = [*results.train.warnings, *warnings]
    text = template("page.html").render(
        title=section.title,
        version=version("hwexport"),
        options=manifest.options,
        cards=cards,
        trained=results.train,
        curve=loss_curve(results.train),
        warnings=warnings,
        boxes=boxes,
        links=links,
        room=room,
        pitch=dataflow.PITCH,
        height=dataflow.HEIGHT,
        load=_load(section.costs, boxes),
        tables=[table for table in every if len(table.filled) > 2],
        results=results.model_dump(mode="json"),
    )
    return text.encode(errors="replace")
