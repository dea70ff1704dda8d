"""Reads a target's own part of an export back, and checks that it belongs there."""

import re
from contextlib import suppress
from itertools import starmap

from pydantic import TypeAdapter, ValidationError

from hwexport.bundle.folder import Export
from hwexport.bundle.manifest import digest
from hwexport.errors import InputError
from hwexport.ir.graph import Value
from hwexport.sim.job import SimulatedCore
from hwexport.sim.ports import StreamPort
from hwexport.targets.spirv.plan import FOLDER, PLAN_FILE, Plan


def read_plan(export: Export) -> Plan:
    try:
        plan = Plan.model_validate_json(export.read(PLAN_FILE))
    except ValidationError:
        raise InputError(f"{export.path / PLAN_FILE} is damaged. Export again.") from None
    # Kernels trust their buffers and their workgroups. Only a plan's spacing may have changed.
    tidy = plan.model_dump_json(indent=1, exclude_unset=True, exclude_none=True).encode() + b"\n"
    stored = export.read(PLAN_FILE).replace(b"\r\n", b"\n")
    if export.manifest.files.get(PLAN_FILE) not in (digest(stored), digest(tidy)):
        raise InputError(f"{export.path / PLAN_FILE} does not belong to this export. Export again.")
    graph = export.model.graph
    regions = plan.inputs + plan.outputs
    sizes = [region.packing.rows * region.packing.channels for region in regions]
    if (
        sizes != [plan.batch * x.size for x in (*graph.inputs, *graph.outputs)]
        or any(4 * (r.offset_words + r.packing.words) > plan.arena_bytes for r in regions)
        or any(f"{FOLDER}/{d.file}" not in export.manifest.files for d in plan.dispatches)
        or any(
            b.offset % 256 or b.offset + b.bytes > plan.size(b.buffer)
            for d in plan.dispatches
            for b in plan.bindings(d)
        )
    ):
        raise InputError(f"{export.path / PLAN_FILE} does not belong to this export. Export again.")
    return plan


def _is_stream_of(x: Value, port: StreamPort) -> bool:
    named = re.fullmatch(r"[sm]_axis_\w+", port.prefix, re.ASCII)
    wide = port.element_bits in (1, 2, 4, 8, 16, 32, 64)
    return bool(named and wide and port.beats > 0 and port.beats * port.lanes == x.size)


def core_of(export: Export) -> SimulatedCore:
    """Its names go into paths and into the harness's source, so they are checked first."""
    manifest = export.manifest
    graph = export.model.graph
    design = export.manifest.design
    with suppress(ValueError):
        inputs, outputs = (
            TypeAdapter(list[StreamPort]).validate_python([port.packing for port in side])
            for side in (manifest.inputs, manifest.outputs)
        )
        pairs = [*zip(graph.inputs, inputs, strict=True), *zip(graph.outputs, outputs, strict=True)]
        if (
            all(starmap(_is_stream_of, pairs))
            and re.fullmatch(r"\w+", top := str(manifest.top), re.ASCII)
            and f"rtl/{top}.v" in manifest.files
        ):
            cycles = design["ii_cycles"], design["latency_cycles"]
            layers = {x["name"]: x["layer"] for x in design["stages"] if "layer" in x}
            return SimulatedCore(export.path / "rtl", top, inputs, outputs, *cycles, layers)
    raise InputError(f"The manifest of {export.path} is damaged. Export again.")
