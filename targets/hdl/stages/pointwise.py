"""The element-by-element primitives, a few lanes at a time."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from amaranth import hdl

from hwexport.ir.arrays import aligned, compact
from hwexport.ir.bounds import Bounds
from hwexport.ir.graph import Array, Node
from hwexport.ir.pointwise import Binary, BitLength, Constant, Rescale, Select, Table
from hwexport.targets.hdl.logic import (
    Count,
    Logic,
    Pipe,
    Wire,
    greater,
    lesser,
    shape_of,
    span,
    split,
)
from hwexport.targets.hdl.stage import Cost, Jobs, Stage


def _bits(array: Array) -> int:
    return Bounds.of(array.min(), array.max()).bits


def _is_shift(factors: Array) -> bool:
    """Factors that differ, but are all powers of two, need a shifter and no multiplier."""
    return bool(np.ptp(factors) and factors.min() > 0 and not np.any(factors & (factors - 1)))


@dataclass(eq=False)
class Pointwise(Stage):
    """An operand of one channel is held for all the beats of a row."""

    node: Node

    @property
    def kind(self) -> str:
        return self.node.op.name

    @property
    def latency(self) -> int:
        op = self.node.op
        if isinstance(op, Table):
            return 5 if op.shift else 3
        return 5 if isinstance(op, Rescale) else 2

    def list_jobs(self) -> Jobs:
        each = np.arange(self.output.beats)
        needs = [each // (self.output.planes // x.planes) for x in self.inputs]
        return Jobs(len(each), needs, each, self.latency)

    def _constants(self) -> dict[str, Array]:
        op = self.node.op
        if isinstance(op, Rescale):
            factors = {
                f"factor{n}": np.log2(m).astype(np.int64) if _is_shift(m) else m
                for n, m in enumerate(op.multipliers)
            }
            half = ((1 << op.shift) - 1) >> 1 if op.rounding == "even" else 0
            shift = op.shift - op.shift.min()
            return {
                **factors,
                "bias": op.bias,
                "half": np.asarray(half),
                "shift": shift,
                "lo": op.lo,
                "hi": op.hi,
            }
        return {"data": op.data} if isinstance(op, Constant) else {}

    def cost(self) -> Cost:
        op, out = self.node.op, self.output.bounds.bits
        widths = [x.bounds.bits for x in self.inputs]
        lane = Cost(lut=out, ff=sum(widths) + out)
        if isinstance(op, Rescale):
            total = op.total(*self.node.inputs).bits
            lane += Cost(
                total * (len(widths) + int(np.ptp(op.shift)).bit_length() / 2), 2.5 * total
            )
            for bits, m in zip(widths, op.multipliers):
                if np.any(np.abs(m) & (np.abs(m) - 1)):
                    lane += Cost.of_product(bits, _bits(m))
        elif isinstance(op, Table):
            slope = _bits(op.slopes) if op.shift else 0
            lane += Cost.of_memory(len(op.entries), out + slope, False) + Cost(widths[0], 2 * out)
            lane += Cost.of_product(slope, op.shift)
        elif isinstance(op, Binary):
            lane += Cost.of_product(*widths) if op.kind == "multiply" else Cost(lut=widths[0] * 2)
        cost = lane * self.output.lanes + Cost(lut=12, ff=12)
        for array in map(compact, self._constants().values()):
            lanes = self.output.lanes if array.shape[-1:] == (self.output.channels,) else 1
            cost += Cost.of_memory(array.size // lanes, _bits(array) * lanes, False)
        return cost

    def _fetch(
        self, logic: Logic, pipe: Pipe, counts: list[Count], role: str, array: Array
    ) -> list[Wire]:
        """A constant's values for the lanes of the beat that the pipe takes next."""
        array, lanes = aligned(compact(array), len(counts)), self.output.lanes
        words = array.reshape(*array.shape[:-1], -1, lanes if array.shape[-1] > 1 else 1)
        address, stride = hdl.C(0), 1
        for count, length in reversed(list(zip(counts, words.shape))):
            if length > 1:
                address, stride = (
                    address + logic.follow(count, np.arange(length) * stride),
                    stride * length,
                )
        fields = logic.rom(role, words.reshape(stride, -1), address, pipe.enable)
        return fields * (lanes // len(fields))

    def build(self, logic: Logic) -> None:
        op, y, lanes = self.node.op, self.node.output, self.output.lanes
        pipe, constants = (
            Pipe(logic, hdl.Cat(i.valid for i in logic.i).all() if logic.i else 1),
            self._constants(),
        )
        rank = max((compact(array).ndim for array in constants.values()), default=0)
        counts = logic.loops(pipe.taken, *(*y.shape[:-1], self.output.planes)[-max(rank, 1) :])
        fetched = {role: self._fetch(logic, pipe, counts, role, a) for role, a in constants.items()}
        for i, x in zip(logic.i, self.inputs):
            done = counts[-1].last if x.planes < self.output.planes else 1
            logic.m.d.comb += i.ready.eq(pipe.taken & done)
        words = pipe.register([i.payload for i in logic.i])
        operands = [
            split(w, shape_of(x.bounds)) * (lanes // x.lanes) for w, x in zip(words, self.inputs)
        ]
        if isinstance(op, Rescale):
            results = self._rescale(logic, pipe, op, operands, fetched)
        elif isinstance(op, Table):
            results = _look_up(logic, pipe, op, operands[0], self.inputs[0].bounds)
        elif isinstance(op, Constant):
            results = fetched["data"]
        else:
            results = [self._simple(logic, *lane) for lane in zip(*operands)]
        shape = shape_of(self.output.bounds)
        pipe.finish(pipe.register([logic.wire(r, shape) for r in results]), shape, self.latency)

    def _simple(self, logic: Logic, a: Wire, *others: Wire) -> Wire:
        op = self.node.op
        if isinstance(op, BitLength):
            length = hdl.Signal(shape_of(self.output.bounds))
            for bit in range(max(self.inputs[0].bounds.max, 0).bit_length()):
                with logic.m.If(a[bit] & (a >= 0)):
                    logic.m.d.comb += length.eq(bit + 1)
            return length
        if isinstance(op, Select):
            return hdl.Mux(a != 0, *others)
        assert isinstance(op, Binary)
        (b,) = others
        if op.kind in ("min", "max"):
            return lesser(a, b) if op.kind == "min" else greater(a, b)
        return a * b if op.kind == "multiply" else a >> b

    def _rescale(
        self,
        logic: Logic,
        pipe: Pipe,
        op: Rescale,
        operands: Sequence[list[Wire]],
        fetched: dict[str, list[Wire]],
    ) -> list[Wire]:
        lanes, least = range(self.output.lanes), int(op.shift.min())
        pipe.carried = {
            f"{role}_{lane}": fetched[role][lane]
            for role in ("bias", "half", "shift", "lo", "hi")
            for lane in lanes
        }

        def take(role: str, lane: int) -> Wire:
            return pipe.carried.pop(f"{role}_{lane}")

        products = pipe.register(
            [
                x[lane] << fetched[f"factor{n}"][lane]
                if _is_shift(m)
                else x[lane] * fetched[f"factor{n}"][lane]
                for lane in lanes
                for n, (x, m) in enumerate(zip(operands, op.multipliers))
            ]
        )
        total, free, n = op.total(*self.node.inputs), op.unclamped(*self.node.inputs), len(operands)
        sums = [sum(products[lane * n : lane * n + n], take("bias", lane)) for lane in lanes]
        quotients = []
        for lane, x in enumerate(pipe.register([logic.wire(s, shape_of(total)) for s in sums])):
            shift, half = take("shift", lane), take("half", lane)
            if op.rounding == "even":
                odd = (_shift_right(x, least) >> shift)[0]
                x = x + half + (odd if least else odd & (shift != 0))
            quotients.append(logic.wire(_shift_right(x, least) >> shift, shape_of(free)))
        results = []
        for lane, x in enumerate(pipe.register(quotients)):
            lo, hi = take("lo", lane), take("hi", lane)
            capped = hdl.Mux(x > hi, hi, x) if np.any(free.hi > op.hi) else x
            results.append(hdl.Mux(x < lo, lo, capped) if np.any(free.lo < op.lo) else capped)
        return results


def _shift_right(x: Wire, amount: int) -> Wire:
    """Amaranth would leave no bits at all of a short unsigned value."""
    return x.shift_right(amount) if amount < len(x) or x.shape().signed else hdl.C(0, 1)


def _look_up(logic: Logic, pipe: Pipe, op: Table, lanes: list[Wire], bounds: Bounds) -> list[Wire]:
    def offset(x: Wire) -> Wire:
        inside = hdl.Mux(x > op.end, op.end, x) if bounds.max > op.end else x
        inside = hdl.Mux(x < op.start, op.start, inside) if bounds.min < op.start else inside
        return logic.wire(inside - op.start, span(0, max(op.end - op.start, 1 << op.shift)))

    def read(role: str, table: Array) -> list[Wire]:
        return [logic.rom(role, table[:, None], x[op.shift :], pipe.enable)[0] for x in offsets]

    offsets = [offset(x) for x in lanes]
    entries = read("entries", op.entries)
    if not op.shift:
        pipe.register()
        return entries
    slopes = read("slopes", op.slopes)
    fractions = pipe.register([x[: op.shift] for x in offsets])
    n = len(lanes)
    held = pipe.register([*entries, *slopes, *fractions])
    held = pipe.register([*held[:n], *(s * f for s, f in zip(held[n : 2 * n], held[2 * n :]))])
    return [
        e + _shift_right(rise + (1 << op.shift - 1), op.shift)
        for e, rise in zip(held[:n], held[n:])
    ]
