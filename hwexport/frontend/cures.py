"""Finds the inputs that `--const` would have to fix for a refused node to compile."""

from collections.abc import Iterable, Mapping, Sequence

import onnx

from hwexport.frontend import nodes
from hwexport.frontend.tensor import Tensor, Unsupported
from hwexport.ir.graph import Value

_MAX_SETTING = 16
"""An input of up to this many elements may be a setting, such as a length or a sample rate."""
_SHAPED_BY_DATA = "ConstantOfShape", "Range", "Unique"


def _roots(tensors: Iterable[Tensor]) -> set[Value]:
    """The values without a producer that the tensors are computed from."""
    roots = set()
    for tensor in (tensor for tensor in tensors if not tensor.is_constant):
        pending = [tensor.value]
        seen = set(pending)
        while pending:
            x = pending.pop()
            if node := tensor.builder.producers.get(x):
                pending += set(node.inputs) - seen
                seen.update(node.inputs)
            else:
                roots.add(x)
    return roots


def const_hint(
    error: Unsupported,
    node: onnx.NodeProto,
    scope: Mapping[str, Tensor],
    inputs: Mapping[Value, str],
) -> str:
    """A clause that names the flags, or nothing. One of the model's `inputs` must be left."""
    cures: list[Sequence[Tensor]] = list(error.cures)
    needs = nodes.reads(node)
    if not nodes.domain_of(node.domain) and scope.keys() >= set(needs):  # it would be folded
        operands = [scope[name] for name in needs]
        if node.op_type in _SHAPED_BY_DATA or all(x.size <= _MAX_SETTING for x in _roots(operands)):
            cures.append(operands)
    for roots in map(_roots, cures):
        if roots and roots < inputs.keys():
            names = [name for x, name in inputs.items() if x in roots]
            flags = " ".join(f"--const {name}=VALUE" for name in names)
            subject = "that input never changes" if len(names) == 1 else "they never change"
            listed = " and ".join(map(repr, names))
            return f". This depends on {listed}: if {subject}, add {flags}"
    return ""
