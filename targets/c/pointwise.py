"""The kernels that need no window: a group of inline nodes, and a copy."""

from hwexport.ir.graph import Value
from hwexport.ir.traits import Trait
from hwexport.kernels.codegen.index import Index, ravel, repeat
from hwexport.kernels.groups import is_view
from hwexport.kernels.stages.general import row_invariants
from hwexport.targets.c.emitter import LaneEmitter
from hwexport.targets.c.routine import Routine


def write_pointwise(emitter: LaneEmitter) -> None:
    """Pointwise nodes, movements and `Reduce`."""
    group = emitter.group
    y = group.result
    fold = emitter.fold(y.rows, emitter.routine.cpu.lanes)
    moves = any(not (x.op.has(Trait.POINTWISE) or is_view(x)) for x in group.nodes)
    # With a loop for each axis, a movement finds its coordinates without a division.
    shape = y.shape[:-1] if moves else (y.rows // fold,)

    def loops(parts: list[Index]) -> None:
        if len(parts) < len(shape):
            with repeat(emitter.builder, shape[len(parts)]) as i:
                loops([*parts, i])
            return
        row = ravel(emitter.builder, parts, shape) * fold
        if not emitter.is_folded:
            for value in row_invariants(group):
                emitter.at(value, row, emitter.zero)
        for channel in emitter.channel_vectors(y.channels * fold):
            emitter.store_result(row, channel)

    loops([])


def write_copy(routine: Routine, to: Value, source: Value, count: int) -> None:
    """The first `count` elements, which both tensors' types can hold."""
    start = routine.tensor(to)
    dtype = source.bounds.dtype
    if to.bounds.dtype == dtype:
        routine.copy(start, routine.tensor(source), count * dtype.itemsize)
        return
    for i in routine.vectors(count):
        element = routine.read(
            routine.tensor(source), i, dtype, source.bounds.min, source.bounds.max
        )
        routine.write(start, i, to.bounds.dtype, element)
