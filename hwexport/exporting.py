"""Puts together all the files of an export folder."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, Literal

from hwexport import folder, guides
from hwexport.ir import hwx
from hwexport.ir.graph import Value
from hwexport.ir.model import Model, Port
from hwexport.ir.sums import macs

Files = dict[str, bytes]


def port_entry(port: Port, x: Value, packing: dict[str, Any]) -> folder.PortEntry:
    fields = {name: item for name, item in asdict(port).items() if name != "axes"}
    return folder.PortEntry(
        **fields, min=x.bounds.min, max=x.bounds.max, layout=list(port.axes), packing=packing
    )


def _finish(
    target: Literal["spirv", "verilog"],
    model: Model,
    files: Files,
    packings: Sequence[dict[str, Any]],
    **fields: Any,
) -> tuple[folder.Manifest, Files]:
    ports = zip(
        (*model.inputs, *model.outputs), (*model.graph.inputs, *model.graph.outputs), packings
    )
    entries, count = [port_entry(*port) for port in ports], len(model.inputs)
    manifest = folder.Manifest(
        format="hwexport",
        version=folder.VERSION,
        target=target,
        inputs=entries[:count],
        outputs=entries[count:],
        files={},
        **fields,
    )
    files = {
        **files,
        folder.MODEL: hwx.dumps(model),
        "README.md": guides.readme(manifest, model.warnings).encode(),
    }
    manifest.files = {name: folder.digest(files[name]) for name in sorted(files)}
    text = manifest.model_dump_json(indent=1, exclude_none=True)
    return manifest, {**files, folder.MANIFEST: text.encode() + b"\n"}


def spirv_files(
    model: Model, profile: str, options: dict[str, Any], extra: Files
) -> tuple[folder.Manifest, Files]:
    from hwexport.targets.spirv.export import export
    from hwexport.targets.spirv.profiles import PROFILES

    plan, files = export(model.graph, PROFILES[profile])
    packings = [
        {"offset_words": r.offset_words, **asdict(r.packing)} for r in plan.inputs + plan.outputs
    ]
    design = {
        "profile": profile,
        "macs": sum(map(macs, model.graph.nodes)),
        "kernels": len(plan.dispatches),
        "weights_bytes": plan.weights_bytes,
        "arena_bytes": plan.arena_bytes,
    }
    return _finish("spirv", model, files | extra, packings, options=options, design=design)


def verilog_files(
    model: Model, interval: int | None, top: str, options: dict[str, Any], extra: Files
) -> tuple[folder.Manifest, Files]:
    from hwexport.targets.hdl.planner import plan
    from hwexport.targets.hdl.top import stage_names, stream_ports
    from hwexport.targets.hdl.verilog import write_verilog

    planned = plan(model.graph, interval)
    network = planned.network
    inputs = stream_ports("s", [port.name for port in model.inputs], network.inputs)
    outputs = stream_ports("m", [port.name for port in model.outputs], network.outputs)
    design = {
        "macs": sum(map(macs, model.graph.nodes)),
        "multipliers": planned.multipliers,
        "ii_cycles": planned.timing.interval,
        "latency_cycles": planned.timing.latency,
        "estimate": {name: round(amount) for name, amount in asdict(planned.cost).items()},
        "stages": [
            {"name": name, "cycles": stage.cycles, "multipliers": stage.multipliers}
            for name, stage in zip(stage_names(network), network.stages)
        ],
    }
    files, packings = (
        write_verilog(network, top, inputs, outputs),
        list(map(asdict, inputs + outputs)),
    )
    return _finish(
        "verilog", model, files | extra, packings, options=options, design=design, top=top
    )
