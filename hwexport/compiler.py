"""Compiles an ONNX file to an integer model: import, passes, quantization and error analysis."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from difflib import get_close_matches
from pathlib import Path
from typing import TypeVar

import numpy as np

from hwexport.autodiff.gradient import with_gradients
from hwexport.config.gathering import as_toml
from hwexport.config.options import EVERY_INPUT, LayerOptions, ModelOptions, flag
from hwexport.errors import InputError
from hwexport.frontend.constants import with_constants
from hwexport.frontend.lengths import check_static_lengths
from hwexport.frontend.padding import padding_notes
from hwexport.frontend.reader import read_onnx
from hwexport.frontend.source import Source
from hwexport.frontend.trained import with_generic_weights
from hwexport.io.constants import read_constant
from hwexport.io.samples import load_samples
from hwexport.ir.cost import run_cost
from hwexport.ir.graph import Array, Value
from hwexport.ir.interpreter import evaluate
from hwexport.ir.model import Model
from hwexport.ir.names import distinct_name
from hwexport.ir.noise import drawn_noise, noise_codes
from hwexport.ir.ops.floating import Rounding
from hwexport.ir.training import LABELS
from hwexport.passes import BEFORE_GRADIENTS, BEFORE_SAMPLES, PASSES, RELOADABLE_PASSES, optimize
from hwexport.passes.masks import flag_inputs, policy_masks
from hwexport.progress import working
from hwexport.quantizer.analysis.report import analyze
from hwexport.quantizer.calibration.samples import (
    MIN_SAMPLES,
    SampleSet,
    noise_samples,
    user_samples,
    with_varied_flags,
)
from hwexport.quantizer.calibration.statistics import Calibration
from hwexport.quantizer.number_format import Format, parse_format, type_format
from hwexport.quantizer.reloadable.graph import quantize_reloadable
from hwexport.quantizer.search import WidthChoice, search_widths, with_widths
from hwexport.quantizer.settings import WIDE, LayerRule, Settings
from hwexport.quantizer.widening import quantize_widened
from hwexport.reference import Reference, optimize_checked, reference_for
from hwexport.streams import Stream
from hwexport.training.flow import TrainingRequest, quantize_trainable

_CHECK_MACS = 1e10
"""The checks of the float graph run on as many samples as fit in this many MACs."""
_MAX_CHECKED_SAMPLES = 64
_NOT_WITH_TRAINING = "reloadable", "grad", "state", "continuous", "min_sqnr", "power_of_two"
_T = TypeVar("_T")
_ROUNDINGS: dict[str | None, Rounding] = {
    "half-up": "up",
    "half-even": "even",
    "floor": "floor",
    "ceil": "ceil",
}


@dataclass(frozen=True)
class Compiled:
    model: Model
    choice: WidthChoice | None = None
    """The widths that `--min-sqnr` chose, if it was given."""
    config: str = ""
    """The same widths as the text of a TOML config file."""


def _per_input(
    table: Mapping[str, _T], model: Model, option: str, only_by_name: Collection[str] = ()
) -> dict[str, _T]:
    """Expand an option's table to one entry for each input that it covers, but no noise port.

    The entry for every input does not cover those in `only_by_name`.
    """
    names = [port.name for port in model.inputs if not port.noise]
    for name in table.keys() - {*names, EVERY_INPUT}:
        raise InputError(f"{flag(option)} names {name!r}, but the inputs are {names}.")
    ports = [name for name in names if name not in only_by_name]
    defaults = dict.fromkeys(ports, table[EVERY_INPUT]) if EVERY_INPUT in table else {}
    return defaults | {name: table[name] for name in names if name in table}


def _settings(model: Model, options: ModelOptions, formats: Mapping[str, Format]) -> Settings:
    """The quantizer's settings. A layer pattern that matches nothing is an error."""
    rules = tuple(
        LayerRule(
            name,
            x.bits,
            x.weight_bits,
            parse_format(x.format) if x.format else None,
            _ROUNDINGS.get(x.rounding),
        )
        for name, x in options.layers.items()
    )
    names = [port.name for port in model.inputs]
    names += (name for node in model.graph.nodes for name in node.origin)
    for rule in rules:
        if not any(map(rule.matches, names)):
            near = get_close_matches(rule.pattern, set(names), cutoff=0.3) or sorted(set(names))[:3]
            raise InputError(
                f"The layer pattern {rule.pattern!r} matches no node or input. Names like it are "
                f"{near}; `hwexport inspect` lists them all."
            )
    return Settings(options.bits, options.weight_bits, options.power_of_two, formats, rules)


