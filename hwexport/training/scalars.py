"""Integer arithmetic between a tensor and one run-time number."""

from hwexport.ir.bounds import Bounds
from hwexport.ir.graph import Builder, Shape, Value
from hwexport.ir.ops.movement import expand, reshape
from hwexport.ir.ops.pointwise import Binary


def ranged(shape: Shape, lo: int, hi: int) -> Value:
    """A new input of an integer graph."""
    return Value(shape, Bounds.of(lo, hi).per_channel(shape))


def _for_each_row(builder: Builder, number: Value, x: Value) -> Value:
    unit = reshape(builder, number, (1,) * len(x.shape))
    return expand(builder, unit, x.shape[:-1] + unit.shape[-1:])


def shifted(builder: Builder, x: Value, amount: Value) -> Value:
    return builder.add(Binary("shift"), x, _for_each_row(builder, amount, x))


def multiplied(builder: Builder, x: Value, number: Value) -> Value:
    return builder.add(Binary("multiply"), x, _for_each_row(builder, number, x))
