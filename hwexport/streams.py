"""The steps that `--state` and `--continuous` add to the compiler.

Through the passes and the quantizer, a state is a pair of ordinary ports, with samples of its own.
Only the finished integer model has its states inside.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from hwexport.config.options import ModelOptions
from hwexport.errors import InputError
from hwexport.frontend import nodes
from hwexport.frontend.onnxruntime import CannotRun
from hwexport.frontend.source import Source
from hwexport.frontend.states import evaluate_fed_back, with_states
from hwexport.ir.graph import Array
from hwexport.ir.model import Model
from hwexport.passes.continuous import made_continuous
from hwexport.progress import working
from hwexport.quantizer.analysis.streams import stream_length, with_stream_accuracy
from hwexport.quantizer.calibration.samples import SampleSet
from hwexport.quantizer.lowering.result import LoweredModel
from hwexport.quantizer.lowering.states import with_inner_states
from hwexport.reference import Reference


def _averages_without_padding(source: Source) -> Iterator[str]:
    """In a frame of one position, the float graph cannot show that their divisor varies."""
    for node in source.model.graph.node:
        counts = any(x.name == "count_include_pad" and x.i for x in node.attribute)
        if "AveragePool" in node.op_type and not counts:
            yield nodes.label_of(node)


@dataclass(frozen=True)
class Stream:
    """An imported model with a pair of ports for each state."""

    source: Source
    model: Model
    input_axes: Mapping[str, int]
    output_axes: Mapping[str, int | None]
    """Both hold the time axes of `--continuous`."""

    @staticmethod
    def of(source: Source, imported: Model, options: ModelOptions) -> "Stream":
        model = with_states(imported, options.state)
        if not options.continuous:
            return Stream(source, model, {}, {})
        if options.grad:
            raise InputError(
                "A gradient looks ahead in the signal, so --grad cannot be --continuous."
            )
        averages = set(_averages_without_padding(source))
        model, axes = made_continuous(model, options.continuous, averages)
        return Stream(source, model, options.continuous, axes)

    def _run_whole(self, frames: Mapping[str, Array]) -> dict[str, Array]:
        """onnxruntime's outputs for all frames as one signal, cut into frames again."""
        if frames.keys() != self.input_axes.keys():
            raise CannotRun("an input has a value for each frame")
        count = len(next(iter(frames.values())))
        whole = {k: np.concatenate(list(x), self.input_axes[k]) for k, x in frames.items()}
        longer = replace(self.source, shapes={k: x.shape for k, x in whole.items()})
        outputs = {}
        for name, y in longer.run({k: x[None] for k, x in whole.items()}).items():
            axis = self.output_axes[name]
            shape = self.model.output(name)[0].shape
            if axis is None or y.shape[1:] != tuple(
                n * count if i == axis else n for i, n in enumerate(shape)
            ):
                raise CannotRun("the file fixes the length of a frame")
            outputs[name] = np.stack(np.split(y[0], count, axis))
        return outputs

    def _reference(self, samples: SampleSet, count: int, trusted: bool) -> Reference:
        """The outputs for the first samples in order. `trusted` is onnxruntime, for one sample."""
        fed = {x.input: x.output for x in self.model.state_ports}
        frames = {
            p.name: samples.arrays.get(p.name, np.zeros((count, *p.shape)))[:count].astype(p.dtype)
            for p in self.model.inputs
            if p.name not in fed
        }
        with suppress(CannotRun):
            if trusted and not self.input_axes:
                return Reference("onnxruntime", self.source.run(frames, self.model, fed))
            if trusted and fed.keys().isdisjoint(x.name for x in self.source.model.graph.input):
                return Reference("onnxruntime", self._run_whole(frames))
        return Reference("imported graph", evaluate_fed_back(self.model, frames))

    def closed(
        self, model: Model, lowered: LoweredModel, samples: SampleSet, trusted: bool
    ) -> Model:
        """The integer model with its states inside, and its accuracy on the samples in order."""
        model = with_inner_states(model, lowered.float_model.state_ports)
        ranges = model.error_report.input_ranges
        ranges = {port.name: ranges[port.name] for port in model.inputs if port.name in ranges}
        model = replace(model, error_report=replace(model.error_report, input_ranges=ranges))
        if not (count := stream_length(model, samples)):
            return model
        with working("Running the samples in order"):
            reference = self._reference(samples, count, trusted)
            expected = {k: y.astype(np.float64) for k, y in reference.outputs.items()}
            return with_stream_accuracy(model, lowered, samples, expected, reference.name)
