"""Plans a design for each interval of a ladder, exactly as an export with that `--ii` would."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from hwexport.bundle.results import LadderResult, LadderStep
from hwexport.errors import TargetError
from hwexport.ir.graph import Graph
from hwexport.ir.model import Model
from hwexport.progress import working
from hwexport.targets.hdl.boards.catalog import ZynqBoard, find_board
from hwexport.targets.hdl.boards.planning import plan_for_board, with_dma_width
from hwexport.targets.hdl.dataflow.stages.tiled import AdderGraphStage, TileStage
from hwexport.targets.hdl.dram.design import SharedDesign
from hwexport.targets.hdl.explore.budget import Budget
from hwexport.targets.hdl.explore.designer import Design
from hwexport.targets.hdl.explore.search import IntervalSearch
from hwexport.targets.hdl.figures import resources
from hwexport.targets.hdl.port_planning import plan_with_ports
from hwexport.targets.hdl.request import Request
from hwexport.targets.hdl.unrolled.design import Unrolled

_MAX_STEPS = 12
_FASTEST_WITH_NO_PART = 32
"""With no part to fill, a ladder starts at this many times the speed of the default design."""
_FLAT = 0.95
"""A ladder ends when two steps together leave this much of the cost."""


def _plan(graph: Graph, request: Request) -> Design | Unrolled | SharedDesign:
    if not request.board:
        return plan_with_ports(graph, request)
    board = find_board(request.board)
    if isinstance(board, ZynqBoard):
        request = with_dma_width(graph, request, board)
    return plan_for_board(graph, request, board)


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


def _step(graph: Graph, request: Request, ii: int) -> LadderStep:
    try:
        design = _plan(graph, replace(request, ii=ii))
    except TargetError as refusal:
        return LadderStep(ii=ii, refusal=str(refusal))
    family = request.fabric.family
    return LadderStep(
        ii=ii,
        ii_cycles=design.interval,
        fps=request.mhz * 1e6 / design.interval,
        latency_cycles=design.latency,
        estimate=resources(design.cost, family),
        cost=round(Budget(family, request.part).area(design.cost)),
        styles=_styles(design),
    )


def _default_intervals(graph: Graph, request: Request) -> Iterator[int]:
    """The fastest, and then powers of two, up to where every layer has a single lane."""
    search = IntervalSearch(graph, request)
    if request.part:
        first = _plan(graph, request).interval
    else:
        first = search.lower_bound(max(search.default() // _FASTEST_WITH_NO_PART, 1))
    powers = range(first.bit_length(), (search.slowest - 1).bit_length() + 1)
    stride = len(powers) // _MAX_STEPS + 1
    yield first
    yield from (1 << power for power in powers[stride - 1 :: stride])


def ladder(model: Model, request: Request, intervals: Sequence[int]) -> LadderResult:
    graph = model.graph
    request = replace(request, ii=None, fps=None, states=tuple(x.initial for x in model.states))
    wanted = intervals or list(_default_intervals(graph, request))
    steps = []
    with working("Planning", len(wanted)) as advance:
        for ii in wanted:
            steps.append(_step(graph, request, ii))
            advance(1)
            costs = [step.cost for step in steps if step.cost]
            if not intervals and len(costs) > 2 and costs[-1] > _FLAT * costs[-3]:
                break
    part = request.part.name if request.part else None
    return LadderResult(part=part, clock_mhz=request.mhz, steps=steps)
