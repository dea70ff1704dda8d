"""A bit-level netlist of combinational cells, with their delays and LUT counts."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple

from hwexport.ir.bounds import width
from hwexport.targets.hdl.devices.families import Fabric

Bit = int
"""A literal: twice a net's number, plus one if inverted. Net 0 is low, so 0 and 1 are constants."""
Bits = tuple[Bit, ...]
"""The least significant bit first."""

Kind = Literal["input", "add", "count", "table", "leaf", "other", "state"]


class Digit(NamedTuple):
    """A function of a few bits that has no LUT yet. Bit n of `truth` is its value for n."""

    inputs: Bits
    truth: int


Columns = list[list[Bit]]
"""The terms of a sum. Each bit of column c is worth 2^c."""
Digits = list[list[Digit]]


class Cell(NamedTuple):
    """One operation, which drives `nets`.

    `add` sums two rows and a carry-in. `count` has the digits that one adder computes in its
    own LUTs, with an index for each net and the truth tables in `detail`. `table` has its entries
    in `detail`, and so has `leaf`, a table that `leaves.py` may merge with others. `other` has a
    function of wires. `state` has registers that last from sample to sample, and a `StateCell`.
    """

    kind: Kind
    operands: tuple[Bits, ...]
    nets: range
    delay: float
    luts: float
    dsps: int
    layer: str
    detail: Any


def _simplified(x: Bit | Digit) -> Bit | Digit:
    """A digit that is a constant, a bit or its inverse is just that literal."""
    if not isinstance(x, Digit):
        return x
    if x.truth in (0, (1 << (1 << len(x.inputs))) - 1):
        return x.truth & 1
    return x.inputs[0] ^ (x.truth & 1) if len(x.inputs) == 1 else x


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

    def has_inverter(self, bit: Bit) -> bool:
        return bit | 1 in self._inverted

    def _wire_luts(self, bits: Iterable[Bit]) -> int:
        """The LUTs that put these bits on real wires. All readers of a net share an inverter."""
        fresh = {bit for bit in bits if bit > 1 and bit & 1} - self._inverted
        self._inverted |= fresh
        return len(fresh) + sum(map(self.is_virtual, bits))

    def add(self, a: Sequence[Bit], b: Sequence[Bit], carry: Bit) -> Bits:
        """One carry chain, as wide as its rows. Inverted or virtual bits of `a` cost extra LUTs."""
        extra = self._wire_luts(a if self.fabric.family.fuses_counters else [*a, carry])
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

    def virtual(self, row: Sequence[Bit | Digit]) -> Bits:
        """The row as the second operand of one adder, whose LUTs then compute the digits."""
        row = list(map(_simplified, row))
        digits = [x for x in row if isinstance(x, Digit)]
        indices, truths = zip(*digits) if digits else ((), ())
        made = iter(self.cell("count", indices, len(digits), detail=truths) if digits else ())
        return tuple(next(made) if isinstance(x, Digit) else x for x in row)

    def wire(self, x: Bit | Digit) -> Bit:
        """`x` on a wire. A digit gets a LUT of its own."""
        x = _simplified(x)
        if isinstance(x, Digit):
            (x,) = self.table(x.inputs, [x.truth >> n & 1 for n in range(1 << len(x.inputs))])
        return x

    def table(self, index: Sequence[Bit], entries: Sequence[int], kind: Kind = "table") -> Bits:
        """`entries[index]`, as wide as the entries need."""
        count = width(min(entries), max(entries))
        inputs = self.fabric.family.lut_inputs
        depth = 1 + max(len(index) - inputs, 0) / (inputs / 2)
        luts = count * max(len(entries) / 2**inputs, 1)
        delay = depth * self.fabric.delays.lut
        return self.cell(kind, [index], count, delay, luts, detail=tuple(entries))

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
