"""Address generators: the order in which a loop nest reads a stage's input buffer."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hwexport.ir.graph import Array
from hwexport.ir.ops.window import WindowAxis


def _summed(tables: Sequence[Array]) -> Array:
    return np.ravel(functools.reduce(np.add.outer, tables))


@dataclass(frozen=True)
class InductionStrides:
    """How much an induction variable changes from one step to the next."""

    loops: dict[int, Array]
    """By loop and count: the change when that loop advances and the loops inside it restart."""
    onward: int
    """The change from a sample's last step to the next sample's first."""

    @property
    def distinct(self) -> Array:
        return np.unique(np.concatenate([*self.loops.values(), [self.onward]]))

    def map(self, change: Callable[[Any], Any]) -> InductionStrides:
        return InductionStrides(
            {n: change(table) for n, table in self.loops.items()}, change(self.onward)
        )


@dataclass(frozen=True)
class InductionVariable:
    """A value that follows a loop nest: the sum of `tables[loop][count of that loop]`.

    Loops are numbered from the outermost. A loop with no table does not change the value.
    """

    tables: dict[int, Array]

    @property
    def start(self) -> int:
        return sum(int(table[0]) for table in self.tables.values())

    @property
    def extent(self) -> tuple[int, int]:
        tables = self.tables.values()
        return sum(int(t.min()) for t in tables), sum(int(t.max()) for t in tables)

    def values(self, lengths: Sequence[int]) -> tuple[Array, Array]:
        """The steps at which the value can change, and the value from each of them on."""
        last = max(self.tables, default=-1)
        tables = [self.tables.get(n, np.zeros(lengths[n], np.int64)) for n in range(last + 1)]
        values = _summed(tables)
        return np.arange(len(values)) * math.prod(lengths[last + 1 :]), values

    def first_pass(self, lengths: Sequence[int]) -> tuple[Array, Array]:
        """Like `values`, but only for the steps at which every loop with no table is at count 0."""
        places = sorted(self.tables)
        steps = [np.arange(lengths[n]) * math.prod(lengths[n + 1 :]) for n in places]
        return _summed(steps), _summed([self.tables[n] for n in places])

    def strides(self, lengths: Sequence[int], period: int) -> InductionStrides:
        """The strides, if the variable grows by `period` from one sample to the next."""
        tables = {}
        back = 0
        for place in (n for n in reversed(range(len(lengths))) if lengths[n] > 1):
            table = self.tables.get(place, np.zeros(2, np.int64))
            tables[place] = np.diff(table) - back
            back += int(table[-1] - table[0])
        return InductionStrides(tables, period - back)


@dataclass(frozen=True)
class EndlessAxis(WindowAxis):
    """The outermost axis of a window, along which each sample goes on from the one before.

    The positions `before` a sample are the end of earlier ones, which the line buffer still holds.
    Only those before the first sample are padding.
    """


@dataclass(frozen=True)
class Border:
    """A padded axis: the window's position on it, and each read port's offset from there."""

    position: InductionVariable
    offsets: Sequence[int]
    length: int
    name: str
    endless: bool = False


@dataclass(frozen=True)
class AddressGenerator:
    """The order in which a buffer is read. Addresses count beats from the start of the sample."""

    lengths: Sequence[int]
    """The trip count of each loop, the outermost first."""
    read: InductionVariable
    need: InductionVariable
    """The last beat that must have arrived before a step can run."""
    keep: InductionVariable
    """The oldest beat that may still be read. The space before it is free."""
    ports: Sequence[int] = (0,)
    """Each read port's offset from `read`. Each port has its own copy of the buffer."""
    borders: Sequence[Border] = ()
    pad_value: int = 0
    loop_names: Sequence[str] = ()
    """What each loop counts, for the names of its registers."""

    @staticmethod
    def of(offsets: Sequence[Array], floors: Sequence[Array]) -> AddressGenerator:
        """A generator whose steps wait only for the beat that they read. `floors` gives `keep`."""
        read = InductionVariable(dict(enumerate(offsets)))
        keep = InductionVariable(dict(enumerate(floors)))
        return AddressGenerator([len(table) for table in offsets], read, read, keep)

    @property
    def reach(self) -> int:
        """An upper bound on the beats from `keep` to `need`, which the buffer has to hold."""
        need = self.need.tables
        keep = self.keep.tables
        gaps = (need.get(n, 0) - keep.get(n, 0) for n in need.keys() | keep.keys())
        return 1 + sum(int(np.abs(gap).max()) for gap in gaps)

    def kept(self, beats: int) -> tuple[Array, Array]:
        """`keep.values` over three samples or more, since one's tail can be kept into others."""
        steps, keeps = self.keep.values(self.lengths)
        samples = np.arange(max(3, 2 - int(keeps.min()) // beats))[:, None]
        return np.ravel(steps + samples * self.count), np.ravel(keeps + samples * beats)

    @property
    def count(self) -> int:
        return math.prod(self.lengths)

    def uses(self, beats: int) -> tuple[Array, Array]:
        """For each beat, the first step that waits for it and the last that keeps it."""
        each = np.arange(beats)
        steps, needs = self.need.first_pass(self.lengths)
        needed = np.searchsorted(np.maximum.accumulate(needs), each)
        starts, keeps = self.kept(beats)
        freed = np.searchsorted(np.minimum.accumulate(keeps[::-1])[::-1], each, "right")
        return np.append(steps, self.count)[needed], starts[freed] - 1
