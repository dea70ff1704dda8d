"""What the real graph's tensors look like on the calibration samples."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial

import numpy as np

from hwexport.ir.graph import Array, Graph, Node, Value
from hwexport.ir.interpreter import chunks, run
from hwexport.ir.scan import Scan
from hwexport.ir.sums import Conv
from hwexport.progress import working
from hwexport.quantizer.probes import Probe
from hwexport.quantizer.steps import step_samples

_GROUPS = 64
_SAMPLED_ELEMENTS = 1 << 16
_KEPT_ELEMENTS = 1 << 26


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
        shape = min(samples, _GROUPS), value.channels
        self.lo, self.hi = np.full(shape, np.inf), np.full(shape, -np.inf)
        self.count = samples * value.rows
        wanted = min(max(_SAMPLED_ELEMENTS // value.channels, 64), self.count)
        self.picks = np.sort(np.random.default_rng(0).choice(self.count, wanted, replace=False))
        self.rows: list[Array] = []
        self.seen = 0

    def add(self, samples: Array) -> None:
        x = samples.reshape(len(samples), -1, self.lo.shape[1])
        lo, hi = x.min(1), x.max(1)
        if not (np.isfinite(lo).all() and np.isfinite(hi).all()):
            finite = np.isfinite(x)
            lo, hi = x.min(1, where=finite, initial=np.inf), x.max(1, where=finite, initial=-np.inf)
        groups = np.arange(self.seen, self.seen + len(x)) % len(self.lo)
        np.minimum.at(self.lo, groups, lo)
        np.maximum.at(self.hi, groups, hi)
        sample, row = np.divmod(self.picks, x.shape[1])
        here = (sample >= self.seen) & (sample < self.seen + len(x))
        self.rows.append(x[sample[here] - self.seen, row[here]])
        self.seen += len(x)

    def finish(self) -> Statistics:
        seen = self.lo <= self.hi
        usual = float(self.lo[seen].min()) if seen.any() else 0.0
        lo, hi = np.where(seen, self.lo, usual), np.where(seen, self.hi, usual)
        rows = np.clip(np.nan_to_num(np.concatenate(self.rows), nan=usual), lo.min(), hi.max())
        return Statistics(lo, hi, rows, self.count)


class Calibration:
    """Samples stream through the graph once, when the first statistic is asked for."""

    def __init__(self, graph: Graph, samples: Sequence[Array], genuine: bool) -> None:
        self.graph, self.samples = graph, samples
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
    def _results(self) -> tuple[dict[Value, Statistics], dict[Value, Array]]:
        graph, count = self.graph, len(self.samples[0])
        collectors = {x: _Collector(x, count) for x in graph.values}
        sources = self._sources if self.genuine else ()
        whole = {x: np.empty((self.kept, *x.shape), np.float32) for x in sources}

        def observe(x: Value, array: Array) -> None:
            start = collectors[x].seen
            if x in whole and start < self.kept:
                whole[x][start : start + len(array)] = array[: self.kept - start]
            collectors[x].add(array)

        with working("Calibrating", count) as advance:
            for part in chunks(graph, count):
                run(graph, [array[part] for array in self.samples], observe)
                advance(part.stop - part.start)
        return {x: collector.finish() for x, collector in collectors.items()}, whole

    def __getitem__(self, x: Value) -> Statistics:
        self.consulted = True
        return self._results[0][x]

    def activations(self, x: Value) -> Array:
        """The input of a float convolution, on the first `kept` samples."""
        return self._results[1][x]
