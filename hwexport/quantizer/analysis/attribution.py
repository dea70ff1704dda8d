"""Measures each layer's error, and attributes the error at the outputs to the layers."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hwexport.ir.branches import samples_using
from hwexport.ir.cost import run_cost
from hwexport.ir.graph import Array, between
from hwexport.ir.interpreter import chunks, run
from hwexport.progress import working
from hwexport.quantizer.lowering.result import LoweredModel
from hwexport.quantizer.settings import WIDE

_MAX_FLOAT64_MACS = 1e10
"""Beyond this many MACs, a model of under 16 bits is measured in float32."""
_MAX_MACS = 6e10
"""The attribution uses as many samples as fit in this many MACs."""
_MAX_NODE_RUNS = 100_000
"""Beyond this many node evaluations for a batch, layers are attributed in groups."""


def _energy(array: Array) -> float:
    return float(np.square(array[np.isfinite(array)], dtype=float).sum())


@dataclass(frozen=True)
class LayerErrors:
    """Figures for each layer. `signal` and `noise` are energies, summed over the samples."""

    signal: Array
    noise: Array
    clipped: Array
    """The share of values outside the format's range."""
    contributions: Array
    """As [layer, output]: the error power that the layer adds, over the output's signal power."""


def layer_errors(
    lowered: LoweredModel, samples: Sequence[Array], weights: Sequence[Array] = ()
) -> LayerErrors:
    """Substitute the integer graph's values into the float graph, one layer at a time.

    The change at the outputs after each substitution is that layer's contribution. In a very deep
    graph, several layers are substituted together and share it. `weights` gives the importance of
    each output element.
    """
    layers = lowered.layers
    graph = lowered.float_model.graph
    integer = lowered.model
    weights = weights or [np.ones(())] * len(graph.outputs)
    stride = len(layers) * len(graph.nodes) // _MAX_NODE_RUNS + 1
    work = len(layers) / stride * run_cost(graph) / 2
    count = min(len(samples[0]), max(int(_MAX_MACS / max(work, 1)), 2))
    coarse = all(layer.format.bits <= WIDE for layer in layers) and lowered.settings.bits < WIDE
    precision = np.float32 if coarse and count * work > _MAX_FLOAT64_MACS else np.float64
    tensors = [layer.tensor for layer in layers]
    exact = between(graph.producers, graph.inputs, [*tensors, *graph.outputs])
    rounded = lowered.layer_graph
    sums = np.zeros((3, len(layers)))
    power = np.full(len(graph.outputs), 1e-100)
    contributions = np.zeros((len(layers), len(graph.outputs)))
    taken = samples_using(graph, samples)
    with working("Measuring the error", count) as advance:
        for part in chunks(graph, count):
            known = dict(zip(graph.inputs, (array[part] for array in samples)))
            codes = dict(zip(integer.graph.inputs, integer.encode_arranged(list(known.values()))))
            expected = run(exact, [known[x] for x in exact.inputs], precision=precision)
            before = expected[len(layers) :]
            power += list(map(_energy, before))
            for index, ours in enumerate(run(rounded, [codes[x] for x in rounded.inputs])):
                layer = layers[index]
                floats = expected[index]
                to = layer.format
                known[layer.tensor] = ours = layer.term.scale * (ours - layer.term.zero)
                if layer.tensor in taken:  # the other samples discard this tensor
                    used = taken[layer.tensor][part]
                    floats = floats[used]
                    ours = ours[used]
                outside = (floats < to.real(to.lo - 0.5)) | (floats > to.real(to.hi + 0.5))
                sums[:, index] += (
                    _energy(floats),
                    _energy(ours - floats),
                    outside.mean() * len(floats) / count if len(floats) else 0,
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
