"""Lowers an integer graph to a combinational `Circuit`, with logic for every element."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from hwexport.ir.bounds import Bounds, width
from hwexport.ir.factors import ceil_div
from hwexport.ir.graph import Array, Graph, Node, Value
from hwexport.ir.ops.movement import Reshape
from hwexport.ir.ops.pointwise import Rescale, Select
from hwexport.ir.ops.reductions import Conv, MatMul, Pool, Reduce
from hwexport.ir.ops.window import Geometry
from hwexport.ir.rules import Rules
from hwexport.ir.traits import Trait
from hwexport.targets.hdl.adders.leaves import chosen_leaf
from hwexport.targets.hdl.adders.matrices import ConstantMatrix
from hwexport.targets.hdl.adders.recorder import Recorder
from hwexport.targets.hdl.adders.sums import Sum, bits_of, narrowed, new_input, patterns
from hwexport.targets.hdl.dataflow.stages.elements import POINTWISE_RULES, LaneContext
from hwexport.targets.hdl.dataflow.stages.rescale import suits_thresholds
from hwexport.targets.hdl.devices.families import Fabric
from hwexport.targets.hdl.rtl import arithmetic as arith
from hwexport.targets.hdl.rtl.datapath import Datapath, Num
from hwexport.targets.hdl.rtl.products import multiply
from hwexport.targets.hdl.rtl.roms import Rom

Element = Num | Sum


def _objects(items: Iterable[object], shape: Sequence[int] | int) -> Array:
    return np.fromiter(items, object).reshape(shape)


def needed_channels(graph: Graph) -> dict[Value, Array]:
    """For each value, a mask of the channels that vary and that some output depends on."""
    needed = {x: np.zeros(x.channels, bool) for x in graph.values}
    for y in graph.outputs:
        needed[y][:] = True
    for node in reversed(graph.nodes):
        op = node.op
        y = node.output
        needed[y] &= (y.bounds.lo < y.bounds.hi).ravel()
        for x in node.inputs:
            if isinstance(op, Conv):
                used = np.any(op.weights != 0, 1) & needed[y][:, None]
                needed[x] |= used.reshape(op.groups, -1, used.shape[1]).any(1).ravel()
            elif (op.has(Trait.POINTWISE) or isinstance(op, Pool)) and x.channels == y.channels:
                needed[x] |= needed[y]
            else:  # safe for any operator
                needed[x] |= needed[y].any()
    return needed


@dataclass(frozen=True)
class _Literals:
    """The constants of an unrolled node, in which each element of `result` is a lane."""

    dp: Datapath
    result: Value

    def fetch(
        self, role: str, array: Array, beside: Sequence[Num], declared: Bounds | None = None
    ) -> list[Num]:
        elements = np.broadcast_to(array, self.result.shape).ravel().tolist()
        return list(map(self.dp.constant, elements))

    def row(self, rows: Array, indices: Sequence[Num], declared: Bounds | None) -> list[Num]:
        dp = self.dp
        ends = dp.constant(0), dp.constant(len(rows) - 1)
        addresses = [arith.clamp(dp, x, *ends) for x in indices[:: self.result.channels]]
        return [x for row in dp.look_up("rows", Rom(rows), addresses) for x in row]


UNROLL_RULES = Rules[Callable[["Unroller", Node], Array]]("Unrolling")
"""A rule returns the elements of a node's result in row-major order. Scans are unrolled first."""


