"""Arithmetic that inserts pipeline registers to meet a clock, and estimates its own resources.

The planner runs a stage's arithmetic as a dry run, with no `Logic`, to get its latency and cost.
The export runs the same code with a `Logic` to build it, so estimate and hardware cannot diverge.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from amaranth import hdl

from hwexport.ir.bounds import Bounds, width
from hwexport.targets.hdl.devices.cost import Memory, ResourceEstimate
from hwexport.targets.hdl.devices.families import Fabric
from hwexport.targets.hdl.devices.layouts import may_use_blocks
from hwexport.targets.hdl.rtl.loading import LoadedRom
from hwexport.targets.hdl.rtl.logic import Logic, Wire, fit, shape_of, span, split
from hwexport.targets.hdl.rtl.roms import Rom

# Vivado and Quartus copy a register that has more loads than this.
FANOUT = {"max_fanout": 256, "maxfan": 256}

T = TypeVar("T")
R = TypeVar("R")


@dataclass(frozen=True, eq=False, slots=True)
class Num:
    """The integer `wire << zeros`, where `wire` lies from `lo` to `hi`."""

    lo: int
    hi: int
    wire: Wire = None
    level: int = 0
    """The number of pipeline registers that it has passed."""
    time: float = 0
    """The nanoseconds of logic since the last register."""
    zeros: int = 0
    in_dsp: bool = False
    name: str = "value"
    """What it is. Its register at level 3 is called `{name}_s3`."""

    @property
    def bits(self) -> int:
        return width(self.lo, self.hi)

    @property
    def is_constant(self) -> bool:
        return self.lo == self.hi

    @property
    def kind(self) -> tuple[float, ...]:
        """Numbers of equal `kind` cost the same to operate on."""
        return self.lo, self.hi, self.level, self.time, self.zeros

    def __lshift__(self, amount: int) -> Num:
        return replace(self, zeros=self.zeros + amount) if amount else self


class _Enables(dict[int, Wire]):
    def __missing__(self, level: int) -> Wire:
        return self.setdefault(level, hdl.Signal(init=1, name=f"s{level}_moves"))


class Datapath:
    """An elastic pipeline. Each level advances if the next is free, so bubbles collapse."""

    def __init__(self, fabric: Fabric, logic: Logic | None = None) -> None:
        self.fabric = fabric
        self.logic = logic
        self.resources = ResourceEstimate()
        self.slowest = 0.0
        """The longest path between two registers so far, in nanoseconds."""
        self.moves: dict[int, Wire] = _Enables()
        """For each level, high when its data can advance. `moves[0]` is the pipeline's `ready`."""
        self.prefix = ""
        """Begins the name of each result, to say which lane it belongs to."""
        self._later: dict[Num, Num] = {}

    def constant(self, value: int) -> Num:
        return Num(value, value, hdl.C(value, span(value, value)) if self.logic else None)

    def number(
        self, lo: int, hi: int, wire: Wire, name: str = "value", level: int = 0, time: float = 0
    ) -> Num:
        """Wrap an outside wire whose range is known."""
        if lo == hi:
            return self.constant(lo)
        return Num(lo, hi, fit(wire, span(lo, hi)) if self.logic else None, level, time, name=name)

    def lanes(self, word: Wire, count: int, bounds: Bounds, name: str, level: int = 0) -> list[Num]:
        """Split a beat into its elements. At level 0 it comes from a stream, else from a memory."""
        time = self.fabric.delays.block if level else self.fabric.delays.lut
        wires = split(word, shape_of(bounds)) if self.logic else [None] * count
        return [
            self.number(bounds.min, bounds.max, wire, f"{name}_lane{n}", level, time)
            for n, wire in enumerate(wires)
        ]

    def at(self, x: Num, level: int, free: bool = False) -> Num:
        """`x`, delayed by registers until `level`. `free` ones are left out of the estimate."""
        while x.level < level and not x.is_constant:
            if x not in self._later:
                wire = None
                if self.logic:
                    name = f"{x.name}_s{x.level + 1}"
                    wire = self.logic.register(x.wire, self.moves[x.level], name)
                self._later[x] = Num(x.lo, x.hi, wire, x.level + 1, 0, x.zeros, name=x.name)
                self.resources.add(ff=0 if free or x.in_dsp else x.bits)
            x = self._later[x]
        return x

    def level_for(self, operands: Sequence[Num], delay: float) -> int:
        """The first level at which all operands have arrived and `delay` still meets the clock."""
        level, time = max((x.level, x.time) for x in operands)
        return level + (time > 0 and time + delay > self.fabric.logic_ns)

    def registered(self, operands: Sequence[Num], free: bool = False) -> list[Num]:
        """The operands at one level, each straight from a register."""
        level = self.level_for(operands, float("inf"))
        return [self.at(x, level, free) for x in operands]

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
        """The operation `make` on the operands' wires, with a result from `lo` to `hi`.

        It takes `delay` nanoseconds and the resources in `amounts`. The operands are registered
        first if the clock requires it. With no `name`, the result has that of the first operand.
        """
        if lo == hi:
            return self.constant(lo)
        level = self.level_for(operands, delay) if delay else max(x.level for x in operands)
        operands = [self.at(x, level) for x in operands]
        time = max(x.time for x in operands) + delay
        self.slowest = max(self.slowest, time)
        self.resources.add(**amounts)
        if not self.logic:
            return Num(lo, hi, None, level, time)
        value = make(*(x.wire for x in operands))
        name = self.logic.numbered(self.prefix + name) if name else operands[0].name
        wire = self.logic.wire(value, span(lo, hi), name) if delay else fit(value, span(lo, hi))
        return Num(lo, hi, wire, level, time, name=name)

    def look_up(self, role: str, rom: Rom, addresses: Sequence[Num]) -> list[list[Num]]:
        """For each address, the fields of that row of `rom`, one level later."""
        level = self.level_for(addresses, 2 * self.fabric.delays.lut)
        memory = Memory(role, rom.depth, rom.width, copies=len(addresses), contents=rom)
        memory = self.resources.add_rom(memory, isinstance(rom, LoadedRom))
        time = self.fabric.delays.block * may_use_blocks(memory, self.fabric.family)
        ranges = list(zip(rom.lo.tolist(), rom.hi.tolist()))
        rows = []
        for address in addresses:
            wire = self.at(address, level).wire
            fields = [None] * len(ranges)
            if self.logic:
                wire = fit(wire, span(0, rom.depth - 1))
                fields = self.logic.rom(role, rom, wire, self.moves[level])
            names = (self.logic.numbered(f"{role}_field") if self.logic else role for _ in fields)
            rows.append(
                [
                    self.number(*r, x, name, level + 1, time)
                    for r, x, name in zip(ranges, fields, names)
                ]
            )
        return rows

    def each(self, items: Sequence[T], make: Callable[[T], R]) -> list[R]:
        """Map `make` over items of equal cost. A dry run tries one, and multiplies its cost."""
        if self.logic or len(items) < 2:
            return [make(item) for item in items]
        before = self.resources.amounts.copy()
        result = make(items[0])
        spent = self.resources.amounts - before
        self.resources.add(**{kind: amount * (len(items) - 1) for kind, amount in spent.items()})
        return [result] * len(items)

    def each_alike(
        self, items: Sequence[T], make: Callable[[T], R], kind: Callable[[T], object]
    ) -> list[R]:
        """`each`, for items that cost the same as their neighbours of the same `kind`."""
        return [x for _, run in itertools.groupby(items, kind) for x in self.each(list(run), make)]

    def results(self, lanes: Sequence[Num]) -> tuple[list[Num], int]:
        """The lanes after the output register, and that register's level."""
        level = max(self.level_for(lanes, float("inf")), 1)
        return [self.at(x, level) for x in lanes], level

    def connect(self, valid: Wire, depth: int, ready: Wire) -> Wire:
        """Build the valid/ready chain from level 0 to `depth`, and return the `valid` there.

        `ready` is made from the values of `Logic.ahead`, and becomes `moves[depth]`. Registered
        enables are a retiming of combinational ones, so both have the same value in every cycle.
        """
        logic = self.logic
        assert logic
        fulls = [hdl.Signal(name=f"s{level + 1}_valid") for level in range(depth)]
        holes = []
        for level, full in enumerate(fulls):
            # A level that cannot move is full. Without an enable, flags can share slices.
            logic.load(full, valid | ~self.moves[level], 1)
            holes.append(~logic.ahead(full))
            valid = full
        domain = logic.m.d.sync if logic.ready_is_registered else logic.m.d.comb
        ready = logic.wire(ready, name="will_be_ready" if logic.ready_is_registered else "ready")
        for level in range(depth + 1):
            if logic.ready_is_registered:
                self.moves[level].attrs.update(FANOUT)
            # As a register's set input, `ready` stays out of the chain of LUTs that finds holes.
            domain += self.moves[level].eq(hdl.Mux(ready, 1, hdl.Cat(holes[level:]).any()))
        return valid


def enable_levels(fabric: Fabric, depth: int, inputs: int, flip_flops: float) -> int:
    """The delay, in LUTs, from a pipeline's `ready` through a combinational enable to its loads.

    Four times the loads take about as much longer as one more LUT does.
    """
    if depth < 2:
        return 1
    fanout = max(int(flip_flops).bit_length() // 2 - 3, 0)
    return 2 + (depth + inputs > fabric.family.lut_inputs) + fanout
