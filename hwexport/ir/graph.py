"""The structure that the real and the integer graph share."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property, lru_cache
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from hwexport.ir.bounds import Bounds, IRError

Array = NDArray[Any]
Shape = tuple[int, ...]

MAX_ELEMENTS = 1 << 28
MAX_RANK = 31
"""NumPy can broadcast 32 axes, and the samples take one."""


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor of one sample. Only the integer graph's values have bounds."""

    shape: Shape
    proved: Bounds | None = None

    @property
    def bounds(self) -> Bounds:
        if self.proved is None:
            raise IRError("a real value has no proved range")
        return self.proved

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def channels(self) -> int:
        """The length of the last axis."""
        return self.shape[-1] if self.shape else 1

    @property
    def rows(self) -> int:
        """How many vectors of `channels` elements the tensor holds."""
        return self.size // self.channels


@dataclass(frozen=True, eq=False)
class Op(ABC):
    """An operator with its constants. A field that holds a `Graph` is a nested body."""

    real: ClassVar[bool] = True
    integer: ClassVar[bool] = True

    @property
    def name(self) -> str:
        return type(self).__name__.lower()

    @property
    def attributes(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @abstractmethod
    def infer(self, *shapes: Shape) -> Shape:
        """The result's shape. Raises `IRError` if the operands do not suit."""

    @abstractmethod
    def evaluate(self, *arrays: Array) -> Array:
        """The operator's meaning. Every array has an extra first axis of samples."""

    def prove(self, *operands: Value) -> Bounds:
        """The interval that the result can reach, in the integer graph."""
        raise IRError(f"{self.name} has no integer meaning")


@dataclass(frozen=True, eq=False)
class Node:
    op: Op
    inputs: tuple[Value, ...]
    output: Value
    origin: tuple[str, ...]
    """The ONNX nodes that this one came from, the principal one first."""

    @property
    def label(self) -> str:
        return self.origin[0] if self.origin else self.op.name


@dataclass(frozen=True, eq=False)
class Graph:
    """Nodes in an order in which they can run."""

    inputs: tuple[Value, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[Value, ...]

    @cached_property
    def producers(self) -> dict[Value, Node]:
        return {node.output: node for node in self.nodes}

    @cached_property
    def values(self) -> tuple[Value, ...]:
        """The inputs, and then each node's result."""
        return *self.inputs, *self.producers

    @cached_property
    def consumers(self) -> dict[Value, list[Node]]:
        """The nodes that read each value, once for every operand that it fills."""
        found = defaultdict(list)
        for node in self.nodes:
            for value in node.inputs:
                found[value].append(node)
        return found

    def uses(self, value: Value) -> int:
        return len(self.consumers[value]) + self.outputs.count(value)

    def sole_consumer(self, value: Value) -> Node | None:
        """The node that reads `value`, if nothing else does."""
        readers = self.consumers[value]
        return readers[0] if readers and self.uses(value) == 1 else None


def between(
    producers: Mapping[Value, Node], known: Collection[Value], outputs: Sequence[Value]
) -> Graph:
    """The part of a graph that computes `outputs` from the nearest of the `known` values."""
    pending, needed = list(outputs), set()
    while pending:
        if (x := pending.pop()) not in needed:
            needed.add(x)
            pending += () if x in known else producers[x].inputs
    inputs = [x for x in known if x in needed] or [next(iter(known))]  # it counts the samples
    nodes = (node for x, node in producers.items() if x in needed and x not in known)
    return Graph(tuple(inputs), tuple(nodes), tuple(outputs))


def result_of(op: Op, operands: Sequence[Value], integer: bool) -> Value:
    """A fresh value with the shape and the bounds that `op` gives."""
    if not (op.integer if integer else op.real):
        raise IRError(f"{op.name} does not belong in {'an integer' if integer else 'a real'} graph")
    shape = checked_shape(op.infer(*(value.shape for value in operands)))
    return Value(shape, op.prove(*operands).per_channel(shape) if integer else None)


def checked_shape(shape: Iterable[int]) -> Shape:
    dims = tuple(int(n) for n in shape)
    if any(n < 1 for n in dims):
        raise IRError(f"a tensor of shape {list(dims)} is empty")
    if len(dims) > MAX_RANK:
        raise IRError(f"a tensor of {len(dims)} axes is past the limit of {MAX_RANK}")
    if math.prod(dims) > MAX_ELEMENTS:
        raise IRError(f"a tensor of shape {list(dims)} is past the limit of 2^28 elements")
    return dims


@lru_cache(maxsize=4096)
def broadcast(*shapes: Shape) -> Shape:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise IRError(f"shapes {[list(s) for s in shapes]} do not broadcast") from None


class Builder:
    """Makes a graph node by node, working out shapes and bounds on the way."""

    def __init__(self, integer: bool = False) -> None:
        self.integer = integer
        self.origin: tuple[str, ...] = ()
        self.producers: dict[Value, Node] = {}

    def add(self, op: Op, *inputs: Value, origin: tuple[str, ...] | None = None) -> Value:
        output = result_of(op, inputs, self.integer)
        names = self.origin if origin is None else origin
        self.producers[output] = Node(op, inputs, output, tuple(dict.fromkeys(names)))
        return output

    def finish(self, inputs: Iterable[Value], outputs: Iterable[Value]) -> Graph:
        """The graph of the nodes that the outputs need."""
        results = tuple(outputs)
        needed = set(results)
        for node in reversed(self.producers.values()):
            if node.output in needed:
                needed.update(node.inputs)
        nodes = tuple(node for node in self.producers.values() if node.output in needed)
        return Graph(tuple(inputs), nodes, results)


Rule = Callable[[Builder, Node, tuple[Value, ...]], Value | None]


def rewrite(graph: Graph, rule: Rule, new: dict[Value, Value] | None = None) -> Graph:
    """Rebuild a real graph, letting `rule` replace each node.

    The rule gets the old node and its new operands, and returns None to keep the node. A rule
    that looks further back passes `new`, which is filled with what each old value has become.
    """
    builder, new = Builder(), {} if new is None else new
    new |= {value: value for value in graph.inputs}
    for node in graph.nodes:
        builder.origin = node.origin
        operands = tuple(new[value] for value in node.inputs)
        new[node.output] = rule(builder, node, operands) or builder.add(node.op, *operands)
    return builder.finish(graph.inputs, (new[value] for value in graph.outputs))
