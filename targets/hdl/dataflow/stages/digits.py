"""The two ends of a digit-serial datapath: a mux that picks digits, and shifting accumulators."""

from collections.abc import Sequence
from dataclasses import dataclass

from amaranth import hdl

from hwexport.ir.bounds import Bounds, width
from hwexport.ir.factors import ceil_div
from hwexport.targets.hdl.dataflow.stage import StreamType, estimate_counters
from hwexport.targets.hdl.rtl.arithmetic import floor_shift, low_bits, pick
from hwexport.targets.hdl.rtl.datapath import Datapath, Num
from hwexport.targets.hdl.rtl.logic import Logic, Wire, add_with_carry, fit, shape_of, span


def digit_of(dp: Datapath, x: Num, bounds: Bounds, bits: int, index: Num) -> Num:
    """Digit `index` of `x`, which lies within `bounds`. If they are signed, its top bit is flipped
    first, which makes it unsigned."""
    sign = bounds.signed << bounds.bits - 1
    shape = hdl.unsigned(bounds.bits)
    if x.is_constant:
        x = dp.constant(x.lo + sign)
    elif sign:
        x = dp.apply(lambda w: fit(w, shape) ^ sign, [x], 0, 2 * sign - 1)
    digits = [[low_bits(dp, floor_shift(dp, x, bits * n), bits)] for n in range(index.hi + 1)]
    return pick(dp, index, digits)[0]


@dataclass(frozen=True)
class ShiftAccumulator:
    """Adds up `digits` steps, of which each is worth `bits` places more than the one before.

    The total moves down instead, so an adder is only as wide as a term. It adds one cycle of
    latency, and a last step waits until the cycle after the results before it have left.
    """

    digits: int
    bits: int
    dropped: int
    """The low bits of the totals that are left out of `output`."""
    output: StreamType

    def _range(self, term: Num, start: int) -> tuple[int, int]:
        """The range of all that an accumulator holds and gives."""
        ends = [start, start]
        seen = [start]
        for _ in range(self.digits):
            seen += ends[0] + term.lo, ends[1] + term.hi
            ends = [x >> self.bits for x in seen[-2:]]
        return min(*seen, 0), max(*seen, 0)

    @property
    def _kept_digits(self) -> int:
        """How many of the digits that are shifted out are needed."""
        return max(ceil_div(self.bits * (self.digits - 1) - self.dropped, self.bits), 0)

    def describe(self, dp: Datapath, valid: Wire, terms: list[Num], starts: Sequence[int]) -> int:
        """Returns the stage's latency."""
        ranges = list(map(self._range, terms, starts))
        widths = [width(*x) for x in ranges]
        delay = dp.fabric.adder_delay(max(widths))
        level = max(dp.level_for(terms, delay), 1)
        terms = dp.each(terms, lambda x: dp.at(x, level))
        dp.slowest = max(dp.slowest, delay)
        shifted_out = len(terms) * self.bits * (self._kept_digits - 1)
        dp.resources.add(lut=sum(widths), ff=sum(widths) + shifted_out + self.output.width, gate=4)
        estimate_counters(dp, self.digits)
        if dp.logic:
            initials = [hdl.C(start, span(*x)) for start, x in zip(starts, ranges)]
            self._build(dp.logic, dp, (valid, level), terms, initials)
        return level + 1

    def _build(
        self,
        logic: Logic,
        dp: Datapath,
        source: tuple[Wire, int],
        terms: Sequence[Num],
        initials: Sequence[Wire],
    ) -> None:
        o = logic.o
        ready = hdl.Signal(name="accepts")
        valid = dp.connect(*source, ready)
        taken = logic.wire(valid & dp.moves[source[1]], name="term_taken")
        empty = logic.wire(~o.valid, name="output_empty")
        (step,) = logic.loops(taken, term=self.digits)
        restart = logic.wire(hdl.ResetSignal() | taken & step.last, name="restart")
        logic.load(o.valid, hdl.Mux(empty, valid & step.last, ~o.ready), 1)
        skipped = self.dropped - self.bits * (self.digits - 1 - self._kept_digits)
        shape = shape_of(self.output.bounds)
        results = []
        for lane, (term, initial) in enumerate(zip(terms, initials)):
            own = initial.shape()
            held = hdl.Signal(own, init=initial.value, name=f"out{lane}_carried", reset_less=True)
            total = add_with_carry(fit(term.wire, own), held, hdl.C(0, 1))
            total = logic.wire(total, own, f"out{lane}_total")
            moved = fit(total, hdl.unsigned(own.width + self.bits))[self.bits :]
            logic.m.d.sync += held.eq(hdl.Mux(restart, initial, hdl.Mux(taken, moved, held)))
            digit = fit(total, hdl.unsigned(self.bits))
            parts = [fit(total, hdl.unsigned(skipped + shape.width))]
            for age in range(self._kept_digits):
                digit = logic.register(digit, taken, f"out{lane}_digit{age}")
                parts.insert(0, digit)
            result = hdl.Cat(parts)[skipped : skipped + shape.width]
            results.append(logic.register(result, empty, f"out{lane}_result"))
        last, waiting = map(logic.ahead, (step.last, o.valid))
        logic.m.d.comb += [o.payload.eq(hdl.Cat(results)), ready.eq(~last | ~waiting)]
