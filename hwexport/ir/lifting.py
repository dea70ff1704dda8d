"""Operators that do their work for many tensors at once: for samples, or for a scan's steps."""

from dataclasses import replace

from hwexport.ir.graph import Op, Shape
from hwexport.ir.movement import Concat, Reshape, Take, Transpose
from hwexport.ir.pointwise import Constant
from hwexport.ir.real import AlongAxis
from hwexport.ir.sums import Reduce


def stacked(shape: Shape, count: int) -> Shape:
    """With a new first axis, and the same channels."""
    return (count, *(shape or (1,)))


def lifted(op: Op, count: int) -> Op:
    """The operator for `stacked` operands."""
    if isinstance(op, Reshape | Constant):
        return replace(op, shape=stacked(op.shape, count))
    if isinstance(op, Transpose):
        return Transpose((0, *(axis + 1 for axis in op.axes or (0,))))
    if isinstance(op, Take | Concat | Reduce | AlongAxis):
        return replace(op, axis=op.axis + 1)
    return op
