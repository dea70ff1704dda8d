"""The ring buffer behind windows, reorderings and FIFOs, and the nest of loops that reads it."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from amaranth import hdl

from hwexport.ir.graph import Array
from hwexport.targets.hdl.arithmetic import choose
from hwexport.targets.hdl.cost import Bill, Memory
from hwexport.targets.hdl.datapath import Datapath, Num
from hwexport.targets.hdl.logic import (
    MOST_RUNS,
    Count,
    Logic,
    Wire,
    add_with_carry,
    at_least,
    fit,
    span,
)
from hwexport.targets.hdl.stage import Stage, count_loops

BUFFER = "buffer"


def _summed(tables: Sequence[Array]) -> Array:
    return np.ravel(functools.reduce(np.add.outer, tables))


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

    def strides(self, lengths: Sequence[int], period: int) -> list[tuple[int | None, Array]]:
        """How far it moves when each loop goes on, from the innermost to the next sample."""
        strides: list[tuple[int | None, Array]] = []
        back = 0
        for place in (n for n in reversed(range(len(lengths))) if lengths[n] > 1):
            table = self.tables.get(place, np.zeros(2, np.int64))
            strides.append((place, np.diff(table) - back))
            back += int(table[-1] - table[0])
        return [*strides, (None, np.array([period - back]))]


@dataclass(frozen=True)
class Border:
    """The window's position on a padded axis, and how far from it each port reads."""

    position: Track
    offsets: Sequence[int]
    length: int


@dataclass(frozen=True)
class Walk:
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
    fill: int = 0

    @staticmethod
    def of(offsets: Sequence[Array], floors: Sequence[Array]) -> Walk:
        """Each step waits for just the beat that it reads."""
        read, keep = Track(dict(enumerate(offsets))), Track(dict(enumerate(floors)))
        return Walk([len(table) for table in offsets], read, read, keep)

    @property
    def reach(self) -> int:
        """No less than the distance from the beat that is kept to the one that is needed."""
        need, keep = self.need.tables, self.keep.tables
        gaps = (need.get(n, 0) - keep.get(n, 0) for n in need.keys() | keep.keys())
        return 1 + sum(int(np.abs(gap).max()) for gap in gaps)


def _stride(
    logic: Logic, counts: Sequence[Count], strides: Sequence[tuple[int | None, Array]]
) -> Wire:
    tables = np.concatenate([table for _, table in strides])
    shape = span(tables.min(), tables.max())
    value = hdl.C(int(tables[-1]), shape)
    for place, table in reversed(strides[:-1]):
        assert place is not None
        own = logic.entry(table, counts[place].value)
        if not (
            isinstance(own, hdl.Const) and isinstance(value, hdl.Const) and own.value == value.value
        ):
            value = hdl.Mux(counts[place].last, value, fit(own, shape))
    return value


