"""Cuts the tasks into segments that run band by band, and places each tensor (layer fusion).

A segment runs in rounds. In each, every task does a band of its steps, so a tensor inside the
segment needs only a ring buffer. A tensor that outlives its segment stays in the scratchpad if it
is small, and is otherwise spilled to external memory. Dynamic programming finds the cuts.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from hwexport.ir.factors import ceil_div
from hwexport.ir.graph import Array
from hwexport.targets.hdl.dram.engine import Engine
from hwexport.targets.hdl.dram.layers import Layer
from hwexport.targets.hdl.dram.tasks import Task, Tensor, Transfer

_MAX_TASKS = 14
_MAX_BANDS = 1024
_COMMAND_CYCLES = 60
"""The price of a command: the engine's pipeline drains, and the program grows."""


@dataclass(frozen=True, eq=False)
class Segment:
    start: int
    end: int
    progress: Mapping[Task, Array]
    """The steps that each task has done after each round. The first entry is zero."""
    rings: Mapping[Tensor, int]
    """The pixels of each tensor that must be at hand, unless it is resident."""
    loads: Mapping[Tensor, tuple[Array, Array]]
    """For the tensors of earlier segments: each round's first needed pixel, and its end."""
    commands: Mapping[Task, int]


@dataclass(frozen=True)
class Ring:
    """A tensor's place in the scratchpad. Pixel n lies where pixel n + `pixels` will."""

    base: int
    pixels: int
    pitch: int

    @property
    def size(self) -> int:
        return self.pixels * self.pitch

    @property
    def end(self) -> int:
        return self.base + self.size

    def address(self, pixel: int) -> int:
        return self.base + pixel % self.pixels * self.pitch

    def spans(self, start: int, end: int) -> list[range]:
        """The addresses of a range of pixels, which may wrap."""
        first = self.address(start)
        last = first + min(end - start, self.pixels) * self.pitch
        spans = range(first, min(last, self.end)), range(self.base, last - self.size)
        return [span for span in spans if span]


@dataclass(frozen=True)
class Layout:
    segments: list[Segment]
    rings: list[dict[Tensor, Ring]]
    """For each segment."""
    spilled: list[Tensor]
    words: int
    """The depth of the scratchpad."""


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
        written: dict[Tensor, Array] = {}
        needed: dict[Tensor, Array] = {}
        loads: dict[Tensor, tuple[Array, Array]] = {}
        rings: dict[Tensor, int] = {}
        overlapped: set[Tensor] = set()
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

    def crosses(self, x: Tensor, segment: Segment) -> bool:
        return self.born[x] < segment.start or self.dies[x] >= segment.end

    def hungriest(self, engine: Engine) -> tuple[Task, int]:
        """The task that needs the largest scratchpad, and the words that it needs."""

        def least(start: int) -> int:
            alone = (x for x in self.candidates[start] if x.end == start + 1)
            return min(sum(n * engine.pitch(x) for x, n in s.rings.items()) for s in alone)

        start = max(range(len(self.tasks)), key=least)
        return self.tasks[start], least(start)


@dataclass(frozen=True)
class Placer:
    """Finds layouts for one engine. `word_cycles` is the time of a word of external memory."""

    segmenter: Segmenter
    engine: Engine
    weight_rows: int
    word_cycles: float

    @cached_property
    def _pitches(self) -> dict[Tensor, int]:
        return {x: self.engine.pitch(x) for x in self.segmenter.born}

    def keeps_weights(self, segment: Segment) -> bool:
        """Whether all its weights fit the buffer at once. If not, each band loads them again."""
        own = (self.engine.mappings[x] for x in segment.progress if isinstance(x, Layer))
        return sum(x.groups * x.group_rows for x in own) <= self.weight_rows

    @cached_property
    def _prices(self) -> dict[Segment, float]:
        """Roughly the cycles that each segment loses, apart from its spills."""
        mappings = self.engine.mappings
        loads = {x: m.groups * m.group_words * self.word_cycles for x, m in mappings.items()}
        prices = {}
        for segment in (x for own in self.segmenter.candidates for x in own):
            price = float(_COMMAND_CYCLES * sum(segment.commands.values()))
            if not self.keeps_weights(segment):
                for task, count in segment.commands.items():
                    if isinstance(task, Layer):
                        hidden = max(mappings[task].cycles, loads[task])
                        price += max(count * loads[task] - hidden, 0)
                        price += (count - 1) * loads[task] / 4
            prices[segment] = price
        return prices

    def _cuts(self, words: int, resident: Mapping[Tensor, int]) -> list[Segment] | None:
        segmenter = self.segmenter
        count = len(segmenter.tasks)
        best: dict[int, tuple[float, list[Segment]]] = {0: (0, [])}
        for start in (n for n in range(count) if n in best):
            so_far, before = best[start]
            live = {x for x in resident if segmenter.born[x] < start <= segmenter.dies[x]}
            held = sum(resident[x] for x in live)
            for segment in segmenter.candidates[start]:
                used = held
                price = so_far + self._prices[segment]
                for x, pixels in segment.rings.items():
                    crosses = segmenter.crosses(x, segment)
                    if crosses and x in resident:
                        used += resident[x] * (x not in live)
                    else:
                        used += pixels * self._pitches[x]
                        price += crosses * x.pixels * self._pitches[x] * self.word_cycles / 2
                if used <= words and price < best.get(segment.end, (np.inf,))[0]:
                    best[segment.end] = price, [*before, segment]
        return best[count][1] if count in best else None

    def _allocated(self, segments: list[Segment], resident: Mapping[Tensor, int]) -> Layout:
        """First fit, the largest buffer first."""
        lives: dict[tuple[Tensor, int], list[int]] = {}
        sizes = {}
        spilled = {}
        for index, segment in enumerate(segments):
            for x, pixels in segment.rings.items():
                crosses = self.segmenter.crosses(x, segment)
                stays = crosses and x in resident
                key = x, -1 if stays else index
                lives.setdefault(key, []).append(index)
                sizes[key] = x.pixels if stays else pixels
                if crosses and not stays:
                    spilled[x] = None
        rings: list[dict[Tensor, Ring]] = [{} for _ in segments]
        for key in sorted(sizes, key=lambda key: -sizes[key] * self._pitches[key[0]]):
            x = key[0]
            during = rings[lives[key][0] : lives[key][-1] + 1]
            base = 0
            for other in sorted((r for own in during for r in own.values()), key=lambda r: r.base):
                if other.base < base + sizes[key] * self._pitches[x]:
                    base = max(base, other.end)
            for own in during:
                own[x] = Ring(base, sizes[key], self._pitches[x])
        words = max(ring.end for own in rings for ring in own.values())
        return Layout(segments, rings, list(spilled), words)

    def layouts(self, words: int) -> Iterator[Layout]:
        """Layouts for a scratchpad of at most `words`, with ever fewer resident tensors."""
        sizes = {x: x.pixels * pitch for x, pitch in self._pitches.items()}
        tried = set()
        for most in words * 2 // 3, words // 3, words // 8, 0:
            resident = {x: size for x, size in sizes.items() if size <= most}
            if len(resident) in tried:
                continue
            tried.add(len(resident))
            for share in 1, 0.85, 0.7, 0.5:  # the rest allows for fragmentation
                if not (segments := self._cuts(int(words * share), resident)):
                    break
                if (layout := self._allocated(segments, resident)).words <= words:
                    yield layout
                    if not layout.spilled:
                        return
                    break
