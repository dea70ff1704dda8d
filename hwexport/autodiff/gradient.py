"""Adds gradient outputs to a float model by a backward pass that reuses the forward values."""

from collections.abc import Sequence
from dataclasses import replace

from hwexport.autodiff.backward import NoGradient, backpropagate, builder_from, ones_like
from hwexport.autodiff.dependence import differentiable_from, has_zero_gradient
from hwexport.errors import InputError
from hwexport.frontend.tensor import Tensor
from hwexport.ir.graph import Builder, Graph, Value, between
from hwexport.ir.model import Model, Port
from hwexport.ir.ops.floating import Map
from hwexport.ir.ops.scan import Scan


def _why_zero(graph: Graph, y: Value, x: Value) -> str:
    smooth = differentiable_from(graph, [x])
    before = between(graph.producers, graph.inputs, [y])
    for node in (node for node in before.nodes if smooth.intersection(node.inputs)):
        inner = node.op.body.nodes if isinstance(node.op, Map | Scan) else [node]
        for step in (n for n in inner if has_zero_gradient(n.op)):
            return f"node {step.label!r} is piecewise constant, and has no gradient"
    return "the output does not depend on that input"


def _gradients(
    builder: Builder, graph: Graph, y: Value, inputs: Sequence[Value]
) -> dict[Value, Tensor]:
    """The gradient of the sum of `y` with respect to each value between `inputs` and `y`."""
    try:
        return backpropagate(builder, graph, {y: ones_like(builder, y)}, inputs)
    except NoGradient as error:
        raise InputError(
            f"--grad cannot pass node {error.node.label!r}: {error}. Name an output that comes "
            "before it, which --outputs can add."
        ) from None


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
                f"{_why_zero(graph, graph.outputs[y], graph.inputs[x])}. Name another input, or "
                "an earlier tensor, which --outputs can add."
            )
        builder.origin = (name,)
        results.append(gradient.value)
        ports.append(Port(name, source.dtype, source.shape, source.axes))
    return replace(model, graph=builder.finish(graph.inputs, results), outputs=tuple(ports))
