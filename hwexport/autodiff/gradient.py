"""Reverse-mode differentiation of the real graph. The result shares the forward part."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from hwexport.autodiff.adjoints import RULES, Backward, Gradients
from hwexport.errors import InputError
from hwexport.frontend.tensor import Tensor, Unsupported
from hwexport.ir.bounds import IRError
from hwexport.ir.graph import Builder, Graph, Node, Op, Value, between
from hwexport.ir.model import Model, Port
from hwexport.ir.ops.floating import ArgMax, Map, Round
from hwexport.ir.ops.pointwise import constant_of


def _tensor(builder: Builder, x: Value) -> Tensor:
    data = constant_of(builder.producers.get(x))
    return Tensor(builder, x if data is None else np.broadcast_to(data, x.shape), np.dtype(float))


def _continued(graph: Graph) -> Builder:
    builder = Builder()
    builder.producers.update(graph.producers)
    return builder


@RULES.rule(Map)
def _map(op: Map, p: Backward) -> Gradients:
    """The derivative of a function of one number is another, and so one table."""
    builder = _continued(op.body)
    (x,) = op.body.inputs
    slope = _gradients(builder, op.body, op.body.outputs[0], [x]).get(x)
    if slope is None or slope.is_constant:
        return [slope and p.g * slope.array]
    return [p.g * p.x.apply(Map(builder.finish([x], [slope.value])))]


@contextmanager
def _blaming(node: Node) -> Iterator[None]:
    try:
        with np.errstate(all="ignore"):
            yield
    except (IRError, Unsupported) as error:
        raise InputError(
            f"--grad cannot pass node {node.label!r}: {error}. Name an output that comes before "
            "it, which --outputs can add."
        ) from None


def _is_stepwise(op: Op) -> bool:
    """Its gradient is zero. So is a quantizer's, but nobody who asks for one means that."""
    if isinstance(op, Round):
        return op.compares or bool(np.isinf([op.lo, op.hi]).any())
    return isinstance(op, ArgMax)


def _following(graph: Graph, inputs: Sequence[Value]) -> set[Value]:
    """The values that change smoothly with the inputs."""
    found = set(inputs)
    for node in graph.nodes:
        if found.intersection(node.inputs) and not _is_stepwise(node.op):
            found.update(node.outputs)
    return found


def _why_none(graph: Graph, y: Value, x: Value) -> str:
    smooth = _following(graph, [x])
    before = between(graph.producers, graph.inputs, [y])
    for node in (node for node in before.nodes if smooth.intersection(node.inputs)):
        inner = node.op.body.nodes if isinstance(node.op, Map) else [node]
        for step in (n for n in inner if _is_stepwise(n.op)):
            return f"node {step.label!r} goes in steps, and has no gradient"
    return "the output does not depend on that input"


def _gradients(
    builder: Builder, graph: Graph, y: Value, inputs: Sequence[Value]
) -> dict[Value, Tensor]:
    """Those of the sum of `y`, for each value between the inputs and `y` that has a say in it."""
    varying = _following(graph, inputs)
    found = {y: Tensor(builder, np.ones(y.shape), np.dtype(float))}
    for node in reversed(graph.nodes):
        reached = [result for result in node.outputs if result in found and result in varying]
        if not reached:
            continue
        builder.origin = tuple(f"grad/{name}" for name in node.origin)
        operands = [_tensor(builder, x) for x in node.inputs]
        with _blaming(node):
            step = Backward(operands, _tensor(builder, reached[0]), found[reached[0]])
            shares = RULES[node.op](node.op, step)
            for x, share in zip(node.inputs, shares):
                if share and x in varying:
                    spread = [axis for axis, n in enumerate(x.shape) if n == 1]
                    share = share.ranked(len(x.shape)).reduce("sum", spread).expand(x.shape)
                    found[x] = found[x] + share if x in found else share
    return found


def _pair(model: Model, request: str) -> tuple[int, int]:
    """The numbers of the output and the input. Their names may hold colons too."""
    outputs, inputs = ([port.name for port in side] for side in (model.outputs, model.inputs))
    for at in (at for at, letter in enumerate(request) if letter == ":"):
        if request[:at] in outputs and request[at + 1 :] in inputs:
            pair = outputs.index(request[:at]), inputs.index(request[at + 1 :])
            break
    else:
        raise InputError(
            f"--grad {request} is not OUTPUT:INPUT, with an output among {outputs} and an input "
            f"among {inputs}. For an inner tensor, name it in --outputs too."
        )
    for side, port in ("output", model.outputs[pair[0]]), ("input", model.inputs[pair[1]]):
        if not port.dtype.startswith("float"):
            raise InputError(
                f"--grad {request}: the {side} {port.name!r} holds {port.dtype}, and only floats "
                f"have a gradient. Name a float {side}, or export the model with this one as float."
            )
    return pair


def with_gradients(model: Model, requests: Sequence[str]) -> Model:
    """Adds the output `grad_INPUT` for each `OUTPUT:INPUT`. Ports must have their ONNX layout."""
    graph = model.graph
    pairs = [_pair(model, request) for request in dict.fromkeys(requests)]
    builder = _continued(graph)
    results = list(graph.outputs)
    ports = list(model.outputs)
    found = {
        y: _gradients(
            builder, graph, graph.outputs[y], [graph.inputs[x] for of, x in pairs if of == y]
        )
        for y in dict(pairs)
    }
    for y, x in pairs:
        source = model.inputs[x]
        gradient = found[y].get(graph.inputs[x])
        name = f"grad_{source.name}"
        if name in (port.name for port in ports):
            raise InputError(f"--grad would add a second output {name!r}. Name each input once.")
        if gradient is None:
            raise InputError(
                f"--grad {model.outputs[y].name}:{source.name} would be zero everywhere: "
                f"{_why_none(graph, graph.outputs[y], graph.inputs[x])}. Name another input, or "
                "an earlier tensor, which --outputs can add."
            )
        builder.origin = (name,)
        results.append(gradient.value)
        ports.append(Port(name, source.dtype, source.shape, source.axes))
    return replace(model, graph=builder.finish(graph.inputs, results), outputs=tuple(ports))
