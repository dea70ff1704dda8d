"""A bit-level netlist of combinational cells, with their delays and LUT counts."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple

from hwexport.ir.bounds import width
from hwexport.targets.hdl.devices.families import Fabric

Bit = int
"""A literal: twice a net's number, plus one if inverted. Net 0 is low, so 0 and 1 are constants."""
Bits = tuple[Bit, ...]
"""The least significant bit first."""

Kind = Literal["input", "add", "count", "table", "other", "state"]


class Cell(NamedTuple):
    """One operation, which drives `nets`.

    `add` sums two rows and a carry-in. `count` is a row of 3:2 or 5:3 counters, with a result row
    for each bit of the counts. `table` has its entries in `detail`, and `other` has a function of
    wires. `state` has registers that last from sample to sample, and a `StateCell` in `detail`.
    """

    kind: Kind
    operands: tuple[Bits, ...]
    nets: range
    delay: float
    luts: float
    dsps: int
    layer: str
    detail: Any


class Circuit:
    def __init__(self, fabric: Fabric) -> None:
        self.fabric = fabric
        self.layer = ""
        self.cells: list[Cell] = []
        self.drivers = [-1]
        """The index of the cell that drives each net."""
        self.levels = [0]
        """The logic depth of each net, in cells that have a delay."""
        self._inverted: set[Bit] = set()

    def cell(
        self,
        kind: Kind,
        operands: Iterable[Sequence[Bit]],
        count: int,
        delay: float = 0,
        luts: float = 0,
        dsps: int = 0,
        detail: Any = None,
    ) -> Bits:
        rows = tuple(map(tuple, operands))
        nets = range(len(self.drivers), len(self.drivers) + count)
        level = max((self.levels[bit >> 1] for row in rows for bit in row), default=0)
        self.levels += [level + (delay > 0)] * count
        self.drivers += [len(self.cells)] * count
        self.cells.append(Cell(kind, rows, nets, delay, luts, dsps, self.layer, detail))
        return tuple(2 * net for net in nets)

    def align(self, bits: Iterable[Bit]) -> None:
        """Treat these bits as arriving together, as they do if a layer starts at a register."""
        nets = {bit >> 1 for bit in bits} - {0}
        level = max((self.levels[net] for net in nets), default=0)
        for net in nets:
            self.levels[net] = level

    def is_virtual(self, bit: Bit) -> bool:
        """Whether a counter drives the bit. As an adder's second operand, it needs no LUT."""
        return bit > 1 and self.cells[self.drivers[bit >> 1]].kind == "count"

    def _wire_luts(self, bits: Iterable[Bit]) -> int:
        """The LUTs that put these bits on real wires. All readers of a net share an inverter."""
        fresh = {bit for bit in bits if bit > 1 and bit & 1} - self._inverted
        self._inverted |= fresh
        return len(fresh) + sum(map(self.is_virtual, bits))

    def add(self, a: Sequence[Bit], b: Sequence[Bit], carry: Bit) -> Bits:
        """One carry chain, as wide as its rows. Inverted or virtual bits of `a` cost extra LUTs."""
        extra = self._wire_luts([*a, carry])
        live = [bit for bit in b if bit > 1]
        if self.fabric.family.fuses_counters:
            luts = sum(
                (max(x, y) > 1 and min(x, y) > 0) or self.is_virtual(y) for x, y in zip(a, b)
            )
            extra += self._wire_luts([y for x, y in zip(a, b) if not x and not self.is_virtual(y)])
            slow = any(map(self.is_virtual, a))
        else:
            luts = len(a) + 1
            mixed = len({bit & 1 for bit in live}) > 1
            extra += self._wire_luts(live) if mixed else 0
            slow = mixed or any(bit > 1 and bit & 1 for bit in a[:-2])
        delay = self.fabric.adder_delay(len(a)) + slow * self.fabric.delays.lut / 2
        return self.cell("add", (a, b, [carry]), len(a), delay, luts + extra)

    def count(self, rows: Sequence[Sequence[Bit]]) -> list[Bits]:
        size = len(rows[0])
        digits = len(rows).bit_length()
        made = sum(self.is_virtual(bit) for row in rows for bit in row)
        bits = self.cell("count", rows, size * digits, luts=made)
        return [bits[digit * size : (digit + 1) * size] for digit in range(digits)]

    def table(self, index: Sequence[Bit], entries: Sequence[int]) -> Bits:
        """`entries[index]`, as wide as the entries need."""
        count = width(min(entries), max(entries))
        inputs = self.fabric.family.lut_inputs
        depth = 1 + max(len(index) - inputs, 0) / (inputs / 2)
        luts = count * max(len(entries) / 2**inputs, 1)
        delay = depth * self.fabric.delays.lut
        return self.cell("table", [index], count, delay, luts, detail=tuple(entries))

    def other(
        self, make: Callable[..., Any], operands: Sequence[Bits], count: int, **costs: Any
    ) -> Bits:
        return self.cell("other", operands, count, detail=make, **costs)

    def live(self, outputs: Iterable[Bit]) -> list[int]:
        """The indices of the cells that the outputs depend on, in topological order."""
        needed = {self.drivers[bit >> 1] for bit in outputs}
        for index in reversed(range(len(self.cells))):
            if index in needed:
                needed.update(
                    self.drivers[b >> 1] for row in self.cells[index].operands for b in row
                )
        return sorted(needed - {-1})
