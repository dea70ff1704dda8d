"""`synth`: maps an export with Yosys, checks that it fits, and routes it with nextpnr if asked."""

import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

from hwexport.bundle.results import SynthResult
from hwexport.progress import phases
from hwexport.targets.hdl.devices.cost import RESOURCES
from hwexport.targets.hdl.figures import resources
from hwexport.targets.hdl.request import Request
from hwexport.targets.hdl.runner import VerilogExport, core_of
from hwexport.targets.hdl.toolchain import routing, synthesis


def synthesise(export: VerilogExport, request: Request, route: bool) -> SynthResult:
    core = core_of(export)
    figures = export.manifest.design
    part = request.part
    family = request.fabric.family
    top = core.top
    unflattened = []
    routed = None
    # Missing the default clock is no failure, since the user did not ask for it.
    needs_clock = bool(request.clock or request.fps)
    with tempfile.TemporaryDirectory(prefix="hwexport-") as scratch:
        work = Path(scratch)
        synthesis.copy_sources(core.folder, core.sources, work)
        if route:
            # A part that cannot be routed is refused before Yosys runs.
            nextpnr = routing.router(part)
            assert part
            routing.check_device(part)
            unflattened = [core.top]
            ports = core.all_inputs, core.all_outputs
            top, text = routing.harness(core.top, *ports, nextpnr.places_pins, core.memory)
            (work / f"{top}.v").write_text(text, "utf-8")
        with phases("Yosys") as say:
            has_dsps = not part or part.dsp > 0
            mapped = synthesis.synthesise(work, top, family, say, has_dsps, unflattened)[core.top]
        used = replace(mapped.cost, lut=mapped.logic_cells)
        short = [name for name in RESOURCES if part and getattr(used, name) > getattr(part, name)]
        if part and route and not short:
            layers = {stage.name: stage.label for stage in figures.stages}
            with phases("nextpnr") as say:
                attempt = partial(routing.route, work, part, request.mhz, layers, say, ())
                routed = routing.best_of_seeds(attempt, request.mhz) if needs_clock else attempt()
            short = [] if routed else ["placement"]
    is_late = routed and routed.fmax_mhz < request.mhz and needs_clock
    result = SynthResult(
        **resources(mapped.cost, family).model_dump(),
        part=part.name if part else None,
        family=family.name,
        logic_cells=mapped.logic_cells,
        fits=not short if part else None,
        short=short,
        cells=dict(mapped.cells),
        passed=not (short or is_late),
        routable=bool(part) and family.routable,
    )
    if part:
        result.capacity = resources(part.capacity, family)
    if figures.family == family.name:
        result.estimate = figures.estimate
    if route:
        result.clock_mhz = request.mhz
        result.fmax_mhz = routed.fmax_mhz if routed else None
        result.untimed = nextpnr.untimed or None
        result.critical_path = routed.critical_path if routed else []
    return result
