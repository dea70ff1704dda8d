"""Chooses the segments by dynamic programming, and gives each tensor its place.

A tensor that outlives its segment stays in the scratchpad if it is small, and is otherwise spilled
to external memory.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from hwexport.targets.hdl.dram.bands import Segment, Segmenter
from hwexport.targets.hdl.dram.engine import SharedEngine
from hwexport.targets.hdl.dram.layers import Layer
from hwexport.targets.hdl.dram.tasks import StoredTensor, Task

_COMMAND_CYCLES = 60
"""The price of a command: the engine's pipeline drains, and the program grows."""


@dataclass(frozen=True)
class RingPlace:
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
class Overlap:
    """The first segment runs one sample ahead, interleaved with the tasks from `tail` on."""

    head: Segment
    tail: int


@dataclass(frozen=True)
class BandLayout:
    segments: list[Segment]
    rings: list[dict[StoredTensor, RingPlace]]
    """For each segment."""
    spilled: list[StoredTensor]
    words: int
    """The depth of the scratchpad."""
    overlap: Overlap | None


@dataclass(frozen=True)
class Placer:
    """Finds layouts for one engine. `word_cycles` is the time of a word of external memory."""

    segmenter: Segmenter
    engine: SharedEngine
    weight_rows: int
    word_cycles: float
    port_cycles: Mapping[Task, float]

    @cached_property
    def _pitches(self) -> dict[StoredTensor, int]:
        return {x: self.engine.pitch(x) for x in self.segmenter.born}

    @cached_property
    def load_cycles(self) -> dict[Layer, float]:
        """The time that each layer's weights take to arrive."""
        mappings = self.engine.mappings
        return {x: own.groups * own.group_words * self.word_cycles for x, own in mappings.items()}

    def rows_of(self, segment: Segment) -> int:
        """Of the weight buffer. If they do not fit at once, each band loads them again."""
        own = (self.engine.mappings[x] for x in segment.progress if isinstance(x, Layer))
        return sum(x.groups * x.group_rows for x in own)

    @cached_property
    def _prices(self) -> dict[Segment, float]:
        """Roughly the cycles that each segment loses, apart from its spills."""
        prices = {}
        for segment in (x for own in self.segmenter.candidates for x in own):
            price = float(_COMMAND_CYCLES * sum(segment.commands.values()))
            reloads = self.rows_of(segment) > self.weight_rows
            for task, count in segment.commands.items():  # only a port's first band is not hidden
                price += self.port_cycles.get(task, 0) / (count if len(segment.commands) > 1 else 1)
                if reloads and isinstance(task, Layer):
                    load = self.load_cycles[task]
                    hidden = max(self.engine.mappings[task].cycles, load)
                    price += max(count * load - hidden, 0) + (count - 1) * load / 4
            prices[segment] = price
        return prices

    def needs(self, segment: Segment, resident: Mapping[StoredTensor, int]) -> tuple[int, float]:
        """A segment's words, without the resident tensors that it finds there, and its price."""
        words = 0
        price = self._prices[segment]
        exposed = (1 + 1 / max(segment.commands.values())) / 2
        for x, pixels in segment.rings.items():
            crosses = self.segmenter.crosses(x, segment)
            if crosses and x in resident:
                words += resident[x] * (x not in segment.loads)
            else:
                words += pixels * self._pitches[x]
                price += crosses * x.pixels * self._pitches[x] * self.word_cycles * exposed
        return words, price

    def _cuts(
        self, words: int, resident: Mapping[StoredTensor, int], overlap: Overlap | None
    ) -> list[Segment] | None:
        segmenter = self.segmenter
        count = len(segmenter.tasks)
        heads = [overlap.head] if overlap else []
        tail = overlap.tail if overlap else count
        reserved = sum(self.needs(head, resident)[0] for head in heads)
        best = {overlap.head.end if overlap else 0: (0.0, heads)}
        for start in (n for n in range(count) if n in best):
            so_far, before = best[start]
            live = (x for x in resident if segmenter.born[x] < start <= segmenter.dies[x])
            room = words - sum(resident[x] for x in live) - reserved * (start >= tail)
            for segment in (x for x in segmenter.candidates[start] if not start < tail < x.end):
                used, price = self.needs(segment, resident)
                if used <= room and so_far + price < best.get(segment.end, (np.inf,))[0]:
                    best[segment.end] = so_far + price, [*before, segment]
        return best[count][1] if count in best else None

    def _allocated(
        self, segments: list[Segment], resident: Mapping[StoredTensor, int], overlap: Overlap | None
    ) -> BandLayout:
        """First fit, the largest buffer first."""
        times = [[n] for n in range(len(segments))]
        if overlap:
            times[0] = [n for n, x in enumerate(segments) if x.start >= overlap.tail]
        users: dict[tuple[StoredTensor, int], list[int]] = {}
        sizes = {}
        spilled: dict[StoredTensor, None] = {}
        for index, segment in enumerate(segments):
            for x, pixels in segment.rings.items():
                crosses = self.segmenter.crosses(x, segment)
                stays = crosses and x in resident
                key = x, -1 if stays else index
                users.setdefault(key, []).append(index)
                sizes[key] = x.pixels if stays else pixels
                if crosses and not stays:
                    spilled[x] = None
        rings: list[dict[StoredTensor, RingPlace]] = [{} for _ in segments]
        taken: list[list[RingPlace]] = [[] for _ in segments]
        for key in sorted(sizes, key=lambda key: -sizes[key] * self._pitches[key[0]]):
            x = key[0]
            during = [taken[n] for own in times[users[key][0] : users[key][-1] + 1] for n in own]
            base = 0
            for other in sorted((ring for own in during for ring in own), key=lambda r: r.base):
                if other.base < base + sizes[key] * self._pitches[x]:
                    base = max(base, other.end)
            ring = RingPlace(base, sizes[key], self._pitches[x])
            for own in during:
                own.append(ring)
            for index in users[key]:
                rings[index][x] = ring
        words = max(ring.end for own in taken for ring in own)
        return BandLayout(segments, rings, list(spilled), words, overlap)

    def residents(self, words: int) -> Iterator[dict[StoredTensor, int]]:
        """Ever smaller sets of the tensors that are never spilled, with their words."""
        sizes = {x: x.pixels * pitch for x, pitch in self._pitches.items()}
        shares = words * 2 // 3, words // 3, words // 8, 0
        largest = (max((n for n in sizes.values() if n <= most), default=0) for most in shares)
        for most in dict.fromkeys(largest):
            yield {x: size for x, size in sizes.items() if size <= most}

    def layout(
        self, words: int, resident: Mapping[StoredTensor, int], overlap: Overlap | None = None
    ) -> BandLayout | None:
        """A layout for a scratchpad of at most `words`, if there is one."""
        for share in 1, 0.85, 0.7, 0.5:  # the rest allows for fragmentation
            if not (segments := self._cuts(int(words * share), resident, overlap)):
                break
            if (layout := self._allocated(segments, resident, overlap)).words <= words:
                return layout
        return None

    def layouts(self, words: int) -> Iterator[BandLayout]:
        for resident in self.residents(words):
            if layout := self.layout(words, resident):
                yield layout
                if not layout.spilled:
                    return
