"""The constants of an ONNX graph, and the nodes that carry them to their layers."""

from collections.abc import Iterator
from copy import deepcopy

import numpy as np
import onnx
from onnx import numpy_helper

from hwexport.frontend import nodes
from hwexport.ir.graph import Array

_QUANTIZERS = frozenset({"QuantizeLinear", "DequantizeLinear", "Quant", "IntQuant", "BipolarQuant"})
CARRIERS = _QUANTIZERS | {
    *("Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze")
}
"""These can stand between an initializer and its layer."""


class WeightIndex:
    """Follows operands back to the constants that they come from, and can separate those."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self.graph = graph
        self.producers = {name: node for node in graph.node for name in node.output}
        self.constants = {tensor.name: tensor for tensor in graph.initializer}
        for node in graph.node:
            if node.op_type == "Constant" and node.attribute[0].name == "value":
                self.constants[node.output[0]] = node.attribute[0].t

    def _is_stored_quantized(self, node: onnx.NodeProto) -> bool:
        is_blocked = any(x.name == "block_size" and x.i for x in node.attribute)
        is_constant = all(name in self.constants for name in node.input if name)
        return node.op_type == "DequantizeLinear" and is_constant and not is_blocked

    def chain(self, name: str) -> list[onnx.NodeProto]:
        """The nodes that carry a tensor to `name`, the last one first."""
        found = []
        while (node := self.producers.get(name)) and node.op_type in CARRIERS:
            if self._is_stored_quantized(node):
                break
            found.append(node)
            name = node.input[0]
        return found

    def root(self, name: str) -> str:
        return str(chain[-1].input[0]) if (chain := self.chain(name)) else name

    def array(self, root: str) -> Array | None:
        """The floats of a constant. Integers that the file dequantizes count as those floats."""
        if root in self.constants:
            array = numpy_helper.to_array(self.constants[root])
            return array if array.dtype.kind == "f" and array.size else None
        node = self.producers.get(root)
        if not (node and self._is_stored_quantized(node)):
            return None
        codes, scale, *zero = (numpy_helper.to_array(self.constants[x]) for x in node.input if x)
        shape = [1] * codes.ndim
        if scale.size > 1:
            shape[next((x.i for x in node.attribute if x.name == "axis"), 1)] = -1
        centered = codes.astype(float) - sum(x.astype(float).reshape(shape) for x in zero)
        return np.asarray(centered * scale.reshape(shape), scale.dtype)

    def uses(self, name: str) -> Iterator[tuple[str, int]]:
        """The nodes, by their first result, and the operands in which a constant ends."""
        for node in self.graph.node:
            if name not in node.input:
                yield from [(node.output[0], -1)] * (name in nodes.reads(node))
            for slot in (slot for slot, x in enumerate(node.input) if x == name):
                if node.op_type in CARRIERS and slot == 0:
                    yield from self.uses(node.output[0])
                else:
                    yield node.output[0], slot

    def new_name(self, name: str) -> str:
        taken = {*self.producers, *self.constants, *(x.name for x in self.graph.input)}
        return next(x for n in range(1, len(taken) + 1) if (x := f"{name}_{n}") not in taken)

    def separate(self, reader: str, slot: int, array: Array) -> str:
        """Give one operand a copy of its constant, and of the nodes that carry it."""
        graph = self.graph
        operand = self.producers[reader].input[slot]
        own = name = self.new_name(self.root(operand))
        graph.initializer.append(numpy_helper.from_array(array, own))
        for node in map(deepcopy, reversed(self.chain(operand))):
            node.input[0] = name
            node.name = node.output[0] = name = self.new_name(node.output[0])
            position = next(n for n, x in enumerate(graph.node) if reader in x.output)
            graph.node.insert(position, node)
        self.producers[reader].input[slot] = name
        return own

    def make_initializer(self, root: str, array: Array) -> None:
        if node := self.producers.get(root):
            self.graph.node.remove(node)
            self.graph.initializer.append(numpy_helper.from_array(array, root))
