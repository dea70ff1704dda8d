"""Turns a layout into commands for three queues, which run at once and wait for each other.

The commands are first listed in an order that is right if they run one by one. Transfers are then
hoisted as far as their hazards allow, which is the prefetching. Last, each command is told how many
commands of the other queues must have finished before it starts.
"""

import heapq
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from itertools import accumulate, pairwise
from operator import itemgetter

import numpy as np

from hwexport.targets.hdl.dram.bands import Segment
from hwexport.targets.hdl.dram.engine import LayerMapping
from hwexport.targets.hdl.dram.layers import Layer
from hwexport.targets.hdl.dram.placement import BandLayout, Overlap, Placer, RingPlace
from hwexport.targets.hdl.dram.tasks import FunctionTask, StoredTensor, Task, Transfer

_CHUNKS = 4
"""A layer's weights stream through the buffer in pieces of up to this part of it."""


class Queue(IntEnum):
    COMPUTE = 0
    DMA = 1
    PORTS = 2


class Move(IntEnum):
    """What a command of the DMA queue does."""

    WEIGHTS = 0
    LOAD = 1
    STORE = 2


@dataclass(eq=False)
class Command:
    queue: Queue
    task: Task
    steps: int
    fields: dict[str, int]
    reads: list[range]
    writes: list[range]
    """Places in one space for all hazards: scratchpad, weight buffer, then a place for each
    thing whose commands must stay in order."""
    work: int = 0
    """The engine's steps."""
    waits: list[int] = field(default_factory=list)
    """For each queue, how many of its commands must have finished."""


