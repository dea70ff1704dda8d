"""Runs the float model on clipped and on noisy inputs, to choose the range of an input port.

Extreme input values, such as the floor of a log spectrum, often give the same outputs as less
extreme ones. Clipping them buys a finer step, but no statistic of the input alone shows that.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from hwexport.ir.cost import run_cost
from hwexport.ir.graph import Array, Graph, Value
from hwexport.ir.interpreter import run
from hwexport.ir.ops.floating import Softmax
from hwexport.quantizer.number_format import Format

_MAX_MACS = 6e9
_MIN_SAMPLES = 32
_MAX_SAMPLES = 256
_THRESHOLDS = 0.85, 0.7, 0.6, 0.5, 0.4, 0.3
"""The clipping thresholds that are tried, as fractions of the extreme value seen."""
_CLIPPING_WEIGHT = 3.0
"""Clipping errors occur in few samples, so the measured error is multiplied by this factor."""


def _before_softmax(graph: Graph, y: Value) -> Value:
    """Errors are measured before a final softmax, which hides those of confident samples."""
    node = graph.producers.get(y)
    return node.inputs[0] if node and isinstance(node.op, Softmax) else y


class ClippingProbe:
    """Measures the output error that clipping or rounding the input `x` causes."""

    def __init__(self, graph: Graph, samples: Sequence[Array], x: Value) -> None:
        count = min(int(_MAX_MACS / run_cost(graph)), _MAX_SAMPLES)
        self.graph = replace(graph, outputs=tuple(_before_softmax(graph, y) for y in graph.outputs))
        self.index = graph.inputs.index(x)
        self.samples = [array[:count].astype(np.float64) for array in samples]
        self.values = self.samples[self.index]
        self._clipping: dict[tuple[float, float], float] = {}

    @cached_property
    def _expected(self) -> list[Array]:
        return run(self.graph, self.samples)

    def _error(self, altered: Array) -> float:
        """The noise-to-signal ratio with the input `altered`, summed over the outputs."""
        inputs = [altered if i == self.index else array for i, array in enumerate(self.samples)]
        pairs = zip(run(self.graph, inputs), self._expected)
        return float(sum(np.square(a - b).sum() / (np.square(b).sum() + 1e-300) for a, b in pairs))

    @cached_property
    def _gain(self) -> float:
        """The output error that input noise of unit power causes."""
        size = np.ptp(self.values) / 256
        noise = np.random.default_rng(0).uniform(-size / 2, size / 2, self.values.shape)
        return self._error(self.values + noise * (self.values != 0)) / (size**2 / 12)

    def _clipping_error(self, lo: float, hi: float) -> float:
        if (lo, hi) not in self._clipping:
            self._clipping[lo, hi] = _CLIPPING_WEIGHT * self._error(np.clip(self.values, lo, hi))
        return self._clipping[lo, hi]

    def tightened(self, to: Format) -> Format:
        """`to` with a narrower range around zero, if that lowers the output error by a tenth."""
        lo, hi = map(float, to.real([to.lo, to.hi]))
        if len(self.values) < _MIN_SAMPLES or not lo <= 0 <= hi or not np.ptp(self.values):
            return to
        rounding = np.square(to.real(to.codes(self.values)) - self.values).mean()
        if rounding < to.scale**2 / 1000:  # the samples lie on this grid
            return to
        gain = self._gain / 12 / (to.hi - to.lo) ** 2
        ends = [lo, hi]
        for side, seen in enumerate((float(self.values.min()), float(self.values.max()))):
            best = 0.9 * gain * (ends[1] - ends[0]) ** 2
            worst = 0.0
            for end in (seen * share for share in _THRESHOLDS if seen * (2 * side - 1) > 0):
                limits = (-np.inf, end) if side else (end, np.inf)
                worst = max(worst, self._clipping_error(*limits))
                if not worst < best:
                    break
                if (total := worst + gain * (end - ends[1 - side]) ** 2) < best:
                    best = total
                    ends[side] = end
        if ends == [lo, hi]:
            return to
        scale = (ends[1] - ends[0]) / (to.hi - to.lo)
        return Format.of(scale, round(to.lo - ends[0] / scale), to.lo, to.hi)
