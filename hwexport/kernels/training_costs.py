"""What a phase of training costs on any target: its products, and the memory between kernels."""

from hwexport.ir.cost import macs
from hwexport.ir.graph import Node, Value
from hwexport.ir.ops.pointwise import Binary
from hwexport.ir.training import Phase
from hwexport.kernels.fusion import partition
from hwexport.kernels.groups import view_source


def _products(node: Node) -> int:
    is_product = isinstance(node.op, Binary) and node.op.kind == "multiply"
    return node.output.size if is_product else macs(node)


def products(phase: Phase) -> int:
    """Its MACs. Those of a depthwise layer, or of an outer product, are pointwise products."""
    return sum(map(_products, phase.model.graph.nodes))


def activation_bytes(phase: Phase) -> int:
    """The most bytes that are live at once in its stored tensors, variables aside."""
    graph = phase.model.graph
    variables = (*phase.read_values.values(), *phase.written_values.values())
    held = {view_source(graph, x) for x in variables}
    live: set[Value] = {view_source(graph, y) for y in graph.outputs}
    peak = 0
    for group in reversed(partition(graph)):
        results = group.scan_results or (group.result,)
        live.update(results, group.reads)
        peak = max(peak, sum(x.size * x.bounds.dtype.itemsize for x in live - held))
        live.difference_update(results)
    return peak
