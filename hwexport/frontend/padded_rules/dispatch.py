"""Finds the rule for a node with padded operands, and follows lengths through shape arithmetic."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import cache

import numpy as np
import onnx

from hwexport.frontend import limits
from hwexport.frontend.call import Call, NameScope
from hwexport.frontend.padding import Count, Extent, Measured, Padded, bare, measured, padded
from hwexport.frontend.tensor import Tensor, Unsupported
from hwexport.ir.graph import Array, Builder

Lower = Callable[[onnx.NodeProto, NameScope], Sequence[Tensor]]
"""The ordinary lowering of a node."""

_MAX_MEASURED = 64
"""A tensor with more elements than this is no shape, and gets no table."""
_SHAPE_INPUTS = {
    **dict.fromkeys(("ConstantOfShape", "Range"), 0),
    **dict.fromkeys(("Expand", "Pad", "Reshape", "Slice", "TopK"), 1),
}
"""For each operator, the first of the inputs that decide its result's shape."""
_KEEP_ORDER = "Cast Gather GatherND Identity Reshape Slice Squeeze Transpose Unsqueeze"
"""If one of these keeps its operand's extent, each entry depends on that entry alone."""


def unfit(what: str) -> Unsupported:
    return Unsupported(f"{what}, and the length of that axis depends on the data")


class PaddedCall(Call):
    def __init__(
        self,
        node: onnx.NodeProto,
        version: int,
        operands: list[Tensor | None],
        builder: Builder,
        lower: Lower,
    ) -> None:
        super().__init__(node, version, operands, builder)
        self._node = node
        self._lower = lower

    def plain(self, *first: Tensor | None) -> Sequence[Tensor]:
        """The ordinary results, at the size of the bounds. `first` replaces leading operands."""
        operands = [*first, *self.operands[len(first) :]]
        node = copy(self._node)
        node.input[:] = [f"{node.output[0]}/{i}" if x else "" for i, x in enumerate(operands)]
        self.unread.clear()  # the ordinary lowering checks them
        return self._lower(node, {name: bare(x) for name, x in zip(node.input, operands) if x})

    def only_padded(self, index: int = 0) -> Padded:
        """An operand, for a rule that lets no other be padded."""
        for other, x in enumerate(self.operands):
            if isinstance(x, Padded) and other != index:
                raise Unsupported(f"the length of its input {other} depends on the data")
        x = self[index]
        if not isinstance(x, Padded):
            raise Unsupported("the shape of its result depends on the data")
        return x

    @property
    def extents(self) -> list[Extent]:
        """Those of the padded operands, and those that the other operands measure."""
        own = [x.extent for x in self.operands if isinstance(x, Padded)]
        return own + [e for x in self.operands if isinstance(x, Measured) for e in x.extents]

    @property
    def count(self) -> Count:
        count, *others = dict.fromkeys(extent.count for extent in self.extents)
        if others:
            raise Unsupported("its result's shape depends on the data in more than one way")
        return count

    def table(self, index: int, role: str, since: int = 0) -> Array:
        """A list of integers for each value of the count. Before opset `since`, an attribute."""
        if isinstance(x := self.optional(index), Measured):
            return x.table.reshape(self.count.bound + 1, -1)
        if isinstance(x, Padded):
            raise Unsupported(f"its input `{role}` is computed at run time, and must be constant")
        row = np.ravel(np.asarray(self.setting(role, index, since), np.int64))
        return np.broadcast_to(row, (self.count.bound + 1, len(row)))

    def extent_for(self, lengths: Array) -> Extent:
        """An extent of these lengths. One that is in use already saves a packing later."""
        known = (x for x in self.extents if np.array_equal(x.lengths, lengths))
        return next(known, Extent(self.count, lengths.astype(np.int64)))

    def alike(self, x: Padded, *first: Tensor) -> list[Tensor]:
        """The ordinary results, padded along the same axis as `x`."""
        results = zip(self.outputs, self.plain(*first))
        return [padded(y, x.along, x.extent) if name else y for name, y in results]


Rule = Callable[[PaddedCall], Tensor | Sequence[Tensor]]
RULES: dict[str, Rule] = {}


def pads(*types: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(types, rule))
        return rule

    return register


def depends_on_lengths(known: Mapping[str, Tensor]) -> bool:
    return any(isinstance(x, Padded | Measured) for x in known.values())


def _arithmetic(node: onnx.NodeProto, known: NameScope, lower: Lower) -> Sequence[Tensor]:
    """A node that reads lengths as numbers. If it reads nothing else, its results get tables."""
    results = lower(node, {name: bare(x) for name, x in known.items()})
    sources = [x for x in known.values() if not x.is_constant]
    extents = [e for x in sources if isinstance(x, Measured) for e in x.extents]
    if not all(isinstance(x, Measured) for x in sources) or len({e.count for e in extents}) > 1:
        return results
    unique = list(dict.fromkeys(extents))
    return [
        measured(y, unique) if math.prod(y.shape) <= _MAX_MEASURED and type(y) is Tensor else y
        for y in results
    ]


def lower_padded(
    node: onnx.NodeProto, version: int, known: NameScope, builder: Builder, lower: Lower
) -> Sequence[Tensor]:
    """The results of a node for which `depends_on_lengths` holds."""
    shaping = node.input[_SHAPE_INPUTS.get(node.op_type, len(node.input)) :]
    names = [name for name, x in known.items() if isinstance(x, Padded)]
    if not names and not any(isinstance(known.get(name), Measured) for name in shaping):
        return _arithmetic(node, known, lower)
    if node.op_type not in RULES:
        raise Unsupported(
            "the length of one of its inputs depends on the data, which this operator cannot take"
        )
    limits.check_numbers(node, known.values())
    call = PaddedCall(node, version, [known.get(name) for name in node.input], builder, lower)
    found = RULES[node.op_type](call)
    if call.unread:
        raise Unsupported(f"its attribute `{min(call.unread)}` is not supported")
    if not isinstance(found, Padded):
        return [found] if isinstance(found, Tensor) else found
    sources = [x for x in call.operands if isinstance(x, Padded) and x.extent is found.extent]
    if node.op_type not in _KEEP_ORDER.split() or len(sources) != 1 or not sources[0].shortened:
        return [found]
    if any(isinstance(x, Measured) for x in call.operands):
        return [found]
    shorten = sources[0].shortened
    origin = builder.origin

    @cache
    def shortened(length: int) -> Padded:
        operands = {name: shorten(length) if x is sources[0] else x for name, x in known.items()}
        outer, builder.origin = builder.origin, origin
        (y,) = lower_padded(node, version, operands, builder, lower)
        builder.origin = outer
        assert isinstance(y, Padded)
        return y

    return [replace(found, shortened=shortened)]


def share_extent(x: Tensor, extents: dict[Hashable, Extent]) -> Tensor:
    """Use an earlier extent if it is the same. Exporters repeat a NonZero for each reader."""
    if isinstance(x, Padded):
        return replace(x, extent=extents.setdefault(x.extent.key, x.extent))
    return x
