"""From an ONNX file to the integer graph: import, passes, calibration, quantization."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from difflib import get_close_matches
from pathlib import Path
from typing import TypeVar

import numpy as np

from hwexport.config import as_toml
from hwexport.data import load_samples
from hwexport.errors import InputError
from hwexport.frontend.gradient import with_gradients
from hwexport.frontend.importer import import_model
from hwexport.frontend.lengths import check_static_lengths
from hwexport.frontend.reader import read_onnx
from hwexport.ir.graph import Array
from hwexport.ir.model import Model
from hwexport.ir.real import Rounding
from hwexport.options import EVERY_INPUT, LayerOptions, Options, flag
from hwexport.passes import BEFORE_GRADIENTS, optimize
from hwexport.progress import working
from hwexport.quantizer import doubts, samples
from hwexport.quantizer.accounting import account_of
from hwexport.quantizer.calibration import Calibration
from hwexport.quantizer.ports import type_format
from hwexport.quantizer.pruning import remove_dead_channels
from hwexport.quantizer.quantize import quantize
from hwexport.quantizer.search import Choice, search, with_rules
from hwexport.quantizer.settings import WIDE, Rule, Settings, parse_format
from hwexport.quantizer.states import with_streamed_states

_log = logging.getLogger("hwexport")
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
    choice: Choice | None = None
    config: str = ""
    """The widths that `--min-sqnr` chose, as TOML."""


def _per_input(table: Mapping[str, _T], real: Model, option: str) -> dict[str, _T]:
    names = [port.name for port in real.inputs]
    for name in table.keys() - {*names, EVERY_INPUT}:
        raise InputError(f"{flag(option)} names {name!r}, but the inputs are {names}.")
    return {
        n: table[n if n in table else EVERY_INPUT] for n in names if {n, EVERY_INPUT} & table.keys()
    }


def _settings(real: Model, options: Options) -> Settings:
    rules = tuple(
        Rule(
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
    formats = {
        n: parse_format(text)
        for n, text in _per_input(options.input_format, real, "input_format").items()
    }
    return Settings(options.bits, options.weight_bits, options.power_of_two, formats, rules)


def _user_samples(real: Model, options: Options, warnings: list[str]) -> list[Array]:
    integers = {p.name: (to.lo, to.hi) for p in real.inputs if (to := type_format(p.dtype))}
    arrays = real.arrange(load_samples(options.calib, real.inputs, integers).arrays)
    kept = samples.ordinary(arrays)
    if wild := sorted(set(range(len(arrays[0]))) - set(kept.tolist())):
        warnings.append(
            f"Calibration left out {len(wild)} sample(s), from number {wild[0]} on, whose values "
            "dwarf those of the others. Inputs like them will saturate."
        )
        return samples.pick(arrays, kept)
    return arrays


def _real_model(path: Path, options: Options) -> Model:
    with working("Reading the model"):
        source = read_onnx(path), options.dim, options.shape, options.outputs
        check_static_lengths(*source)
        real = import_model(*source)
        del source  # its weights may be large
        if options.grad:
            real = with_gradients(optimize(real, BEFORE_GRADIENTS), options.grad)
        return optimize(real)


def _check_search(options: Options, held: Array) -> None:
    if not len(held):
        raise InputError(
            f"--min-sqnr needs --calib with at least {samples.FEW} samples to measure on."
        )
    for name in options.model_fields_set & {"bits", "weight_bits"}:
        raise InputError(
            f"--min-sqnr chooses the widths itself, so it cannot go with {flag(name)}."
        )


def compile_onnx(path: Path, options: Options) -> Compiled:
    real = _real_model(path, options)
    settings, genuine, choice = _settings(real, options), options.calib is not None, None
    ranges, warnings = _per_input(options.input_range, real, "input_range"), list[str]()
    if genuine:
        arrays = _user_samples(real, options, warnings)
        used, held = samples.split(np.arange(len(arrays[0])))
    else:
        arrays = samples.noise(real, settings, ranges)
        used, held = np.arange(len(arrays[0])), np.arange(0)
    arrays = with_streamed_states(real, arrays, genuine)
    real = replace(real, graph=remove_dead_channels(real.graph, samples.pick(arrays, used[:8])))
    if options.min_sqnr is not None:
        _check_search(options, held)
        choice = search(real, arrays, settings, options.min_sqnr)
        settings = with_rules(settings, choice.rules)

    calibration = Calibration(real.graph, samples.pick(arrays, used), genuine)
    model, context = quantize(real, calibration, settings)
    warnings += doubts.about_calibration(context, len(arrays[0]))
    account = account_of(real, model, context, samples.pick(arrays, held), arrays)
    if genuine and ranges:
        _log.warning("--input-range has no effect, because --calib gives the ranges.")
    warnings += doubts.about_result(real, settings, account, arrays if genuine else [])
    model = replace(model, warnings=tuple(warnings), account=account)
    return Compiled(model, choice, _config(options, choice)) if choice else Compiled(model)


def _config(options: Options, choice: Choice) -> str:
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
