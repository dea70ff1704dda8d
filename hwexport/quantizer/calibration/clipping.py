"""Runs the float model on altered inputs, to see what clipping and rounding at a port really cost.

Far-out input values, such as the floor of a log spectrum, often mean the same to a model as
nearer ones. No statistic of the input alone can tell that.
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

_WORK = 6e9
_FEWEST = 32
_MOST = 256
_SHARES = 0.85, 0.7, 0.6, 0.5, 0.4, 0.3
_CAUTION = 3.0
"""Clipping harms few samples, so it is weighed more than they show."""


def _before_softmax(graph: Graph, y: Value) -> Value:
    """A softmax hides the errors of confident samples, and leaves too few to judge by."""
    node = graph.producers.get(y)
    return node.inputs[0] if node and isinstance(node.op, Softmax) else y


class ClippingProbe:
    def __init__(self, graph: Graph, samples: Sequence[Array], x: Value) -> None:
        count = min(int(_WORK / run_cost(graph)), _MOST)
        self.graph = replace(graph, outputs=tuple(_before_softmax(graph, y) for y in graph.outputs))
        self.index = graph.inputs.index(x)
        self.samples = [array[:count].astype(np.float64) for array in samples]
        self.values = self.samples[self.index]
        self._clipping: dict[tuple[float, float], float] = {}

    @cached_property
    def _expected(self) -> list[Array]:
        return run(self.graph, self.samples)

    def _error(self, altered: Array) -> float:
        """Relative to the signal, summed over the outputs."""
        inputs = [altered if i == self.index else array for i, array in enumerate(self.samples)]
        pairs = zip(run(self.graph, inputs), self._expected)
        return float(sum(np.square(a - b).sum() / (np.square(b).sum() + 1e-300) for a, b in pairs))

    @cached_property
    def _gain(self) -> float:
        """The outputs' error for noise of unit power."""
        size = np.ptp(self.values) / 256
        noise = np.random.default_rng(0).uniform(-size / 2, size / 2, self.values.shape)
        return self._error(self.values + noise * (self.values != 0)) / (size**2 / 12)

    def _clipped(self, lo: float, hi: float) -> float:
        if (lo, hi) not in self._clipping:
            self._clipping[lo, hi] = _CAUTION * self._error(np.clip(self.values, lo, hi))
        return self._clipping[lo, hi]

    def tightened(self, to: Format) -> Format:
        """A format around zero with a narrower range, if that serves the outputs better."""
        lo, hi = map(float, to.real([to.lo, to.hi]))
        if len(self.values) < _FEWEST or not lo <= 0 <= hi or not np.ptp(self.values):
            return to
        rounding = np.square(to.real(to.codes(self.values)) - self.values).mean()
        if rounding < to.scale**2 / 1000:  # the samples lie on this grid
            return to
        gain = self._gain / 12 / (to.hi - to.lo) ** 2
        ends = [lo, hi]
        for side, seen in enumerate((float(self.values.min()), float(self.values.max()))):
            best = 0.9 * gain * (ends[1] - ends[0]) ** 2
            worst = 0.0
            for end in (seen * share for share in _SHARES if seen * (2 * side - 1) > 0):
                worst = max(worst, self._clipped(*((-np.inf, end) if side else (end, np.inf))))
                if not worst < best:
                    break
                if (total := worst + gain * (end - ends[1 - side]) ** 2) < best:
                    best = total
                    ends[side] = end
        scale = (ends[1] - ends[0]) / (to.hi - to.lo)
        return (
            to
            if ends == [lo, hi]
            else Format.of(scale, round(to.lo - ends[0] / scale), to.lo, to.hi)
        )
