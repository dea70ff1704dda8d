"""From an ONNX file to the integer graph: import, passes, calibration, quantization."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from difflib import get_close_matches
from pathlib import Path
from typing import TypeVar

import numpy as np

from hwexport.autodiff.gradient import with_gradients
from hwexport.config.gathering import as_toml
from hwexport.config.options import EVERY_INPUT, LayerOptions, ModelOptions, flag
from hwexport.errors import InputError
from hwexport.frontend.lengths import check_static_lengths
from hwexport.frontend.reader import read_onnx
from hwexport.frontend.source import Source
from hwexport.io.samples import load_samples
from hwexport.ir.cost import run_cost
from hwexport.ir.graph import Array
from hwexport.ir.interpreter import evaluate
from hwexport.ir.model import Model
from hwexport.ir.ops.floating import Rounding
from hwexport.passes import BEFORE_GRADIENTS, BEFORE_SAMPLES, PASSES, optimize
from hwexport.passes.masks import flag_inputs
from hwexport.progress import working
from hwexport.quantizer import doubts, samples
from hwexport.quantizer.accounting import error_report_of, output_errors
from hwexport.quantizer.calibration import Calibration
from hwexport.quantizer.linear import Format
from hwexport.quantizer.ports import type_format
from hwexport.quantizer.search import WidthChoice, search, with_rules
from hwexport.quantizer.settings import WIDE, LayerRule, Settings, parse_format
from hwexport.quantizer.states import with_streamed_states
from hwexport.quantizer.widening import quantize_widened
from hwexport.reference import Reference, optimize_checked, reference_for

_CHECK_WORK = 1e10
_MOST_CHECKED = 64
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
    config: str = ""
    """The widths that `--min-sqnr` chose, as TOML."""


def _per_input(table: Mapping[str, _T], real: Model, option: str) -> dict[str, _T]:
    names = [port.name for port in real.inputs]
    for name in table.keys() - {*names, EVERY_INPUT}:
        raise InputError(f"{flag(option)} names {name!r}, but the inputs are {names}.")
    return {
        n: table[n if n in table else EVERY_INPUT] for n in names if {n, EVERY_INPUT} & table.keys()
    }


def _settings(real: Model, options: ModelOptions, formats: Mapping[str, Format]) -> Settings:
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
    names = [port.name for port in real.inputs] + [
        n for node in real.graph.nodes for n in node.origin
    ]
    for rule in rules:
        if not any(map(rule.matches, names)):
            near = get_close_matches(rule.pattern, set(names), cutoff=0.3) or sorted(set(names))[:3]
            raise InputError(
                f"The layer pattern {rule.pattern!r} matches no node or input. Names like it are "
                f"{near}; `hwexport inspect` lists them all."
            )
    return Settings(options.bits, options.weight_bits, options.power_of_two, formats, rules)


@dataclass(frozen=True)
class _Data:
    """The samples, by input name and in the ONNX shapes."""

    arrays: dict[str, Array]
    used: Array
    held: Array
    """The indices of those that calibrate, and of those that measure the result."""
    genuine: bool
    warnings: list[str]

    def pick(self, indices: Array) -> dict[str, Array]:
        return {name: array[indices] for name, array in self.arrays.items()}


def _user_samples(real: Model, options: ModelOptions) -> tuple[list[Array], list[str]]:
    integers = {p.name: (to.lo, to.hi) for p in real.inputs if (to := type_format(p.dtype))}
    arrays = real.arrange(load_samples(options.calib, real.inputs, integers).arrays)
    kept = samples.ordinary(arrays)
    warnings = []
    if options.input_range:
        warnings.append("--input-range has no effect, because --calib gives the ranges.")
    if wild := sorted(set(range(len(arrays[0]))) - set(kept.tolist())):
        warnings.append(
            f"Calibration left out {len(wild)} sample(s), from number {wild[0]} on, whose values "
            "dwarf those of the others. Inputs like them will saturate."
        )
        arrays = samples.pick(arrays, kept)
    return arrays, warnings


def _data(real: Model, options: ModelOptions, formats: Mapping[str, Format]) -> _Data:
    """The model's ports must still have their ONNX layout."""
    ranges = _per_input(options.input_range, real, "input_range")
    genuine = options.calib is not None
    if genuine:
        arrays, warnings = _user_samples(real, options)
        used, held = samples.split(arrays)
    else:
        arrays = samples.noise(real, formats, ranges, flag_inputs(real.graph))
        warnings = []
        used = np.arange(len(arrays[0]))
        held = np.arange(0)
    arrays = with_streamed_states(real, arrays, genuine)
    named = {port.name: array for port, array in zip(real.inputs, arrays)}
    return _Data(named, used, held, genuine, warnings)


