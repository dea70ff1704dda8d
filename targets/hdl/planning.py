"""The way from the user's options to a design, which `verilog` and `ladder` both take."""

from typing import NamedTuple

from hwexport.errors import InputError, TargetError
from hwexport.ir.model import Model
from hwexport.targets.hdl.boards.catalog import ZynqBoard, find_board
from hwexport.targets.hdl.boards.planning import check_memory_size, plan_for_board, with_dma_width
from hwexport.targets.hdl.dram.design import SharedDesign
from hwexport.targets.hdl.explore.designer import Design
from hwexport.targets.hdl.options import VerilogOptions
from hwexport.targets.hdl.port_planning import outweighs, plan_with_ports
from hwexport.targets.hdl.request import Request
from hwexport.targets.hdl.unrolled.design import Unrolled


class PlannedDesign(NamedTuple):
    design: Design | Unrolled | SharedDesign
    request: Request
    """The request with all that the model and the board imply."""


def _plan(model: Model, options: VerilogOptions) -> PlannedDesign:
    graph = model.graph
    request = options.request().with_states_of(model)
    if not request.board:
        return PlannedDesign(plan_with_ports(graph, request), request)
    board = find_board(request.board)
    if isinstance(board, ZynqBoard):
        request = with_dma_width(graph, request, board)
    design = plan_for_board(graph, request, board)
    if isinstance(design, SharedDesign):
        check_memory_size(design.size_bytes, board)
    return PlannedDesign(design, request)


def plan_as_asked(model: Model, options: VerilogOptions) -> PlannedDesign:
    """A board implies its DRAM if the model needs it. That can change the clock and the link."""
    if model.states and options.resync:
        raise InputError(
            f"--resync pads and cuts broken frames, which would corrupt the state "
            f"{model.states[0].name!r} for all later ones. Leave it out, and reset the core after "
            "a broken frame."
        )
    request = options.request()
    memory = find_board(request.board).memory if request.board and not request.dram else None
    if not (memory and request.part) or model.states or model.graph.has_parameters:
        return _plan(model, options)
    implied = options.model_copy(update={"dram": memory.bytes_per_cycle})
    if outweighs(model.graph, request.part):
        return _plan(model, implied)
    try:
        return _plan(model, options)
    except TargetError as on_chip:
        try:
            return _plan(model, implied)
        except (InputError, TargetError) as error:
            cause = "" if str(error) == str(on_chip) else f"\nWith the board's DRAM: {error}"
            raise TargetError(f"{on_chip}{cause}") from None
