"""Values, operators, nodes and graphs. The float graph and the integer graph share them."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, lru_cache
from typing import Any, ClassVar, NoReturn

import numpy as np
from numpy.typing import NDArray

from hwexport.ir.bounds import Bounds, IRError
from hwexport.ir.parameters import Parameter
from hwexport.ir.traits import Trait

Array = NDArray[Any]
Shape = tuple[int, ...]

MAX_ELEMENTS = 1 << 28
MAX_RANK = 31
"""NumPy can broadcast 32 axes, and the interpreter needs one for the samples."""


@dataclass(frozen=True, eq=False)
class Value:
    """An SSA value: a tensor of one sample. In the integer graph it also has a proved range."""

    shape: Shape
    proved: Bounds | None = None

    @property
    def bounds(self) -> Bounds:
        if self.proved is None:
            raise IRError("a value of the float graph has no proved range")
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
    """An operator with its attributes. An attribute that holds a `Graph` is a nested body.

    A subclass declares its `traits`, and defines `infer`, `evaluate` and `batched`. To be used in
    the integer graph it also needs `prove`, unless it is monotone.
    """

    traits: ClassVar[frozenset[Trait]]
    in_float_graph: ClassVar[bool] = True
    in_integer_graph: ClassVar[bool] = True
    replaceable: ClassVar[tuple[str, ...]] = ()
    """The attributes that can be parameters."""

    parameters: tuple[Parameter, ...] = field(default=(), kw_only=True)

    @property
    def name(self) -> str:
        return type(self).__name__.lower()

    @property
    def attributes(self) -> dict[str, Any]:
        return {x.name: getattr(self, x.name) for x in fields(self) if x.name != "parameters"}

    def has(self, *traits: Trait) -> bool:
        """Whether the operator has at least one of these traits."""
        return not self.traits.isdisjoint(traits)

    def declared_range(self, attribute: str) -> Bounds | None:
        """The range of an attribute that is a parameter, or None for a constant one."""
        return next((x.bounds for x in self.parameters if x.attribute == attribute), None)

    def range_of(self, attribute: str, array: Array) -> Bounds:
        """The range to assume for `array`, which is the value of `attribute` or a part of it.

        A parameter has its declared range. For a constant, the range of each element is a point.
        """
        return self.declared_range(attribute) or Bounds.of(array, array)

    @property
    def weight_count(self) -> int:
        return 0

    def macs(self, node: Node) -> int:
        """The multiply-accumulates of `node`, which applies this operator, for one sample."""
        return 0

    @abstractmethod
    def infer(self, *shapes: Shape) -> Shape:
        """The result's shape. Raises `IRError` if the operands' shapes are not valid."""

    @abstractmethod
    def evaluate(self, *arrays: Array) -> Array:
        """Compute the result in NumPy. Every array has an extra first axis of samples."""

    @abstractmethod
    def batched(self, count: int) -> Op:
        """The same operator for operands and results that have a batch axis; see `stacked`."""

    def prove(self, *operands: Value) -> Bounds:
        """The range of the integer result, given the ranges of the operands."""
        if not self.has(Trait.MONOTONE):
            raise IRError(f"{self.name} has no integer meaning")
        lows = (x.bounds.lo for x in operands)
        highs = (x.bounds.hi for x in operands)
        return Bounds.of(self.evaluate(*lows), self.evaluate(*highs))

    def infer_all(self, *shapes: Shape) -> tuple[Shape, ...]:
        return (self.infer(*shapes),)

    def evaluate_all(self, *arrays: Array) -> tuple[Array, ...]:
        return (self.evaluate(*arrays),)

    def prove_all(self, *operands: Value) -> tuple[Bounds, ...]:
        return (self.prove(*operands),)


class MultiResultOp(Op):
    """An operator with any number of results.

    A subclass defines `infer_all`, `evaluate_all` and `prove_all`.
    """

    def _not_single(self) -> NoReturn:
        raise TypeError(f"{self.name} has several results")

    def infer(self, *shapes: Shape) -> Shape:
        self._not_single()

    def evaluate(self, *arrays: Array) -> Array:
        self._not_single()


def stacked(shape: Shape, count: int) -> Shape:
    """The shape with a batch axis of `count` in front. A scalar gains a channel axis too."""
    return (count, *(shape or (1,)))


@dataclass(frozen=True, eq=False)
class Node:
    op: Op
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    origin: tuple[str, ...]
    """The names of the ONNX nodes that this node came from, the main one first."""

    @cached_property
    def output(self) -> Value:
        """The only result. Not for a `MultiResultOp`."""
        assert not isinstance(self.op, MultiResultOp), f"{self.op.name} has several results"
        return self.outputs[0]

    @property
    def label(self) -> str:
        return self.origin[0] if self.origin else self.op.name


@dataclass(frozen=True, eq=False)
class Graph:
    """A dataflow graph, with its nodes in topological order."""

    inputs: tuple[Value, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[Value, ...]

    @cached_property
    def producers(self) -> dict[Value, Node]:
        return {y: node for node in self.nodes for y in node.outputs}

    @cached_property
    def values(self) -> tuple[Value, ...]:
        """The inputs, and then the results of each node."""
        return *self.inputs, *self.producers

    @cached_property
    def consumers(self) -> dict[Value, list[Node]]:
        """The nodes that read each value. A node that reads one twice is listed twice."""
        found = defaultdict(list)
        for node in self.nodes:
            for value in node.inputs:
                found[value].append(node)
        return found

    def all_nodes(self) -> Iterator[Node]:
        """Each node, and after a loop the nodes of its body."""
        for node in self.nodes:
            yield node
            if node.op.has(Trait.LOOP):
                yield from node.op.attributes["body"].all_nodes()

    @property
    def has_parameters(self) -> bool:
        return any(node.op.parameters for node in self.all_nodes())

    def uses(self, value: Value) -> int:
        return len(self.consumers[value]) + self.outputs.count(value)

    def used_outputs(self, node: Node) -> list[tuple[int, Value]]:
        """The results of a node that are used, each with its index."""
        return [(index, y) for index, y in enumerate(node.outputs) if self.uses(y)]

    def sole_consumer(self, value: Value) -> Node | None:
        """The node that reads `value`, if nothing else does."""
        readers = self.consumers[value]
        return readers[0] if readers and self.uses(value) == 1 else None


def between(
    producers: Mapping[Value, Node], known: Collection[Value], outputs: Sequence[Value]
) -> Graph:
    """The subgraph that computes `outputs`, cut off at the `known` values, which become inputs."""
    pending = list(outputs)
    needed = set()
    while pending:
        x = pending.pop()
        if x not in needed and x not in known:
            pending += producers[x].inputs
        needed.add(x)
    # Even a constant graph needs an input, from which the interpreter takes the sample count.
    inputs = [x for x in known if x in needed] or [next(iter(known))]
    nodes = dict.fromkeys(node for x, node in producers.items() if x in needed and x not in known)

    def without_known(node: Node) -> Node:
        """Replace results that are inputs of the subgraph, which must not be defined twice."""
        if not any(y in known for y in node.outputs):
            return node
        return replace(node, outputs=tuple(replace(y) if y in known else y for y in node.outputs))

    return Graph(tuple(inputs), tuple(map(without_known, nodes)), tuple(outputs))


def _check_parameters(op: Op, integer: bool) -> None:
    if op.parameters and not integer:  # the passes would fold them as constants
        raise IRError("only the integer graph can have parameters")
    declared = [parameter.attribute for parameter in op.parameters]
    for parameter in op.parameters:
        if parameter.attribute not in op.replaceable:
            raise IRError(f"the attribute {parameter.attribute!r} cannot be a parameter")
        if declared.count(parameter.attribute) > 1:
            raise IRError(f"the attribute {parameter.attribute!r} is declared a parameter twice")
        parameter.check(getattr(op, parameter.attribute))


def results_of(op: Op, operands: Sequence[Value], integer: bool) -> tuple[Value, ...]:
    """Check that `op` is valid on these operands, and make new values for its results."""
    if not (op.in_integer_graph if integer else op.in_float_graph):
        kind = "an integer" if integer else "a float"
        raise IRError(f"{op.name} does not belong in {kind} graph")
    _check_parameters(op, integer)
    shapes = [checked_shape(shape) for shape in op.infer_all(*(x.shape for x in operands))]
    if not integer:
        return tuple(map(Value, shapes))
    proved = op.prove_all(*operands)
    return tuple(Value(shape, bounds.per_channel(shape)) for shape, bounds in zip(shapes, proved))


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
    """Builds a graph node by node, and infers the shape and the range of each result."""

    def __init__(self, integer: bool = False) -> None:
        self.integer = integer
        self.origin: tuple[str, ...] = ()
        self.producers: dict[Value, Node] = {}

    def add(self, op: Op, *inputs: Value, origin: tuple[str, ...] | None = None) -> Value:
        (output,) = self.add_all(op, *inputs, origin=origin)
        return output

    def add_all(
        self, op: Op, *inputs: Value, origin: tuple[str, ...] | None = None
    ) -> tuple[Value, ...]:
        outputs = results_of(op, inputs, self.integer)
        names = self.origin if origin is None else origin
        self.put(Node(op, inputs, outputs, tuple(dict.fromkeys(names))))
        return outputs

    def put(self, node: Node) -> None:
        """Add a node whose results exist already."""
        for y in node.outputs:
            self.producers[y] = node

    def finish(self, inputs: Iterable[Value], outputs: Iterable[Value]) -> Graph:
        """The finished graph, without the nodes that no output needs (dead code elimination)."""
        results = tuple(outputs)
        needed = set(results)
        for y, node in reversed(self.producers.items()):
            if y in needed:
                needed.update(node.inputs)
        nodes = dict.fromkeys(node for y, node in self.producers.items() if y in needed)
        return Graph(tuple(inputs), tuple(nodes), results)


RewriteRule = Callable[[Builder, Node, tuple[Value, ...]], Value | None]
MultiResultRule = Callable[[Builder, Node, tuple[Value, ...]], Mapping[int, Value] | None]


def rewrite(
    graph: Graph,
    rule: RewriteRule | None = None,
    new: dict[Value, Value] | None = None,
    multi_result_rule: MultiResultRule | None = None,
) -> Graph:
    """Rebuild a float graph, letting a rule replace each node.

    A rule gets the builder, the old node and its new operands. It returns the new result, or None
    to keep the node. `multi_result_rule` serves each `MultiResultOp`, and returns the used results
    by index. `new` is filled with the new value for each old one, for rules that look past the
    operands.
    """
    builder = Builder()
    new = {} if new is None else new
    new |= {value: value for value in graph.inputs}
    for node in graph.nodes:
        builder.origin = node.origin
        operands = tuple(new[value] for value in node.inputs)
        if isinstance(node.op, MultiResultOp):
            results = multi_result_rule(builder, node, operands) if multi_result_rule else None
            results = results or dict(enumerate(builder.add_all(node.op, *operands)))
            new |= {node.outputs[index]: y for index, y in results.items()}
        else:
            result = rule(builder, node, operands) if rule else None
            new[node.output] = result or builder.add(node.op, *operands)
    return builder.finish(graph.inputs, (new[value] for value in graph.outputs))