def _float_model(
    path: Path, options: ModelOptions
) -> tuple[Model, Reference, _Data, dict[str, Format]]:
    """The float graph after the passes, checked against the file."""
    with working("Reading the model"):
        source = Source(read_onnx(path), options.dim, options.shape, options.outputs)
        check_static_lengths(source.model, options.dim, options.shape, options.outputs)
        imported = source.imported()
        slimmed = optimize(imported, {}, BEFORE_SAMPLES)  # the data may lack inputs that this drops
    texts = _per_input(options.input_format, slimmed, "input_format")
    formats = {name: parse_format(text) for name, text in texts.items()}
    data = _data(slimmed, options, formats)
    with working("Checking against the file"):
        affordable = min(max(int(_CHECK_WORK / run_cost(imported.graph)), 2), _MOST_CHECKED)
        chosen = np.concatenate([data.held, data.used])[: max(len(data.held), affordable)]
        picked = data.pick(chosen)
        feeds = {
            port.name: picked.get(port.name, np.zeros((len(chosen), *port.shape))).astype(
                port.dtype
            )
            for port in imported.inputs
        }
        checked = {name: array[:affordable] for name, array in feeds.items()}
        ours = evaluate(imported, checked)
        reference = reference_for(source, imported, feeds, ours)
        if options.grad:
            prepared = optimize_checked(imported, BEFORE_GRADIENTS, checked, ours)
            imported = with_gradients(prepared, options.grad)
            ours = evaluate(imported, checked)
            reference = replace(reference, outputs=evaluate(imported, feeds) | reference.outputs)
        return optimize_checked(imported, PASSES, checked, ours), reference, data, formats


def _check_search(options: ModelOptions, held: Array) -> None:
    if not len(held):
        raise InputError(
            f"--min-sqnr needs --calib with at least {samples.FEW} samples to measure on."
        )
    for name in options.model_fields_set & {"bits", "weight_bits"}:
        raise InputError(
            f"--min-sqnr chooses the widths itself, so it cannot go with {flag(name)}."
        )


def compile_onnx(path: Path, options: ModelOptions) -> Compiled:
    real, reference, data, formats = _float_model(path, options)
    settings = _settings(real, options, formats)
    choice = None
    given = real.arrange(data.arrays)
    held = real.arrange(data.pick(data.held))
    if options.min_sqnr is not None:
        _check_search(options, data.held)
        distinct = np.sort(np.concatenate([data.used, data.held]))
        choice = search(real, samples.pick(given, distinct), settings, options.min_sqnr)
        settings = with_rules(settings, choice.rules)

    calibration = Calibration(real.graph, real.arrange(data.pick(data.used)), data.genuine)
    model, context = quantize_widened(real, calibration, settings)
    warnings = [*data.warnings, *reference.warnings]
    warnings += doubts.about_calibration(context, len(given[0]), len(data.used) + len(data.held))
    warnings += doubts.about_ports(model, settings, given if data.genuine else [])
    # With no sample held out, those that calibrated can still show that a result is poor.
    count = len(data.held) or len(next(iter(reference.outputs.values())))
    judged = held if len(data.held) else [array[:count] for array in calibration.samples]
    truths = {name: y[:count] for name, y in reference.outputs.items()}
    errors = output_errors(model, judged, truths) if data.genuine else []
    measured = errors if len(data.held) else []
    error_report = error_report_of(real, model, context, held, given, measured, reference.name)
    warnings += doubts.about_outputs(real, model, context, judged, errors)
    model = replace(model, warnings=tuple(warnings), error_report=error_report)
    return Compiled(model, choice, _config(options, choice)) if choice else Compiled(model)


def _config(options: ModelOptions, choice: WidthChoice) -> str:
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
