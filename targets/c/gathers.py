"""A group that only moves runs of one stored tensor, as im2col does, is a loop of copies."""

import numpy as np

from hwexport.ir.interpreter import run
from hwexport.ir.ops.movement import Reshape, Take
from hwexport.kernels.codegen.index import Index, repeat
from hwexport.targets.c.emitter import LaneEmitter

_SHORTEST_RUN = 3


def write_runs(emitter: LaneEmitter) -> bool:
    """False, with nothing written, if the group is of another kind or its runs are short."""
    group = emitter.group
    routine = emitter.routine
    y = group.result
    ops = [node.op for node in group.nodes]
    has_table = any(isinstance(op, Take) and np.diff(op.indices, 2).any() for op in ops)
    if not (has_table and all(isinstance(op, Reshape | Take) for op in ops)):
        return False
    (x,) = group.reads
    (sources,) = run(group.graph, [np.arange(x.size).reshape(1, *x.shape)])
    breaks = np.flatnonzero(np.diff(sources.ravel()) != 1) + 1
    length = int(np.gcd.reduce(breaks, initial=y.size))
    if length < _SHORTEST_RUN or x.bounds.dtype != y.bounds.dtype:
        return False
    starts = sources.ravel()[::length]
    size = y.bounds.dtype.itemsize
    with repeat(routine.builder, len(starts)) as i:
        start = Index.of(emitter.lookup(starts, i))
        pointers = routine.tensor(y) + i * (length * size), routine.tensor(x) + start * size
        routine.call("copy", pointers, [length * size])
    return True
