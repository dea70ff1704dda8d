"""The steps that `--state` and `--continuous` add to the compiler.

Through the passes and the quantizer, a state is a pair of ordinary ports, with samples of its own.
Only the finished integer model has its states inside.
"""

from collections.abc import Collection, Iterator, Mapping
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
from hwexport.ir.interpreter import evaluate
from hwexport.ir.model import Model
from hwexport.ir.ops.movement import resized
from hwexport.passes.continuous import made_continuous
from hwexport.passes.delay_lines import cut_delay_lines
from hwexport.progress import working
from hwexport.quantizer.analysis.streams import stream_length, with_stream_accuracy
from hwexport.quantizer.calibration.samples import SampleSet
from hwexport.quantizer.lowering.result import LoweredModel
from hwexport.quantizer.lowering.states import with_inner_states
from hwexport.reference import Reference

_CHECKED_FRAMES = 4
_NO_HISTORY = (
    "--continuous keeps no history, since no layer reads earlier positions along its axis. Check "
    "that this is the time axis: axes count from 0, and include the batch axis."
)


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
    """The time axes of `--continuous`."""
    lost_axis: bool = False
    warnings: tuple[str, ...] = ()

    @staticmethod
    def of(source: Source, imported: Model, options: ModelOptions) -> "Stream":
        if options.grad and (options.state or options.continuous):
            raise InputError(
                "--grad cannot follow a state into earlier samples, so it cannot go with --state "
                "or --continuous."
            )
        model = with_states(imported, options.state)
        if not options.continuous:
            return Stream(source, model, {})
        averages = set(_averages_without_padding(source))
        endless, lost_axis = made_continuous(model, options.continuous, averages)
        warnings = () if endless.state_ports != model.state_ports else (_NO_HISTORY,)
        return Stream(source, endless, options.continuous, lost_axis, warnings)

    @property
    def state_inputs(self) -> set[str]:
        return {x.input for x in self.model.state_ports}

    def _frames(self, samples: SampleSet, count: int) -> dict[str, Array]:
        """The first samples of the ports, repeated if they are fewer. A dropped input is zero."""
        arrays = samples.subset(np.arange(count) % len(samples))
        return {
            port.name: arrays.get(port.name, np.zeros((count, *port.shape))).astype(port.dtype)
            for port in self.model.inputs
            if port.name not in self.state_inputs
        }

    def _run_file(self, frames: Mapping[str, Array]) -> dict[str, Array]:
        """onnxruntime's outputs: with the states fed back, or for all frames as one signal."""
        fed = {x.input: x.output for x in self.model.state_ports}
        if not self.input_axes:
            return self.source.run(frames, self.model, fed)
        declared = {x.name for x in self.source.model.graph.input}
        if frames.keys() != self.input_axes.keys() or declared & fed.keys():
            raise CannotRun("an input has a value for each frame")
        count = len(next(iter(frames.values())))
        whole = {k: np.concatenate(list(x), self.input_axes[k]) for k, x in frames.items()}
        longer = replace(self.source, shapes={k: x.shape for k, x in whole.items()})
        outputs = {}
        for name, (y,) in longer.run({k: x[None] for k, x in whole.items()}).items():
            shape = self.model.output(name)[0].shape
            axes = [i for i, n in enumerate(shape) if y.shape == resized(shape, i, n * count)]
            if not axes:
                raise CannotRun("the file fixes the length of a frame")
            outputs[name] = np.stack(np.split(y, count, axes[0]))
        return outputs

    def _check_lost_axis(self, samples: SampleSet) -> None:
        """Where the time axis was lost, a layer may have missed its history. A few frames tell."""
        if not self.lost_axis:
            return
        frames = self._frames(samples, _CHECKED_FRAMES)
        try:
            expected = self._run_file(frames)
        except CannotRun:
            return
        found = evaluate_fed_back(self.model, frames)
        for name, y in expected.items():
            errors = np.abs(found[name] - y).reshape(len(y), -1).mean(1)
            if errors[1:].mean() > 4 * errors[0] + 0.01 * np.abs(y, dtype=float).mean():
                raise InputError(
                    f"--continuous cannot follow the time axis to the output {name!r}, since a "
                    "frame has one position on the way. Give longer frames with --shape or --dim."
                )

    def expected(
        self,
        samples: SampleSet,
        feeds: Mapping[str, Array],
        checked: Mapping[str, Array],
        outputs: dict[str, Array],
        reference: Reference,
    ) -> tuple[dict[str, Array], Reference]:
        """The outputs for `checked` and the reference for `feeds`, given those of the file.

        They differ for `--continuous`, where the file's result has an edge in each frame.
        """
        if not self.input_axes:
            return outputs, reference
        self._check_lost_axis(samples)
        reference = replace(reference, outputs=evaluate(self.model, feeds))
        return evaluate(self.model, checked), reference

    @staticmethod
    def with_cut_delay_lines(float_model: Model, input_formats: Collection[str]) -> Model:
        return (
            cut_delay_lines(float_model, input_formats) if float_model.state_ports else float_model
        )

    def _reference(self, samples: SampleSet, count: int, trusted: bool) -> Reference:
        """The outputs for the first samples in order. `trusted` is onnxruntime, for one sample."""
        frames = self._frames(samples, count)
        if trusted:
            with suppress(CannotRun):
                return Reference("onnxruntime", self._run_file(frames))
        return Reference("imported graph", evaluate_fed_back(self.model, frames))

    def closed(
        self, model: Model, lowered: LoweredModel, samples: SampleSet, trusted: bool
    ) -> Model:
        """The integer model with its states inside, and its accuracy on the samples in order."""
        if not self.model.state_ports:
            return model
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
