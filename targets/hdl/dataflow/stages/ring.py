"""The control of a ring buffer that is written in order and read by an address generator."""

from collections.abc import Sequence

import numpy as np
from amaranth import hdl

from hwexport.targets.hdl.dataflow.addressing import AddressGenerator, Border, InductionStrides
from hwexport.targets.hdl.dataflow.stage import StreamType, estimate_counters
from hwexport.targets.hdl.devices.cost import Memory, ResourceEstimate
from hwexport.targets.hdl.rtl.datapath import Datapath
from hwexport.targets.hdl.rtl.logic import (
    MAX_RUNS,
    Logic,
    Wire,
    add_with_carry,
    at_least,
    fit,
    span,
)

BUFFER = "buffer"


def _wraps_freely(depth: int) -> bool:
    """Whether `depth` is a power of two, so that pointers wrap by overflowing."""
    return not depth & (depth - 1)


def estimate_addressing(dp: Datapath, addresses: AddressGenerator, stream: StreamType) -> None:
    """Add the resources of a `Ring` that do not depend on its depth to the estimate."""
    variables = [
        (variable, stream.beats) for variable in (addresses.read, addresses.need, addresses.keep)
    ]
    variables += [(border.position, 0) for border in addresses.borders]
    every = [variable.strides(addresses.lengths, period) for variable, period in variables]
    for strides in every:
        bits = min(int(np.ptp(strides.distinct)).bit_length(), len(strides.distinct) * 3 // 2)
        dp.resources.add(gate=bits, ff=bits)
        for table in strides.loops.values():
            runs = int(np.count_nonzero(np.diff(table)))
            size = len(table) / 2**dp.fabric.family.lut_inputs
            dp.resources.add(gate=min(runs, MAX_RUNS), rom=bits * size * (runs >= MAX_RUNS))
    if any(len(strides.distinct) > 1 for strides in every):
        estimate_counters(dp, *addresses.lengths)
    for border in addresses.borders:
        bits = border.length.bit_length() + 1
        dp.resources.add(adder=bits, gate=2 * len(set(border.offsets)), ff=bits)
        if border.endless:
            dp.resources.add(gate=bits, ff=2)


def ring_resources(addresses: AddressGenerator, stream: StreamType, depth: int) -> ResourceEstimate:
    """The resources of a `Ring` that depend on its depth: the memory, pointers and credits."""
    bits = (depth - 1).bit_length()
    ports = len(addresses.ports)
    wraps = not _wraps_freely(depth)
    resources = ResourceEstimate(
        memories=[Memory(BUFFER, depth, stream.width, writable=True, copies=ports)]
    )
    resources.add(cursor=2 * (bits + 2), counter=bits, ff=(4 + ports + wraps) * bits + 4)
    resources.add(adder=ports * bits * (1 + wraps), mux=ports * bits * wraps, gate=3 * wraps)
    return resources


class Ring:
    """A step runs when `valid` and `ready` are high, and its `words` appear a cycle later.

    The loop counters run one step ahead, so that each pointer's next stride comes from a register.
    """

    def __init__(
        self, logic: Logic, addresses: AddressGenerator, stream: StreamType, depth: int, ready: Wire
    ) -> None:
        self._logic = logic
        self._addresses = addresses
        self._beats = stream.beats
        self._depth = depth
        (i,) = logic.i
        primed = hdl.Signal(name="primed")
        self.valid = hdl.Signal(name="valid")
        self._push = logic.wire(i.valid & i.ready, name="push")
        self._taken = logic.wire(self.valid & ready, name="taken")
        self._advance = logic.wire(self._taken | ~primed, name="advance")
        names = addresses.loop_names or [f"axis{n}" for n in range(len(addresses.lengths))]
        self._counts = logic.loops(self._advance, **dict(zip(names, addresses.lengths)))

        assert addresses.need.start >= 0, "the first step must wait, while the strides are primed"
        ahead, room = self._credits()
        # This is always true. Synthesis would make one far-reaching register of every ring's `1`.
        logic.m.d.sync += primed.eq(primed | ahead[-1])
        logic.m.d.comb += [self.valid.eq(~ahead[-1]), i.ready.eq(~room[-1])]
        write = self._push, self._tail(), i.payload
        self.words = [logic.ram(BUFFER, depth, write, head, ready) for head in self._heads()]
        self.insides = [
            logic.register(hdl.Cat(tests).all(), self._advance, f"tap{n}_inside")
            for n, tests in enumerate(zip(*map(self._inside, addresses.borders)))
        ]
        """With borders: for each port, whether the step reads the image rather than padding."""

    def _stride(self, strides: InductionStrides) -> Wire:
        shape = span(strides.distinct[0], strides.distinct[-1])
        value = hdl.C(strides.onward, shape)
        if len(strides.distinct) > 1:
            for place, table in sorted(strides.loops.items()):
                own = self._logic.entry(table, self._counts[place].value)
                value = hdl.Mux(self._counts[place].last, value, fit(own, shape))
        return value

    def _pending(self, strides: InductionStrides, name: str) -> Wire:
        return self._logic.register(self._stride(strides), self._advance, f"{name}_stride")

    def _credits(self) -> tuple[Wire, Wire]:
        """Two credit counters: beats that have arrived beyond `need`, and free slots beyond the
        next.

        Each is negative while its side has to wait, so both handshakes come straight from a sign
        bit.
        """
        addresses = self._addresses
        taken = self._taken
        push = self._push
        needs, keeps = (
            t.strides(addresses.lengths, self._beats) for t in (addresses.need, addresses.keep)
        )
        longest = max(int(np.abs(strides.distinct).max()) for strides in (needs, keeps))
        kept = addresses.kept(self._beats)[1]
        retreat = int((np.maximum.accumulate(kept) - kept).max())
        limit = self._depth + addresses.reach + longest + retreat + abs(addresses.need.start)
        ahead = hdl.Signal(span(-limit, limit), init=-addresses.need.start - 1, name="ahead")
        room = hdl.Signal(
            span(-limit, limit), init=addresses.keep.start + self._depth - 1, name="room"
        )
        needed = hdl.Mux(taken, self._pending(needs.map(lambda n: -n), "ahead"), 0)
        freed = hdl.Mux(taken, self._pending(keeps.map(lambda n: n - 1), "room"), -1)
        self._logic.m.d.sync += ahead.eq(add_with_carry(ahead, needed, push))
        self._logic.m.d.sync += room.eq(add_with_carry(room, freed, ~push))
        return ahead, room

    def _tail(self) -> Wire:
        if not _wraps_freely(self._depth):
            return self._logic.loops(self._push, tail=self._depth)[0].value
        tail = hdl.Signal(range(self._depth), name="tail")
        self._logic.load(tail, tail + 1, self._push)
        return tail

    def _heads(self) -> Sequence[Wire]:
        addresses = self._addresses
        depth = self._depth
        heads = []
        strides = addresses.read.strides(addresses.lengths, self._beats).map(lambda n: n % depth)
        forward = self._pending(strides, "head")
        back = (
            None
            if _wraps_freely(depth)
            else self._pending(strides.map(lambda n: n - depth), "wrap")
        )
        for n, offset in enumerate(addresses.ports):
            head = hdl.Signal(
                range(depth), init=(addresses.read.start + offset) % depth, name=f"tap{n}_head"
            )
            onward = head + forward
            if back is not None:
                wrapped = self._logic.wire(head + back, span(-depth, depth))
                onward = hdl.Mux(wrapped[-1], onward, wrapped)
            self._logic.load(head, onward, self._taken)
            heads.append(head)
        return heads

    def _after_start(self, border: Border) -> list[Wire]:
        """The position counts on through the samples, until no window reaches back to the start."""
        logic = self._logic
        variable = border.position
        lo, hi = variable.extent
        samples = -(lo // border.length)
        at = hdl.Signal(
            span(lo, hi + samples * border.length), init=variable.start, name="position"
        )
        left = hdl.Signal(range(samples + 1), init=samples, name="samples_to_fill")
        ends = hdl.Cat(self._advance, *(count.last for count in self._counts)).all()
        logic.load(left, left - 1, ends & left.any())
        onward, again = (variable.strides(self._addresses.lengths, n) for n in (border.length, 0))
        stride = hdl.Mux(left.any(), self._stride(onward), self._stride(again))
        logic.load(at, at + stride, self._advance)
        tests = {n: at_least(at, -n) for n in border.offsets}
        return [tests[n] for n in border.offsets]

    def _inside(self, border: Border) -> list[Wire]:
        if border.endless:
            return self._after_start(border)
        variable = border.position
        at = hdl.Signal(span(*variable.extent), init=variable.start, name=f"image_{border.name}")
        stride = self._stride(variable.strides(self._addresses.lengths, 0))
        self._logic.load(at, at + stride, self._advance)
        tests = {n: at_least(at, -n) & ~at_least(at, border.length - n) for n in border.offsets}
        return [tests[n] for n in border.offsets]
