"""The float graph of a training step: the model, its loss, and the gradients of the weights."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from hwexport.autodiff.backward import NoGradient, backpropagate, builder_from
from hwexport.errors import InputError
from hwexport.frontend.tensor import Tensor, concat
from hwexport.ir.graph import Array, Graph, Op, Value
from hwexport.ir.model import Model, Port
from hwexport.ir.names import distinct_name
from hwexport.ir.ops.floating import Elementwise, Function, Map, Softmax
from hwexport.ir.ops.movement import Reshape, Transpose, resized
from hwexport.ir.training import LABELS, Loss, Prediction
from hwexport.passes import AFTER_GRADIENTS, BEFORE_GRADIENTS, RELOADABLE_PASSES, on_graph, optimize
from hwexport.training.adjoints import STEP_RULES
from hwexport.training.cropping import crop_before_pools

_AFTER_SOFTMAX = Elementwise, Reshape, Transpose
"""Such as a quantizer or a logarithm."""


class UnreachedWeights(Exception):
    """No gradient reaches the tensors with these names."""

    def __init__(self, names: Sequence[str]) -> None:
        super().__init__(names)
        self.names = names


@dataclass(frozen=True)
class WeightGradient:
    value: Value
    moves: tuple[Op, ...]
    """These bring it to the weights' layout. They run once in a batch, not for each sample."""


@dataclass(frozen=True)
class StepGraph:
    """The backward pass is linear, so it starts from an input, `seed`: the error at any scale."""

    model: Model
    """Its inputs are the model's, the weights, the labels and the seed. Its outputs are the
    model's, the scores, the loss, the error and the gradients."""
    weights: tuple[str, ...]
    gradients: tuple[WeightGradient, ...]
    classes: int
    prediction: Prediction
    gain: float
    """The loss's gradient is the error times this."""
    label_range: tuple[float, float] | None = None
    """For `mse`, where the user says that the labels lie."""

    @property
    def input_count(self) -> int:
        return len(self.model.inputs) - len(self.weights) - 2

    @property
    def output_count(self) -> int:
        return len(self.model.outputs) - len(self.weights) - 3

    @property
    def weight_values(self) -> tuple[Value, ...]:
        return self.model.graph.inputs[self.input_count : -2]

    @property
    def labels(self) -> Value:
        return self.model.graph.inputs[-2]

    @property
    def seed(self) -> Value:
        return self.model.graph.inputs[-1]

    @property
    def scores(self) -> Value:
        """What the loss compares with the labels: the logits, or the output."""
        return self.model.graph.outputs[self.output_count]

    @property
    def loss(self) -> Value:
        return self.model.graph.outputs[self.output_count + 1]

    @property
    def error(self) -> Value:
        return self.model.graph.outputs[self.output_count + 2]

    def part(self, outputs: Sequence[Value], inputs: int) -> Graph:
        """The graph from the first `inputs` inputs to `outputs`."""
        graph = self.model.graph
        return builder_from(graph).finish(graph.inputs[:inputs], outputs)

    @property
    def forward(self) -> Model:
        """The model, with its weights as its last inputs."""
        model = self.model
        count = self.output_count
        graph = self.part(model.graph.outputs[:count], len(model.inputs) - 2)
        return Model(graph, model.inputs[:-2], model.outputs[:count])


def dependents(graph: Graph, sources: Collection[Value]) -> set[Value]:
    """`sources`, and the values that depend on them."""
    found = set(sources)
    for node in graph.nodes:
        if found.intersection(node.inputs):
            found.update(node.outputs)
    return found


def loss_output(model: Model) -> Port:
    """A classifier's class numbers can stand beside it. A lone output may be quantized."""
    if len(model.outputs) == 1:
        return model.outputs[0]
    floats = [port for port in model.outputs if port.dtype.startswith("float")]
    if len(floats) != 1:
        raise InputError(
            f"--train needs one float output for its loss, and the model has "
            f"{[port.name for port in floats] or 'none'}. Choose a tensor with --outputs."
        )
    return floats[0]


def _is_sigmoid(op: Op) -> bool:
    x = np.array([-20, -3, -0.5, 0, 1, 7, 30])
    return isinstance(op, Function | Map) and np.allclose(
        op.evaluate(x), 1 / (1 + np.exp(-x)), atol=0.01
    )


def _logits(graph: Graph, port: Port, y: Value) -> tuple[Value, int, Prediction]:
    """The operand and the axis of a last softmax or sigmoid, or else `y` and its class axis."""
    x = y
    while (node := graph.producers.get(x)) and isinstance(node.op, _AFTER_SOFTMAX):
        x = node.inputs[0]
        if _is_sigmoid(node.op):
            break
    if node and isinstance(node.op, Softmax):
        axis = node.op.axis
        alike = [n for n, length in enumerate(y.shape) if length == x.shape[axis]]
        own = axis if x.shape == y.shape else max(alike, default=0)
        return node.inputs[0], axis, Prediction(port.name, own)
    is_image = len(y.shape) > 3 and not (y.shape[1] == 1 < y.shape[-1] == y.size)
    axis = 1 if is_image else max(len(y.shape) - 1, 0)
    if node and _is_sigmoid(node.op) and x.shape == y.shape:
        return node.inputs[0], axis, Prediction(port.name, axis, 0.5)
    return y, axis, Prediction(port.name, axis)