def _samples(model: Model, options: ModelOptions, formats: Mapping[str, Format]) -> SampleSet:
    """The samples of `--calib`, or else seeded noise. The ports must have their ONNX layout."""
    ranges = _per_input(options.input_range, model, "input_range")
    if options.calib is None:
        return noise_samples(model, formats, ranges, flag_inputs(model.graph))
    integers = {p.name: (to.lo, to.hi) for p in model.inputs if (to := type_format(p.dtype))}
    starts = {x.input: np.nan_to_num(x.initial, neginf=0) for x in model.state_ports}
    held = [port for port in model.inputs if port.name in starts]
    given = load_samples(options.calib, [p for p in model.inputs if p not in held], integers, held)
    arrays = {p.name: np.full((len(given), *p.shape), starts[p.name], p.dtype) for p in held}
    arrays |= drawn_noise(model.inputs, len(given)) | given.arrays
    arrays |= {p.name: p.real(noise_codes(p, arrays[p.name])) for p in model.inputs if p.noise}
    samples = user_samples(model, model.arrange(arrays))
    if options.input_range:
        unused = "--input-range has no effect, because --calib gives the ranges."
        return replace(samples, warnings=(unused, *samples.warnings))
    return samples


def _flag_names(model: Model, inputs: Collection[Value], samples: SampleSet) -> list[str]:
    """The names of those of `inputs` whose samples are all zeros and ones."""
    names = (port.name for port, x in zip(model.inputs, model.graph.inputs) if x in inputs)
    return [name for name in names if np.isin(samples.arrays[name], (0, 1)).all()]


def _import(path: Path, options: ModelOptions) -> tuple[Source, Model]:
    with working("Reading the model"):
        proto = with_generic_weights(read_onnx(path)) if options.reloadable else read_onnx(path)
        source = Source(proto, options.dim, options.shape, options.outputs)
        source = with_constants(source, {k: read_constant(k, x) for k, x in options.const.items()})
        check_static_lengths(source.model, source.dims, source.shapes, source.outputs)
        return source, source.imported()


def _feeds(imported: Model, samples: SampleSet, count: int) -> dict[str, Array]:
    """The first `count` samples, held-out ones first. Inputs that the passes drop get zeros."""
    indices = np.concatenate([samples.held_out, samples.calibrating])[:count]
    arrays = samples.subset(indices)
    return {
        port.name: arrays.get(port.name, np.zeros((len(indices), *port.shape))).astype(port.dtype)
        for port in imported.inputs
    }


def _optimize(
    stream: Stream, imported: Model, samples: SampleSet, options: ModelOptions
) -> tuple[Model, Reference]:
    """The float model after the passes, checked against the file, and the reference outputs."""
    with working("Checking against the file"):
        count = min(max(int(_CHECK_MACS / run_cost(imported.graph)), 2), _MAX_CHECKED_SAMPLES)
        feeds = _feeds(stream.model, samples, max(len(samples.held_out), count))
        checked = {name: array[:count] for name, array in feeds.items()}
        ours = evaluate(imported, checked)
        reference = reference_for(stream.source, imported, feeds, ours)
        imported = stream.model
        ours, reference = stream.expected(samples, feeds, checked, ours, reference)
        if options.grad:
            prepared = optimize_checked(imported, BEFORE_GRADIENTS, checked, ours)
            imported = with_gradients(prepared, options.grad)
            ours = evaluate(imported, checked)
            reference = replace(reference, outputs=evaluate(imported, feeds) | reference.outputs)
        passes = RELOADABLE_PASSES if options.reloadable else PASSES
        return optimize_checked(imported, passes, checked, ours), reference


def _choose_widths(
    float_model: Model, samples: SampleSet, settings: Settings, options: ModelOptions
) -> WidthChoice | None:
    if options.min_sqnr is None:
        return None
    if not len(samples.held_out):
        raise InputError(
            f"--min-sqnr needs --calib with at least {MIN_SAMPLES} samples to measure on."
        )
    for name in options.model_fields_set & {"bits", "weight_bits"}:
        raise InputError(
            f"--min-sqnr chooses the widths itself, so it cannot go with {flag(name)}."
        )
    distinct = np.sort(np.concatenate([samples.calibrating, samples.held_out]))
    arrays = float_model.arrange(samples.subset(distinct))
    return search_widths(float_model, arrays, settings, options.min_sqnr)


