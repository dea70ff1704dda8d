"""Puts together all the files of an export folder."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, Literal

from hwexport.bundle import folder, readme
from hwexport.bundle.manifest import MANIFEST, Manifest, PortEntry, digest
from hwexport.bundle.results import KernelTime, Results, kernels_of
from hwexport.config.options import Options
from hwexport.ir import hwx
from hwexport.ir.cost import macs
from hwexport.ir.graph import Value
from hwexport.ir.model import Model, Port
from hwexport.report.page import render
from hwexport.targets.spirv import integration
from hwexport.targets.spirv.plan import Plan

Files = dict[str, bytes]


def port_entry(port: Port, x: Value, packing: dict[str, Any]) -> PortEntry:
    fields = {name: item for name, item in asdict(port).items() if name != "axes"}
    return PortEntry(
        **fields, min=x.bounds.min, max=x.bounds.max, layout=list(port.axes), packing=packing
    )


def _finish(
    target: Literal["spirv", "verilog"],
    model: Model,
    files: Files,
    packings: Sequence[dict[str, Any]],
    usage: str,
    kernels: Sequence[KernelTime] = (),
    **fields: Any,
) -> tuple[Manifest, Files]:
    ports = zip(
        (*model.inputs, *model.outputs), (*model.graph.inputs, *model.graph.outputs), packings
    )
    entries = [port_entry(*port) for port in ports]
    count = len(model.inputs)
    manifest = Manifest(
        format="hwexport",
        version=model.format_version,
        target=target,
        inputs=entries[:count],
        outputs=entries[count:],
        files={},
        **fields,
    )
    files = {
        **files,
        folder.MODEL: hwx.dumps(model),
        folder.README: readme.readme(
            manifest, [*model.warnings, *manifest.warnings], usage
        ).encode(),
    }
    manifest.files = {name: digest(files[name]) for name in sorted(files)}
    text = manifest.model_dump_json(indent=1, exclude_none=True)
    files[folder.REPORT] = render(manifest, model, kernels, Results())
    return manifest, {**files, MANIFEST: text.encode() + b"\n"}


def spirv_files(
    model: Model, kernels: tuple[Plan, Files], options: dict[str, Any], extra: Files
) -> tuple[Manifest, Files]:
    plan, files = kernels
    packings = [
        {"offset_words": r.offset_words, **asdict(r.packing)} for r in plan.inputs + plan.outputs
    ]
    design: dict[str, Any] = {
        "profile": plan.profile,
        "features": sorted(plan.needs),
        "batch": plan.batch,
        "macs": sum(map(macs, model.graph.nodes)),
        "kernels": len(plan.dispatches),
        "weights_bytes": plan.weights_bytes,
        "arena_bytes": plan.arena_bytes,
    }
    if plan.tuning:
        design["tuned_on"] = plan.tuning.device
    files = files | integration.host_files() | extra
    usage = integration.guide(plan)
    return _finish(
        "spirv", model, files, packings, usage, kernels_of(plan), options=options, design=design
    )


def verilog_files(
    model: Model, chosen: Options, top: str, options: dict[str, Any], extra: Files
) -> tuple[Manifest, Files]:
    from hwexport.fpga import request
    from hwexport.targets.hdl.export import export

    made = export(model, request(chosen), top)
    files = made.files | extra
    packings = list(map(asdict, made.inputs + made.outputs))
    fields: dict[str, Any] = {"options": options, "design": made.figures, "top": top}
    return _finish("verilog", model, files, packings, made.guide, **fields)
