"""Describes a model: its ports, layers, formats, costs and measured error."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from hwexport.commands.exporting import port_entry
from hwexport.ir.cost import bit_operations, macs, weight_width
from hwexport.ir.graph import Node
from hwexport.ir.model import Model
from hwexport.ir.ops.movement import Reshape
from hwexport.ir.ops.scan import Scan


def describe(model: Model) -> dict[str, Any]:
    graph = model.graph
    error_report = asdict(model.error_report)
    inputs, outputs = (
        [
            {**port_entry(port, x, {}).model_dump(exclude={"packing"}), "format": str(x.bounds)}
            for port, x in zip(*side)
        ]
        for side in ((model.inputs, graph.inputs), (model.outputs, graph.outputs))
    )
    return {
        "inputs": inputs,
        "outputs": outputs,
        "macs": sum(map(macs, graph.nodes)),
        "weights": sum(node.op.weight_count for node in graph.nodes),
        "bit_operations": bit_operations(graph),
        "layers": list(error_report.pop("layers")),
        "accuracy": {**error_report, "outputs": list(error_report["outputs"])},
        "warnings": list(model.warnings),
    }


def list_nodes(model: Model) -> list[dict[str, Any]]:
    """The nodes of a scan's body stand for it, each with the steps as its first axis."""
    found = []
    for node in model.graph.nodes:
        op = node.op
        found += _entries(op.body.nodes, op.steps) if isinstance(op, Scan) else _entries([node])
    return found


def _entries(nodes: Sequence[Node], steps: int | None = None) -> list[dict[str, Any]]:
    return [
        {
            "names": list(node.origin),
            "primitive": f"scan: {node.op.name}" if steps else node.op.name,
            "shape": [steps, *node.output.shape] if steps else list(node.output.shape),
            "format": str(node.output.bounds),
            "weight_bits": weight_width(node) or None,
            "macs": macs(node) * (steps or 1),
        }
        for node in nodes
        if not isinstance(node.op, Reshape)
    ]