def _check_reloadable(options: ModelOptions) -> None:
    if options.state or options.continuous:
        raise InputError(
            "--reloadable cannot go with --state or --continuous. Leave it out, or keep the "
            "model's state at its ports and feed it back yourself."
        )
    if options.min_sqnr is not None:
        raise InputError(
            "--min-sqnr chooses widths for these weights alone, so it cannot go with --reloadable. "
            "Run it without, and give the widths.toml that it writes as --config."
        )
    if options.power_of_two:
        raise InputError(
            "--reloadable needs a multiplier in every rescale, so --power-of-two would save "
            "nothing. Leave it out, and fix the ports with --input-format if you need to."
        )


def _check_training(options: ModelOptions) -> None:
    if not options.train:
        raise InputError("--loss needs --train, with the layers to train. '*' names them all.")
    if not options.loss:
        raise InputError("--train needs --loss: cross-entropy for classes, or mse for values.")
    for name in _NOT_WITH_TRAINING:
        if getattr(options, name) not in (None, False, [], {}):
            raise InputError(
                f"--train cannot go with {flag(name)}. Train without it, and give it when you "
                "export the trained ONNX file."
            )


def _training_request(
    imported: Model, options: ModelOptions
) -> tuple[TrainingRequest | None, ModelOptions]:
    """For `mse`, `--input-range` may name the labels. The options that are returned do not."""
    if not options.loss:
        return None, options
    ranges = dict(options.input_range)
    name = distinct_name(LABELS, [port.name for port in imported.inputs])
    labels = ranges.pop(name, None) if options.loss == "mse" else None
    request = TrainingRequest(options.train, options.loss, labels)
    return request, options.model_copy(update={"input_range": ranges})


def compile_onnx(path: Path, options: ModelOptions) -> Compiled:
    if options.train or options.loss:
        _check_training(options)
    if options.reloadable:
        _check_reloadable(options)
    source, imported = _import(path, options)
    request, options = _training_request(imported, options)
    stream = Stream.of(source, imported, options)
    interface = optimize(stream.model, {}, BEFORE_SAMPLES)  # samples may lack inputs that it drops
    texts = _per_input(options.input_format, interface, "input_format", stream.state_inputs)
    input_formats = {name: parse_format(text) for name, text in texts.items()}
    samples = _samples(interface, options, input_formats)
    masks = policy_masks(interface.graph)
    factors = _flag_names(interface, masks & flag_inputs(interface.graph), samples)
    input_formats = dict.fromkeys(factors, parse_format("uint1")) | input_formats
    float_model, reference = _optimize(stream, imported, samples, options)
    float_model = stream.with_cut_delay_lines(float_model, input_formats)

    settings = _settings(float_model, options, input_formats)
    if choice := _choose_widths(float_model, samples, settings, options):
        settings = with_widths(settings, choice.rules)
    flags = _flag_names(interface, masks, samples)
    arrays = with_varied_flags(samples.for_calibration(), flags)
    used = len(samples.calibrating)
    if request:
        lowered, used = quantize_trainable(
            source, imported, request, arrays, samples.from_user, settings
        )
    else:
        calibration = Calibration(float_model.graph, float_model.arrange(arrays), samples.from_user)
        quantizer = quantize_reloadable if options.reloadable else quantize_widened
        lowered = quantizer(float_model, calibration, settings)
    analysis = analyze(lowered, samples, reference.outputs, reference.name)

    warnings = (*samples.warnings, *reference.warnings, *analysis.warnings)
    warnings += (*padding_notes(imported), *stream.warnings, *lowered.model.warnings)
    report = replace(analysis.report, calibration_samples=used if samples.from_user else 0)
    model = replace(lowered.model, warnings=warnings, error_report=report)
    model = stream.closed(model, lowered, samples, reference.name == "onnxruntime")
    return Compiled(model, choice, _config(options, choice) if choice else "")


def _config(options: ModelOptions, choice: WidthChoice) -> str:
    """A config that reproduces the chosen widths. The user's own layer tables win."""
    layers = {r.pattern: LayerOptions(bits=r.bits, weight_bits=r.weight_bits) for r in choice.rules}
    for pattern, own in options.layers.items():
        chosen = layers.pop(pattern, LayerOptions())
        layers[pattern] = chosen.model_copy(update=own.model_dump(exclude_none=True))
    fixed = options.model_copy(update={"min_sqnr": None, "bits": WIDE, "layers": layers})
    heading = (
        f"Widths chosen for --min-sqnr {options.min_sqnr:g}; they gave {choice.sqnr_db:.1f} dB.\n"
        "Edit them as you like, and export with --config and the same --calib."
    )
    return as_toml(fixed, heading)
