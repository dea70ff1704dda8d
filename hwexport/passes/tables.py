"""Fuses each subgraph that computes a scalar function into one `Map`, which becomes one table."""

from dataclasses import dataclass

from hwexport.ir.graph import Builder, Graph, Node, Value, rewrite
from hwexport.ir.ops.floating import Affine, Arithmetic, Elementwise, Function, Map, Round
from hwexport.ir.ops.pointwise import Constant, Select

_MAX_FUSED = 128
"""Every node of a region gets a body of its own, so a long chain would take quadratic time."""


@dataclass(frozen=True)
class _PointwiseRegion:
    """The nodes that compute a value from `source` alone, element by element."""

    source: Value
    nodes: frozenset[Node] = frozenset()

    @property
    def needs_table(self) -> bool:
        return any(isinstance(node.op, Function | Map) for node in self.nodes)


def _is_scalar(node: Node) -> bool:
    """Whether `node` applies the same scalar function at every position."""
    if isinstance(node.op, Elementwise):
        return not any(array.ndim for array in node.op.arrays.values())
    return isinstance(node.op, Arithmetic | Select)


def _regions(graph: Graph) -> dict[Value, _PointwiseRegion]:
    constants = {
        n.output: n for n in graph.nodes if isinstance(n.op, Constant) and n.op.data.size == 1
    }
    regions: dict[Value, _PointwiseRegion] = {}
    for node in filter(_is_scalar, graph.nodes):
        parts = []
        for x in node.inputs:
            if x not in constants:
                # A rounding's result is exact and narrow, which makes it the best source.
                starts = x not in regions or isinstance(graph.producers[x].op, Round)
                starts = starts or len(regions[x].nodes) > _MAX_FUSED
                parts.append(_PointwiseRegion(x) if starts else regions[x])
        if len({part.source for part in parts}) == 1 and parts[0].source.shape == node.output.shape:
            own = {node, *(constants[x] for x in node.inputs if x in constants)}
            regions[node.output] = _PointwiseRegion(
                parts[0].source, frozenset(own).union(*(p.nodes for p in parts))
            )
    return regions


def _trimmed(region: _PointwiseRegion) -> _PointwiseRegion:
    """Leave a leading scale or clamp outside the region: it is free, and narrows the table."""
    while True:
        readers = {node for node in region.nodes if region.source in node.inputs}
        first = next(iter(readers))
        if (
            len(readers) > 1
            or not isinstance(first.op, Elementwise)
            or isinstance(first.op, Function | Map)
        ):
            return region
        region = _PointwiseRegion(first.output, region.nodes - readers)


def _body(graph: Graph, region: _PointwiseRegion, result: Value) -> Graph:
    builder = Builder()
    scalars = {region.source: Value(())}
    for node in (node for node in graph.nodes if node in region.nodes):
        op = Constant(node.op.data.reshape(()), ()) if isinstance(node.op, Constant) else node.op
        operands = (scalars[x] for x in node.inputs)
        scalars[node.output] = builder.add(op, *operands, origin=node.origin)
    return builder.finish([scalars[region.source]], [scalars[result]])


def fuse_functions(graph: Graph) -> Graph:
    regions = _regions(graph)
    new: dict[Value, Value] = {}

    def rule(builder: Builder, node: Node, operands: tuple[Value, ...]) -> Value | None:
        region = regions.get(node.output)
        # If the operand has other users, as `gate` has in `1 - gate`, a scale beats a second table.
        scales = isinstance(node.op, Affine) and graph.uses(node.inputs[0]) > 1
        if region is None or not region.needs_table or scales:
            return None
        region = _trimmed(region)
        if isinstance(node.op, Map) and len(region.nodes) == 1:
            return None
        # The region's inner nodes got a `Map` too. Those that end up unused are dropped.
        body = _body(graph, region, node.output)
        inner = sorted(body.nodes, key=lambda n: not isinstance(n.op, Function | Map))
        origin = tuple(name for n in inner for name in n.origin)
        return builder.add(Map(body), new[region.source], origin=origin)

    return rewrite(graph, rule, new)
