"""Gets the integer model for a command: from an `.hwx` file, or by compiling an ONNX file."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from hwexport.bundle.folder import read_hwx
from hwexport.bundle.manifest import Manifest
from hwexport.commands.description import ModelDescription
from hwexport.config.gathering import gather
from hwexport.config.options import HardwareOptions, ModelOptions, flag
from hwexport.errors import InputError
from hwexport.ir.model import Model
from hwexport.targets.table import AnyTarget

Given = Mapping[str, object]
"""A command's flags or keywords, before they are checked."""

_log = logging.getLogger("hwexport")


class Loaded(NamedTuple):
    model: Model
    description: ModelDescription
    widths: str
    """The widths that `--min-sqnr` chose, as a config."""


def is_hwx(path: Path) -> bool:
    return path.suffix.lower() == ".hwx"


def log_warnings(warnings: Sequence[str]) -> None:
    for warning in warnings:
        _log.warning(warning)


def add_manifest(description: ModelDescription, target: AnyTarget, manifest: Manifest[Any]) -> None:
    """Make a model's description that of its export, and log the target's warnings."""
    warnings = target.warnings(manifest)
    log_warnings(warnings)
    description.warnings += warnings
    description.target = target.name
    description.manifest = manifest


def refuse_model_options(path: Path, given: Given) -> None:
    """A config may hold such options, since it may also serve the ONNX file."""
    tables = gather(ModelOptions, {"layers": given.get("layers")}).layers.values()
    only_hardware = all(x.model_fields_set <= HardwareOptions.model_fields.keys() for x in tables)
    for name in ModelOptions.model_fields:
        if given.get(name) is not None and not (name == "layers" and only_hardware):
            raise InputError(
                f"{path} is quantized already, so {flag(name)} cannot apply. Use the ONNX file."
            )


def load(path: Path, options: ModelOptions, given: Given) -> Loaded:
    if is_hwx(path):
        refuse_model_options(path, given)
        model = read_hwx(path)
        loaded = Loaded(model, ModelDescription.of(model), "")
    else:
        from hwexport.compiler import compile_onnx  # it brings in onnx, which is slow to load

        compiled = compile_onnx(path, options)
        loaded = Loaded(compiled.model, ModelDescription.of(compiled.model), compiled.config)
        if compiled.choice:
            loaded.description.cross_validated_sqnr_db = compiled.choice.sqnr_db
    log_warnings(loaded.model.warnings)
    return loaded
