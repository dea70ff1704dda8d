"""Multiplexers of constants, such as decision trees, as tables of the leaf that is reached.

The conditions select the few bits of the leaf's number, and not the many bits of its value. In a
sum, small tables merge, and their bits share the LUTs of the adders.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from amaranth import hdl

from hwexport.ir.bounds import width
from hwexport.ir.graph import Array
from hwexport.targets.hdl.adders.circuit import Bit, Bits, Circuit, Columns, Digit, Digits
from hwexport.targets.hdl.rtl.datapath import Num

_MIN_BITS = 3
"""A narrower value is cheaper to select than the number of its leaf."""
_MUX_LUTS = 0.6


class _LeafFunction(NamedTuple):
    """A number for each value of `index`."""

    bits: Bits
    entries: Array

    def over(self, index: Bits) -> Array:
        """Its entries for an index that holds all of its own bits."""
        rows = np.arange(1 << len(index))
        own = sum(
            ((rows >> index.index(bit) & 1) << n for n, bit in enumerate(self.bits)), 0 * rows
        )
        return np.asarray(self.entries[own])


def _leaf_cell(circuit: Circuit, bit: Bit) -> int | None:
    cell = circuit.drivers[bit >> 1]
    return cell if bit > 1 and circuit.cells[cell].kind == "leaf" else None


def _weighted(circuit: Circuit, driver: int, terms: Sequence[tuple[Bit, int]]) -> _LeafFunction:
    """The sum of bits of one cell, each times its weight."""
    cell = circuit.cells[driver]
    entries = [
        sum(k * ((entry >> (bit >> 1) - cell.nets.start ^ bit) & 1) for bit, k in terms)
        for entry in cell.detail
    ]
    return _LeafFunction(cell.operands[0], np.array(entries, object))


def _function(circuit: Circuit, x: Num) -> _LeafFunction | None:
    if x.is_constant:
        return _LeafFunction((), np.array([x.lo], object))
    driver, *others = {_leaf_cell(circuit, bit) for bit in x.wire}
    if others or driver is None:
        return None
    weights = [1 << n for n in range(len(x.wire))]
    weights[-1] *= -1 if x.lo < 0 else 1
    index, entries = _weighted(circuit, driver, list(zip(x.wire, weights)))
    return _LeafFunction(index, entries.clip(x.lo, x.hi))


def chosen_leaf(circuit: Circuit, condition: Num, a: Num, b: Num) -> Num | None:
    """`a if condition else b` as one table, or None if they are not small enough tables."""
    if (condition.lo, condition.hi) != (0, 1) or width(
        min(a.lo, b.lo), max(a.hi, b.hi)
    ) < _MIN_BITS:
        return None
    yes = _function(circuit, a)
    no = _function(circuit, b)
    if not yes or not no:
        return None
    longer = max(yes.bits, no.bits, key=len)
    if len(longer) >= circuit.fabric.family.lut_inputs:
        return None
    delay = circuit.fabric.delays.lut / 2

    def either(x: Bit, y: Bit) -> Bit:
        operands = [condition.wire, (x,), (y,)]
        return x if x == y else circuit.other(hdl.Mux, operands, 1, delay=delay, luts=_MUX_LUTS)[0]

    shared = tuple(map(either, yes.bits, no.bits))
    index = (*shared, *longer[len(shared) :], *condition.wire)
    entries = [x for side in (no, yes) for x in np.resize(side.entries, 1 << len(longer))]
    lo = min(entries)
    hi = max(entries)
    return Num(lo, hi, circuit.table(index, entries, "leaf") if lo < hi else None)


def _merged(functions: Sequence[_LeafFunction], inputs: int) -> list[_LeafFunction]:
    """First-fit packing into sums that have at most `inputs` bits of index."""
    full: list[_LeafFunction] = []
    open_: list[_LeafFunction] = []
    for new in sorted(functions, key=lambda x: -len(x.bits)):
        for at, old in enumerate(open_[-8:], max(len(open_) - 8, 0)):
            if len(index := tuple(dict.fromkeys(old.bits + new.bits))) <= inputs:
                new = _LeafFunction(index, open_.pop(at).over(index) + new.over(index))
                break
        (full if len(new.bits) == inputs else open_).append(new)
    return full + open_


def merge_leaves(circuit: Circuit, columns: Columns, digits: Digits) -> None:
    """Replace the bits of leaves in `columns` with those of merged tables, or with digits."""
    terms: dict[int, list[tuple[Bit, int]]] = defaultdict(list)
    for c, bits in enumerate(columns):
        for bit in bits:
            if (driver := _leaf_cell(circuit, bit)) is not None:
                terms[driver].append((bit, 1 << c))
        bits[:] = [bit for bit in bits if _leaf_cell(circuit, bit) is None]
    family = circuit.fabric.family
    functions = [_weighted(circuit, *item) for item in terms.items()]
    for index, entries in _merged(functions, family.lut_inputs):
        fuses = family.fuses_counters and len(index) < family.lut_inputs
        for c, (bits, own) in enumerate(zip(columns, digits)):
            digit = Digit(index, sum((x >> c & 1) << n for n, x in enumerate(entries)))
            if fuses and digit.truth and len(own) < 2 * len(bits):  # each needs a partner
                own.append(digit)
            elif bit := circuit.wire(digit):
                bits.append(bit)