def _with_scores(model: Model, loss: Loss) -> tuple[Model, int, Prediction]:
    """The model with one more output, to which the loss applies, and its class axis."""
    graph = model.graph
    port, y = model.output(loss_output(model).name)
    axis = 0
    prediction = Prediction(port.name)
    if loss == "cross-entropy":
        y, axis, prediction = _logits(graph, port, y)
    name = distinct_name("scores", [x.name for x in model.outputs])
    port = Port(name, port.dtype, y.shape, tuple(range(len(y.shape))))
    graph = Graph(graph.inputs, graph.nodes, (*graph.outputs, y))
    return replace(model, graph=graph, outputs=(*model.outputs, port)), axis, prediction


def _cross_entropy(logits: Tensor, labels: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """The loss and the error. A single logit is that of class 1, against zero for class 0."""
    is_binary = logits.shape[axis] == 1
    if is_binary:
        logits = concat([logits.like(np.zeros(logits.shape)), logits], axis)
    wanted = labels.one_hot(logits.shape[axis], axis)
    losses = wanted.select(-logits.apply(Softmax(axis, log=True)), logits.like(0.0))
    error = logits.apply(Softmax(axis)) - wanted
    total = losses.reduce("sum", range(logits.rank)) * (1 / math.prod(labels.shape))
    return total, error.take(axis, [1]) if is_binary else error


def _peeled(graph: Graph, y: Value) -> WeightGradient:
    moves: list[Op] = []
    while (node := graph.producers.get(y)) and isinstance(node.op, Reshape | Transpose):
        moves.insert(0, node.op)
        y = node.inputs[0]
    return WeightGradient(y, tuple(moves))


def _weights_last(model: Model, weights: Collection[str]) -> Model:
    pairs = sorted(zip(model.inputs, model.graph.inputs), key=lambda x: x[0].name in weights)
    graph = replace(model.graph, inputs=tuple(x for _, x in pairs))
    return replace(model, graph=graph, inputs=tuple(port for port, _ in pairs))


def step_graph(
    imported: Model, weights: Collection[str], loss: Loss, samples: Mapping[str, Array]
) -> StepGraph:
    """`imported` has the `weights` among its inputs, and `samples` has a few values for all."""
    model, axis, prediction = _with_scores(optimize(imported, samples, BEFORE_GRADIENTS), loss)
    passes = *RELOADABLE_PASSES, on_graph(crop_before_pools)
    model = _weights_last(optimize(model, samples, passes), weights)
    graph = model.graph
    builder = builder_from(graph)
    builder.origin = ("loss",)
    port = model.outputs[-1]
    y = graph.outputs[-1]
    scores = Tensor(builder, y, np.dtype(float)).reshape([port.shape[n] for n in port.axes] or [1])
    name = distinct_name(LABELS, [x.name for x in model.inputs])
    if loss == "mse":
        classes = 0
        labels = Value(scores.shape)
        label_port = Port(name, "float32", port.shape, port.axes)
        error = scores - replace(scores, data=labels)
        total = (error * error).mean(range(error.rank))
        gain = 2 / y.size
    else:
        place = port.axes.index(axis) if port.shape else 0
        classes = max(scores.shape[place], 2)
        labels = Value(resized(scores.shape, place, 1))
        axes = tuple(n - (n > axis) for n in port.axes if n != axis)
        label_port = Port(name, "int64", port.shape[:axis] + port.shape[axis + 1 :], axes)
        total, error = _cross_entropy(scores, replace(scores, data=labels), place)
        gain = 1 / labels.size
    results = [total.reshape([1]).clip(lo=0).value, error.reshape(y.shape).value]
    seed = Value(y.shape)
    trained = {p.name: x for p, x in zip(model.inputs, graph.inputs) if p.name in weights}
    start = replace(scores, data=seed)
    try:
        found = backpropagate(builder, graph, {y: start}, list(trained.values()), STEP_RULES)
    except NoGradient as cause:
        raise InputError(
            f"--train cannot pass node {cause.node.label!r}: {cause}. Train only layers after it."
        ) from None
    if unreached := [k for k, x in trained.items() if x not in found or found[x].is_constant]:
        raise UnreachedWeights(unreached)
    results += (found[x].value for x in trained.values())
    graph = builder.finish((*graph.inputs, labels, seed), (*graph.outputs, *results))
    whole = Model(
        graph,
        (*model.inputs, label_port, _inner_port(seed, "seed", model.inputs)),
        (*model.outputs, *(_inner_port(x, str(n), model.outputs) for n, x in enumerate(results))),
    )
    whole = optimize(whole, {}, AFTER_GRADIENTS)
    graph = whole.graph
    peeled = tuple(_peeled(graph, x) for x in graph.outputs[-len(trained) :])
    outputs = (*graph.outputs[: -len(trained)], *(x.value for x in peeled))
    whole = replace(whole, graph=builder_from(graph).finish(graph.inputs, outputs))
    return StepGraph(whole, tuple(trained), peeled, classes, prediction, gain)


def _inner_port(x: Value, name: str, others: Sequence[Port]) -> Port:
    return Port(distinct_name(name, [port.name for port in others]), "float64", (x.size,), (0,))
