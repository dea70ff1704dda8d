"""Rules for operators that compute on padded tensors: entry by entry, or over the real entries."""

from collections.abc import Sequence

import numpy as np

from hwexport.frontend.operators.activations import FUNCTIONS
from hwexport.frontend.operators.reductions import reduced, reduced_axes
from hwexport.frontend.padded_rules.dispatch import PaddedCall, pads, unfit
from hwexport.frontend.padding import (
    Padded,
    aligned,
    bare,
    filled,
    packed,
    padded,
    with_lengths,
)
from hwexport.frontend.tensor import Tensor

_UNARY = (
    "Abs Cast CastLike Ceil Clip DequantizeLinear Dropout Floor Gelu Identity Neg Not "
    "QuantizeLinear Relu Round Sign"
)
_BROADCASTING = (
    "Add And Div Equal Greater GreaterOrEqual Less LessOrEqual Max Mean Min Mod Mul Or PRelu Pow "
    "Sub Sum Where Xor"
)
_BY_SAMPLE = (
    "AveragePool BatchNormalization Conv ConvTranspose GlobalAveragePool GlobalMaxPool MaxPool"
)
_HARMLESS = {
    **dict.fromkeys(("Acosh", "Log", "Reciprocal", "Sqrt"), 1),
    **dict.fromkeys(("Acos", "Asin", "Atanh", "Cosh", "Exp", "Sinh", "Tan"), 0),
}
"""An operand for the entries that are not real, which could else give NaN or a huge range."""
_NEUTRAL = {
    **dict.fromkeys(("ReduceL1", "ReduceL2", "ReduceMean", "ReduceSum", "ReduceSumSquare"), 0),
    "ReduceProd": 1,
}


@pads(*_UNARY.split(), *FUNCTIONS)
def unary(call: PaddedCall) -> Tensor | Sequence[Tensor]:
    if call.type == "CastLike" and not isinstance(call[0], Padded):
        return call.plain()
    x = call[0] if call.type == "CastLike" else call.only_padded()
    assert isinstance(x, Padded)
    results = call.alike(x, filled(x, _HARMLESS[call.type]) if call.type in _HARMLESS else x)
    return results if len(results) > 1 else results[0]


@pads(*_BROADCASTING.split())
def broadcasting(call: PaddedCall) -> Tensor:
    operands = aligned(call.inputs)
    first = next(x for x in operands if isinstance(x, Padded))
    axis = first.along - first.rank
    for x in operands:
        broadcasts = x.rank < -axis or x.shape[axis] == 1
        if not (x.along - x.rank == axis if isinstance(x, Padded) else broadcasts):
            raise unfit(f"its inputs differ along axis {axis}")
    index = {"Div": 1, "Pow": 0}.get(call.type)
    if index is not None and isinstance(singular := operands[index], Padded):
        operands[index] = filled(singular, 1)
    (y,) = call.plain(*operands)
    return padded(y, y.rank + axis, first.extent)


@pads(*_BY_SAMPLE.split())
def by_sample(call: PaddedCall) -> Sequence[Tensor]:
    x = call.only_padded()
    if x.along or any(call.outputs[1:]):
        raise unfit(f"it works along axis {x.along}")
    return call.alike(x)


@pads("MatMul", "Gemm")
def product(call: PaddedCall) -> Sequence[Tensor]:
    x = call.only_padded()
    addend = call.optional(2)
    by_row = addend and addend.rank == 2 and addend.shape[0] > 1
    if x.along == x.rank - 1 or call[1].rank > 2 or call.attribute("transA", 0) or by_row:
        raise unfit(f"it works along axis {x.along}")
    return call.alike(x)


@pads("Softmax", "LogSoftmax", "LayerNormalization", "RMSNormalization", "LpNormalization")
def normalization(call: PaddedCall) -> Sequence[Tensor]:
    x = call.only_padded()
    default = 1 if "Softmax" in call.type and call.version < 13 else -1
    if x.axis(call.attribute("axis", default)) <= x.along:
        raise unfit(f"it can normalise along axis {x.along}")
    return call.alike(x)


def _never_chosen(x: Padded, greatest: bool) -> Tensor:
    """`x`, in which no entry that is not real exceeds a real one in the given direction."""
    return filled(x, reduced("ReduceMin" if greatest else "ReduceMax", bare(x), [x.along]))


def _after_reduction(y: Tensor, x: Padded, axes: Sequence[int]) -> Tensor:
    dropped = sum(axis < x.along for axis in set(axes)) if y.rank < x.rank else 0
    return padded(y, x.along - dropped, x.extent)


@pads("ReduceMax", "ReduceMin", *_NEUTRAL)
def reduction(call: PaddedCall) -> Tensor:
    x = call.only_padded()
    axes = reduced_axes(call)
    if x.along not in axes:
        return _after_reduction(call.plain()[0], x, axes)
    if call.type not in _NEUTRAL:
        return call.plain(_never_chosen(x, call.type == "ReduceMax"))[0]
    (y,) = call.plain(filled(x, _NEUTRAL[call.type]))
    if call.type != "ReduceMean":
        return y
    if x.is_integer:
        raise unfit(f"it takes the mean of integers along axis {x.along}")
    return y * x.extent.bound / x.extent.length.reshape(()).clip(lo=1)


@pads("ArgMax", "ArgMin")
def arg_extreme(call: PaddedCall) -> Tensor:
    x = call.only_padded()
    axis = x.axis(call.attribute("axis", 0))
    if axis != x.along:
        return _after_reduction(call.plain()[0], x, [axis])
    if call.attribute("select_last_index", 0):
        raise unfit(f"it seeks the last index along axis {axis}")
    return call.plain(_never_chosen(packed(x), call.type == "ArgMax"))[0]


@pads("TopK")
def top_k(call: PaddedCall) -> Sequence[Tensor]:
    x = call[0]
    axis = x.axis(call.attribute("axis", -1))
    counts = call.table(1, "k", 10)[:, 0]
    if isinstance(x, Padded) and axis != x.along:
        return call.alike(x)
    if isinstance(x, Padded):
        x = _never_chosen(packed(x), bool(call.attribute("largest", 1)))
    most = [call.tensor([counts.max()], np.int64)] if call.version >= 10 else []
    return [with_lengths(y, axis, call.count, counts) for y in call.plain(x, *most)]
