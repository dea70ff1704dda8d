"""Looks up a small table with permutations of whole vectors, which are faster than a gather."""

import numpy as np

from hwexport.ir.graph import Array
from hwexport.kernels.codegen.index import Index
from hwexport.kernels.codegen.ir import Opcode, Ref
from hwexport.kernels.storage import LoadedArray
from hwexport.targets.c.routine import Routine

_MOST_PAGES = 4
"""Eight take as long as a gather, on Zen 4."""


def _page_bytes(routine: Routine) -> int:
    """A page is two vectors, from which one permutation picks."""
    return 8 * routine.cpu.lanes


def is_permutable(routine: Routine, entries: Array) -> bool:
    is_small = entries.nbytes <= _MOST_PAGES * _page_bytes(routine) and entries.itemsize <= 4
    return routine.cpu.permutes and is_small


def permuted(routine: Routine, entries: Array, index: Index, loaded: LoadedArray | None) -> Ref:
    """Every page gives a candidate, and the upper bits of the index choose among those."""
    builder = routine.builder
    lanes = routine.cpu.lanes
    page = _page_bytes(routine)
    padded = np.pad(entries.ravel(), (0, -entries.nbytes % page // entries.itemsize))
    table = routine.constant(padded, loaded and loaded.key) + routine.lane(lanes) * 4
    byte = (index * entries.itemsize).value().low
    word = builder.bitwise(Opcode.SHIFT_RIGHT_UNSIGNED, byte, 2)
    found = [
        routine.intrinsic(
            "permute",
            routine.read_word(table + at),
            routine.read_word(table + at + page // 2),
            word,
        )
        for at in range(0, padded.nbytes, page)
    ]
    bit = page.bit_length() - 1
    while len(found) > 1:
        on_top = builder.bitwise(Opcode.SHIFT_LEFT, byte, 31 - bit)
        is_odd = builder.bitwise(Opcode.SHIFT_RIGHT_SIGNED, on_top, 31)
        pairs = zip(found[1::2], found[::2])
        rest = found[len(found) // 2 * 2 :]
        found = [*(routine.intrinsic("select", is_odd, *pair) for pair in pairs), *rest]
        bit += 1
    bits = 8 * entries.itemsize
    if bits == 32:
        return found[0]
    place = builder.bitwise(Opcode.AND, builder.bitwise(Opcode.SHIFT_LEFT, byte, 3), 24)
    element = builder.compute(Opcode.SHIFT_RIGHT_UNSIGNED, found[0], place)
    if entries.dtype.kind == "u":
        return builder.bitwise(Opcode.AND, element, (1 << bits) - 1)
    on_top = builder.bitwise(Opcode.SHIFT_LEFT, element, 32 - bits)
    return builder.bitwise(Opcode.SHIFT_RIGHT_SIGNED, on_top, 32 - bits)
