"""A datapath that records into a `Circuit`, so unrolled designs reuse the stages' arithmetic."""

from collections import Counter
from collections.abc import Callable, Sequence

from hwexport.ir.bounds import width
from hwexport.targets.hdl.adders.circuit import Circuit
from hwexport.targets.hdl.adders.sums import bits_of
from hwexport.targets.hdl.devices.cost import Cost
from hwexport.targets.hdl.devices.families import Fabric
from hwexport.targets.hdl.rtl.datapath import Datapath, Num, R, T
from hwexport.targets.hdl.rtl.logic import Wire, fit, span
from hwexport.targets.hdl.rtl.roms import Rom

_DSP_DELAY = 2.5
"""The delay of an unregistered DSP, in 16-bit adder delays."""


class Recorder(Datapath):
    """Here a `Num`'s `wire` is a tuple of circuit bits. Registers are inserted later."""

    def __init__(self, fabric: Fabric) -> None:
        super().__init__(fabric)
        self.circuit = Circuit(fabric)

    def at(self, x: Num, level: int, free: bool = False) -> Num:
        return x

    def each(self, items: Sequence[T], make: Callable[[T], R]) -> list[R]:
        return list(map(make, items))

    def apply(
        self,
        make: Callable[..., Wire],
        operands: Sequence[Num],
        lo: int,
        hi: int,
        delay: float = 0,
        name: str = "",
        **amounts: float,
    ) -> Num:
        if lo == hi:
            return self.constant(lo)

        def build(*wires: Wire) -> Wire:
            shaped = (w.as_signed() if x.lo < 0 else w for x, w in zip(operands, wires))
            return fit(make(*shaped), span(lo, hi))

        cost = Cost.of(Counter(amounts), self.fabric.family)
        delay = _DSP_DELAY * self.fabric.adder_delay(16) if cost.dsp else delay
        rows = list(map(bits_of, operands))
        count = width(lo, hi)
        bits = self.circuit.other(
            build, rows, count, delay=delay, luts=cost.lut, dsps=int(cost.dsp)
        )
        return Num(lo, hi, bits)

    def look_up(self, role: str, rom: Rom, addresses: Sequence[Num]) -> list[list[Num]]:
        def field(address: Num, column: list[int]) -> Num:
            reached = column[max(address.lo, 0) : address.hi + 1]
            lo = min(reached)
            hi = max(reached)
            count = width(0, min(address.hi, len(column) - 1))
            if lo == hi:
                return self.constant(lo)
            entries = [min(max(entry, lo), hi) for entry in column[: 1 << count]]
            return Num(lo, hi, self.circuit.table(bits_of(address, count), entries))

        columns = rom.words.T.tolist()
        return [[field(address, column) for column in columns] for address in addresses]
