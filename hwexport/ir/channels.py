"""Which axis of a tensor holds its channels.

Inside a graph it is the last axis. An output in its ONNX shape may have them on axis 1 (NCHW) or on
the last axis, so its accuracy is measured along both.
"""

import numpy as np

from hwexport.ir.graph import Array, Node
from hwexport.ir.ops.movement import Reshape, Take, Transpose
from hwexport.ir.ops.reductions import Pool, Reduce


def channel_axes(rank: int) -> list[int]:
    return sorted({min(1, rank - 1), rank - 1}) if rank else []


def channel_means(array: Array) -> list[Array]:
    """For each of `channel_axes`, the mean over all other axes. Each broadcasts to `array`."""
    means = [
        array.mean(tuple(other for other in range(array.ndim) if other != axis), keepdims=True)
        for axis in channel_axes(array.ndim)
    ]
    return means or [np.asarray(array)]


def keeps_channels(node: Node) -> bool:
    """Whether channel c of the result comes from channel c of the operand alone.

    The test is meant for data movement and pooling. For any other operator it says no.
    """
    op = node.op
    last = len(node.inputs[0].shape) - 1
    if isinstance(op, Transpose):
        return op.axes[-1] == last
    if isinstance(op, Reshape):
        return node.output.channels == node.inputs[0].channels
    return isinstance(op, Pool) or (isinstance(op, Take | Reduce) and op.axis != last)
