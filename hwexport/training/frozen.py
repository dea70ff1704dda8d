"""Finds the layers whose weights `--train` cannot reach, so that none stays fixed unnoticed."""

import math
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import onnx

from hwexport.frontend import nodes

_HAS_WEIGHTS = re.compile(
    "Attention|Conv|Einsum|Embed|Gather|Gemm|GRU|LSTM|MatMul|Normalization|PRelu|RNN"
)
"""Part of an operator's name. It also finds the quantized and the fused forms."""
_CAUSES = {
    "GRU|LSTM|RNN": "it does not train recurrent layers",
    "Embed|Gather": "it does not train embedding tables",
    "^(Conv|ConvTranspose|Gemm|MatMul|(Batch|Group|Instance|Layer|RMS)Normalization)$": (
        "the file computes them, or stores them in blocks"
    ),
}
_INDICES = onnx.TensorProto.INT32, onnx.TensorProto.INT64, onnx.TensorProto.BOOL
_LISTED = 3


@dataclass(frozen=True)
class FrozenLayer:
    names: tuple[str, ...]
    """That of its node, and those of its weights."""
    cause: str


def _is_weights(tensor: onnx.TensorProto) -> bool:
    return tensor.data_type not in _INDICES and math.prod(tensor.dims) > 1


def _weighted_nodes(
    graph: onnx.GraphProto,
    order: Sequence[onnx.NodeProto],
    outer: dict[str, bool],
) -> Iterator[tuple[onnx.NodeProto, list[str], bool]]:
    """Each node that reads weights, their names, and whether it does so inside its body.

    `outer` has the tensors that constants alone determine, and says which of them hold weights.
    """
    fixed = outer | {x.name: _is_weights(x) for x in graph.initializer}
    for node in order:
        if all(name in fixed for name in nodes.reads(node)):
            is_weights = any(fixed[name] for name in nodes.reads(node))
            is_weights |= any(_is_weights(x.t) for x in node.attribute)
            fixed |= dict.fromkeys(node.output, is_weights)
            continue
        if weights := [name for name in node.input if fixed.get(name)]:
            yield node, weights, False
        for body in nodes.bodies_of(node):
            for inner, weights, is_nested in _weighted_nodes(body, body.node, fixed):
                if is_nested or _HAS_WEIGHTS.search(inner.op_type):
                    yield node, [nodes.label_of(inner), *weights], True


def frozen_layers(
    model: onnx.ModelProto, order: Sequence[onnx.NodeProto], trainable: Collection[tuple[str, int]]
) -> list[FrozenLayer]:
    """`trainable` has the operands that can be trained, by their node's first result and place."""
    functions = {function.name for function in model.functions}
    layers = {reader for reader, _ in trainable}
    found = []
    for node, weights, is_inside in _weighted_nodes(model.graph, order, {}):
        kind = node.op_type
        if (reader := node.output[0]) in layers:  # its bias can be trained, at the least
            operands = enumerate(node.input[:2])
            weights = [
                x for slot, x in operands if x in weights and (reader, slot) not in trainable
            ]
        if is_inside or kind in functions:
            cause = "it does not look inside loops, branches and functions"
        elif weights and _HAS_WEIGHTS.search(kind):
            causes = (text for pattern, text in _CAUSES.items() if re.search(pattern, kind))
            cause = next(causes, f"it does not train {kind} nodes")
        else:
            continue
        found.append(FrozenLayer((nodes.label_of(node), *weights), cause))
    return found


def frozen_notes(layers: Sequence[FrozenLayer]) -> tuple[str, ...]:
    """One sentence for each cause."""
    notes = []
    for cause in dict.fromkeys(x.cause for x in layers):
        names = list(dict.fromkeys(x.names[0] for x in layers if x.cause == cause))
        more = f" and {len(names) - _LISTED} more" * (len(names) > _LISTED)
        listed = ", ".join(map(repr, names[:_LISTED])) + more
        notes.append(f"--train leaves the weights of {listed} as they are, since {cause}.")
    return tuple(notes)
