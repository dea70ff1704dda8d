"""Measures what a quantization cost, layer by layer, on samples that it has not seen."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from hwexport.ir.channels import channel_axes, channel_means
from hwexport.ir.cost import macs, run_cost
from hwexport.ir.error_report import ErrorReport, LayerReport, OutputReport, ReferenceName
from hwexport.ir.graph import Array, Node, Shape, Value, between
from hwexport.ir.interpreter import chunks, run
from hwexport.ir.model import Model, Port
from hwexport.progress import working
from hwexport.quantizer.context import LoweringContext
from hwexport.quantizer.demands import mask_entries
from hwexport.quantizer.linear import Format, Term
from hwexport.quantizer.settings import WIDE

_DOUBLE_WORK = 1e10
_BLAME_WORK = 6e10
_BLAME_NODES = 100_000
_BEST_DB = 300.0


def decibels(signal: float, noise: float) -> float:
    """An exact result counts as 300 dB, since JSON has no infinity."""
    level = 10 * (np.log10(max(signal, 1e-300)) - np.log10(noise)) if noise else _BEST_DB
    return round(float(np.clip(np.nan_to_num(level), -_BEST_DB, _BEST_DB)), 2)


def _energy(array: Array) -> float:
    return float(np.square(array[np.isfinite(array)], dtype=float).sum())


@dataclass(frozen=True, eq=False)
class RoundedTensor:
    """A real tensor that we round, with the convolutions that end in it."""

    name: str
    tensor: Value
    term: Term
    format: Format
    convolutions: tuple[Node, ...]


def layers_of(context: LoweringContext) -> list[RoundedTensor]:
    layers = []
    graph = context.graph
    ending = defaultdict(list)
    for node, (_, end) in context.layers.items():
        ending[end].append(node)
    for x in graph.values:
        own = tuple(ending[x])
        if x in context.rounded:
            term, to = context.rounded[x]
            term = term or context.forms[x].as_term()
            names = context.demands.names[x]
            if term:
                layers.append(RoundedTensor(own[0].label if own else names[-1], x, term, to, own))
    return layers


@dataclass(frozen=True)
class OutputError:
    """Of one output, over some samples."""

    signal: Array
    noise: Array
    """Both are the mean square of each element, in the ONNX shape."""
    agreement: float
    """The share of samples whose greatest element is in the right place."""
    variance: float
    """Of the sum of `noise`, which a few samples can dominate."""
    masked: bool

    def worst_channel(self, power: Array) -> "Channel":
        """`power` is the least signal that counts. It knows nothing of masks."""
        signal = self.signal if self.masked else np.maximum(power, self.signal)
        return worst_channel(signal, self.noise)


def output_errors(
    model: Model, samples: Sequence[Array], truths: Mapping[str, Array]
) -> list[OutputError]:
    """The integer model's errors against `truths`. Masks and undefined values do not count."""
    errors = []
    for port, codes in zip(model.outputs, run(model.graph, model.encode_arranged(samples))):
        ours = port.restore(port.real(codes))
        masks = mask_entries(truths[port.name])
        finite = np.isfinite(truths[port.name]) & ~masks
        truth = np.where(finite, truths[port.name], 0)
        noise = np.square(np.where(finite, ours - truth, 0))
        winners = [y.reshape(len(y), -1).argmax(1) for y in (truths[port.name], ours)]
        errors.append(
            OutputError(
                np.square(truth).mean(0),
                noise.mean(0),
                float(np.mean(winners[0] == winners[1])),
                float(np.square(noise.reshape(len(noise), -1).sum(1) / len(noise)).sum()),
                bool(masks.any()),
            )
        )
    return errors


@dataclass(frozen=True)
class Channel:
    """A channel or column of an output, with its SQNR."""

    db: float
    axis: int = 0
    index: int = 0

    def __str__(self) -> str:
        return f"index {self.index} of axis {self.axis}"

    def mask(self, shape: Shape) -> Array:
        return np.asarray(np.indices(shape)[self.axis] == self.index if shape else 1, np.float64)


def worst_channel(signal: Array, noise: Array) -> Channel:
    """Of those that carry any signal."""
    worst = Channel(_BEST_DB)
    pairs = zip(channel_means(signal), channel_means(noise))
    for axis, (signals, noises) in zip(channel_axes(signal.ndim) or [0], pairs):
        ratios = np.divide(noises, signals, np.zeros(signals.shape), where=signals > 0).ravel()
        if (level := decibels(1, ratios.max())) < worst.db:
            worst = Channel(level, axis, int(ratios.argmax()))
    return worst


def _output_account(port: Port, error: OutputError, power: Array) -> OutputReport:
    scores = sum(n > 1 for n in port.shape) == 1  # only a vector has a top class
    level = decibels(error.signal.sum(), error.noise.sum())
    return OutputReport(
        port.name,
        level,
        round(error.agreement, 4) if scores else None,
        min(error.worst_channel(power).db, level),
    )


