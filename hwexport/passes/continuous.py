"""`--continuous`: turns a model of one frame into a model of an endless signal.

The time axis is followed through the float graph. Padding before the signal becomes a history,
which is a state with ports of its own, and so does the initial state of a scan along that axis.
Frame after frame, the new model gives what the old one gives for the whole signal at once.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import numpy as np

from hwexport.errors import InputError
from hwexport.ir.arrays import aligned, compact
from hwexport.ir.graph import Array, Builder, Node, Op, Value, between
from hwexport.ir.interpreter import run
from hwexport.ir.model import Model, Port, StatePorts
from hwexport.ir.ops.floating import (
    Affine,
    ArgMax,
    Elementwise,
    ExactConv,
    FourierConv,
    Normalize,
    Softmax,
)
from hwexport.ir.ops.forest import Forest
from hwexport.ir.ops.movement import Concat, Reshape, Take, Transpose, resized
from hwexport.ir.ops.pointwise import Constant, Lookup
from hwexport.ir.ops.reductions import Conv, MatMul, Pool, Reduce
from hwexport.ir.ops.scan import Scan
from hwexport.ir.ops.suppression import Suppress
from hwexport.ir.rules import Rules
from hwexport.ir.traits import Trait

_AHEAD = "looks ahead in the signal. A causal window has all of its padding before the data"
_ACROSS = "works across the whole frame"
_POSITION = "has an operand that depends on the position in the frame"


@dataclass(frozen=True)
class _Signal:
    """A tensor that follows the signal.

    Each frame advances it by `steps` positions, and any others in `value` overlap with the next
    frame. Positions that would read beyond the frame are left out, and no output may need them.
    """

    value: Value
    axis: int | None
    """None if a frame has one position, and a reshape has hidden which axis that is."""
    steps: int = 1
    cut_by: Node | None = None
    """The node from which on positions are left out."""

    @property
    def length(self) -> int:
        return 1 if self.axis is None else self.value.shape[self.axis]


def _refuse(node: Node, cause: str) -> NoReturn:
    raise InputError(
        f"--continuous cannot work: {node.label!r} {cause}. Cut the model before it with "
        "--outputs, or leave --continuous out."
    )


def _is_even(data: Array, axis: int) -> bool:
    return bool(np.all(data == data.take([0], axis)))


TIME_RULES = Rules[Callable[["_Rewriter", Node], Sequence[_Signal]]]("--continuous")
"""A rule adds a node of which an operand is a signal, and returns its results."""


class _Rewriter:
    def __init__(self, model: Model, axes: Mapping[Value, int], averages: Collection[str]) -> None:
        self.graph = model.graph
        self.builder = Builder()
        self.signals = {x: _Signal(x, axis, x.shape[axis]) for x, axis in axes.items()}
        self.states: list[tuple[StatePorts, Value, Value]] = []
        self._averages = averages
        self._variable = set(self.graph.inputs)
        self._names = {port.name for port in (*model.inputs, *model.outputs)}
        for node in self.graph.nodes:
            self.builder.origin = node.origin
            if self._variable.intersection(node.inputs):
                self._variable.update(node.outputs)
            if any(x in self.signals for x in node.inputs):
                self.signals |= zip(node.outputs, TIME_RULES[node.op](self, node))
            else:
                self.builder.put(node)

    def new(self, x: Value) -> Value:
        return self.signals[x].value if x in self.signals else x

    def _constant(self, x: Value) -> Array | None:
        if x in self._variable:
            return None
        part = between(self.graph.producers, self.graph.inputs, [x])
        return np.asarray(run(part, [np.zeros((1, *y.shape)) for y in part.inputs])[0][0])

    def _state(self, node: Node, kind: str, initial: float, before: Value, after: Value) -> None:
        name = f"{node.label}.{kind}"
        while {name, f"{name}.next"} & self._names:
            name += "_"
        self._names |= {name, f"{name}.next"}
        self.states.append((StatePorts(name, f"{name}.next", initial), before, after))

    def _part(self, x: Value, axis: int, start: int, stop: int) -> Value:
        if (start, stop) == (0, x.shape[axis]):
            return x
        return self.builder.add(Take(axis, np.arange(start, stop)), x)

    def _with_history(self, node: Node, x: _Signal, length: int, initial: float) -> _Signal:
        assert x.axis is not None
        history = Value(resized(x.value.shape, x.axis, length))
        joined = self.builder.add(Concat(x.axis), history, x.value)
        following = self._part(joined, x.axis, x.steps, x.steps + length)
        self._state(node, "history", initial, history, following)
        return replace(x, value=joined)

    def _is_repeated(self, x: Value, axis: int) -> bool:
        """Whether a tensor is a broadcast along `axis`."""
        node = self.graph.producers.get(x)
        if not (node and isinstance(node.op, Take)):
            return False
        if node.op.axis == axis:
            return _is_even(node.op.indices, 0)
        return self._is_repeated(node.inputs[0], axis)

    def _steady(self, node: Node, x: Value, axis: int, length: int) -> Value:
        """An operand that is no signal. It must be the same at each position."""
        if x.shape[axis] == 1:
            return x
        data = self._constant(x)
        if data is not None and _is_even(data, axis):
            return self.builder.add(Constant(compact(data), resized(x.shape, axis, length)))
        if data is not None:
            _refuse(node, _POSITION)
        if not self._is_repeated(x, axis):
            _refuse(node, f"{_POSITION}. If that comes from an input, give --continuous for it too")
        return self._part(x, axis, 0, length)

    def _aligned(self, node: Node, inputs: Sequence[Value]) -> tuple[_Signal, list[Value]]:
        """The shortest signal among operands that meet position by position, and all of them."""
        signals = [self.signals[x] for x in inputs if x in self.signals]
        located = [x for x in signals if x.axis is not None]
        if len({x.steps for x in signals}) > 1 or len({x.axis for x in located}) > 1:
            _refuse(node, _ACROSS)
        first = min(located or signals, key=lambda x: x.length)
        if first.axis is None:
            return first, list(map(self.new, inputs))
        operands = []
        for x in inputs:
            if x not in self.signals:
                operands.append(self._steady(node, x, first.axis, first.length))
            elif self.signals[x].axis is None and x.shape[first.axis] != first.length:
                _refuse(node, _ACROSS)
            else:
                operands.append(self._part(self.new(x), first.axis, 0, first.length))
        return first, operands

    def _applied(self, op: Op, like: _Signal, *operands: Value) -> list[_Signal]:
        return [replace(like, value=y) for y in self.builder.add_all(op, *operands)]

    @TIME_RULES.rule(Trait.POINTWISE)
    def _pointwise(self, node: Node) -> Sequence[_Signal]:
        op = node.op
        x, operands = self._aligned(node, node.inputs)
        if isinstance(op, Elementwise) and x.axis is not None:
            arrays: dict[str, Any] = {}
            for name, array in op.arrays.items():
                whole = aligned(array, len(x.value.shape))
                kept = whole.take(range(min(x.length, whole.shape[x.axis])), x.axis)
                if not _is_even(kept, x.axis):
                    _refuse(node, _POSITION)
                arrays[name] = compact(kept)
            op = replace(op, **arrays)
        return self._applied(op, x, *operands)

    @TIME_RULES.rule(Forest, Lookup)
    def _by_rows(self, node: Node) -> Sequence[_Signal]:
        x = self.signals[node.inputs[0]]
        if x.axis == len(x.value.shape) - 1:
            if node.inputs[0].channels > 1:
                _refuse(node, _ACROSS)
            x = replace(x, axis=None)
        return self._applied(node.op, x, x.value)

    @TIME_RULES.rule(ArgMax, Normalize, Reduce, Softmax)
    def _along_axis(self, node: Node) -> Sequence[_Signal]:
        x = self.signals[node.inputs[0]]
        if x.axis == node.op.attributes["axis"]:
            _refuse(node, _ACROSS)
        return self._applied(node.op, x, x.value)

    @TIME_RULES.rule(Suppress)
    def _as_a_whole(self, node: Node) -> Sequence[_Signal]:
        """For an operator in which no axis can be followed. A frame must have one position."""
        for x in (x for x in node.inputs if x in self.signals):
            if (axis := self.signals[x].axis) is not None and x.shape[axis] > 1:
                _refuse(node, _ACROSS)
        results = self.builder.add_all(node.op, *map(self.new, node.inputs))
        return [_Signal(y, None) for y in results]

    @TIME_RULES.rule(MatMul)
    def _matmul(self, node: Node) -> Sequence[_Signal]:
        op = node.op
        assert isinstance(op, MatMul)
        a, b = node.inputs
        rows = len(a.shape) - 2
        axes = [self.signals[x].axis if x in self.signals else None for x in (a, b)]
        if all(axis is None or axis < rows for axis in axes):
            x, operands = self._aligned(node, node.inputs)
            return self._applied(op, x, *operands)
        if axes[0] == rows and b not in self.signals:
            return self._applied(op, self.signals[a], self.new(a), b)
        if axes[1] == rows + (not op.transposed) and a not in self.signals:
            return self._applied(op, replace(self.signals[b], axis=rows + 1), a, self.new(b))
        _refuse(node, _ACROSS)

    @TIME_RULES.rule(Transpose)
    def _transpose(self, node: Node) -> Sequence[_Signal]:
        assert isinstance(node.op, Transpose)
        x = self.signals[node.inputs[0]]
        axis = None if x.axis is None else node.op.axes.index(x.axis)
        return self._applied(node.op, replace(x, axis=axis), x.value)

    @TIME_RULES.rule(Reshape)
    def _reshape(self, node: Node) -> Sequence[_Signal]:
        """The time axis can split, or merge with the axes after it."""
        x = self.signals[node.inputs[0]]
        old = node.inputs[0].shape
        new = node.output.shape
        if x.axis is None or old[x.axis] == 1:
            return self._applied(node.op, replace(x, axis=None), x.value)
        outer = math.prod(old[: x.axis])
        axis = next((i for i, n in enumerate(new) if n > 1 and math.prod(new[:i]) == outer), None)
        if axis is None or any(n * new[axis] % old[x.axis] for n in (x.steps, x.length)):
            _refuse(node, _ACROSS)
        steps, length = (n * new[axis] // old[x.axis] for n in (x.steps, x.length))
        op = Reshape(resized(new, axis, length))
        return self._applied(op, replace(x, axis=axis, steps=steps), x.value)

    @TIME_RULES.rule(Take)
    def _take(self, node: Node) -> Sequence[_Signal]:
        """Along time: a slice, which may skip positions, a frame's last position, or a repeat."""
        op = node.op
        assert isinstance(op, Take)
        x = self.signals[node.inputs[0]]
        if x.axis != op.axis:
            return self._applied(op, x, x.value)
        indices = op.indices
        kept = indices[indices < x.length]
        repeats = int(np.count_nonzero(indices == indices[0]))
        stride = int(indices[1] - indices[0]) if len(indices) > 1 else x.steps
        if len(indices) == 1 and indices[0] < x.length - 1 and x.steps > 1:
            _refuse(node, "picks a position of the frame that is not its last")
        if repeats > 1 and np.array_equal(indices - indices[0], np.arange(len(indices)) // repeats):
            steps = x.steps * repeats
        elif stride > 0 and np.all(np.diff(indices) == stride):
            steps = self._decimated(node, x, stride)
        else:
            _refuse(node, "reverses, mirrors or reorders the frame")
        if len(kept) < steps:
            _refuse((x.cut_by if len(kept) < len(indices) else None) or node, _AHEAD)
        if np.array_equal(kept, np.arange(x.length)):  # it only cuts what is left out already
            return [x]
        return self._applied(Take(op.axis, kept), replace(x, steps=steps), x.value)

    def _decimated(self, node: Node, x: _Signal, stride: int) -> int:
        if x.steps % stride:
            raise InputError(
                f"--continuous cannot work: {node.label!r} has a stride of {stride}, and a frame "
                f"has {x.steps} position(s) there. Give a --shape for which that divides evenly."
            )
        return x.steps // stride

    @TIME_RULES.rule(Concat)
    def _concat(self, node: Node) -> Sequence[_Signal]:
        """Along time, this can only be padding."""
        op = node.op
        assert isinstance(op, Concat)
        place = next(i for i, x in enumerate(node.inputs) if x in self.signals)
        x = self.signals[node.inputs[place]]
        others = [y for i, y in enumerate(node.inputs) if i != place]
        is_padding = bool(others) and self._variable.isdisjoint(others)
        if x.axis is None and is_padding and place and x.value.shape[op.axis] == 1:
            x = replace(x, axis=op.axis)
        if x.axis != op.axis:
            x, operands = self._aligned(node, node.inputs)
            return self._applied(op, x, *operands)
        if others and not is_padding:
            _refuse(node, "joins the signal to something other than padding")
        if place:
            borders = [np.asarray(self._constant(y)).ravel() for y in others[:place]]
            padding = np.unique(np.concatenate(borders))
            if len(padding) > 1:
                _refuse(node, "pads the signal with several values")
            length = sum(y.shape[op.axis] for y in others[:place])
            x = self._with_history(node, x, length, float(padding[0]))
        return [replace(x, cut_by=node) if others[place:] else x]

    @TIME_RULES.rule(Conv, ExactConv, FourierConv, Pool)
    def _window(self, node: Node) -> Sequence[_Signal]:
        op = node.op
        assert isinstance(op, Conv | Pool)
        x = self.signals[node.inputs[0]]
        shape = x.value.shape
        axes = dict(enumerate(op.window, len(shape) - 1 - len(op.window)))
        if x.axis is None:
            padded = [i for i, own in axes.items() if shape[i] == 1 and own.before + own.after]
            x = replace(
                x, axis=max(padded, key=lambda i: axes[i].before - axes[i].after, default=None)
            )
        if x.axis not in axes:
            return self._by_rows(node) if isinstance(op, Conv) else self._applied(op, x, x.value)
        own = axes[x.axis]
        steps = self._decimated(node, x, own.stride)
        if replace(own, after=0).positions(x.length) < steps:
            _refuse(node, _AHEAD)
        if own.before and node.label in self._averages:
            _refuse(node, "leaves the padding out of its average. Set count_include_pad")
        if own.before:
            x = self._with_history(node, x, own.before, op.pad_value)
        causal = replace(own, before=0, after=0)
        window = tuple(causal if i == x.axis else other for i, other in axes.items())
        like = replace(x, steps=steps, cut_by=node if own.after else x.cut_by)
        return self._applied(replace(op, window=window), like, x.value)

    @TIME_RULES.rule(Scan)
    def _scan(self, node: Node) -> Sequence[_Signal]:
        """Along time, each state that starts from a constant goes on from the frame before."""
        op = node.op
        assert isinstance(op, Scan)
        starts = node.inputs[: op.states]
        sequences = node.inputs[op.states :]
        axes = {self.signals[x].axis for x in sequences if x in self.signals}
        if not (axes == {0} or (axes and op.steps == 1 and axes <= {0, None})):
            return self._as_a_whole(node)
        x, operands = self._aligned(node, sequences)
        if x.steps != op.steps:
            _refuse(x.cut_by if x.length < op.steps and x.cut_by else node, _AHEAD)
        if any(start in self.signals for start in starts):
            _refuse(node, "starts from a state that depends on the frame")
        kept = {}
        firsts = list(starts)
        for index, start in enumerate(starts):
            if (data := self._constant(start)) is not None:
                kept[index] = Value(start.shape), compact(data)
                firsts[index] = self._shifted(*kept[index])
        results = self.builder.add_all(op, *firsts, *operands)
        for index, (before, data) in kept.items():
            self._state(node, f"state{index}", 0, before, self._shifted(results[index], -data))
        lasts = [_Signal(y, None) for y in results[: op.states]]
        return lasts + [_Signal(y, 0, op.steps) for y in results[op.states :]]

    def _shifted(self, x: Value, offset: Array) -> Value:
        """A state is held as its distance from its start, so that it starts at zero."""
        return self.builder.add(Affine(np.ones(()), offset), x) if offset.any() else x


def _input_axes(model: Model, axes: Mapping[str, int]) -> dict[Value, int]:
    states = {x.input for x in model.state_ports}
    inputs = {p.name: x for p, x in zip(model.inputs, model.graph.inputs) if p.name not in states}
    for name, axis in axes.items():
        if name not in inputs:
            raise InputError(f"--continuous names {name!r}, but the inputs are {list(inputs)}.")
        if not -len(inputs[name].shape) <= axis < len(inputs[name].shape):
            raise InputError(
                f"--continuous {name}:{axis} names no axis of the shape {list(inputs[name].shape)}."
                " Axes count from 0, and include the batch axis."
            )
    return {inputs[name]: axis % len(inputs[name].shape) for name, axis in axes.items()}


def _port(name: str, x: Value) -> Port:
    return Port(name, "float64", x.shape, tuple(range(len(x.shape))))


def made_continuous(
    model: Model, axes: Mapping[str, int], averages: Collection[str] = ()
) -> tuple[Model, bool]:
    """The imported model with a state for each history, and whether the time axis was lost.

    It can be lost only where a frame has one position. `averages` names the pools whose divisor
    leaves the padding out.
    """
    graph = model.graph
    found = _Rewriter(model, _input_axes(model, axes), averages)
    for y in graph.outputs:
        x = found.signals.get(y, _Signal(y, None))
        if x.value.shape != y.shape:
            _refuse(x.cut_by or graph.producers[y], _AHEAD)
        if x.length > x.steps:
            _refuse(graph.producers[y], "gives more positions than a frame advances by")
    inputs = {before: _port(state.input, before) for state, before, _ in found.states}
    outputs = [(after, _port(state.output, after)) for state, _, after in found.states]
    rewritten = found.builder.finish(
        (*graph.inputs, *inputs), (*map(found.new, graph.outputs), *(y for y, _ in outputs))
    )
    return replace(
        model,
        graph=rewritten,
        inputs=(*model.inputs, *inputs.values()),
        outputs=(*model.outputs, *(port for _, port in outputs)),
        state_ports=(*model.state_ports, *(state for state, _, _ in found.states)),
    ), any(x.axis is None and graph.consumers[y] for y, x in found.signals.items())
