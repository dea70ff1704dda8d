"""Prints a graph as text, one node a line."""

from collections.abc import Iterator
from dataclasses import fields

import numpy as np

from hwexport.ir.graph import Graph, Value
from hwexport.ir.ops.window import WindowAxis
from hwexport.wording import format_shape


def format_graph(graph: Graph) -> str:
    return "\n".join(_lines(graph))


def _lines(graph: Graph) -> Iterator[str]:
    names = {value: f"%{i}" for i, value in enumerate(graph.values)}
    for value in graph.inputs:
        yield f"{names[value]}: {_type(value)} = input"
    for node in graph.nodes:
        bodies = {k: v for k, v in node.op.attributes.items() if isinstance(v, Graph)}
        arguments = [names[value] for value in node.inputs] + [
            f"{key}={_attribute(item)}"
            for key, item in node.op.attributes.items()
            if key not in bodies and not callable(item)
        ]
        arguments += [f"{p.attribute}: {p.name!r} in {p.lo}..{p.hi}" for p in node.op.parameters]
        call = f"{node.op.name}({', '.join(arguments)})"
        origin = f"  # {', '.join(map(repr, node.origin))}" if node.origin else ""
        results = ", ".join(f"{names[y]}: {_type(y)}" for y in node.outputs)
        yield f"{results} = {call}{origin}"
        for key, body in bodies.items():
            yield f"  {key}:"
            yield from (f"    {line}" for line in _lines(body))
    yield f"return {', '.join(names[value] for value in graph.outputs)}"


def _type(value: Value) -> str:
    if value.proved is None:
        return f"float[{format_shape(value.shape)}]"
    return f"{value.bounds}[{format_shape(value.shape)}] in {value.bounds.min}..{value.bounds.max}"


def _attribute(item: object) -> str:
    if isinstance(item, np.ndarray):
        if item.size == 1:
            return str(item.item())
        return f"<{format_shape(item.shape)} in {item.min():g}..{item.max():g}>"
    if isinstance(item, WindowAxis):
        changed = (f for f in fields(item) if getattr(item, f.name) != f.default)
        return "{" + " ".join(f"{f.name}={getattr(item, f.name)}" for f in changed) + "}"
    if isinstance(item, tuple):
        return f"[{', '.join(map(_attribute, item))}]"
    return str(item)
