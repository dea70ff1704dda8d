"""How far a result may lie from the true one: as far as noise on every tensor moves it.

A fixed tolerance would be too tight behind a comparison or a steep function, and so too loose
everywhere else.
"""

import numpy as np

from hwexport.ir.channels import channel_axes
from hwexport.ir.interpreter import run
from hwexport.ir.ops.floating import FourierConv, Function, Map, Normalize, Round, Softmax
from hwexport.ir.ops.forest import Forest
from hwexport.ir.ops.movement import Movement
from hwexport.ir.ops.pointwise import Lookup
from hwexport.ir.ops.reductions import Conv
from hwexport.ir.ops.scan import Scan

_UNDEFINED = 1e30
_INEXACT = Conv, Forest, FourierConv, Function, Map, Normalize, Scan, Softmax


def _is_exact(op, truth):
    """Whole numbers, unless they are so by chance."""
    curved = type(op) in _INEXACT or getattr(op, "kind", "") == "divide"
    return isinstance(op, Movement) or (not curved and np.array_equal(truth, np.rint(truth)))


def _channel_peaks(sizes):
    """For each element, the peak of its channel or its column, whichever is less."""
    peaks = sizes.max(0)
    for axis in channel_axes(peaks.ndim):
        others = tuple(other for other in range(sizes.ndim) if other != axis + 1)
        own = sizes.max(others, keepdims=True)[0]
        peaks = own if axis == channel_axes(peaks.ndim)[0] else np.minimum(peaks, own)
    return peaks


def spread(real, samples, level, by_channel=False, least_result=0, runs=8):
    """Each output element's greatest change under noise of `level` times each tensor's peak.

    With `by_channel`, the noise follows the peak of each channel and column.
    """
    graph = real.graph
    parts = {}
    generator = np.random.default_rng(0)
    run(graph, real.arrange(samples), lambda x, array: parts.setdefault(x, []).append(array))
    clean = {x: np.concatenate(arrays) for x, arrays in parts.items()}

    def disturbed(x, array, least=0):
        signs = generator.choice([-1.0, 1.0], (runs // 2, *clean[x].shape))
        signs[0] = 1
        sizes = np.where(np.isfinite(clean[x]), np.abs(clean[x]), 0)  # a mask is infinite
        peak = np.maximum(_channel_peaks(sizes) if by_channel else sizes.max(), least)
        moved = array + level * peak * np.concatenate([*signs, *-signs])
        return np.where((moved < 0) & (clean[x].min() >= 0), array, moved)  # a root may follow

    noisy = {}
    changes = []
    with np.errstate(all="ignore"):
        for port, x in zip(real.inputs, graph.inputs):
            array = np.concatenate([clean[x]] * runs)
            noisy[x] = disturbed(x, array) if port.dtype.startswith("float") else array
        for node in graph.nodes:
            operands = [noisy[x] for x in node.inputs]
            if isinstance(node.op, Round) and np.any(np.frexp(np.abs(node.op.step))[0] != 0.5):
                # Its division is rounded to single precision, which can make a tie.
                halves = np.repeat([1, -1], len(operands[0]) // 2)
                operands[0] = (operands[0].T * (1 + 2.0**-23 * halves)).T
            full_scale = float(isinstance(node.op, Softmax))  # probabilities have a fixed format
            if isinstance(node.op, Function | Map):
                full_scale = least_result
            if isinstance(node.op, Lookup):  # and a table's holds rows that no sample picks
                full_scale = np.abs(node.op.rows).max()
            if isinstance(node.op, Forest):  # as that of trees holds leaves that none reaches
                full_scale = np.abs(node.op.trees.extremes).max()
            for y, array in zip(node.outputs, node.op.evaluate_all(*operands)):
                array = np.broadcast_to(array, (runs * len(clean[y]), *y.shape))
                exact = _is_exact(node.op, clean[y])
                noisy[y] = array if exact else disturbed(y, array, full_scale)
        for port, y in zip(real.outputs, graph.outputs):
            change = np.abs(noisy[y].reshape(runs, *clean[y].shape) - clean[y]).max(0)
            least = level * (np.abs(clean[y]).max() or 1) * port.dtype.startswith("float")
            least *= not by_channel
            changes.append(np.nan_to_num(change.clip(least), nan=_UNDEFINED, posinf=_UNDEFINED))
    return real.restore(changes)
