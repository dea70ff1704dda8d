"""A step is what one kernel stage computes: a stored tensor, from other stored tensors."""

from dataclasses import dataclass
from functools import cached_property

from hwexport.ir.graph import Graph, Node, Value
from hwexport.ir.ops.movement import Reshape
from hwexport.ir.ops.reductions import Conv, MatMul, Pool, Reduce
from hwexport.ir.ops.scan import Scan
from hwexport.kernels.strides import Strides, strides_of


@dataclass(frozen=True)
class FusionGroup:
    """The nodes that compute one stored tensor from others."""

    result: Value
    nodes: tuple[Node, ...]
    reads: tuple[Value, ...]
    others: tuple[Value, ...] = ()
    """The results of a scan that something reads. Its `result` is then its scratch memory."""

    @property
    def label(self) -> str:
        return (self.scan or self.window or self.product or self.nodes[-1]).label

    @cached_property
    def graph(self) -> Graph:
        return Graph(self.reads, self.nodes, self.others or (self.result,))

    @property
    def source(self) -> Value:
        """The stored tensor that the window slides over."""
        assert self.window
        return underlying(self.graph, self.window.inputs[0])

    @property
    def window(self) -> Node | None:
        return next((node for node in self.nodes if isinstance(node.op, Conv | Pool)), None)

    @cached_property
    def factors(self) -> list[Strides | None]:
        """Where the operands of its matrix product lie."""
        assert self.product
        return [strides_of(self.graph, x) for x in self.product.inputs]

    @property
    def scan(self) -> Node | None:
        return next((node for node in self.nodes if isinstance(node.op, Scan)), None)

    @property
    def product(self) -> Node | None:
        return next((node for node in self.nodes if isinstance(node.op, MatMul)), None)


def is_view(node: Node) -> bool:
    """A reshape that keeps rows and channels leaves the stored form as it is."""
    return isinstance(node.op, Reshape) and node.output.channels == node.inputs[0].channels


def is_row_reduction(node: Node) -> bool:
    return isinstance(node.op, Reduce) and node.op.axis == len(node.output.shape) - 1


def underlying(graph: Graph, x: Value) -> Value:
    while (node := graph.producers.get(x)) and is_view(node):
        x = node.inputs[0]
    return x
