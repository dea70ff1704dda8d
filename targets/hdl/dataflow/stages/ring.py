"""The control of a ring buffer: it is written in order, and read along a walk."""

from collections.abc import Sequence

import numpy as np
from amaranth import hdl

from hwexport.targets.hdl.dataflow.addressing import AddressGenerator, Border, TrackStrides
from hwexport.targets.hdl.dataflow.stage import StreamType, count_loops
from hwexport.targets.hdl.devices.cost import Memory, ResourceEstimate
from hwexport.targets.hdl.rtl.datapath import Datapath
from hwexport.targets.hdl.rtl.logic import (
    MOST_RUNS,
    Logic,
    Wire,
    add_with_carry,
    at_least,
    fit,
    span,
)

BUFFER = "buffer"


def _wraps_freely(depth: int) -> bool:
    return not depth & (depth - 1)


def count_walk(dp: Datapath, walk: AddressGenerator, link: StreamType) -> None:
    """Bill for the part of a `Ring` that does not depend on its depth."""
    tracks = [(track, link.beats) for track in (walk.read, walk.need, walk.keep)]
    tracks += [(border.position, 0) for border in walk.borders]
    every = [track.strides(walk.lengths, period) for track, period in tracks]
    for strides in every:
        bits = min(int(np.ptp(strides.distinct)).bit_length(), len(strides.distinct) * 3 // 2)
        dp.bill.add(gate=bits, ff=bits)
        for table in strides.loops.values():
            runs = int(np.count_nonzero(np.diff(table)))
            size = len(table) / 2**dp.fabric.family.lut_inputs
            dp.bill.add(gate=min(runs, MOST_RUNS), rom=bits * size * (runs >= MOST_RUNS))
    if any(len(strides.distinct) > 1 for strides in every):
        count_loops(dp, *walk.lengths)
    for border in walk.borders:
        bits = border.length.bit_length() + 1
        dp.bill.add(adder=bits, gate=2 * len(set(border.offsets)), ff=bits)


def ring_bill(walk: AddressGenerator, link: StreamType, depth: int) -> ResourceEstimate:
    """The buffer, and the logic that grows with it."""
    bits = (depth - 1).bit_length()
    ports = len(walk.ports)
    wraps = not _wraps_freely(depth)
    bill = ResourceEstimate(
        memories=[Memory(BUFFER, depth, link.width, writable=True, copies=ports)]
    )
    bill.add(cursor=2 * (bits + 2), counter=bits, ff=(4 + ports + wraps) * bits + 4)
    bill.add(adder=ports * bits * (1 + wraps), mux=ports * bits * wraps, gate=3 * wraps)
    return bill


class Ring:
    """The loops run a step ahead, and leave in registers how far each count has to move.

    A step is taken when `valid` and `ready` are high. Its `words` come a cycle later.
    """

    def __init__(
        self, logic: Logic, walk: AddressGenerator, link: StreamType, depth: int, ready: Wire
    ) -> None:
        self._logic = logic
        self._walk = walk
        self._beats = link.beats
        self._depth = depth
        (i,) = logic.i
        primed = hdl.Signal(name="primed")
        self.valid = hdl.Signal(name="valid")
        self._push = logic.wire(i.valid & i.ready, name="push")
        self._taken = logic.wire(self.valid & ready, name="taken")
        self._advance = logic.wire(self._taken | ~primed, name="advance")
        self._counts = logic.loops(self._advance, *walk.lengths)

        ahead, room = self._credits()
        logic.m.d.sync += primed.eq(1)
        logic.m.d.comb += [self.valid.eq(primed & ~ahead[-1]), i.ready.eq(~room[-1])]
        write = self._push, self._tail(), i.payload
        self.words = [logic.ram(BUFFER, depth, write, head, ready) for head in self._heads()]
        self.insides = [
            logic.held(hdl.Cat(tests).all(), self._advance, "inside")
            for tests in zip(*map(self._inside, walk.borders))
        ]
        """With borders: for each port, whether the step reads the image and not its padding."""

    def _stride(self, strides: TrackStrides) -> Wire:
        shape = span(strides.distinct[0], strides.distinct[-1])
        value = hdl.C(strides.onward, shape)
        if len(strides.distinct) > 1:
            for place, table in sorted(strides.loops.items()):
                own = self._logic.entry(table, self._counts[place].value)
                value = hdl.Mux(self._counts[place].last, value, fit(own, shape))
        return value

    def _pending(self, strides: TrackStrides) -> Wire:
        return self._logic.held(self._stride(strides), self._advance, "stride")

    def _credits(self) -> tuple[Wire, Wire]:
        """The beats that have come beyond the one needed, and the room beyond the next to come.

        Each is negative while its side has to wait, so both handshakes start from a register.
        """
        walk = self._walk
        taken = self._taken
        push = self._push
        needs, keeps = (t.strides(walk.lengths, self._beats) for t in (walk.need, walk.keep))
        longest = max(int(np.abs(strides.distinct).max()) for strides in (needs, keeps))
        kept = walk.kept(self._beats)[1]
        retreat = int((np.maximum.accumulate(kept) - kept).max())
        limit = self._depth + walk.reach + longest + retreat + abs(walk.need.start)
        ahead = hdl.Signal(span(-limit, limit), init=-walk.need.start - 1, name="ahead")
        room = hdl.Signal(span(-limit, limit), init=walk.keep.start + self._depth - 1, name="room")
        needed = hdl.Mux(taken, self._pending(needs.map(lambda n: -n)), 0)
        freed = hdl.Mux(taken, self._pending(keeps.map(lambda n: n - 1)), -1)
        self._logic.m.d.sync += ahead.eq(add_with_carry(ahead, needed, push))
        self._logic.m.d.sync += room.eq(add_with_carry(room, freed, ~push))
        return ahead, room

    def _tail(self) -> Wire:
        if not _wraps_freely(self._depth):
            return self._logic.loops(self._push, self._depth)[0].value
        tail = hdl.Signal(range(self._depth), name="tail")
        self._logic.load(tail, tail + 1, self._push)
        return tail

    def _heads(self) -> Sequence[Wire]:
        walk = self._walk
        depth = self._depth
        heads = []
        strides = walk.read.strides(walk.lengths, self._beats).map(lambda n: n % depth)
        forward = self._pending(strides)
        back = None if _wraps_freely(depth) else self._pending(strides.map(lambda n: n - depth))
        for offset in walk.ports:
            head = hdl.Signal(range(depth), init=(walk.read.start + offset) % depth, name="head")
            onward = head + forward
            if back is not None:
                wrapped = self._logic.wire(head + back, span(-depth, depth))
                onward = hdl.Mux(wrapped[-1], onward, wrapped)
            self._logic.load(head, onward, self._taken)
            heads.append(head)
        return heads

    def _inside(self, border: Border) -> list[Wire]:
        track = border.position
        at = hdl.Signal(span(*track.extent), init=track.start, name="position")
        stride = self._stride(track.strides(self._walk.lengths, 0))
        self._logic.load(at, at + stride, self._advance)
        tests = {n: at_least(at, -n) & ~at_least(at, border.length - n) for n in border.offsets}
        return [tests[n] for n in border.offsets]
