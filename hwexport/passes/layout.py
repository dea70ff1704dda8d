"""Removes transposes, by holding each tensor in the order that its users want.

A transpose is put off for as long as the operators after it can work on the permuted tensor.
Most meet their inverse that way, and the rest end at a port or where they are needed.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from hwexport.ir.arrays import aligned, compact
from hwexport.ir.graph import Builder, Graph, Node, Shape, Value, rewrite
from hwexport.ir.model import Model
from hwexport.ir.ops.floating import AlongAxis, ArgMax, Elementwise, ExactConv, Normalize, Softmax
from hwexport.ir.ops.movement import Concat, Reshape, Take, Transpose, reshape
from hwexport.ir.ops.pointwise import Constant, Lookup
from hwexport.ir.ops.reductions import Conv, MatMul, Pool, Reduce
from hwexport.ir.ops.scan import Scan
from hwexport.ir.rules import Rules
from hwexport.ir.traits import Trait

Order = tuple[int, ...]


@dataclass(frozen=True)
class _Held:
    """`value` is the original tensor with its axes in the order `order`."""

    value: Value
    order: Order


def _plain(rank: int) -> Order:
    return tuple(range(rank))


def _groups(old: Shape, new: Shape) -> Iterator[tuple[list[int], list[int]]]:
    """The runs of axes that a reshape turns into each other. Unit axes belong to none."""
    sources = [axis for axis, n in enumerate(old) if n > 1]
    targets = [axis for axis, n in enumerate(new) if n > 1]
    while sources:
        a = [sources.pop(0)]
        b = [targets.pop(0)]
        have = old[a[0]]
        want = new[b[0]]
        while have != want:
            if have < want:
                a.append(sources.pop(0))
                have *= old[a[-1]]
            else:
                b.append(targets.pop(0))
                want *= new[b[-1]]
        yield a, b


class _LayoutAssignment:
    def __init__(self, graph: Graph, orders: Sequence[Order]) -> None:
        self.builder = Builder()
        self.copies: dict[tuple[Value, Order], Value] = {}
        self.held = {
            x: _Held(Value(tuple(x.shape[axis] for axis in order)), order)
            for x, order in zip(graph.inputs, orders)
        }
        for node in graph.nodes:
            self.builder.origin = node.origin
            self.held |= zip(node.outputs, LAYOUT_RULES[node.op](self, node))
        self.outputs = [self.held[x] for x in graph.outputs]
        inputs = (self.held[x].value for x in graph.inputs)
        self.graph = self.builder.finish(inputs, (x.value for x in self.outputs))

    @property
    def cost(self) -> int:
        return sum(n.output.size for n in self.graph.nodes if isinstance(n.op, Transpose))

    def in_order(self, original: Value, order: Order) -> Value:
        held = self.held[original]
        x = held.value
        axes = tuple(held.order.index(axis) for axis in order)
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

    def transposed(self, node: Node) -> list[_Held]:
        """No node is needed: the same tensor now counts as held in another order."""
        assert isinstance(node.op, Transpose)
        held = self.held[node.inputs[0]]
        return [_Held(held.value, tuple(node.op.axes.index(axis) for axis in held.order))]

    def reshaped(self, node: Node) -> list[_Held]:
        return [self._reshape(node.inputs[0], node.output.shape)]

    def multiplied(self, node: Node) -> list[_Held]:
        assert isinstance(node.op, MatMul)
        return [self._multiply(node.op, *node.inputs)]

    def in_plain_order(self, node: Node) -> list[_Held]:
        """For an operator that needs its operands in their original order."""
        operands = (self.in_order(x, _plain(len(x.shape))) for x in node.inputs)
        return [_Held(y, _plain(len(y.shape))) for y in self.builder.add_all(node.op, *operands)]

    def in_any_order(self, node: Node) -> list[_Held]:
        """For an operator that can work in the order of its largest operand."""
        op = node.op
        order = self.held[max(node.inputs, key=self._weight)].order
        if isinstance(op, Elementwise):
            arrays: dict[str, Any] = {
                k: compact(aligned(a, len(order)).transpose(order)) for k, a in op.arrays.items()
            }
            op = replace(op, **arrays)
        elif isinstance(op, Take | Concat | Reduce | AlongAxis):
            op = replace(op, axis=order.index(op.axis))
        operands = (self.in_order(x, order) for x in node.inputs)
        return [_Held(self.builder.add(op, *operands), order)]

    def _multiply(self, op: MatMul, a: Value, b: Value) -> _Held:
        """The second matrix keeps its channels last, whichever of its two axes they are."""
        plain = _plain(len(a.shape))
        flip = self.held[b].order[-1] == plain[-2]
        second = self.in_order(b, (*plain[:-2], *plain[:-3:-1]) if flip else plain)
        y = self.builder.add(MatMul(op.transposed != flip), self.in_order(a, plain), second)
        return _Held(y, plain)

    def _weight(self, original: Value) -> int:
        """What it costs to transpose an operand."""
        source = self.builder.producers.get(self.held[original].value)
        return 0 if source and isinstance(source.op, Constant) else original.size

    def _reshape(self, original: Value, shape: Shape) -> _Held:
        held = self.held[original]
        stored = [axis for axis in held.order if original.shape[axis] > 1]
        groups = sorted(_groups(original.shape, shape), key=lambda g: stored.index(g[0][0]))
        if stored == sorted(stored):
            x = held.value
            order = _plain(len(shape))
            if stored and shape[-1] == 1 and original.shape[stored[-1]] == x.channels:
                order = self._units_first(shape, [axis for _, b in groups for axis in b])
        elif stored == [axis for a, _ in groups for axis in a]:
            x = held.value
            order = self._units_first(shape, [axis for _, b in groups for axis in b])
        else:
            x = self.in_order(original, _plain(len(original.shape)))
            order = _plain(len(shape))
        return _Held(reshape(self.builder, x, [shape[axis] for axis in order]), order)

    @staticmethod
    def _units_first(shape: Shape, others: list[int]) -> Order:
        """An order that keeps the channels last."""
        return (*(axis for axis, n in enumerate(shape) if n == 1), *others)


LAYOUT_RULES = Rules[Callable[[_LayoutAssignment, Node], list[_Held]]](
    "The layout pass",
    {
        Transpose: _LayoutAssignment.transposed,
        Reshape: _LayoutAssignment.reshaped,
        MatMul: _LayoutAssignment.multiplied,
        **dict.fromkeys(
            (Constant, Conv, ExactConv, Lookup, Pool, Scan), _LayoutAssignment.in_plain_order
        ),
        **dict.fromkeys((Take, Concat, Reduce), _LayoutAssignment.in_any_order),
        **dict.fromkeys((ArgMax, Normalize, Softmax), _LayoutAssignment.in_any_order),
        Trait.POINTWISE: _LayoutAssignment.in_any_order,
    },
)


def choose_layout(model: Model) -> Model:
    """An input is held with its second axis last, if that saves transposes."""
    orders = [port.axes for port in model.inputs]
    best = _LayoutAssignment(model.graph, orders)
    for index, order in enumerate(orders):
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


def with_plain_ends(graph: Graph) -> Graph:
    """The layout of a scan's body, whose inputs and outputs keep their order."""
    layout = _LayoutAssignment(graph, [_plain(len(x.shape)) for x in graph.inputs])
    outputs = [layout.in_order(y, _plain(len(y.shape))) for y in graph.outputs]
    return layout.builder.finish(layout.graph.inputs, outputs)


def absorb_port_reshapes(model: Model) -> Model:
    """A port may have any shape, so a reshape next to one is free."""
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
    gone = {*graph.inputs} - {*inputs}
    nodes = []
    for node in graph.nodes:
        if gone.isdisjoint(node.inputs):
            nodes.append(node)
        elif node.output not in inputs:
            gone.add(node.output)
    trimmed = Graph(tuple(inputs), tuple(nodes), tuple(outputs))
    return replace(model, graph=rewrite(trimmed))
