"""`Call`, the view that a lowering has of one ONNX node, and the registry of lowerings."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import onnx
from numpy.typing import ArrayLike, DTypeLike

from hwexport.frontend.nodes import label_of
from hwexport.frontend.tensor import Tensor, Unsupported
from hwexport.ir.graph import Array, Builder, Value
from hwexport.ir.model import Port

_REQUIRED = object()


MICROSOFT = ("com.microsoft",)
"""The domain of onnxruntime's own operators."""
NameScope = dict[str, Tensor]


@dataclass(frozen=True)
class BodyContext:
    """What the lowering of a node with a body, or of a random node, needs besides its operands."""

    scope: NameScope
    opsets: dict[str, int]
    inline: Callable[[Sequence[onnx.NodeProto], list[str], NameScope, Builder], list[Tensor]]
    """Takes nodes, output names, a scope and a builder. Lowers what the outputs need."""
    noise: dict[Value, Port]
    """The model's noise inputs so far."""


class Call:
    """A node with its operands. An attribute that the lowering never reads is refused."""

    def __init__(
        self,
        node: onnx.NodeProto,
        version: int,
        operands: list[Tensor | None],
        builder: Builder,
        context: BodyContext | None = None,
    ) -> None:
        self.type: str = node.op_type
        self.label = label_of(node)
        self.version = version
        """The model's opset for the node's domain."""
        self.operands = operands
        self.outputs: list[str] = list(node.output)
        self.builder = builder
        self.context = context
        self._attributes = {attribute.name: attribute for attribute in node.attribute}
        self.unread = set(self._attributes)

    def __getitem__(self, index: int) -> Tensor:
        operand = self.optional(index)
        if operand is None:
            raise Unsupported(f"its input {index} is missing")
        return operand

    @property
    def inputs(self) -> list[Tensor]:
        return [self[index] for index in range(len(self.operands))]

    def optional(self, index: int) -> Tensor | None:
        return self.operands[index] if index < len(self.operands) else None

    def constant(self, index: int, role: str, default: Any = _REQUIRED) -> Any:
        """The array of an input that must be constant. `role` names the input in the error."""
        if default is not _REQUIRED and self.optional(index) is None:
            return default
        if not self[index].is_constant:
            cause = f"its input `{role}` is computed at run time, and must be constant"
            raise Unsupported(cause, [self[index]])
        return self[index].array

    def attribute(self, name: str, default: Any = _REQUIRED) -> Any:
        if name not in self._attributes:
            if default is _REQUIRED:
                raise Unsupported(f"its attribute `{name}` is missing")
            return default
        self.unread.discard(name)
        item = onnx.helper.get_attribute_value(self._attributes[name])
        if item is None:
            raise Unsupported(f"its attribute `{name}` has no value")
        return item.decode() if isinstance(item, bytes) else item

    def choice(self, name: str, default: Any, allowed: Collection[Any]) -> Any:
        item = self.attribute(name, default)
        if item not in allowed:
            raise Unsupported(f"{name}={item} is not supported")
        return item

    def ignore(self, *names: str) -> None:
        """Accept attributes that cannot change the result of an inference."""
        self.unread.difference_update(names)

    def setting(self, name: str, index: int, since: int, default: Any = _REQUIRED) -> Any:
        """A value that is an attribute before opset `since`, and input `index` from then on."""
        if self.version < since:
            return self.attribute(name, default)
        item = self.constant(index, name, default)
        return item.tolist() if isinstance(item, np.ndarray) else item

    def tensor(self, data: ArrayLike, dtype: DTypeLike | None = None) -> Tensor:
        array: Array = np.asarray(data, dtype)
        return Tensor(self.builder, array, array.dtype)


Lower = Callable[[Call], Tensor | Sequence[Tensor]]
_L = TypeVar("_L", bound=Lower)


@dataclass(frozen=True)
class OnnxLowering:
    lower: Lower
    folds: bool
    """Whether it also runs if all operands are constant. Otherwise onnxruntime folds the node."""


LOWERINGS: dict[tuple[str, str], OnnxLowering] = {}


def lowers(*types: str, domains: Sequence[str] = ("",), folds: bool = False) -> Callable[[_L], _L]:
    """Register a lowering. Its docstring, if any, becomes its note in docs/operators.md."""

    def register(lower: _L) -> _L:
        LOWERINGS.update({(d, t): OnnxLowering(lower, folds) for d in domains for t in types})
        return lower

    return register


def numpy_type(element_type: int) -> np.dtype[Any]:
    return np.dtype(onnx.helper.tensor_dtype_to_np_dtype(element_type))
