"""The order in which a nest of loops reads a buffer."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hwexport.ir.graph import Array


def _summed(tables: Sequence[Array]) -> Array:
    return np.ravel(functools.reduce(np.add.outer, tables))


@dataclass(frozen=True)
class TrackStrides:
    """How far a track moves in a step."""

    loops: dict[int, Array]
    """When a loop goes on from each of its counts, and those inside it start again."""
    onward: int
    """From a sample's last step to the next one's first."""

    @property
    def distinct(self) -> Array:
        return np.unique(np.concatenate([*self.loops.values(), [self.onward]]))

    def map(self, change: Callable[[Any], Any]) -> TrackStrides:
        return TrackStrides(
            {n: change(table) for n, table in self.loops.items()}, change(self.onward)
        )


@dataclass(frozen=True)
class Track:
    """A number that a nest of loops moves: the sum of one table for each loop, by its place.

    A loop with no table leaves it alone.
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
        """The steps at which it can change, and its value from each of them on."""
        last = max(self.tables, default=-1)
        tables = [self.tables.get(n, np.zeros(lengths[n], np.int64)) for n in range(last + 1)]
        values = _summed(tables)
        return np.arange(len(values)) * math.prod(lengths[last + 1 :]), values

    def first_pass(self, lengths: Sequence[int]) -> tuple[Array, Array]:
        """As `values`, but for the steps where the loops with no table are at their start."""
        places = sorted(self.tables)
        steps = [np.arange(lengths[n]) * math.prod(lengths[n + 1 :]) for n in places]
        return _summed(steps), _summed([self.tables[n] for n in places])

    def strides(self, lengths: Sequence[int], period: int) -> TrackStrides:
        """For a track that lies `period` further on in each sample."""
        tables = {}
        back = 0
        for place in (n for n in reversed(range(len(lengths))) if lengths[n] > 1):
            table = self.tables.get(place, np.zeros(2, np.int64))
            tables[place] = np.diff(table) - back
            back += int(table[-1] - table[0])
        return TrackStrides(tables, period - back)


@dataclass(frozen=True)
class Border:
    """The window's position on a padded axis, and how far from it each port reads."""

    position: Track
    offsets: Sequence[int]
    length: int


@dataclass(frozen=True)
class AddressGenerator:
    """The order in which a buffer is read. Positions count beats from the start of the sample."""

    lengths: Sequence[int]
    read: Track
    need: Track
    """The last beat that must have come."""
    keep: Track
    """Nothing before this beat is read again."""
    ports: Sequence[int] = (0,)
    """How far from `read` each port reads. Each has its own copy of the buffer."""
    borders: Sequence[Border] = ()
    pad_value: int = 0

    @staticmethod
    def of(offsets: Sequence[Array], floors: Sequence[Array]) -> AddressGenerator:
        """Each step waits for just the beat that it reads."""
        read = Track(dict(enumerate(offsets)))
        keep = Track(dict(enumerate(floors)))
        return AddressGenerator([len(table) for table in offsets], read, read, keep)

    @property
    def reach(self) -> int:
        """No less than the distance from the beat that is kept to the one that is needed."""
        need = self.need.tables
        keep = self.keep.tables
        gaps = (need.get(n, 0) - keep.get(n, 0) for n in need.keys() | keep.keys())
        return 1 + sum(int(np.abs(gap).max()) for gap in gaps)

    def kept(self, beats: int) -> tuple[Array, Array]:
        """The values of `keep` over three samples, since padding can keep the tail of one."""
        (steps, keeps) = self.keep.values(self.lengths)
        samples = np.arange(3)[:, None]
        return np.ravel(steps + samples * self.count), np.ravel(keeps + samples * beats)

    @property
    def count(self) -> int:
        return math.prod(self.lengths)

    def uses(self, beats: int) -> tuple[Array, Array]:
        """For each beat, the first step that waits for it and the last that keeps it."""
        each = np.arange(beats)
        (steps, needs) = self.need.first_pass(self.lengths)
        needed = np.searchsorted(np.maximum.accumulate(needs), each)
        starts, keeps = self.kept(beats)
        freed = np.searchsorted(np.minimum.accumulate(keeps[::-1])[::-1], each, "right")
        return np.append(steps, self.count)[needed], starts[freed] - 1