@dataclass(eq=False)
class Buffered(Stage):
    """Its input is written round a buffer of `depth` beats, and read in the order of a walk."""

    walk: Walk | None = field(default=None, kw_only=True)
    """With none there is no buffer, and each step takes a beat of the input."""

    def __post_init__(self) -> None:
        if self.walk and not self.depth:  # a guess, until the timing model knows better
            self.depth = self.walk.reach + min(self.walk.reach, 2 * self.inputs[0].planes) + 8

    @property
    def step_count(self) -> int:
        return math.prod(self.walk.lengths) if self.walk else self.inputs[0].beats

    def uses(self) -> tuple[list[Array], list[Array]]:
        """The `needs` and the `frees` of its steps."""
        beats = np.arange(self.inputs[0].beats)
        if not self.walk:
            return [beats], [beats]
        steps, needs = self.walk.need.first_pass(self.walk.lengths)
        needed = np.searchsorted(np.maximum.accumulate(needs), beats)
        starts, keeps = self._keeps
        freed = np.searchsorted(np.minimum.accumulate(keeps[::-1])[::-1], beats, "right")
        return [np.append(steps, self.step_count)[needed]], [starts[freed] - 1]

    @cached_property
    def _keeps(self) -> tuple[Array, Array]:
        """Over three samples, since padding can keep the tail of the one before."""
        assert self.walk
        steps, keeps = self.walk.keep.values(self.walk.lengths)
        samples = np.arange(3)[:, None]
        return np.ravel(steps + samples * self.step_count), np.ravel(
            keeps + samples * self.inputs[0].beats
        )

    def buffer(self, depth: int) -> Memory:
        assert self.walk
        return Memory(BUFFER, depth, self.inputs[0].width, True, len(self.walk.ports))

    def buffer_bill(self, depth: int) -> Bill:
        """The buffer, and the logic that grows with it."""
        assert self.walk
        bill, bits, ports = (
            Bill(memories=[self.buffer(depth)]),
            (depth - 1).bit_length(),
            len(self.walk.ports),
        )
        wraps = bool(depth & (depth - 1))
        bill.add(cursor=2 * (bits + 2), counter=bits, ff=(4 + ports + wraps) * bits + 4)
        bill.add(adder=ports * bits * (1 + wraps), mux=ports * bits * wraps, gate=3 * wraps)
        return bill

    @property
    def bill(self) -> Bill:
        own = self.sketch.bill
        if not self.walk:
            return own
        more = self.buffer_bill(self.depth)
        return Bill(own.amounts + more.amounts, own.memories + more.memories)

    def read(self, dp: Datapath) -> tuple[Wire, list[list[Num]]]:
        """A `valid` for level 0 of `dp`, and the lanes that each port reads."""
        (x,), walk, logic = self.inputs, self.walk, dp.logic
        if walk is None:
            if logic:
                logic.m.d.comb += logic.i[0].ready.eq(dp.moves[0])
            return logic and logic.i[0].valid, self.operands(dp)
        self._count_walk(dp, walk)
        valid, words, insides = None, [None] * len(walk.ports), [None] * len(walk.ports)
        if logic:
            valid, words, insides = self._build_walk(logic, walk, dp.moves[0])

        def port(index: int) -> list[Num]:
            lanes = dp.lanes(words[index], x.lanes, x.bounds, level=1)
            if not walk.borders:
                return lanes
            inside, fill = dp.number(0, 1, insides[index]), dp.constant(walk.fill)
            return [choose(dp, inside, lane, fill) for lane in lanes]

        return valid, dp.each(range(len(words)), port)

    def _count_walk(self, dp: Datapath, walk: Walk) -> None:
        beats, varies = self.inputs[0].beats, False
        tracks = [(track, beats) for track in (walk.read, walk.need, walk.keep)]
        for track, period in [*tracks, *((border.position, 0) for border in walk.borders)]:
            tables = [table for _, table in track.strides(walk.lengths, period)]
            kinds = np.unique(np.concatenate(tables))
            bits = min(int(kinds[-1] - kinds[0]).bit_length(), len(kinds) * 3 // 2)
            dp.bill.add(gate=bits, ff=bits)
            varies |= len(kinds) > 1
            for table in tables:
                runs = int(np.count_nonzero(np.diff(table)))
                size = len(table) / 2**dp.fabric.family.lut_inputs
                dp.bill.add(gate=min(runs, MOST_RUNS), rom=bits * size * (runs >= MOST_RUNS))
        count_loops(dp, *(walk.lengths if varies else ()))
        for border in walk.borders:
            bits = border.length.bit_length() + 1
            dp.bill.add(adder=bits, gate=2 * len(set(border.offsets)), ff=bits)

    def _build_walk(
        self, logic: Logic, walk: Walk, ready: Wire
    ) -> tuple[Wire, list[Wire], list[Wire]]:
        """The loops run a step ahead, and leave in registers how far each count has to move."""
        m, (i,), beats, depth = logic.m, logic.i, self.inputs[0].beats, self.depth
        keeps, moved = (
            self._keeps[1],
            [t.strides(walk.lengths, beats) for t in (walk.need, walk.keep)],
        )
        longest = max(int(np.abs(table).max()) for strides in moved for _, table in strides)
        limit = depth + walk.reach + longest + int((np.maximum.accumulate(keeps) - keeps).max())
        limit += abs(walk.need.start)
        # Each is negative while its side has to wait, so both handshakes come from registers.
        ahead = hdl.Signal(span(-limit, limit), init=-walk.need.start - 1, name="ahead")
        room = hdl.Signal(span(-limit, limit), init=walk.keep.start + depth - 1, name="room")
        primed = hdl.Signal(name="primed")
        valid, push = logic.wire(primed & ~ahead[-1]), logic.wire(i.valid & ~room[-1], name="push")
        taken = logic.wire(valid & ready, name="taken")
        counts = logic.loops(advance := logic.wire(taken | ~primed), *walk.lengths)

        def pending(strides: Sequence[tuple[int | None, Array]]) -> Wire:
            return logic.held(_stride(logic, counts, strides), advance, "stride")

        needed = pending([(place, -table) for place, table in moved[0]])
        freed = pending([(place, table - 1) for place, table in moved[1]])
        m.d.comb += i.ready.eq(~room[-1])
        m.d.sync += [
            primed.eq(1),
            ahead.eq(add_with_carry(ahead, hdl.Mux(taken, needed, 0), push)),
            room.eq(add_with_carry(room, hdl.Mux(taken, freed, -1), ~push)),
        ]

        jumps = walk.read.strides(walk.lengths, beats)
        wraps = bool(depth & (depth - 1))
        short = pending([(place, table % depth) for place, table in jumps])
        back = pending([(place, table % depth - depth) for place, table in jumps]) if wraps else 0
        if wraps:
            tail = logic.loops(push, depth)[0].value
        else:
            tail = hdl.Signal(range(depth), name="tail")
            logic.load(tail, tail + 1, push)
        words = []
        for offset in walk.ports:
            head = hdl.Signal(range(depth), init=(walk.read.start + offset) % depth, name="head")
            round_ = logic.wire(head + back, span(-depth, depth)) if wraps else None
            onward = head + short if round_ is None else hdl.Mux(round_[-1], head + short, round_)
            logic.load(head, onward, taken)
            words.append(logic.ram(BUFFER, depth, (push, tail, i.payload), head, ready))

        insides = [hdl.C(1)] * len(words)
        for border in walk.borders:
            track = border.position
            at = hdl.Signal(span(*track.extent), init=track.start, name="position")
            logic.load(at, at + _stride(logic, counts, track.strides(walk.lengths, 0)), advance)
            tests = {n: at_least(at, -n) & ~at_least(at, border.length - n) for n in border.offsets}
            insides = [inside & tests[n] for inside, n in zip(insides, border.offsets)]
        return valid, words, [logic.held(inside, advance, "inside") for inside in insides]
