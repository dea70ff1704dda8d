"""Plans a design for each interval of a ladder, exactly as an export with that `--ii` would."""

from collections.abc import Iterator, Sequence

from hwexport.bundle.results import LadderResult, LadderStep
from hwexport.errors import TargetError
from hwexport.ir.model import Model
from hwexport.progress import working
from hwexport.targets.hdl.dataflow.stages.tiled import AdderGraphStage, TileStage
from hwexport.targets.hdl.dram.design import SharedDesign
from hwexport.targets.hdl.explore.budget import Budget
from hwexport.targets.hdl.explore.designer import Design
from hwexport.targets.hdl.explore.search import IntervalSearch
from hwexport.targets.hdl.figures import resources
from hwexport.targets.hdl.options import VerilogOptions
from hwexport.targets.hdl.planning import PlannedDesign, plan_as_asked
from hwexport.targets.hdl.unrolled.design import Unrolled

_MAX_STEPS = 12
_FASTEST_WITH_NO_PART = 32
"""With no part to fill, a ladder starts at this many times the speed of the default design."""
_FLAT = 0.95
"""A ladder ends when two steps together leave this much of the cost."""


def _plan(model: Model, options: VerilogOptions, ii: int | None) -> PlannedDesign:
    return plan_as_asked(model, options.model_copy(update={"ii": ii}))


def _styles(design: Design | Unrolled | SharedDesign) -> list[str]:
    if isinstance(design, Unrolled):
        return ["unrolled"]
    if isinstance(design, SharedDesign):
        return ["shared engine"]
    stages = design.network.stages
    digits = [x.layer.digits for x in stages if isinstance(x, AdderGraphStage)]
    found = {
        "tiles": any(x.tiling.pixels > 1 for x in stages if isinstance(x, TileStage)),
        "adder graphs": 1 in digits,
        "digit-serial": any(count > 1 for count in digits),
        "multipliers": design.multipliers > 0,
    }
    return [name for name, is_used in found.items() if is_used]


def _step(model: Model, options: VerilogOptions, ii: int) -> LadderStep:
    try:
        design, request = _plan(model, options, ii)
    except TargetError as refusal:
        return LadderStep(ii=ii, refusal=str(refusal))
    family = request.fabric.family
    return LadderStep(
        ii=ii,
        ii_cycles=design.interval,
        clock_mhz=request.mhz,
        fps=request.mhz * 1e6 / design.interval,
        latency_cycles=design.latency,
        estimate=resources(design.cost, family),
        cost=round(Budget(family, request.part).area(design.cost)),
        styles=_styles(design),
    )


def _default_intervals(model: Model, options: VerilogOptions) -> Iterator[int]:
    """The fastest, and then powers of two, up to where every layer has a single lane."""
    request = options.request().with_states_of(model)
    search = IntervalSearch(model.graph, request)
    if request.part:
        first = _plan(model, options, None).design.interval
    else:
        first = search.lower_bound(max(search.default() // _FASTEST_WITH_NO_PART, 1))
    powers = range(first.bit_length(), (search.slowest - 1).bit_length() + 1)
    stride = len(powers) // _MAX_STEPS + 1
    yield first
    yield from (1 << power for power in powers[stride - 1 :: stride])


def ladder(model: Model, options: VerilogOptions, intervals: Sequence[int]) -> LadderResult:
    options = options.model_copy(update={"ii": None, "fps": None})
    wanted = intervals or list(_default_intervals(model, options))
    steps = []
    with working("Planning", len(wanted)) as advance:
        for ii in wanted:
            steps.append(_step(model, options, ii))
            advance(1)
            costs = [step.cost for step in steps if step.cost]
            if not intervals and len(costs) > 2 and costs[-1] > _FLAT * costs[-3]:
                break
    request = options.request()
    clocks = (step.clock_mhz for step in steps if step.clock_mhz)
    part = request.part.name if request.part else None
    return LadderResult(part=part, clock_mhz=max(clocks, default=request.mhz), steps=steps)
