"""Places tensors and scratch memory in the arena: first fit, from the largest down."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from hwexport.ir.factors import ceil_div
from hwexport.ir.graph import Value
from hwexport.targets.c.cpus import Cpu
from hwexport.targets.c.routine import tensor_bytes
from hwexport.targets.c.steps import RunStep


class ArenaPlan(NamedTuple):
    offsets: Mapping[Value | RunStep, int]
    """In bytes. A step stands for its scratch memory."""
    size: int


def alignment(cpu: Cpu) -> int:
    return max(4 * cpu.lanes, 8)


def overread(cpu: Cpu) -> int:
    """How many bytes past the end of a buffer a kernel may read, and ignore."""
    return 4 * cpu.lanes


def plan_arena(
    steps: Sequence[RunStep],
    inputs: Sequence[Value],
    outputs: Sequence[Value],
    lasting: Sequence[Value],
    cpu: Cpu,
    start: int = 0,
) -> ArenaPlan:
    """Inputs live until their last use, outputs from their first, and `lasting` ones for ever.

    The first `start` bytes stay free.
    """
    lives: dict[Value | RunStep, tuple[int, int]] = dict.fromkeys(inputs, (-1, -1))
    for index, step in enumerate(steps):
        for x in step.values:
            lives[x] = lives.get(x, (index,))[0], index
        if step.scratch_bytes:
            lives[step] = index, index
    lives |= {y: (lives[y][0], len(steps)) for y in outputs}
    lives |= dict.fromkeys(lasting, (-1, len(steps)))
    unit = alignment(cpu)
    sizes = {x: tensor_bytes(x) if isinstance(x, Value) else x.scratch_bytes for x in lives}
    start = ceil_div(start, unit) * unit
    placed: list[tuple[int, int, int, int]] = []
    offsets = {}
    for x in sorted(lives, key=lambda x: -sizes[x]):
        first, last = lives[x]
        size = ceil_div(sizes[x], unit) * unit
        offset = start
        for begin, end, _, _ in sorted(p for p in placed if p[2] <= last and first <= p[3]):
            if begin < offset + size:
                offset = max(offset, end)
        placed.append((offset, offset + size, first, last))
        offsets[x] = offset
    return ArenaPlan(offsets, max(end for _, end, _, _ in placed) + overread(cpu))