class CommandList:
    def __init__(self, placer: Placer, layout: BandLayout) -> None:
        self.engine = engine = placer.engine
        self.layout = layout
        self.weight_rows = placer.weight_rows
        self.tasks = tasks = placer.segmenter.tasks
        self.units: dict[Task, int] = {
            task: number
            for kind in (Layer, FunctionTask, Transfer)
            for number, task in enumerate(x for x in tasks if isinstance(x, kind))
        }
        """Each task's number among those of its kind."""
        self.rings = {
            task: rings for x, rings in zip(layout.segments, layout.rings) for task in x.progress
        }
        sizes = [x.groups * x.group_words for x in engine.mappings.values()]
        sizes += [x.pixels * engine.pitch(x) for x in layout.spilled]
        self.memory_words = sum(sizes)
        owners: list[Task | StoredTensor] = [*engine.mappings, *layout.spilled]
        self._offsets = dict(zip(owners, accumulate(sizes, initial=0)))
        self._places: dict[object, int] = {}
        self._placer = placer
        self._window = range(self.weight_rows)
        """The rows of the weight buffer that are being filled."""
        self._next_row = 0
        if layout.overlap:
            listed = self._overlapped(layout.overlap)
        else:
            listed = self._listed(layout.segments, self._window)
        self._space = layout.words + self.weight_rows + len(self._places)
        self.commands = self._hoisted(listed)
        self._add_waits()

    def queue(self, queue: Queue) -> list[Command]:
        return [command for command in self.commands if command.queue == queue]

    def traffic(self, *moves: Move) -> int:
        """In bytes for a sample."""
        own = (x.fields for x in self.queue(Queue.DMA) if x.fields["move"] in moves)
        return sum(fields["count0"] for fields in own) * self.engine.word_bits // 8

    def _order(self, owner: object) -> range:
        at = self._places.setdefault(owner, len(self._places))
        at += self.layout.words + self.weight_rows
        return range(at, at + 1)

    def _rows(self, first: int, count: int) -> list[range]:
        return RingPlace(self.layout.words, self.weight_rows, 1).spans(first, first + count)

    def _listed(self, segments: Iterable[Segment], window: range) -> list[Command]:
        self._window = window
        return [command for segment in segments for command in self._segment(segment)]

    def _overlapped(self, overlap: Overlap) -> list[Command]:
        """The head's commands are spread over the times at which the tail would wait."""
        rest = self.layout.segments[1:]
        rows = range(self.weight_rows)
        split = len(rows) - self._placer.rows_of(overlap.head)
        middle = self._listed((x for x in rest if x.start < overlap.tail), rows)
        tail = self._listed((x for x in rest if x.start >= overlap.tail), rows[:split])
        head = self._listed([overlap.head], rows[split:])
        for command in *middle, *tail:
            command.fields["behind"] = 1
        word = self._placer.word_cycles
        lags = (x.fields["count0"] * word if x.queue == Queue.DMA else -x.work for x in tail)
        prefetched = split * self.engine.columns * word / 2
        waits = list(accumulate(accumulate(lags, initial=-prefetched), max, initial=1.0))[1:]
        works = list(accumulate((x.work for x in head), initial=1.0))
        timed = (
            [(time / times[-1], command) for time, command in zip(times, commands)]
            for times, commands in ((waits, tail), (works, head))
        )
        return middle + [command for _, command in heapq.merge(*timed, key=itemgetter(0))]

    def _make_room(self, rows: int) -> None:
        """Addresses wrap only around the whole buffer. In a part of it, the rest is skipped."""
        window = self._window
        fits = window.start <= self._next_row <= window.stop - rows
        if len(window) < self.weight_rows and not fits:
            self._next_row = window.start

    def _segment(self, segment: Segment) -> Iterator[Command]:
        rows = self._placer.rows_of(segment)
        keeps_weights = rows <= len(self._window) and max(segment.commands.values()) > 1
        if keeps_weights:
            self._make_room(rows)
        spilled = set(self.layout.spilled)
        kept: dict[Layer, int] = {}
        for at in range(len(next(iter(segment.progress.values()))) - 1):
            loaded = set()
            for task, done in segment.progress.items():
                for x in task.inputs:
                    if x in spilled and x in segment.loads and x not in loaded:
                        loaded.add(x)
                        needed, ends = segment.loads[x]
                        start = int(max(needed[at], ends[at]))
                        yield from self._spill(Move.LOAD, task, x, start, int(ends[at + 1]))
                steps = range(done[at], done[at + 1])
                if not steps:
                    continue
                if isinstance(task, Layer):
                    yield from self._layer(task, steps, kept if keeps_weights else None)
                else:
                    yield from self._streams(task, steps)
                for y in (y for y in task.outputs if y in spilled):
                    each = y.pixels // task.steps
                    yield from self._spill(
                        Move.STORE, task, y, steps.start * each, steps.stop * each
                    )

    def _spill(
        self, move: Move, task: Task, x: StoredTensor, start: int, end: int
    ) -> Iterator[Command]:
        ring = self.rings[task][x]
        offset = self._offsets[x] + start * ring.pitch
        for span in ring.spans(start, end):
            fields = {"move": move, "offset": offset, "address0": span.start, "count0": len(span)}
            order = self._order(x)
            reads, writes = ([], [span, order]) if move == Move.LOAD else ([span], [order])
            yield Command(Queue.DMA, task, 0, fields, reads, writes)
            offset += len(span)

    def _pixels(self, task: Task, steps: range) -> list[tuple[RingPlace, int, int]]:
        """The ring and the range of pixels of each input, and then of each output."""
        rings = self.rings[task]
        found = []
        for x, (needed, read) in zip(task.inputs, task.windows):
            found.append((rings[x], int(needed[steps.start]), int(read[steps.stop])))
        if isinstance(task, FunctionTask) and task.picks is not None:
            starts, ends = task.reads(0)
            found = [(found[0][0], int(starts[steps[0]]), int(ends[steps[-1]]))]
        for y in task.outputs:
            each = y.pixels // task.steps
            found.append((rings[y], steps.start * each, steps.stop * each))
        return found

    def _command(self, queue: Queue, task: Task, steps: range, fields: dict[str, int]) -> Command:
        spans = [ring.spans(start, end) for ring, start, end in self._pixels(task, steps)]
        reads = [span for own in spans[: len(task.inputs)] for span in own]
        writes = [span for own in spans[len(task.inputs) :] for span in own]
        return Command(queue, task, len(steps), fields, reads, [*writes, self._order(task)])

    def _streams(self, task: Task, steps: range) -> Iterator[Command]:
        """A function's or a port's command starts a channel for each of its tensors."""
        cuts = []
        if isinstance(task, FunctionTask) and task.picks is not None:
            jumps = np.flatnonzero(np.diff(task.picks[steps.start : steps.stop]) != 1)
            cuts = (jumps + steps.start + 1).tolist()
        for first, last in pairwise([steps.start, *cuts, steps.stop]):
            fields = {"function": int(isinstance(task, FunctionTask)), "unit": self.units[task]}
            for slot, (ring, start, end) in enumerate(self._pixels(task, range(first, last))):
                fields[f"address{slot}"] = ring.address(start)
                fields[f"count{slot}"] = (end - start) * ring.pitch
            queue = Queue.COMPUTE if isinstance(task, FunctionTask) else Queue.PORTS
            yield self._command(queue, task, range(first, last), fields)

    def _weights(self, mapping: LayerMapping, groups: range) -> Command:
        rows = len(groups) * mapping.group_rows
        self._make_room(rows)
        row = self._next_row
        self._next_row = (row + rows) % self.weight_rows
        fields = {
            "move": Move.WEIGHTS,
            "offset": self._offsets[mapping.layer] + groups.start * mapping.group_words,
            "address0": row,
            "count0": len(groups) * mapping.group_words,
            "last_row": mapping.group_rows - 1,
            "last_column": mapping.weight_columns - 1,
        }
        writes = [*self._rows(row, rows), self._order(Move.WEIGHTS)]
        return Command(Queue.DMA, mapping.layer, 0, fields, [], writes)

    def _layer(
        self, layer: Layer, steps: range, kept: dict[Layer, int] | None
    ) -> Iterator[Command]:
        """`kept` has the first row of each layer whose weights stay for the whole segment."""
        mapping = self.engine.mappings[layer]
        size = max(len(self._window) // _CHUNKS // mapping.group_rows, 1)
        lines = layer.steps // layer.sweep.geometry.images
        images = range(steps.start - steps.start % lines + lines, steps.stop, lines)
        chunks = [range(mapping.groups)[n : n + size] for n in range(0, mapping.groups, size)]
        if kept is not None and layer in kept:
            chunks = [range(mapping.groups)]
        for groups in chunks:
            if kept is not None and layer in kept and not groups.start:
                row = kept[layer]
            else:
                yield (load := self._weights(mapping, groups))
                row = load.fields["address0"]
                if kept is not None:
                    kept.setdefault(layer, row)
            for first, last in pairwise([steps.start, *images, steps.stop]):
                fields = self._sweep(layer, range(first, last), groups) | {"row": row}
                command = self._command(Queue.COMPUTE, layer, range(first, last), fields)
                command.reads += self._rows(row, len(groups) * mapping.group_rows)
                command.work = len(groups) * (last - first) * mapping.step_cycles
                yield command

    def _sweep(self, layer: Layer, steps: range, groups: range) -> dict[str, int]:
        engine = self.engine
        g = layer.sweep.geometry
        (ring, first, _), *others = self._pixels(layer, steps)
        image, line = divmod(steps.start * layer.step_lines, g.out_height)
        top = line * g.y.stride - g.y.before
        corner = (image * g.height + top) * g.width - g.x.before
        word, part = divmod(groups.start, engine.slices)
        address = ring.address(first) + (corner - first) * ring.pitch
        fields = {
            "unit": self.units[layer],
            "address0": address + word * (layer.sweep.kind != "dense"),
            "count0": len(steps) * layer.step_lines // engine.mappings[layer].lines - 1,
            "count1": len(groups) - 1,
            "top": top,
            "slice": part,
        }
        tensors = *layer.outputs, *layer.inputs[1:]
        for slot, (x, (ring, start, _)) in enumerate(zip(tensors, reversed(others)), 1):
            fields[f"address{slot}"] = ring.address(start) + word * x.planes(engine.bits)
        return fields

    def _hoisted(self, commands: Sequence[Command]) -> list[Command]:
        """A transfer moves up to just after the last computation that it has to wait for."""
        written = np.full(self._space, -1)
        touched = np.full(self._space, -1)
        keys = {}
        for key, command in enumerate(commands):
            if command.queue != Queue.COMPUTE:
                hazards = [written[x.start : x.stop] for x in command.reads]
                hazards += [touched[x.start : x.stop] for x in command.writes]
                key = max(int(x.max()) for x in hazards)
            keys[command] = key
            for x in command.writes:
                written[x.start : x.stop] = key
            for x in *command.reads, *command.writes:
                np.maximum(touched[x.start : x.stop], key, out=touched[x.start : x.stop])
        return sorted(commands, key=keys.__getitem__)

    def _add_waits(self) -> None:
        written = np.zeros((len(Queue), self._space), np.int32)
        touched = np.zeros_like(written)
        counts = [0] * len(Queue)
        for command in self.commands:
            hazards = [written[:, x.start : x.stop].max(1) for x in command.reads]
            hazards += [touched[:, x.start : x.stop].max(1) for x in command.writes]
            command.waits = np.max(hazards, 0).tolist()
            counts[command.queue] += 1
            for x in command.writes:
                written[command.queue, x.start : x.stop] = counts[command.queue]
            for x in *command.reads, *command.writes:
                touched[command.queue, x.start : x.stop] = counts[command.queue]

    def layer_table(self) -> list[dict[str, int]]:
        """What the engine needs to know of each layer, whichever band it runs."""
        rows = []
        for layer, mapping in self.engine.mappings.items():
            row = mapping.settings()
            for slot, x in enumerate([layer.inputs[0], *layer.outputs, *layer.inputs[1:]]):
                ring = self.rings[layer][x]
                row |= {f"end{slot}": ring.end, f"size{slot}": ring.size}
            rows.append(row)
        return rows
