"""Chooses the 32-bit format of an input that only trees read, from their thresholds.

The range ends just past the outermost thresholds, since saturation there changes no comparison. The
scale is chosen so that the port rounds as few likely values as possible across a threshold.
"""

from dataclasses import dataclass

import numpy as np

from hwexport.ir.graph import Array, Graph, Value
from hwexport.ir.model import Port
from hwexport.ir.ops.forest import Forest
from hwexport.quantizer.formats.chooser import FormatChooser
from hwexport.quantizer.number_format import Format

_TOP = 1 << 31
_UNEVEN_RATIO = 64
"""With one scale, a feature this many times smaller than the largest still has 24 bits."""
_EXTREME = 1e30
"""Exporters use thresholds past this for infinity, and under its inverse for zero."""
_UNITS = np.concatenate([10.0 ** -np.arange(10), [1 / 255], 2 ** (np.arange(1, 256) / 256)])
"""A scale is one of these times a power of two. The first ones put decimal data on the grid."""
_MAX_PROBED_ELEMENTS = 1 << 22


@dataclass(frozen=True)
class _Feature:
    thresholds: Array
    """In rising order."""
    ties: Array
    """The thresholds of `<`. XGBoost takes them from the data, so real inputs do equal them."""
    seen: Array
    """A value between any two thresholds, and the user's samples or else the ties."""

    @property
    def peak(self) -> float:
        sizes = np.abs(self.thresholds)
        return float(sizes.max(where=sizes > 1 / _EXTREME, initial=0))

    def crossings(self, values: Array, scales: Array, sticky: bool = False) -> Array:
        """For each of `scales`, how many of the values it rounds across a threshold."""
        side = self.thresholds.searchsorted
        reach = 2 * scales.max()
        near, counts = np.unique(
            values[side(values - reach) != side(values + reach)], return_counts=True
        )
        steps = near / scales[:, None]
        codes = np.floor(steps / 2) + np.ceil(steps / 2) if sticky else np.rint(steps)
        return np.asarray((side(codes * scales[:, None]) != side(near)) @ counts)


def only_trees_read(graph: Graph, x: Value) -> bool:
    readers = [node for node in graph.consumers[x] if isinstance(node.op, Forest)]
    return 0 < len(readers) == graph.uses(x)


def _features(chooser: FormatChooser, port: Port, x: Value) -> list[_Feature]:
    parts = []
    for node in chooser.graph.consumers[x]:
        assert isinstance(node.op, Forest)
        splits = node.op.splits
        own, channels = splits.of_operand([y.shape for y in node.inputs], node.inputs.index(x))
        parts.append((channels, splits.thresholds[own], splits.strict[own]))
    channels, thresholds, strict = map(np.concatenate, zip(*parts))
    order = np.lexsort((thresholds, channels))
    order = order[np.abs(thresholds[order]) < _EXTREME]
    groups = np.split(order, np.searchsorted(channels[order], np.arange(1, x.channels)))
    samples = chooser.calibration.samples[chooser.graph.inputs.index(x)].reshape(-1, x.channels)
    samples = samples[: max(_MAX_PROBED_ELEMENTS // x.channels, 1)]
    features = []
    for own, column in zip(groups, samples.T):
        edges = thresholds[own]
        ties = np.nextafter(edges[strict[own]], np.inf)
        apart = np.diff(edges) > np.maximum(np.abs(edges[1:]) * 2.0**-20, 1 / _EXTREME)
        between = (edges[1:] + edges[:-1])[apart] / 2
        seen = np.concatenate([between, column if chooser.calibration.from_user else ties])
        features.append(
            _Feature(edges, *(a.astype(port.dtype).astype(float) for a in (ties, seen)))
        )
    return features


def _scales(peaks: Array, units: Array) -> Array:
    """For each peak and each unit, the finest scale that holds the peak."""
    return np.asarray(units * 2.0 ** np.ceil(np.log2(1.01 * peaks[:, None] / _TOP / units)))


def _best_scales(features: list[_Feature], fixed_point: bool) -> tuple[Array, bool]:
    """Each feature's scale, and whether the port rounds to odd. Among equals, the simplest wins."""
    peaks = np.array([feature.peak for feature in features])
    peaks = np.where(peaks > 0, peaks, peaks.max() or 1)
    if peaks.max() <= _UNEVEN_RATIO * peaks.min():
        peaks[:] = peaks.max()
    scales = _scales(peaks, _UNITS)
    pairs = list(zip(features, scales))
    if fixed_point or not any(f.crossings(f.seen, own[:1], sticky=True) for f, own in pairs):
        return scales[:, 0], True
    probes = [np.concatenate([feature.seen, feature.ties]) for feature in features]
    before = sum(f.crossings(p, own[:1], sticky=True) for (f, own), p in zip(pairs, probes))
    counts = np.array([f.crossings(p, own) for (f, own), p in zip(pairs, probes)])
    fewest = counts.min(1).sum()
    if fewest >= before:
        return scales[:, 0], True
    totals = counts.sum(0)
    chosen = totals.argmin() if totals.min() == fewest else counts.argmin(1)
    return scales[np.arange(len(scales)), chosen], False


def threshold_format(
    chooser: FormatChooser, port: Port, x: Value
) -> tuple[Format, bool, tuple[int, ...]]:
    """The format, whether it rounds to odd, and the features that it still rounds wrongly."""
    features = _features(chooser, port, x)
    scales, sticky = _best_scales(features, chooser.settings.power_of_two)
    counts = [f.crossings(f.seen, scale, sticky) for f, scale in zip(features, scales[:, None])]
    return Format.of(scales, 0, -_TOP, _TOP - 1), sticky, tuple(np.flatnonzero(counts).tolist())
