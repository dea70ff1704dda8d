"""Adds gradient outputs to a float model by a backward pass that reuses the forward values."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from hwexport.autodiff.adjoints import RULES, Backward, GradientRule, Gradients
from hwexport.errors import InputError
from hwexport.frontend.tensor import Tensor, Unsupported
from hwexport.ir.bounds import IRError
from hwexport.ir.graph import Builder, Graph, Node, Op, Value, between
from hwexport.ir.model import Model, Port
from hwexport.ir.ops.floating import ArgMax, Map, Round
from hwexport.ir.ops.pointwise import constant_of
from hwexport.ir.ops.suppression import Suppress


def _tensor(builder: Builder, x: Value) -> Tensor:
    data = constant_of(builder.producers.get(x))
    return Tensor(builder, x if data is None else np.broadcast_to(data, x.shape), np.dtype(float))


def builder_from(graph: Graph) -> Builder:
    """A builder that holds the nodes of `graph` already."""
    builder = Builder()
    builder.producers.update(graph.producers)
    return builder


@RULES.rule(Map)
def _map(op: Map, p: Backward) -> Gradients:
    """The derivative of a scalar function is a scalar function too, and so becomes one table."""
    builder = builder_from(op.body)
    (x,) = op.body.inputs
    slope = gradients(builder, op.body, op.body.outputs[0], [x]).get(x)
    if slope is None or slope.is_constant:
        return [slope and p.g * slope.array]
    return [p.g * p.x.apply(Map(builder.finish([x], [slope.value])))]


@contextmanager
def _naming_node(node: Node) -> Iterator[None]:
    """Turn a rule's refusal into an error that names the node."""
    try:
        with np.errstate(all="ignore"):
            yield
    except (IRError, Unsupported) as error:
        raise InputError(
            f"--grad cannot pass node {node.label!r}: {error}. Name an output that comes before "
            "it, which --outputs can add."
        ) from None


def _is_piecewise_constant(op: Op) -> bool:
    """Whether the operator is piecewise constant, so that its gradient is taken as zero.

    A quantizer does not count. A zero gradient is never what its user wants, so it is refused.
    """
    if isinstance(op, Round):
        return op.compares or bool(np.isinf([op.lo, op.hi]).any())
    return isinstance(op, ArgMax | Suppress)


def _differentiable_from(graph: Graph, inputs: Sequence[Value]) -> set[Value]:
    """The values that depend on `inputs` through a differentiable path."""
    found = set(inputs)
    for node in graph.nodes:
        if found.intersection(node.inputs) and not _is_piecewise_constant(node.op):
            found.update(node.outputs)
    return found


def _why_zero(graph: Graph, y: Value, x: Value) -> str:
    smooth = _differentiable_from(graph, [x])
    before = between(graph.producers, graph.inputs, [y])
    for node in (node for node in before.nodes if smooth.intersection(node.inputs)):
        inner = node.op.body.nodes if isinstance(node.op, Map) else [node]
        for step in (n for n in inner if _is_piecewise_constant(n.op)):
            return f"node {step.label!r} is piecewise constant, and has no gradient"
    return "the output does not depend on that input"


def gradients(
    builder: Builder,
    graph: Graph,
    y: Value,
    inputs: Sequence[Value],
    seed: Tensor | None = None,
    own_rules: Mapping[type[Op], GradientRule] | None = None,
) -> dict[Value, Tensor]:
    """The gradient of the sum of `seed * y` for each value between `inputs` and `y`.

    `own_rules` take the place of those in `RULES`.
    """
    varying = _differentiable_from(graph, inputs)
    found = {y: seed or Tensor(builder, np.ones(y.shape), np.dtype(float))}
    for node in reversed(graph.nodes):
        reached = [result for result in node.outputs if result in found and result in varying]
        if not reached:
            continue
        builder.origin = tuple(f"grad/{name}" for name in node.origin)
        operands = [_tensor(builder, x) for x in node.inputs]
        with _naming_node(node):
            step = Backward(operands, _tensor(builder, reached[0]), found[reached[0]])
            rule = (own_rules or {}).get(type(node.op)) or RULES[node.op]
            partials = rule(node.op, step)
            for x, partial in zip(node.inputs, partials):
                if partial and x in varying:
                    unit_axes = [axis for axis, n in enumerate(x.shape) if n == 1]
                    partial = partial.ranked(len(x.shape)).reduce("sum", unit_axes).expand(x.shape)
                    found[x] = found[x] + partial if x in found else partial
    return found


def _parse_request(model: Model, request: str) -> tuple[int, int]:
    """The port indices for a request `OUTPUT:INPUT`. The names may contain colons too."""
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
    """Add the output `grad_INPUT` for each `OUTPUT:INPUT`. Ports must have their ONNX layout."""
    graph = model.graph
    pairs = [_parse_request(model, request) for request in dict.fromkeys(requests)]
    builder = builder_from(graph)
    results = list(graph.outputs)
    ports = list(model.outputs)
    found = {
        y: gradients(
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
                f"{_why_zero(graph, graph.outputs[y], graph.inputs[x])}. Name another input, or "
                "an earlier tensor, which --outputs can add."
            )
        builder.origin = (name,)
        results.append(gradient.value)
        ports.append(Port(name, source.dtype, source.shape, source.axes))
    return replace(model, graph=builder.finish(graph.inputs, results), outputs=tuple(ports))
