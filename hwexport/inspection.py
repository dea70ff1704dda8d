"""Describes a model: its ports, layers, formats, costs and measured error."""

from dataclasses import asdict
from typing import Any

from hwexport.exporting import port_entry
from hwexport.ir.graph import Node
from hwexport.ir.model import Model
from hwexport.ir.movement import Reshape
from hwexport.ir.pointwise import Lookup
from hwexport.ir.sums import Conv, bit_operations, macs, weight_width


def _weights(node: Node) -> int:
    op = node.op
    return (
        op.weights.size if isinstance(op, Conv) else op.rows.size if isinstance(op, Lookup) else 0
    )


def describe(model: Model) -> dict[str, Any]:
    graph, account = model.graph, asdict(model.account)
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
        "weights": sum(map(_weights, graph.nodes)),
        "bit_operations": bit_operations(graph),
        "layers": list(account.pop("layers")),
        "accuracy": {**account, "outputs": list(account["outputs"])},
        "warnings": list(model.warnings),
    }


def list_nodes(model: Model) -> list[dict[str, Any]]:
    return [
        {
            "names": list(node.origin),
            "primitive": node.op.name,
            "shape": list(node.output.shape),
            "format": str(node.output.bounds),
            "weight_bits": weight_width(node) or None,
            "macs": macs(node),
        }
        for node in model.graph.nodes
        if not isinstance(node.op, Reshape)
    ]
