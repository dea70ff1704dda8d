"""Finds the DynamicQuantizeLinear nodes whose scale only ever multiplies their own codes.

ONNX gives a tensor of zeros the scale 1. That may be thousands of times the usual scale, and would
cost it as many levels of its format. Where it only multiplies zeros, it can be left out.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from copy import copy

import onnx

from hwexport.frontend.nodes import reads

UNSEEN_SCALE = "hwexport_unseen_scale"
"""The attribute that marks such a node."""
_Readers = Mapping[str, Sequence[onnx.NodeProto]]
_FORMAT_INPUTS = {
    "DequantizeLinear": [(0, 1, 2)],
    "MatMulIntegerToFloat": [(0, 2, 4), (1, 3, 5)],
    "QAttention": [(0, 3, 6)],
}
"""For each operand of an operator that dequantizes: the indices of codes, scale and zero point."""
_MAX_FACTORS = 2


def _has_inputs(node: onnx.NodeProto, indices: Sequence[int], names: Sequence[str]) -> bool:
    return [node.input[i] for i in indices if i < len(node.input)] == list(names)


def _is_unseen(node: onnx.NodeProto, readers: _Readers, outputs: Collection[str]) -> bool:
    codes, scale, zero = node.output
    sums = {
        cast.output[0]
        for user in readers[codes]
        if user.op_type in ("ConvInteger", "MatMulInteger")
        if any(_has_inputs(user, (side, side + 2), (codes, zero)) for side in (0, 1))
        for cast in readers[user.output[0]]
        if cast.op_type == "Cast"
    }

    def vanishes(name: str, user: onnx.NodeProto, factors: int) -> bool:
        if user.op_type == "Mul":
            return bool(sums.intersection(user.input)) or is_unseen(user.output[0], factors + 1)
        operands = _FORMAT_INPUTS.get(user.op_type, ())
        return any(_has_inputs(user, indices, (codes, name, zero)) for indices in operands)

    def is_unseen(name: str, factors: int) -> bool:
        if name in outputs or factors > _MAX_FACTORS:
            return False
        return all(vanishes(name, user, factors) for user in readers[name])

    return is_unseen(scale, 0)


def mark_unseen_scales(
    nodes: Sequence[onnx.NodeProto], outputs: Collection[str]
) -> list[onnx.NodeProto]:
    readers = defaultdict(list)
    for node in nodes:
        for name in reads(node):
            readers[name].append(node)
    marked = list(nodes)
    for index, node in enumerate(nodes):
        is_dynamic = node.op_type == "DynamicQuantizeLinear" and len(node.output) == 3
        if is_dynamic and _is_unseen(node, readers, outputs):
            marked[index] = copy(node)
            marked[index].attribute.append(onnx.helper.make_attribute(UNSEEN_SCALE, 1))
    return marked
