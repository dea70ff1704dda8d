"""One output pixel of a convolution, and of the rescale after it, as a pipelined adder graph.

A digit-serial graph takes a few bits of each input in each cycle, the lowest first. Its results
are shifted and accumulated, so its adders are a fraction as wide.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from hwexport.ir.bounds import Bounds
from hwexport.ir.factors import ceil_div
from hwexport.ir.graph import Array, Builder, Graph, Node, Value
from hwexport.ir.ops.pointwise import Rescale
from hwexport.ir.ops.reductions import Conv
from hwexport.ir.ops.window import WindowAxis, is_padded
from hwexport.targets.hdl.adders.embedded import PipelinedCircuit, pipelined
from hwexport.targets.hdl.adders.matrices import DEFAULT_DEPTH_PENALTY
from hwexport.targets.hdl.dataflow.stages.rescale import suits_thresholds
from hwexport.targets.hdl.devices.cost import Cost
from hwexport.targets.hdl.devices.families import Fabric
from hwexport.targets.hdl.rtl.csd import csd_digit_counts
from hwexport.targets.hdl.unrolled.lowering import Unroller

_MAX_SERIAL_BITS = 48
"""A digit-serial sum is made of parts that can be larger than it is, and those must fit 64 bits."""


def _constants(op: Rescale) -> tuple[Array, ...]:
    return *op.multipliers, op.bias, op.shift, op.lo, op.hi


def fusable_rescale(graph: Graph, conv: Node) -> Node | None:
    """The rescale that alone reads a convolution, if it treats all pixels alike."""
    node = graph.sole_consumer(conv.output)
    if not (node and isinstance(node.op, Rescale) and len(node.inputs) == 1):
        return None
    alike = all(x.shape[-1:] in ((), (x.size,)) for x in _constants(node.op))
    return node if alike and node.output.shape == conv.output.shape else None


@dataclass(frozen=True, eq=False)
class UnrolledLayer:
    conv: Node
    rescale: Node | None
    digits: int
    """The cycles for one pixel."""
    fabric: Fabric

    @cached_property
    def op(self) -> Conv:
        """The convolution, on one patch of [tap, channel]."""
        op = self.conv.op
        assert isinstance(op, Conv)
        return replace(op, window=(WindowAxis(op.weights.shape[1]),))

    @property
    def result(self) -> Value:
        return (self.rescale or self.conv).output

    @cached_property
    def operand(self) -> Bounds:
        """Each input channel's range, with the padding."""
        assert isinstance(self.conv.op, Conv)
        x = self.conv.inputs[0].bounds
        padding = [int(self.op.pad_value)] if is_padded(self.conv.op.window) else []
        return Bounds.around(x.lo, x.hi, *padding)

    @property
    def digit_bits(self) -> int:
        return ceil_div(self.operand.bits, self.digits)

    @property
    def base(self) -> int:
        """Digits are those of an input minus this, which is never negative."""
        return -self.operand.signed << self.operand.bits - 1

    @cached_property
    def _scaling(self) -> Rescale:
        """The rescale, with constants of one axis at most. With none, it changes nothing."""
        if self.rescale is None:
            y = self.result.bounds
            zero = np.array(0)
            return Rescale((np.array(1),), zero, zero, np.array(y.min), np.array(y.max))
        op = self.rescale.op
        assert isinstance(op, Rescale)
        factor, bias, shift, lo, hi = map(np.ravel, _constants(op))
        return Rescale((factor,), bias, shift, lo, hi, op.rounding)

    @property
    def is_possible(self) -> bool:
        if self.digits == 1:
            return True
        if self.rescale and suits_thresholds(self.rescale):
            return False
        op = self._scaling
        gain = np.abs(self.op.weights, dtype=float).sum((1, 2)) * np.abs(op.multipliers[0])
        peak = np.max(gain * 2.0**self.operand.bits + np.abs(op.bias, dtype=float))
        return bool(peak < 2.0**_MAX_SERIAL_BITS)

    @cached_property
    def _offsets(self) -> tuple[Array, Array]:
        """The result when all digits are zero: a part that every digit adds, and the rest."""
        x = self.operand
        zero = np.where(x.lo == x.hi, x.lo, self.base)
        sums = self.op.evaluate(np.tile(zero, (1, self.op.weights.shape[1], 1))).ravel()
        places = sum(1 << self.digit_bits * n for n in range(self.digits))
        each, rest = np.divmod(sums * self._scaling.multipliers[0] + self._scaling.bias, places)
        return each, rest

    @property
    def starts(self) -> list[int]:
        """What each output's accumulator holds before the first digit."""
        return self._offsets[1].tolist()  # type: ignore[no-any-return]

    @property
    def dropped_bits(self) -> int:
        """The low bits of an accumulated sum that its rounding does not look at."""
        return int(self._scaling.shift.min()) if self._scaling.rounding == "floor" else 0

    @cached_property
    def finish(self) -> Node | None:
        """What remains of the rescale after the accumulators, if anything does."""
        if self.digits == 1 or not self.rescale:
            return None
        op = self._scaling
        y = self.result
        total = op.total(self.conv.output)
        kept = Bounds.of(total.lo >> self.dropped_bits, total.hi >> self.dropped_bits)
        shift = op.shift - self.dropped_bits
        if not shift.any() and Bounds.of(op.lo, op.hi).holds(kept):
            return None
        rest = replace(op, multipliers=(np.array(1),), bias=np.array(0), shift=shift)
        return Node(rest, (Value(y.shape, kept.per_channel(y.shape)),), (y,), self.rescale.origin)

    @cached_property
    def graph(self) -> Graph:
        """What is computed in one cycle."""
        builder = Builder(integer=True)
        builder.origin = self.conv.origin
        x = self.operand
        if self.digits > 1:
            x = Bounds.of(0, (x.lo < x.hi) * ((1 << self.digit_bits) - 1))
        shape = self.op.weights.shape[1], self.conv.inputs[0].channels
        patch = Value(shape, x.per_channel(shape))
        sums = builder.add(self.op, patch)
        op = self._scaling
        if self.digits > 1:
            limit = np.array(1 << _MAX_SERIAL_BITS + 1)
            op = Rescale(op.multipliers, self._offsets[0], np.array(0), -limit, limit)
        is_scaled = self.digits > 1 or self.rescale
        return builder.finish([patch], [builder.add(op, sums) if is_scaled else sums])

    @cached_property
    def circuit(self) -> PipelinedCircuit:
        unroller = Unroller(self.graph, self.fabric, DEFAULT_DEPTH_PENALTY, dsp=False)
        for node in self.graph.nodes:
            unroller.lower(node)
        return pipelined(unroller.circuit, list(unroller.numbers(self.graph.outputs[0]).flat))

    @cached_property
    def likely_cost(self) -> Cost:
        """An estimate of the circuit's cost, without a search for its graph."""
        outputs = len(self.op.weights)
        terms = int(csd_digit_counts(self.op.weights).sum())
        bits = self.digit_bits
        sum_bits = self.graph.nodes[0].output.bounds.bits
        factors = np.broadcast_to(self._scaling.multipliers[0], outputs)
        scaling = int(np.maximum(csd_digit_counts(factors) - 1, 0).sum()) * sum_bits
        clamps = outputs * self.result.bounds.bits * (self.digits == 1 and bool(self.rescale))
        each = 0.46 * bits + 0.1 if self.fabric.family.fuses_counters else 0.75 * bits + 0.6
        luts = terms * each + scaling + clamps
        return Cost(luts, 0.55 * luts)
