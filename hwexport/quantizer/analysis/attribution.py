"""Measures what a quantization cost, layer by layer, on samples that it has not seen."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hwexport.ir.cost import run_cost
from hwexport.ir.graph import Array, between
from hwexport.ir.interpreter import chunks, run
from hwexport.progress import working
from hwexport.quantizer.lowering.result import LoweredModel
from hwexport.quantizer.settings import WIDE

_DOUBLE_WORK = 1e10
_BLAME_WORK = 6e10
_BLAME_NODES = 100_000


def _energy(array: Array) -> float:
    return float(np.square(array[np.isfinite(array)], dtype=float).sum())


@dataclass(frozen=True)
class LayerErrors:
    """For each layer, over all samples."""

    signal: Array
    noise: Array
    clipped: Array
    contributions: Array
    """The error power that it adds to each output, over that output's signal power."""


def layer_errors(
    lowered: LoweredModel, samples: Sequence[Array], weights: Sequence[Array] = ()
) -> LayerErrors:
    """The integer graph takes over from the real one a layer at a time.

    What each step changes at the outputs is that layer's doing. In a very deep graph, a step takes
    several layers, which share its blame. `weights` says how much each output element counts.
    """
    layers = lowered.layers
    graph = lowered.float_model.graph
    integer = lowered.model
    weights = weights or [np.ones(())] * len(graph.outputs)
    stride = len(layers) * len(graph.nodes) // _BLAME_NODES + 1
    work = len(layers) / stride * run_cost(graph) / 2
    count = min(len(samples[0]), max(int(_BLAME_WORK / max(work, 1)), 2))
    coarse = all(layer.format.bits <= WIDE for layer in layers) and lowered.settings.bits < WIDE
    precision = np.float32 if coarse and count * work > _DOUBLE_WORK else np.float64
    tensors = [layer.tensor for layer in layers]
    exact = between(graph.producers, graph.inputs, [*tensors, *graph.outputs])
    rounded = lowered.layer_graph
    sums = np.zeros((3, len(layers)))
    power = np.full(len(graph.outputs), 1e-100)
    contributions = np.zeros((len(layers), len(graph.outputs)))
    with working("Measuring the error", count) as advance:
        for part in chunks(graph, count):
            known = dict(zip(graph.inputs, (array[part] for array in samples)))
            codes = dict(zip(integer.graph.inputs, integer.encode_arranged(list(known.values()))))
            expected = run(exact, [known[x] for x in exact.inputs], precision=precision)
            before = expected[len(layers) :]
            power += list(map(_energy, before))
            for index, ours in enumerate(run(rounded, [codes[x] for x in rounded.inputs])):
                layer = layers[index]
                exact_values = expected[index]
                to = layer.format
                known[layer.tensor] = ours = layer.term.scale * (ours - layer.term.zero)
                outside = (exact_values < to.real(to.lo - 0.5)) | (
                    exact_values > to.real(to.hi + 0.5)
                )
                sums[:, index] += (
                    _energy(exact_values),
                    _energy(ours - exact_values),
                    outside.mean() * len(exact_values) / count,
                )
                if (index + 1) % stride and index + 1 < len(layers):
                    continue
                rest = between(graph.producers, known, graph.outputs)
                first = index - index % stride
                after = run(rest, [known[x] for x in rest.inputs], precision=precision)
                changes = np.array(
                    [_energy((a - b) * w) for a, b, w in zip(after, before, weights)]
                )
                contributions[first : index + 1] += changes / (index + 1 - first)
                before = after
            advance(part.stop - part.start)
    return LayerErrors(sums[0], sums[1], sums[2], contributions / power)
