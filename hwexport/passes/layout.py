"""Layout assignment: removes transposes by choosing the axis order in which each tensor is stored.

A transpose is sunk past every operator that can work on the permuted tensor. Most then cancel
against their inverse. The rest are absorbed by a port, or stay where an operator needs them.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from hwexport.ir.arrays import aligned, compact
from hwexport.ir.graph import Builder, Graph, Node, Op, Shape, Value, rewrite
from hwexport.ir.model import Model
from hwexport.ir.ops.floating import (
    ArgMax,
    Arithmetic,
    Elementwise,
    ExactConv,
    FourierConv,
    Normalize,
    Softmax,
)
from hwexport.ir.ops.forest import Forest
from hwexport.ir.ops.movement import Concat, Reshape, Take, Transpose, reshape
from hwexport.ir.ops.pointwise import Constant, Select
from hwexport.ir.ops.reductions import Conv, MatMul, Pool, Reduce
from hwexport.ir.ops.scan import Scan
from hwexport.ir.ops.suppression import Suppress
from hwexport.ir.rules import Rules
from hwexport.ir.traits import Trait

Order = tuple[int, ...]


@dataclass(frozen=True)
class _Permuted:
    """A tensor of the old graph in the new one: `value` has its axes in the order `order`."""

    value: Value
    order: Order


def _identity(rank: int) -> Order:
    return tuple(range(rank))


def _groups(old: Shape, new: Shape) -> Iterator[tuple[list[int], list[int]]]:
    """Pairs of old and new axes that a reshape maps to each other. Axes of length 1 are skipped."""
    sources = [axis for axis, n in enumerate(old) if n > 1]
    targets = [axis for axis, n in enumerate(new) if n > 1]
    while sources:
        a = [sources.pop(0)]
        b = [targets.pop(0)]
        old_size = old[a[0]]
        new_size = new[b[0]]
        while old_size != new_size:
            if old_size < new_size:
                a.append(sources.pop(0))
                old_size *= old[a[-1]]
            else:
                b.append(targets.pop(0))
                new_size *= new[b[-1]]
        yield a, b


def _expansions_for_products(graph: Graph) -> set[Node]:
    """The broadcasts from which the first factor of a product, such as a one-hot code, is made.

    They keep the product's axis order, since a transpose costs far less before them than after.
    """
    factors = {node.inputs[0] for node in graph.nodes if isinstance(node.op, MatMul)}
    found = set()
    for node in (node for node in reversed(graph.nodes) if node.outputs[0] in factors):
        if node.op.has(Trait.POINTWISE):
            factors.update(node.inputs)
            if any(x.shape != node.output.shape for x in node.inputs):
                found.add(node)
        elif isinstance(node.op, Take) and node.inputs[0].shape[node.op.axis] == 1:
            found.add(node)
    return found


class _LayoutAssignment:
    """Rebuilds a graph for given axis orders of its inputs. `cost` counts transposed elements."""

    def __init__(self, graph: Graph, orders: Sequence[Order]) -> None:
        self.builder = Builder()
        self.copies: dict[tuple[Value, Order], Value] = {}
        self.permuted = {
            x: _Permuted(Value(tuple(x.shape[axis] for axis in order)), order)
            for x, order in zip(graph.inputs, orders)
        }
        fixed = _expansions_for_products(graph)
        for node in graph.nodes:
            self.builder.origin = node.origin
            rule = _LayoutAssignment.in_original_order if node in fixed else LAYOUT_RULES[node.op]
            self.permuted |= zip(node.outputs, rule(self, node))
        self.outputs = [self.permuted[x] for x in graph.outputs]
        inputs = (self.permuted[x].value for x in graph.inputs)
        self.graph = self.builder.finish(inputs, (x.value for x in self.outputs))

    @property
    def cost(self) -> int:
        return sum(n.output.size for n in self.graph.nodes if isinstance(n.op, Transpose))

    def in_order(self, original: Value, order: Order) -> Value:
        """The new value for `original`, transposed to `order` if it is stored in another."""
        permuted = self.permuted[original]
        x = permuted.value
        axes = tuple(permuted.order.index(axis) for axis in order)
        if (x, axes) not in self.copies:
            shape = tuple(x.shape[axis] for axis in axes)
            source = self.builder.producers.get(x)
            moved = [axis for axis in axes if x.shape[axis] > 1]
            if source and isinstance(source.op, Constant):
                data = aligned(compact(source.op.data), len(axes)).transpose(axes)
                self.copies[x, axes] = self.builder.add(Constant(data, shape))
            elif moved == sorted(moved):
                self.copies[x, axes] = reshape(self.builder, x, shape)
            else:
                self.copies[x, axes] = self.builder.add(Transpose(axes), x)
        return self.copies[x, axes]

    def transposed(self, node: Node) -> list[_Permuted]:
        """A transpose needs no node. It only changes the recorded order."""
        assert isinstance(node.op, Transpose)
        permuted = self.permuted[node.inputs[0]]
        order = tuple(node.op.axes.index(axis) for axis in permuted.order)
        return [_Permuted(permuted.value, order)]

    def reshaped(self, node: Node) -> list[_Permuted]:
        return [self._reshape(node.inputs[0], node.output.shape)]

    def multiplied(self, node: Node) -> list[_Permuted]:
        assert isinstance(node.op, MatMul)
        return [self._multiply(node.op, *node.inputs)]

    def in_original_order(self, node: Node) -> list[_Permuted]:
        """For an operator that needs its operands in their original order."""
        operands = (self.in_order(x, _identity(len(x.shape))) for x in node.inputs)
        results = self.builder.add_all(node.op, *operands)
        return [_Permuted(y, _identity(len(y.shape))) for y in results]

    def in_any_order(self, node: Node) -> list[_Permuted]:
        """For an operator with no attribute that depends on the axis order."""
        return self._apply(node.op, node, self._cheapest_order(node))

    def along_axis(self, node: Node) -> list[_Permuted]:
        """For an operator whose attribute `axis` is all that depends on the axis order."""
        order = self._cheapest_order(node)
        changes: dict[str, Any] = {"axis": order.index(node.op.attributes["axis"])}
        return self._apply(replace(node.op, **changes), node, order)

    def pointwise(self, node: Node) -> list[_Permuted]:
        """Only an `Elementwise` says how its attributes permute. The original order is safe."""
        op = node.op
        if not isinstance(op, Elementwise):
            return self.in_original_order(node)
        order = self._cheapest_order(node)
        arrays: dict[str, Any] = {
            k: compact(aligned(a, len(order)).transpose(order)) for k, a in op.arrays.items()
        }
        return self._apply(replace(op, **arrays), node, order)

    def _cheapest_order(self, node: Node) -> Order:
        """The order of the operand that would cost most to transpose."""
        return self.permuted[max(node.inputs, key=self._transpose_cost)].order

    def _apply(self, op: Op, node: Node, order: Order) -> list[_Permuted]:
        operands = (self.in_order(x, order) for x in node.inputs)
        return [_Permuted(self.builder.add(op, *operands), order)]

    def _multiply(self, op: MatMul, a: Value, b: Value) -> _Permuted:
        """A transposed second operand is not moved. The `transposed` attribute is flipped."""
        identity = _identity(len(a.shape))
        flip = self.permuted[b].order[-1] == identity[-2]
        swapped = (*identity[:-2], identity[-1], identity[-2])
        second = self.in_order(b, swapped if flip else identity)
        y = self.builder.add(MatMul(op.transposed != flip), self.in_order(a, identity), second)
        return _Permuted(y, identity)

    def _transpose_cost(self, original: Value) -> int:
        """The cost of transposing an operand. A constant is transposed at compile time."""
        source = self.builder.producers.get(self.permuted[original].value)
        return 0 if source and isinstance(source.op, Constant) else original.size

    def _reshape(self, original: Value, shape: Shape) -> _Permuted:
        permuted = self.permuted[original]
        stored = [axis for axis in permuted.order if original.shape[axis] > 1]
        groups = sorted(_groups(original.shape, shape), key=lambda g: stored.index(g[0][0]))
        if stored == sorted(stored):
            x = permuted.value
            order = _identity(len(shape))
            if stored and shape[-1] == 1 and original.shape[stored[-1]] == x.channels:
                order = self._unit_axes_first(shape, [axis for _, b in groups for axis in b])
        elif stored == [axis for a, _ in groups for axis in a]:
            x = permuted.value
            order = self._unit_axes_first(shape, [axis for _, b in groups for axis in b])
        else:
            x = self.in_order(original, _identity(len(original.shape)))
            order = _identity(len(shape))
        return _Permuted(reshape(self.builder, x, [shape[axis] for axis in order]), order)

    @staticmethod
    def _unit_axes_first(shape: Shape, others: list[int]) -> Order:
        """An order with the axes of length 1 first, which keeps the channels last."""
        return (*(axis for axis, n in enumerate(shape) if n == 1), *others)


LAYOUT_RULES = Rules[Callable[[_LayoutAssignment, Node], list[_Permuted]]](
    "The layout pass",
    {
        Transpose: _LayoutAssignment.transposed,
        Reshape: _LayoutAssignment.reshaped,
        MatMul: _LayoutAssignment.multiplied,
        **dict.fromkeys(
            (Conv, ExactConv, Forest, FourierConv, Pool, Scan, Suppress),
            _LayoutAssignment.in_original_order,
        ),
        **dict.fromkeys((Take, Concat, Reduce), _LayoutAssignment.along_axis),
        **dict.fromkeys((ArgMax, Normalize, Softmax), _LayoutAssignment.along_axis),
        **dict.fromkeys((Arithmetic, Select), _LayoutAssignment.in_any_order),
        Trait.POINTWISE: _LayoutAssignment.pointwise,
    },
)


def choose_layout(model: Model) -> Model:
    """Assign layouts. An input port becomes channels-last (NHWC) if that saves transposes.

    A state gets a second try, since its best order follows that of the inputs after it.
    """
    orders = [port.axes for port in model.inputs]
    best = _LayoutAssignment(model.graph, orders)
    held = {state.input for state in model.state_ports}
    states = [index for index, port in enumerate(model.inputs) if port.name in held]
    for index in (*range(len(orders)), *states):
        order = model.inputs[index].axes
        if len(order) > 2 and best.cost:
            trial = [*orders[:index], (0, *order[2:], 1), *orders[index + 1 :]]
            if (layout := _LayoutAssignment(model.graph, trial)).cost < best.cost:
                best = layout
                orders[:] = trial
    return replace(
        model,
        graph=best.graph,
        inputs=tuple(replace(port, axes=order) for port, order in zip(model.inputs, orders)),
        outputs=tuple(replace(port, axes=x.order) for port, x in zip(model.outputs, best.outputs)),
    )


def choose_body_layout(graph: Graph) -> Graph:
    """Assign layouts in a scan's body, whose inputs and outputs must keep their axis order."""
    layout = _LayoutAssignment(graph, [_identity(len(x.shape)) for x in graph.inputs])
    outputs = [layout.in_order(y, _identity(len(y.shape))) for y in graph.outputs]
    return layout.builder.finish(layout.graph.inputs, outputs)


def absorb_port_reshapes(model: Model) -> Model:
    """Remove reshapes next to a port. The graph may hold a port's tensor in any shape."""
    graph = model.graph
    inputs = []
    for x in graph.inputs:
        while (node := graph.sole_consumer(x)) and isinstance(node.op, Reshape):
            x = node.output
        inputs.append(x)
    outputs = []
    for x in graph.outputs:
        while x not in inputs and (node := graph.producers.get(x)) and isinstance(node.op, Reshape):
            x = node.inputs[0]
        outputs.append(x)
    removed = {*graph.inputs} - {*inputs}
    nodes = []
    for node in graph.nodes:
        if removed.isdisjoint(node.inputs):
            nodes.append(node)
        elif node.output not in inputs:
            removed.add(node.output)
    trimmed = Graph(tuple(inputs), tuple(nodes), tuple(outputs))
    return replace(model, graph=rewrite(trimmed))