class Unroller:
    """Holds each tensor as an array of elements.

    A `Sum` stays pending while only one node reads it, so that the reader can add terms to its
    compressor tree.
    """

    def __init__(self, graph: Graph, fabric: Fabric, depth_penalty: float, dsp: bool) -> None:
        self.graph = graph
        self.depth_penalty = depth_penalty
        self.dsp = dsp
        self.dp = Recorder(fabric)
        self._needed = needed_channels(graph)
        self.circuit = self.dp.circuit
        self._tensors: dict[Value, Array] = {}
        self._numbers: dict[Sum, Num] = {}
        for x in graph.inputs:
            inputs = (new_input(self.circuit, x.bounds.min, x.bounds.max) for _ in range(x.size))
            self._tensors[x] = self._within_bounds(_objects(inputs, x.shape), x)

    def lower(self, node: Node) -> None:
        self.circuit.layer = node.label
        y = node.output
        tensor = self._within_bounds(UNROLL_RULES[node.op](self, node).reshape(y.shape), y)
        self._tensors[y] = tensor
        if self.graph.uses(y) > 1 or y in self.graph.outputs:
            self._tensors[y] = self.numbers(y)

    def numbers(self, x: Value) -> Array:
        """The elements of `x` with pending sums built, at the cost of the layer that made `x`."""
        layer = self.circuit.layer
        maker = self.graph.producers.get(x)
        self.circuit.layer = maker.label if maker else layer
        found = _objects(map(self._number, self._tensors[x].flat), x.shape)
        self.circuit.layer = layer
        return found

    def _number(self, x: Element) -> Num:
        if isinstance(x, Sum) and x not in self._numbers:
            self._numbers[x] = x.number(self.circuit)
        return self._numbers[x] if isinstance(x, Sum) else x

    def _within_bounds(self, tensor: Array, y: Value) -> Array:
        """Narrow elements to their proved range. An unneeded channel becomes a constant, which
        leaves its logic dead."""
        los, his, needed = (a.ravel().tolist() for a in (y.bounds.lo, y.bounds.hi, self._needed[y]))

        def within(index: int, x: Element) -> Element:
            c = index % y.channels
            lo = los[c]
            hi = his[c]
            if not needed[c] or max(lo, x.lo) >= min(hi, x.hi):
                return self.dp.constant(min(max(lo, x.lo), hi) if needed[c] else lo)
            if isinstance(x, Num):
                return narrowed(x, lo, hi)
            if lo <= x.lo and x.hi <= hi:
                return x
            return replace(x, lo=max(lo, x.lo), hi=min(hi, x.hi))

        return _objects(map(within, range(y.size), tensor.flat), y.shape)

    @UNROLL_RULES.rule(Reshape)
    def _reshape(self, node: Node) -> Array:
        """Each element keeps one reader, so a pending sum can stay pending."""
        return self._tensors[node.inputs[0]]

    @UNROLL_RULES.rule(Trait.MOVEMENT)
    def _move(self, node: Node) -> Array:
        return node.op.evaluate(*(self.numbers(x)[None] for x in node.inputs))

    @UNROLL_RULES.rule(Trait.POINTWISE)
    def _pointwise(self, node: Node) -> Array:
        return _objects(self._lanes(node), -1)

    def _lanes(self, node: Node) -> list[Num]:
        y = node.output
        operands = [np.broadcast_to(self.numbers(x), y.shape).ravel().tolist() for x in node.inputs]
        context = LaneContext(self.dp, _Literals(self.dp, y), self.dsp)
        return [
            arith.materialize(self.dp, x) for x in POINTWISE_RULES[node.op](context, node, operands)
        ]

    @UNROLL_RULES.rule(Select)
    def _select(self, node: Node) -> Array:
        lanes = zip(
            *(np.broadcast_to(self.numbers(x), node.output.shape).flat for x in node.inputs)
        )
        chosen = (chosen_leaf(self.circuit, *x) or arith.choose(self.dp, *x) for x in lanes)
        return _objects(chosen, -1)

    def _windows(self, op: Conv | Pool, x: Array) -> Array:
        """The elements under each window, as [pixel, tap, channel]."""
        g = Geometry.of(op.window, x.shape)
        choices = _objects([*x.flat, self.dp.constant(int(op.pad_value))], -1)
        views = g.views(np.arange(x.size).reshape(x.shape), x.size)
        return np.asarray(choices[np.stack(list(views), -2).reshape(g.pixels, g.taps, -1)])

    @UNROLL_RULES.rule(Conv)
    def _convolve(self, node: Node) -> Array:
        op = node.op
        assert isinstance(op, Conv)
        x = self.numbers(node.inputs[0])
        _, taps, inputs = op.weights.shape
        self.circuit.align(bit for element in x.flat for bit in bits_of(element))
        weights = (op.weights * self._needed[node.output][:, None, None]).reshape(
            op.groups, -1, taps * inputs
        )
        patches = self._windows(op, x).reshape(-1, taps, op.groups, inputs).transpose(2, 0, 1, 3)
        sums = []
        for own, pixels in zip(weights, patches.reshape(op.groups, -1, taps * inputs).tolist()):
            ranges = [(min(x.lo for x in xs), max(x.hi for x in xs)) for xs in zip(*pixels)]
            matrix = ConstantMatrix(own.T, ranges, self.circuit.fabric, self.depth_penalty)
            sums += [total for pixel in pixels for total in matrix.times(self.circuit, pixel)]
        return _objects(sums, (op.groups, -1, weights.shape[1])).transpose(1, 0, 2)

    @UNROLL_RULES.rule(MatMul)
    def _multiply(self, node: Node) -> Array:
        op = node.op
        assert isinstance(op, MatMul)
        a, b = map(self.numbers, node.inputs)
        columns = b if op.transposed else b.swapaxes(-1, -2)
        pairs = np.broadcast_arrays(a[..., :, None, :], columns[..., None, :, :])

        def total(row: Sequence[Num], column: Sequence[Num]) -> Sum:
            products = (multiply(self.dp, *x, self.dsp).total(self.dp) for x in zip(row, column))
            return Sum.total(Sum.of(arith.materialize(self.dp, x)) for x in products)

        return _objects(map(total, *(x.reshape(-1, a.shape[-1]).tolist() for x in pairs)), -1)

    @UNROLL_RULES.rule(Pool, Reduce)
    def _combine(self, node: Node) -> Array:
        op = node.op
        assert isinstance(op, Pool | Reduce)
        x = self.numbers(node.inputs[0])
        groups = (
            self._windows(op, x).transpose(0, 2, 1)
            if isinstance(op, Pool)
            else np.moveaxis(x, op.axis, -1)
        )

        def combined(xs: Sequence[Num]) -> Element:
            if op.kind == "sum":
                return Sum.total(map(Sum.of, xs))
            return arith.tree(self.dp, xs, lambda a, b: arith.min_or_max(self.dp, a, b))

        return _objects(map(combined, groups.reshape(node.output.size, -1).tolist()), -1)

    @UNROLL_RULES.rule(Rescale)
    def _rescale(self, node: Node) -> Array:
        """Unlike the shared rule, this adds the bias and rounding into the pending sums."""
        op = node.op
        assert isinstance(op, Rescale)
        y = node.output
        if suits_thresholds(node):
            return _objects(self._lanes(node), -1)
        tensors = [self._tensors[x] if x.size == y.size else self.numbers(x) for x in node.inputs]
        arrays = (*tensors, *op.multipliers, op.bias, op.shift, op.lo, op.hi)
        columns = (np.broadcast_to(a, y.shape).ravel().tolist() for a in arrays)
        count = len(tensors)
        results: list[Element] = []
        maker = self.graph.producers.get(node.inputs[0])
        if maker and isinstance(maker.op, Conv):
            self.circuit.layer = maker.label  # the sums built here count for the convolution
        for *rest, bias, shift, lo, hi in zip(*columns):
            total = Sum.total([*map(self._times, rest[:count], rest[count:]), Sum.fixed(bias)])
            own = replace(
                op,
                multipliers=(np.array(1),),
                bias=np.array(0),
                shift=np.array(shift),
                lo=np.array(lo),
                hi=np.array(hi),
            )
            results.append(self._rounded(total, own))
        return _objects(results, -1)

    def _times(self, x: Element, factor: int) -> Sum:
        if factor.bit_count() == 1:  # plus or minus a power of two
            total = x if isinstance(x, Sum) else Sum.of(x)
            return total.scaled(abs(factor).bit_length() - 1, 1 if factor > 0 else -1)
        x = self._number(x)
        matrix = ConstantMatrix(
            np.array([[factor]]), [(x.lo, x.hi)], self.circuit.fabric, self.depth_penalty
        )
        return matrix.times(self.circuit, [x])[0]

    def _rounded(self, total: Sum, op: Rescale) -> Element:
        """`total`, shifted, rounded and clamped as `op` says."""
        dp = self.dp
        shift = int(op.shift)
        inputs = self.circuit.fabric.family.lut_inputs
        least, most = op.evaluate(np.array([total.lo, total.hi])).tolist()
        if least == most:
            return dp.constant(least)
        if total.products and sum(x.bits for x, _ in total.products) <= inputs:
            return self._tabulated(total, op.evaluate)
        if not shift and (least, most) == (total.lo, total.hi):
            return total
        even = int(op.rounding == "even" and shift > 0)
        x = Sum.total([total, Sum.fixed(even << shift >> 1)]).number(self.circuit)
        lo = x.lo >> shift & ~even
        hi = x.hi >> shift
        bits = bits_of(x, shift + width(lo, hi))
        quotient = bits[shift:]
        if even:  # half a step was added, so a tie has no low bits set: round it down to even
            lut = self.circuit.fabric.delays.lut
            luts = ceil_div(shift, inputs - 1)
            operands = [quotient[:1], bits[:shift]]
            last = self.circuit.other(
                lambda x, low: x & low.any(), operands, 1, delay=lut / 2, luts=luts
            )
            quotient = last + quotient[1:]
        return arith.clamp(
            dp, Num(lo, hi, quotient), dp.constant(int(op.lo)), dp.constant(int(op.hi))
        )

    def _tabulated(self, total: Sum, function: Callable[[Array], Array]) -> Num:
        """`function(total)` as a truth table, if it has few enough inputs for one LUT per bit."""
        operands, factors = zip(*total.products or ())
        sums = total.offset + sum(column * k for column, k in zip(patterns(operands), factors))
        entries = function(np.clip(sums, total.lo, total.hi)).tolist()
        index = [bit for x in operands for bit in x.wire]
        return Num(min(entries), max(entries), self.circuit.table(index, entries))
