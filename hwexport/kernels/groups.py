"""Fusion groups, and the table that says which kind of stage computes each primitive."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property

from hwexport.ir.graph import Graph, Node, Value
from hwexport.ir.ops.movement import Reshape
from hwexport.ir.ops.reductions import Conv, MatMul, Pool, Reduce
from hwexport.ir.ops.scan import BatchedScan, Scan
from hwexport.ir.rules import Rules
from hwexport.ir.traits import Trait
from hwexport.kernels.strides import StridedView, strided_view


class FusionKind(Enum):
    """How a node becomes code. A fusion group has at most one of the last three kinds."""

    INLINE = auto()
    """Its row in `ELEMENT_RULES` computes an element wherever one is needed."""
    INLINE_LOOP = auto()
    """The same, with a loop over an axis of the operand."""
    WINDOW = auto()
    """By a `WindowStage`, from a stored operand."""
    MATMUL = auto()
    """By a `MatrixStage`, from stored operands."""
    SCAN = auto()
    """By the stages of a `ScanSchedule`. All its operands and results are stored."""


FUSION_KINDS = Rules[FusionKind](
    "Kernel fusion",
    {
        Trait.POINTWISE: FusionKind.INLINE,
        Trait.MOVEMENT: FusionKind.INLINE,
        Reduce: FusionKind.INLINE_LOOP,
        Conv: FusionKind.WINDOW,
        Pool: FusionKind.WINDOW,
        MatMul: FusionKind.MATMUL,
        Scan: FusionKind.SCAN,
        BatchedScan: FusionKind.SCAN,
    },
)


@dataclass(frozen=True)
class FusionGroup:
    """The nodes that compute one stored tensor, `result`, from the stored tensors in `reads`."""

    result: Value
    nodes: tuple[Node, ...]
    reads: tuple[Value, ...]
    scan_results: tuple[Value, ...] = ()
    """The used results of a scan. Once the scan is scheduled, `result` is its scratch memory."""

    @property
    def label(self) -> str:
        return (self.scan or self.window or self.matmul or self.nodes[-1]).label

    @cached_property
    def graph(self) -> Graph:
        return Graph(self.reads, self.nodes, self.scan_results or (self.result,))

    def _find(self, kind: FusionKind) -> Node | None:
        return next((node for node in self.nodes if FUSION_KINDS[node.op] is kind), None)

    @cached_property
    def window(self) -> Node | None:
        """The group's convolution or pool."""
        return self._find(FusionKind.WINDOW)

    @property
    def convolves(self) -> bool:
        return bool(self.window and isinstance(self.window.op, Conv))

    @cached_property
    def matmul(self) -> Node | None:
        return self._find(FusionKind.MATMUL)

    @cached_property
    def scan(self) -> Node | None:
        return self._find(FusionKind.SCAN)

    @property
    def source(self) -> Value:
        """The stored tensor that the convolution or pool reads."""
        assert self.window
        return view_source(self.graph, self.window.inputs[0])

    @cached_property
    def matmul_operands(self) -> list[StridedView | None]:
        """Each operand of the matrix product as a view of a stored tensor, if it is one."""
        assert self.matmul
        return [strided_view(self.graph, x) for x in self.matmul.inputs]


def merged(run: Sequence[FusionGroup]) -> FusionGroup:
    """One group for several, of which only the last stores its result. `window` is the first's."""
    if len(run) == 1:
        return run[0]
    inner = {group.result for group in run}
    nodes = dict.fromkeys(node for group in run for node in group.nodes)
    reads = dict.fromkeys(x for group in run for x in group.reads if x not in inner)
    return FusionGroup(run[-1].result, tuple(nodes), tuple(reads))


def is_view(node: Node) -> bool:
    """Whether the node is a reshape that keeps the channels, and so the layout in memory."""
    return isinstance(node.op, Reshape) and node.output.channels == node.inputs[0].channels


def is_row_reduction(node: Node) -> bool:
    """Whether the node is a `Reduce` over the channels."""
    return isinstance(node.op, Reduce) and node.op.axis == len(node.output.shape) - 1


def view_source(graph: Graph, x: Value) -> Value:
    """The tensor of which `x` is a view, or else `x` itself."""
    while (node := graph.producers.get(x)) and is_view(node):
        x = node.inputs[0]
    return x
