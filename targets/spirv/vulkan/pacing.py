"""Cuts work into submissions that end long before a driver's watchdog would reset the GPU.

A *job* is a dispatch or a copy, and consists of equal units: workgroups, or blocks of bytes. GPUs
differ in speed by a factor of thousands, so the first run measures. It submits each job in slices,
from a single unit upwards, and learns the job's *capacity*: the units that fill one submission.
Later runs pack slices by those capacities. `host/pacing.inc` does the same in C.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from time import perf_counter
from typing import NamedTuple

from hwexport.targets.spirv.vulkan.context import Submission

LIMIT_SECONDS = 0.05
"""A tenth of the shortest watchdog that we know, which is Panfrost's."""
_MAX_GROWTH = 64

Grid = tuple[int, int, int]


class Step(NamedTuple):
    job: int
    iteration: int | None


class Slice(NamedTuple):
    step: Step
    units: range


def boxes(grid: Grid, workgroups: range) -> Iterator[tuple[Grid, Grid]]:
    """The bases and sizes of the boxes that make up a range of a grid's workgroups."""
    width, height, _ = grid
    start = workgroups.start
    while left := workgroups.stop - start:
        row, x = divmod(start, width)
        z, y = divmod(row, height)
        columns = min(width - x, left)
        rows = min(left // width, height - y) if columns == width else 1
        yield (x, y, z), (columns, rows, 1)
        start += columns * rows


class Pacer:
    """Runs the steps of `order`. Unless the work is `bounded`, a run is a single submission."""

    def __init__(
        self,
        sizes: Sequence[int],
        order: Sequence[Step],
        record: Callable[[Sequence[Slice]], Submission],
        bounded: bool,
    ) -> None:
        self._sizes = sizes
        self._order = order
        self._record = record
        self._capacities: dict[int, float] = {}
        self._submissions: list[Submission] = []
        if not bounded:
            self._merge()

    def batches(self) -> list[list[Slice]]:
        """The slices of each submission. If no run has measured the jobs yet, this one does."""
        if len(self._capacities) < len(self._sizes):
            self._first_run()
        return list(self._pack(self._order))

    def run(self) -> None:
        if len(self._capacities) < len(self._sizes):
            self._first_run()
            return
        if not self._submissions:
            self._submissions = list(map(self._record, self.batches()))
        start = perf_counter()
        for submission in self._submissions:
            submission.run()
        if len(self._submissions) > 1 and perf_counter() - start < LIMIT_SECONDS:
            self._merge()  # the first run's many small slices overstate the time

    def _merge(self) -> None:
        self._capacities = dict.fromkeys(range(len(self._sizes)), math.inf)
        while self._submissions:
            self._submissions.pop().free()

    def _pack(self, steps: Iterable[Step]) -> Iterator[list[Slice]]:
        batch: list[Slice] = []
        filled = 0.0
        for step in steps:
            size = self._sizes[step.job]
            capacity = self._capacities[step.job]
            pieces = max(math.ceil(size / capacity), 1)
            for piece in range(pieces):
                units = range(size * piece // pieces, size * (piece + 1) // pieces)
                if batch and filled + len(units) / capacity > 1:
                    yield batch
                    batch = []
                    filled = 0
                batch.append(Slice(step, units))
                filled += len(units) / capacity
        yield batch

    def _first_run(self) -> None:
        measured: list[Step] = []
        for step in self._order:
            # A repeated job is measured twice, since a driver can be slow at the first use.
            if step.iteration is not None and step.iteration > 1:
                measured.append(step)
            else:
                self._run_once(measured)
                measured = []
                self._capacities[step.job] = self._measure(step)
        self._run_once(measured)

    def _run_once(self, steps: Iterable[Step]) -> None:
        for batch in filter(None, self._pack(steps)):
            self._time(batch)

    def _time(self, batch: Sequence[Slice]) -> float:
        submission = self._record(batch)
        start = perf_counter()
        submission.run()
        seconds = perf_counter() - start
        submission.free()
        return max(seconds, 1e-6)

    def _measure(self, step: Step) -> float:
        """Run one step, and return its job's capacity.

        Twice the units never take more than twice the time, so each slice bounds the next. If even
        one unit passes the limit, slices still grow for as long as the units run in parallel,
        and the job shares a submission with no other.
        """
        size = self._sizes[step.job]
        start = previous = 0
        wanted = 1
        capacity = 1.0
        quickest = math.inf
        while start < size:
            count = min(wanted, size - start)
            seconds = self._time([Slice(step, range(start, start + count))])
            quickest = min(quickest, seconds)
            if count >= min(wanted, previous):  # a short remainder says little
                capacity = max(count * max(LIMIT_SECONDS, 2 * quickest) / seconds, 1)
            start += count
            previous = count
            wanted = int(min(capacity, _MAX_GROWTH * count))
        return capacity if quickest < LIMIT_SECONDS / 2 else min(capacity, size)