@dataclass(frozen=True)
class LayerErrors:
    """For each layer, over all samples."""

    signal: Array
    noise: Array
    clipped: Array
    blame: Array
    """The error power that it adds to each output, over that output's signal power."""


def layer_errors(
    real: Model,
    integer: Model,
    context: LoweringContext,
    samples: Sequence[Array],
    weights: Sequence[Array] = (),
) -> LayerErrors:
    """The integer graph takes over from the real one a layer at a time.

    What each step changes at the outputs is that layer's doing. In a very deep graph, a step takes
    several layers, which share its blame. `weights` says how much each output element counts.
    """
    layers = layers_of(context)
    graph = real.graph
    weights = weights or [np.ones(())] * len(graph.outputs)
    stride = len(layers) * len(graph.nodes) // _BLAME_NODES + 1
    work = len(layers) / stride * run_cost(graph) / 2
    count = min(len(samples[0]), max(int(_BLAME_WORK / max(work, 1)), 2))
    coarse = all(layer.format.bits <= WIDE for layer in layers) and context.settings.bits < WIDE
    precision = np.float32 if coarse and count * work > _DOUBLE_WORK else np.float64
    tensors = [layer.tensor for layer in layers]
    exact = between(graph.producers, graph.inputs, [*tensors, *graph.outputs])
    rounded = between(
        context.builder.producers, integer.graph.inputs, [x.term.value for x in layers]
    )
    sums = np.zeros((3, len(layers)))
    power = np.full(len(graph.outputs), 1e-100)
    blame = np.zeros((len(layers), len(graph.outputs)))
    with working("Measuring the error", count) as advance:
        for part in chunks(graph, count):
            known = dict(zip(graph.inputs, (array[part] for array in samples)))
            codes = dict(zip(integer.graph.inputs, integer.encode_arranged(list(known.values()))))
            truths = run(exact, [known[x] for x in exact.inputs], precision=precision)
            before = truths[len(layers) :]
            power += list(map(_energy, before))
            for index, ours in enumerate(run(rounded, [codes[x] for x in rounded.inputs])):
                layer = layers[index]
                truth = truths[index]
                to = layers[index].format
                known[layer.tensor] = ours = layer.term.scale * (ours - layer.term.zero)
                outside = (truth < to.real(to.lo - 0.5)) | (truth > to.real(to.hi + 0.5))
                sums[:, index] += (
                    _energy(truth),
                    _energy(ours - truth),
                    outside.mean() * len(truth) / count,
                )
                if (index + 1) % stride and index + 1 < len(layers):
                    continue
                rest = between(graph.producers, known, graph.outputs)
                first = index - index % stride
                after = run(rest, [known[x] for x in rest.inputs], precision=precision)
                changes = np.array(
                    [_energy((a - b) * w) for a, b, w in zip(after, before, weights)]
                )
                blame[first : index + 1] += changes / (index + 1 - first)
                before = after
            advance(part.stop - part.start)
    return LayerErrors(sums[0], sums[1], sums[2], blame / power)


def _layer_accounts(
    context: LoweringContext, errors: LayerErrors | None
) -> tuple[LayerReport, ...]:
    accounts = []
    for index, layer in enumerate(layers_of(context)):
        figures = {}
        if errors:
            share = errors.blame[index].sum() / (errors.blame.sum() or 1)
            figures = {
                "sqnr_db": decibels(errors.signal[index], errors.noise[index]),
                "clipped": round(float(errors.clipped[index]), 6),
                "error_share": round(float(share), 4),
            }
        weight_bits = max((context.layers[node][0] for node in layer.convolutions), default=None)
        count = sum(map(macs, layer.convolutions))
        accounts.append(
            LayerReport(
                layer.name, str(layer.format), layer.format.bits, weight_bits, count, **figures
            )
        )
    return tuple(accounts)


def error_report_of(
    real: Model,
    model: Model,
    context: LoweringContext,
    held: Sequence[Array],
    given: Sequence[Array],
    outputs: Sequence[OutputError],
    reference: ReferenceName,
) -> ErrorReport:
    """Layers are measured on the samples `held`, and the inputs' ranges on all `given`."""
    measured = len(held[0])
    calibration = context.calibration
    errors = layer_errors(real, model, context, held) if measured and context.rounded else None
    spans = {port.name: (float(x.min()), float(x.max())) for port, x in zip(real.inputs, given)}
    formats = context.settings.input_formats.items()
    fixed = {name: (float(to.real(to.lo)), float(to.real(to.hi))) for name, to in formats}
    powers = context.outputs.powers if outputs else []
    return ErrorReport(
        _layer_accounts(context, errors),
        tuple(map(_output_account, real.outputs, outputs, powers)),
        len(calibration.samples[0]) if calibration.genuine else 0,
        measured,
        (spans if calibration.consulted else {}) | fixed,
        reference,
    )
