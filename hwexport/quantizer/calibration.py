"""What the real graph's tensors look like on the calibration samples."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import NamedTuple

import numpy as np

from hwexport.ir.cost import run_cost
from hwexport.ir.graph import Array, Graph, Node, Value
from hwexport.ir.interpreter import chunks, run
from hwexport.ir.ops.reductions import Conv
from hwexport.ir.ops.scan import Scan
from hwexport.ir.step_samples import step_samples
from hwexport.progress import working
from hwexport.quantizer.probes import Probe

_GROUPS = 64
_FEWEST_GROUPS = 8
_MOST_ELEMENTS = 1 << 19
"""A tensor with very many channels gets fewer groups and rows."""
_SAMPLED_ELEMENTS = 1 << 16
_KEPT_ELEMENTS = 1 << 26
_JOINED = 16
_DOUBLE_WORK = 2e10
"""Past this many MACs in all, calibration runs in single precision, as the model's runtime does."""


@dataclass(frozen=True)
class Statistics:
    lo: Array
    hi: Array
    """The finite extremes, as [group of samples, channel]. Groups are held out in turn."""
    rows: Array
    """Vectors of channels, drawn at random."""
    count: int
    """How many vectors there were."""


class _Collector:
    def __init__(self, value: Value, samples: int) -> None:
        most = min(max(_MOST_ELEMENTS // value.channels, _FEWEST_GROUPS), _GROUPS)
        shape = min(samples, most), value.channels
        self.lo = np.full(shape, np.inf)
        self.hi = np.full(shape, -np.inf)
        self.count = samples * value.rows
        wanted = min(max(_SAMPLED_ELEMENTS // value.channels, most), self.count)
        self.picks = np.sort(np.random.default_rng(0).choice(self.count, wanted, replace=False))
        self.rows: list[Array] = []
        self.seen = 0

    def add(self, samples: Array) -> None:
        x = samples.reshape(len(samples), -1, self.lo.shape[1])
        # NumPy reduces long rows far faster, so several vectors of channels are joined first.
        joined = x.reshape(len(x), -1, math.gcd(x.shape[1], _JOINED) * x.shape[2])
        lo = joined.min(1).reshape(len(x), -1, x.shape[2]).min(1)
        hi = joined.max(1).reshape(len(x), -1, x.shape[2]).max(1)
        if not (np.isfinite(lo).all() and np.isfinite(hi).all()):
            finite = np.isfinite(x)
            lo = x.min(1, where=finite, initial=np.inf)
            hi = x.max(1, where=finite, initial=-np.inf)
        groups = np.arange(self.seen, self.seen + len(x)) % len(self.lo)
        np.minimum.at(self.lo, groups, lo)
        np.maximum.at(self.hi, groups, hi)
        sample, row = np.divmod(self.picks, x.shape[1])
        here = (sample >= self.seen) & (sample < self.seen + len(x))
        self.rows.append(x[sample[here] - self.seen, row[here]].astype(np.float64))
        self.seen += len(x)

    def finish(self) -> Statistics:
        seen = self.lo <= self.hi
        usual = float(self.lo[seen].min()) if seen.any() else 0.0
        lo = np.where(seen, self.lo, usual)
        hi = np.where(seen, self.hi, usual)
        rows = np.clip(np.nan_to_num(np.concatenate(self.rows), nan=usual), lo.min(), hi.max())
        return Statistics(lo, hi, rows, self.count)


class _Collected(NamedTuple):
    statistics: dict[Value, Statistics]
    activations: dict[Value, Array]
    powers: dict[Value, Array]


class Calibration:
    """Samples stream through the graph once, when the first statistic is asked for."""

    def __init__(self, graph: Graph, samples: Sequence[Array], genuine: bool) -> None:
        self.graph = graph
        self.samples = samples
        self.genuine = genuine
        """The samples are the user's, not noise, so weights may be fitted to them."""
        self.consulted = False
        self.probe = cache(partial(Probe, graph, samples))
        self.body = cache(self._body)
        self._sources = {node.inputs[0] for node in graph.nodes if type(node.op) is Conv}
        size = sum(x.size for x in self._sources)
        self.kept = min(len(samples[0]), max(_KEPT_ELEMENTS // max(size, 1), 1), 2048)
        """How many samples' activations are kept whole, for fitting the weights."""

    def _body(self, scan: Node) -> "Calibration":
        assert isinstance(scan.op, Scan)
        return Calibration(scan.op.body, step_samples(self.graph, scan, self.samples), self.genuine)

    @cached_property
    def _results(self) -> _Collected:
        graph = self.graph
        count = len(self.samples[0])
        collectors = {x: _Collector(x, count) for x in graph.values}
        sources = self._sources if self.genuine else ()
        whole = {x: np.empty((self.kept, *x.shape), np.float32) for x in sources}
        powers = {y: np.zeros(y.shape) for y in graph.outputs}

        def observe(x: Value, array: Array) -> None:
            start = collectors[x].seen
            if x in whole and start < self.kept:
                whole[x][start : start + len(array)] = array[: self.kept - start]
            if x in powers:
                powers[x] += (
                    np.square(np.where(np.isfinite(array), array, 0), dtype=float).sum(0) / count
                )
            collectors[x].add(array)

        precision = np.float32 if count * run_cost(graph) > _DOUBLE_WORK else np.float64
        with working("Calibrating", count) as advance:
            for part in chunks(graph, count):
                run(graph, [array[part] for array in self.samples], observe, precision)
                advance(part.stop - part.start)
        return _Collected({x: c.finish() for x, c in collectors.items()}, whole, powers)

    def __getitem__(self, x: Value) -> Statistics:
        self.consulted = True
        return self._results.statistics[x]

    def activations(self, x: Value) -> Array:
        """The input of a float convolution, on the first `kept` samples."""
        return self._results.activations[x]

    def power(self, y: Value) -> Array:
        """The mean square of each element of an output."""
        return self._results.powers[y]
