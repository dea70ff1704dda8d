"""From options to what the planner is asked, and from an export to what synthesis makes of it."""

import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from hwexport.bundle.folder import Export
from hwexport.config.options import HardwareOptions, Options
from hwexport.errors import InputError
from hwexport.progress import phases
from hwexport.sim.job import SimulatedCore
from hwexport.targets.hdl.devices.cost import RESOURCES
from hwexport.targets.hdl.devices.parts import find_part
from hwexport.targets.hdl.figures import resources
from hwexport.targets.hdl.request import Override, Request
from hwexport.targets.hdl.toolchain import routing, synthesis


def request(options: Options) -> Request:
    if options.ii is not None and options.fps is not None:
        raise InputError("--ii and --fps both set the speed. Give one of them.")
    own = {name: entry.model_dump(exclude_none=True) for name, entry in options.parts.items()}
    part = None if options.part is None else find_part(options.part, own)
    keys = set(HardwareOptions.model_fields)
    tables = {
        name: x.model_dump(include=keys, exclude_none=True) for name, x in options.layers.items()
    }
    overrides = [Override(pattern, **table) for pattern, table in tables.items() if table]
    plain = options.interface == "plain"
    return Request(options.ii, options.fps, part, options.clock, options.latency, overrides, plain)


def synth(export: Export, core: SimulatedCore, options: Options, route: bool) -> dict[str, Any]:
    asked = request(options)
    part = asked.part
    family = asked.fabric.family
    mhz = asked.mhz
    stages = export.manifest.design.get("stages", [])
    layers = {stage["name"]: stage.get("layer", stage["name"]) for stage in stages}
    top = core.top
    apart = []
    routed = None
    with tempfile.TemporaryDirectory(prefix="hwexport-") as scratch:
        synthesis.copy_sources(core.folder, core.sources, work := Path(scratch))
        if route:
            routing.router(part)
            (top, text), apart = routing.harness(top, core.inputs, core.outputs), [top]
            (work / f"{top}.v").write_text(text, "utf-8")
        with phases("Yosys") as say:
            has_dsps = not part or part.dsp > 0
            mapped = synthesis.synthesise(work, top, family, say, has_dsps, apart)[core.top]
        used = replace(mapped.cost, lut=mapped.logic_cells)
        short = [r for r in RESOURCES if part and getattr(used, r) > getattr(part, r)]
        if part and route and not short:
            with phases("nextpnr") as say:
                routed = routing.route(work, part, mhz, layers, say)
            short = [] if routed else ["placement"]
    report: dict[str, Any] = {"part": part and part.name, "family": family.name}
    report |= resources(mapped.cost, family) | {"logic_cells": mapped.logic_cells}
    report |= {"fits": part and not short, "short": short, "cells": mapped.cells}
    if part:
        report["capacity"] = resources(part.capacity, family)
    if export.manifest.design.get("family") == family.name:
        report["estimate"] = export.manifest.design["estimate"]
    if route:
        report |= {"clock_mhz": mhz, "fmax_mhz": routed and routed.fmax_mhz}
        report["critical_path"] = routed.critical_path if routed else []
    # Only a clock that the user asked for is a target.
    late = routed and routed.fmax_mhz < mhz and (asked.clock or asked.fps)
    return {**report, "passed": not (short or late)}
