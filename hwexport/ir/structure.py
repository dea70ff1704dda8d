"""Compares the structure of two integer models: all but parameters' values, scales and names."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from hwexport.ir.graph import Graph, Node, Value
from hwexport.ir.model import Model, Port

Trait = tuple[str, Any]
"""What is compared, as a phrase, and its value."""


def _port_traits(port: Port, x: Value) -> Iterator[Trait]:
    yield "the name", port.name
    yield "the shape", list(port.shape)
    yield "the type", port.dtype
    yield "the layout", (list(port.axes), list(x.shape))
    yield "codes in", f"{x.bounds.min}..{x.bounds.max}"


def _node_traits(node: Node, numbers: dict[Value, int]) -> Iterator[Trait]:
    op = node.op
    yield "the operator", op.name
    yield "results of shape", [list(y.shape) for y in node.outputs]
    yield "as operands the tensors", [numbers[x] for x in node.inputs]
    for name, item in op.attributes.items():
        parts = item if isinstance(item, tuple) else (item,)
        if isinstance(item, Graph):
            continue
        if any(isinstance(part, np.ndarray) for part in parts):
            yield f"{name} of shape", [list(part.shape) for part in parts]
        declared = op.declared_range(name)
        yield name, f"from {declared.min} to {declared.max}" if declared else "fixed"
        if not declared:
            yield name, item.tolist() if isinstance(item, np.ndarray) else _listed(item)


def _listed(item: Any) -> Any:
    if isinstance(item, tuple):
        return [part.tolist() if isinstance(part, np.ndarray) else part for part in item]
    return item


def _differing(what: str, new: Iterator[Trait], old: Iterator[Trait]) -> Iterator[str]:
    for (phrase, found), (_, due) in zip(new, old):
        if found != due:
            yield f"{what} has {phrase} {found!s:.80}, where the export has {due!s:.80}"


def _graph_differences(new: Graph, old: Graph) -> Iterator[str]:
    numbers = {x: n for graph in (new, old) for n, x in enumerate(graph.values)}
    for ours, theirs in zip(new.nodes, old.nodes):
        what = f"layer {ours.label!r}"
        yield from _differing(what, _node_traits(ours, numbers), _node_traits(theirs, numbers))
        if body := ours.op.attributes.get("body"):
            yield from _graph_differences(body, theirs.op.attributes["body"])
    for node in new.nodes[len(old.nodes) :]:
        yield f"it goes on with layer {node.label!r}, where the export ends"
    for node in old.nodes[len(new.nodes) :]:
        yield f"it ends before the export's layer {node.label!r}"
    if [numbers[y] for y in new.outputs] != [numbers[y] for y in old.outputs]:
        yield "its outputs come from other layers than the export's"


def _port_differences(side: str, new: Model, old: Model) -> Iterator[str]:
    ours, theirs = (
        list(zip(getattr(model, side), getattr(model.graph, side))) for model in (new, old)
    )
    if len(ours) != len(theirs):
        yield f"it has {len(ours)} {side[:-1]}(s), where the export has {len(theirs)}"
    for one, other in zip(ours, theirs):
        what = f"{side[:-1]} {one[0].name!r}"
        yield from _differing(what, _port_traits(*one), _port_traits(*other))


def _differences(new: Model, old: Model) -> Iterator[str]:
    yield from _port_differences("inputs", new, old)
    yield from _graph_differences(new.graph, old.graph)
    yield from _port_differences("outputs", new, old)
    if new.states != old.states:
        yield "it keeps other states than the export"


def first_difference(new: Model, old: Model) -> str | None:
    """A clause on the first place where `new` has another structure than the export's `old`."""
    return next(_differences(new, old), None)


def with_names_of(new: Graph, old: Graph) -> Graph:
    """`new` with the node names of `old`, which has its structure. Targets name their parts so."""
    nodes = []
    for ours, theirs in zip(new.nodes, old.nodes, strict=True):
        op = ours.op
        if body := op.attributes.get("body"):
            renamed: dict[str, Any] = {"body": with_names_of(body, theirs.op.attributes["body"])}
            op = replace(op, **renamed)
        nodes.append(Node(op, ours.inputs, ours.outputs, theirs.origin))
    return replace(new, nodes=tuple(nodes))
