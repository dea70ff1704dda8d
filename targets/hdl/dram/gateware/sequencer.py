"""Runs one queue's commands from a ROM, each after the one before has finished."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from amaranth import hdl

from hwexport.targets.hdl.devices.cost import Memory
from hwexport.targets.hdl.dram.gateware.wires import flag
from hwexport.targets.hdl.dram.program import Queue
from hwexport.targets.hdl.rtl.logic import Logic, Wire, fit, span
from hwexport.targets.hdl.rtl.roms import Rom

_FETCH_CYCLES = 4
"""Two ROMs in a row, each with a register: the command, and then its layer's settings."""
GAP_CYCLES = _FETCH_CYCLES + 3
"""From the end of a command's work to the start of the next one's."""
WAIT_CYCLES = 4
"""The same, for a command that waits for one of another queue."""


@dataclass(frozen=True)
class FieldTable:
    """Rows of named numbers. One that a row lacks is zero."""

    role: str
    rows: Sequence[Mapping[str, int]]

    @cached_property
    def _keys(self) -> list[str]:
        return list(dict.fromkeys(key for row in self.rows for key in row))

    @cached_property
    def memory(self) -> Memory:
        rom = Rom(np.array([[row.get(k, 0) for k in self._keys] for row in self.rows], np.int64))
        return Memory(self.role, rom.depth, rom.width, contents=rom)

    def read(self, logic: Logic, index: Wire) -> dict[str, Wire]:
        """The fields of a row, two cycles later."""
        rom = self.memory.contents
        assert rom
        fields = logic.rom(self.role, rom, fit(index, span(0, rom.depth - 1)), hdl.C(1))
        named: dict[str, Wire] = defaultdict(lambda: hdl.C(0, 1))
        for key, field, lo, hi in zip(self._keys, fields, rom.lo.tolist(), rom.hi.tolist()):
            named[key] = hdl.C(lo, span(lo, lo)) if lo == hi else logic.register(field, 1, key)
        return named


class Sequencer:
    """`done` counts the finished commands. Drive `busy` from the cycle after `start`."""

    def __init__(self, logic: Logic, table: FieldTable) -> None:
        self._logic = logic
        self._length = len(table.rows)
        self.done = hdl.Signal(range(self._length + 1), name=f"{table.role}_done")
        self.fields = table.read(logic, hdl.Mux(self.done == self._length, 0, self.done))
        self.start = hdl.Signal(name=f"{table.role}_start")
        self.finished = hdl.Signal(name=f"{table.role}_finished")
        self.busy = hdl.Signal(name=f"{table.role}_busy")

    def run(self, counts: Mapping[Queue, Wire], active: Wire, rewinds: Wire) -> None:
        """`counts` has the `done` of the other queues. Commands start only while `active`."""
        logic = self._logic
        met = (done >= self.fields[f"after_{x.name.lower()}"] for x, done in counts.items())
        cleared = flag(logic, hdl.Cat(met).all() & ~rewinds, "cleared")
        at_end = flag(logic, self.done == self._length, "at_end")
        fetching = hdl.Signal(_FETCH_CYCLES, init=1, name="fetching")
        waiting = hdl.Signal(name="waiting")
        working = hdl.Signal(name="working")
        launches = waiting & cleared & active & ~at_end
        ends = working & ~self.busy
        logic.load(fetching, hdl.Cat(ends | rewinds, fetching), 1)
        logic.load(waiting, fetching[-1], fetching[-1] | launches | rewinds)
        logic.load(self.start, launches, 1)
        logic.load(working, self.start, self.start | ends)
        logic.load(self.done, hdl.Mux(rewinds, 0, self.done + 1), rewinds | ends)
        logic.m.d.comb += self.finished.eq(waiting & at_end)
