"""The channels of a tensor.

Inside a graph they lie along the last axis. An output in its ONNX shape is judged by its channels
along axis 1, as in NCHW, and by its columns along the last axis.
"""

import numpy as np

from hwexport.ir.graph import Array, Node
from hwexport.ir.ops.movement import Reshape, Take, Transpose
from hwexport.ir.ops.reductions import Pool, Reduce


def channel_axes(rank: int) -> list[int]:
    return sorted({min(1, rank - 1), rank - 1}) if rank else []


def channel_means(array: Array) -> list[Array]:
    """The mean of each channel, and of each column. Both broadcast to the array."""
    means = [
        array.mean(tuple(other for other in range(array.ndim) if other != axis), keepdims=True)
        for axis in channel_axes(array.ndim)
    ]
    return means or [np.asarray(array)]


def keeps_channels(node: Node) -> bool:
    """Whether a move or a reduction leaves each channel where it is."""
    op = node.op
    last = len(node.inputs[0].shape) - 1
    if isinstance(op, Transpose):
        return op.axes[-1] == last
    if isinstance(op, Reshape):
        return node.output.channels == node.inputs[0].channels
    return isinstance(op, Pool) or (isinstance(op, Take | Reduce) and op.axis != last)
