"""Runs the float graph on the calibration samples, and collects statistics of every tensor."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial

import numpy as np

from hwexport.ir.branches import samples_using
from hwexport.ir.cost import run_cost
from hwexport.ir.graph import Array, Graph, Node, Value
from hwexport.ir.interpreter import chunks, run
from hwexport.ir.ops.reductions import Conv
from hwexport.ir.ops.scan import Scan
from hwexport.ir.step_samples import step_samples
from hwexport.progress import working
from hwexport.quantizer.calibration.clipping import ClippingProbe

_MAX_GROUPS = 64
_MIN_GROUPS = 8
_MAX_ELEMENTS = 1 << 19
"""The limit on groups times channels, so a tensor with very many channels gets fewer groups."""
_SAMPLED_ELEMENTS = 1 << 16
_MAX_STORED_ELEMENTS = 1 << 26
_JOINED = 16
_MAX_FLOAT64_MACS = 2e10
"""Beyond this many MACs over all samples, calibration runs in float32."""


@dataclass(frozen=True)
class Statistics:
    """One tensor's values on the calibration samples."""

    lo: Array
    hi: Array
    """The finite extremes, as [group of samples, channel]. The groups serve cross-validation."""
    rows: Array
    """A random sample of the tensor's vectors of channels, as [vector, channel]."""
    count: int
    """The number of vectors that `rows` was drawn from."""


class _Collector:
    """Accumulates one tensor's `Statistics` over batches of samples."""

    def __init__(self, value: Value, samples: int) -> None:
        groups = min(max(_MAX_ELEMENTS // value.channels, _MIN_GROUPS), _MAX_GROUPS)
        shape = min(samples, groups), value.channels
        self.lo = np.full(shape, np.inf)
        self.hi = np.full(shape, -np.inf)
        self.count = samples * value.rows
        wanted = min(max(_SAMPLED_ELEMENTS // value.channels, groups), self.count)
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
        fallback = float(self.lo[seen].min()) if seen.any() else 0.0
        lo = np.where(seen, self.lo, fallback)
        hi = np.where(seen, self.hi, fallback)
        rows = np.clip(np.nan_to_num(np.concatenate(self.rows), nan=fallback), lo.min(), hi.max())
        return Statistics(lo, hi, rows, self.count)


@dataclass(frozen=True)
class GraphStatistics:
    tensors: Mapping[Value, Statistics]
    activations: Mapping[Value, Array]
    """The inputs of the float convolutions, on the samples that their weights are fitted to."""
    output_powers: Mapping[Value, Array]
    """The mean square of each element of each output."""


def _convolution_inputs(graph: Graph) -> set[Value]:
    return {node.inputs[0] for node in graph.nodes if type(node.op) is Conv}


def calibrate(
    graph: Graph, samples: Sequence[Array], fit_count: int, counted: Mapping[Value, Array]
) -> GraphStatistics:
    """Run the graph once over the samples. The activations of the first `fit_count` are kept.

    The statistics of a tensor in `counted` come only from the samples that are marked there.
    """
    count = len(samples[0])
    collectors = {
        x: _Collector(x, int(counted[x].sum()) if x in counted else count) for x in graph.values
    }
    seen = dict.fromkeys(graph.values, 0)
    stored = _convolution_inputs(graph) if fit_count else ()
    activations = {x: np.empty((fit_count, *x.shape), np.float32) for x in stored}
    powers = {y: np.zeros(y.shape) for y in graph.outputs}

    def observe(x: Value, array: Array) -> None:
        start = seen[x]
        seen[x] += len(array)
        if x in activations and start < fit_count:
            activations[x][start : start + len(array)] = array[: fit_count - start]
        if x in powers:
            finite = np.where(np.isfinite(array), array, 0)
            powers[x] += np.square(finite, dtype=float).sum(0) / count
        if x in counted:
            array = array[counted[x][start : seen[x]]]
        if len(array):
            collectors[x].add(array)

    precision = np.float32 if count * run_cost(graph) > _MAX_FLOAT64_MACS else np.float64
    with working("Calibrating", count) as advance:
        for part in chunks(graph, count):
            run(graph, [array[part] for array in samples], observe, precision)
            advance(part.stop - part.start)
    return GraphStatistics({x: c.finish() for x, c in collectors.items()}, activations, powers)


@dataclass(frozen=True, eq=False)
class Calibration:
    """A float graph and its samples. Each measurement is made on first use and then reused.

    A model that is already quantized asks for none, and so is never calibrated.
    """

    graph: Graph
    samples: Sequence[Array]
    from_user: bool
    """The samples are real data and not noise, so weights may be fitted to them."""

    @cached_property
    def fit_count(self) -> int:
        """The number of samples that weights are fitted to, which memory limits."""
        size = sum(x.size for x in _convolution_inputs(self.graph))
        return min(len(self.samples[0]), max(_MAX_STORED_ELEMENTS // max(size, 1), 1), 2048)

    @cached_property
    def taken(self) -> dict[Value, Array]:
        """For each tensor on one side of a branch, whether each sample takes that side."""
        return samples_using(self.graph, self.samples)

    def using(self, x: Value, count: int | None = None) -> Array | slice:
        """An index of those of the first `count` samples that use `x`, or of all if none does."""
        used = self.taken[x][:count] if x in self.taken else None
        return used if used is not None and used.any() else slice(None)

    @cached_property
    def statistics(self) -> GraphStatistics:
        counted = {x: used for x, used in self.taken.items() if used.any()}
        return calibrate(self.graph, self.samples, self.fit_count if self.from_user else 0, counted)

    @cached_property
    def clipping_probe(self) -> Callable[[Value], ClippingProbe]:
        """The probe for each input."""
        return cache(partial(ClippingProbe, self.graph, self.samples))

    @cached_property
    def bodies(self) -> dict[Node, "Calibration"]:
        """The calibration of each scan's body, in which every time step is a sample."""
        scans = {node: node.op for node in self.graph.nodes if isinstance(node.op, Scan)}
        groups: dict[bytes, list[Node]] = {}  # scans that use the same samples share one run
        for node in scans:
            used = np.arange(len(self.samples[0]))[self.using(node.outputs[0])]
            groups.setdefault(used.tobytes(), []).append(node)
        steps: dict[Node, list[Array]] = {}
        for nodes in groups.values():
            samples = [array[self.using(nodes[0].outputs[0])] for array in self.samples]
            steps |= step_samples(self.graph, nodes, samples)
        return {n: Calibration(op.body, steps[n], self.from_user) for n, op in scans.items()}

    def __getitem__(self, x: Value) -> Statistics:
        return self.statistics.tensors[x]
