"""Lists the segments: runs of tasks that can work band by band (layer fusion).

A segment runs in rounds. In each, every task does a band of its steps, so a tensor inside the
segment needs only a ring buffer.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from hwexport.ir.factors import ceil_div
from hwexport.ir.graph import Array
from hwexport.targets.hdl.dram.engine import SharedEngine
from hwexport.targets.hdl.dram.layers import Layer
from hwexport.targets.hdl.dram.tasks import StoredTensor, Task, Transfer

_MAX_TASKS = 14
_MAX_BANDS = 1024


@dataclass(frozen=True, eq=False)
class Segment:
    start: int
    end: int
    progress: Mapping[Task, Array]
    """The steps that each task has done after each round. The first entry is zero."""
    rings: Mapping[StoredTensor, int]
    """The pixels of each tensor that must be at hand, unless it is resident."""
    loads: Mapping[StoredTensor, tuple[Array, Array]]
    """For the tensors of earlier segments: each round's first needed pixel, and its end."""
    commands: Mapping[Task, int]


class Segmenter:
    """The possible segments do not depend on the engine, so they are worked out once."""

    def __init__(self, tasks: Sequence[Task]) -> None:
        self.tasks = tasks
        self.born = {y: n for n, task in enumerate(tasks) for y in task.outputs}
        self.dies = self.born | {x: n for n, task in enumerate(tasks) for x in task.inputs}

    @cached_property
    def _band_counts(self) -> list[int]:
        """Halvings of the tallest image, which tend to divide the others too."""
        layers = (x for x in self.tasks if isinstance(x, Layer) and x.sweep.geometry.width > 1)
        count = max((x.steps for x in layers), default=max(x.steps for x in self.tasks))
        counts = (ceil_div(count, 1 << n) for n in range(count.bit_length() + 1))
        return sorted({n for n in counts if n <= _MAX_BANDS})

    def _grown(self, start: int, bands: int) -> Iterator[Segment]:
        """Ever longer segments. A task does what its inputs allow, up to its share a round."""
        rounds = np.arange(2 * bands + _MAX_TASKS if bands > 1 else 2)
        progress: dict[Task, Array] = {}
        commands: dict[Task, int] = {}
        written: dict[StoredTensor, Array] = {}
        needed: dict[StoredTensor, Array] = {}
        loads: dict[StoredTensor, tuple[Array, Array]] = {}
        rings: dict[StoredTensor, int] = {}
        overlapped: set[StoredTensor] = set()
        for end, task in enumerate(self.tasks[start : start + _MAX_TASKS], start + 1):
            done = np.minimum(-(-rounds * task.steps // bands), task.steps)
            allowed = [
                np.searchsorted(read, written[x], "right") - 1
                for x, (_, read) in zip(task.inputs, task.windows)
                if x in written
            ]
            if allowed:
                most = rounds * ceil_div(task.steps, bands)
                done = np.minimum.accumulate(np.minimum(np.min(allowed, 0), most) - most) + most
            if done[-1] < task.steps:
                return
            progress[task] = done
            commands[task] = int(np.count_nonzero(np.diff(done)))
            written |= {y: done * (y.pixels // task.steps) for y in task.outputs}
            for x, (first, read) in zip(task.inputs, task.windows):
                needed[x] = np.minimum(first[done], needed.get(x, x.pixels))
                if x not in written:
                    ends = np.maximum(read[done], loads[x][1] if x in loads else 0)
                    loads[x] = needed[x], ends
            if isinstance(task, Transfer):
                overlapped.update(task.inputs, task.outputs)
            for x in *task.inputs, *task.outputs:
                ends = written[x] if x in written else loads[x][1]
                kept = np.minimum(needed.get(x, ends), ends) if x in written else needed[x]
                # What another queue fills or empties gets room for one more round.
                ahead = 1 + (x in overlapped or x in loads or self.dies[x] >= end)
                later = ends[np.minimum(rounds + ahead, rounds[-1])]
                rings[x] = int(np.clip((later - kept).max(), 1, x.pixels))
            yield Segment(start, end, dict(progress), dict(rings), dict(loads), dict(commands))

    @cached_property
    def candidates(self) -> list[list[Segment]]:
        """By their first task."""
        return [
            [segment for bands in self._band_counts for segment in self._grown(start, bands)]
            for start in range(len(self.tasks))
        ]

    def crosses(self, x: StoredTensor, segment: Segment) -> bool:
        return self.born[x] < segment.start or self.dies[x] >= segment.end

    def hungriest(self, engine: SharedEngine) -> tuple[Task, int]:
        """The task that needs the largest scratchpad, and the words that it needs."""

        def least(start: int) -> int:
            alone = (x for x in self.candidates[start] if x.end == start + 1)
            return min(sum(n * engine.pitch(x) for x, n in s.rings.items()) for s in alone)

        start = max(range(len(self.tasks)), key=least)
        return self.tasks[start], least(start)
