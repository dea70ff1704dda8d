"""The backward pass over a float graph. It goes into scalar functions and the bodies of scans."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import partial

import numpy as np

from hwexport.autodiff.adjoints import RULES, Backward, GradientRule, Gradients, tensor_of
from hwexport.autodiff.dependence import differentiable_from
from hwexport.autodiff.scans import scan_gradients
from hwexport.frontend.tensor import Tensor, Unsupported
from hwexport.ir.bounds import IRError
from hwexport.ir.graph import Builder, Graph, Node, Op, Value
from hwexport.ir.ops.floating import Map
from hwexport.ir.ops.scan import Scan

OwnRules = Mapping[type[Op], GradientRule] | None
"""Rules that take the place of those in `RULES`."""


class NoGradient(Exception):
    """The backward pass cannot go through `node`. The message says why."""

    def __init__(self, node: Node, cause: str) -> None:
        super().__init__(cause)
        self.node = node


def builder_from(graph: Graph) -> Builder:
    """A builder that holds the nodes of `graph` already."""
    builder = Builder()
    builder.producers.update(graph.producers)
    return builder


def ones_like(builder: Builder, y: Value) -> Tensor:
    """The gradient of the sum of `y` with respect to `y`."""
    return Tensor(builder, np.ones(y.shape), np.dtype(float))


@RULES.rule(Map)
def _map(op: Map, p: Backward) -> Gradients:
    """The derivative of a scalar function is a scalar function too, and so becomes one table."""
    builder = builder_from(op.body)
    (x,) = op.body.inputs
    (y,) = op.body.outputs
    slope = backpropagate(builder, op.body, {y: ones_like(builder, y)}, [x]).get(x)
    if slope is None or slope.is_constant:
        return [slope and p.g * slope.array]
    return [p.g * p.x.apply(Map(builder.finish([x], [slope.value])))]


@contextmanager
def _naming_node(node: Node) -> Iterator[None]:
    try:
        with np.errstate(all="ignore"):
            yield
    except (IRError, Unsupported) as error:
        raise NoGradient(node, str(error)) from None


def _partials(
    builder: Builder,
    node: Node,
    reached: Mapping[Value, Tensor],
    varying: Collection[Value],
    own_rules: OwnRules,
) -> Gradients:
    if isinstance(node.op, Scan):
        inner = builder_from(node.op.body)
        through_body = partial(backpropagate, inner, node.op.body, own_rules=own_rules)
        return scan_gradients(builder, node, reached, varying, inner, through_body)
    operands = [tensor_of(builder, x) for x in node.inputs]
    step = Backward(operands, tensor_of(builder, node.output), reached[node.output])
    rule = (own_rules or {}).get(type(node.op)) or RULES[node.op]
    return rule(node.op, step)


def backpropagate(
    builder: Builder,
    graph: Graph,
    seeds: Mapping[Value, Tensor],
    sources: Collection[Value],
    own_rules: OwnRules = None,
) -> dict[Value, Tensor]:
    """The gradient with respect to each value between `sources` and `seeds`.

    `seeds` holds the gradients with respect to some values. `builder` holds the graph's nodes.
    """
    varying = differentiable_from(graph, sources)
    found = dict(seeds)
    for node in reversed(graph.nodes):
        reached = {y: found[y] for y in node.outputs if y in found and y in varying}
        if not reached or varying.isdisjoint(node.inputs):
            continue
        builder.origin = tuple(f"grad/{name}" for name in node.origin)
        with _naming_node(node):
            for x, part in zip(node.inputs, _partials(builder, node, reached, varying, own_rules)):
                if part and x in varying:
                    unit_axes = [axis for axis, n in enumerate(x.shape) if n == 1]
                    part = part.ranked(len(x.shape)).reduce("sum", unit_axes).expand(x.shape)
                    found[x] = found[x] + part if x in found else part
    return found
