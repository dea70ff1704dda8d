"""Places tensors and scratch memory in the arena: first fit, in the best of a few orders.

Buffers share memory if their lives do not meet. A step's result can also overwrite an operand that
dies there, if it keeps the step's lead.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from hwexport.ir.factors import ceil_div
from hwexport.ir.graph import Value
from hwexport.targets.c.cpus import Cpu
from hwexport.targets.c.routine import tensor_bytes
from hwexport.targets.c.steps import FunctionCall, RunStep

Allocated = Value | RunStep


class ArenaPlan(NamedTuple):
    offsets: Mapping[Allocated, int]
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
    pinned: Mapping[Value, int] | None = None,
) -> ArenaPlan:
    """Inputs live until their last use, outputs from their first, and `lasting` ones for ever.

    The first `start` bytes stay free, but for the tensors that are `pinned` there.
    """
    lives: dict[Allocated, tuple[int, int]] = dict.fromkeys(inputs, (-1, -1))
    for index, step in enumerate(steps):
        for x in step.values:
            lives[x] = lives.get(x, (index,))[0], index
        if step.scratch_bytes:
            lives[step] = index, index
    lives |= {y: (lives[y][0], len(steps)) for y in outputs}
    lives |= dict.fromkeys(lasting, (-1, len(steps)))
    pinned = pinned or {}
    lives = {x: life for x, life in lives.items() if x not in pinned}
    unit = alignment(cpu)
    sizes = {x: tensor_bytes(x) if isinstance(x, Value) else x.scratch_bytes for x in lives}
    sizes = {x: ceil_div(size, unit) * unit for x, size in sizes.items()}
    start = ceil_div(start, unit) * unit
    leads: dict[tuple[Allocated, Allocated], int] = {}
    for index, step in enumerate(steps):
        if isinstance(step, FunctionCall):
            results = (x.value for x in step.tensors if x.is_written)
            for y, x in itertools.product(results, step.leads):
                if (
                    {x, y} <= lives.keys()
                    and x in step.values
                    and lives[y][0] == index == lives[x][1]
                ):
                    leads[y, x] = ceil_div(step.leads[x], unit) * unit

    def first_fit(order: Sequence[Allocated]) -> ArenaPlan:
        offsets: dict[Allocated, int] = {}
        for x in order:
            first, last = lives[x]
            # For each neighbour, the offsets strictly between these two are taken.
            taken = [
                (
                    at - min(sizes[x], leads.get((x, other), sizes[x])),
                    at + min(sizes[other], leads.get((other, x), sizes[other])),
                )
                for other, at in offsets.items()
                if lives[other][0] <= last and first <= lives[other][1]
            ]
            offset = start
            for begin, end in sorted(taken):
                if begin < offset:
                    offset = max(offset, end)
            offsets[x] = offset
        return ArenaPlan(offsets, max(at + sizes[x] for x, at in offsets.items()) + overread(cpu))

    orders = [sorted(lives, key=lambda x: -sizes[x])]
    if leads:  # a result must lie below its operand, so it helps to place the later one first
        largest = max(sizes.values())
        orders += (
            sorted(lives, key=lambda x: (sizes[x] * share < largest, -lives[x][0], -sizes[x]))
            for share in (1, 2, 3, 4, 8, 16, largest)
        )
    best = min(map(first_fit, orders), key=lambda plan: plan.size)
    return ArenaPlan(dict([*best.offsets.items(), *pinned.items()]), best.size)
