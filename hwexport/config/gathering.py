"""Gathers options from flags, keywords and a TOML file, and writes them down again."""

import os
import tomllib
from collections.abc import Iterable, Mapping, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NoReturn, TypeVar, get_args

import numpy as np
import tomli_w
from pydantic import JsonValue, ValidationError

from hwexport.config.options import ModelOptions, flag
from hwexport.errors import InputError
from hwexport.io.constants import is_array_file, read_constant
from hwexport.io.sheets import read_text
from hwexport.ir.graph import Array

OptionsType = TypeVar("OptionsType", bound=ModelOptions)

_MAX_RECORDED = 64
"""A manifest lists a constant's values if there are at most this many."""
_ARRAY_OPTIONS = "calib", "const"
_FILE_OPTIONS = {"calib": "a data file", "tuning": "a file from `hwexport tune --keep`"}
"""In a config, their paths start from its folder."""


def _place(keys: Sequence[str], source: Path | None) -> str:
    return f"{source}: {'.'.join(keys)}" if source else " ".join([flag(keys[0]), *keys[1:]])


def _refuse_unknown(keys: Sequence[str], source: Path | None, known: Iterable[str]) -> NoReturn:
    names = list(dict.fromkeys(known))
    near = get_close_matches(keys[-1], names) or names
    raise InputError(f"{_place(keys, source)} is not an option. Try {', '.join(near)}.")


def _validated(
    kind: type[OptionsType], values: Mapping[str, object], source: Path | None
) -> OptionsType:
    try:
        return kind.model_validate(values)
    except ValidationError as errors:
        error = errors.errors()[0]
    keys = [str(key) for key in error["loc"]]
    if error["type"] == "extra_forbidden":
        # In a table such as [layers.NAME], the known keys are those of the entries' class.
        table = get_args(kind.model_fields[keys[0]].annotation)[-1] if keys[1:] else kind
        _refuse_unknown(keys, source, table.model_fields)
    cause = error["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    given = error["input"]
    shown = " ".join(map(str, given)) if isinstance(given, list) else given
    raise InputError(f"{_place(keys, source)} cannot be {shown!r}: {cause}.")


def _underscored(table: Any) -> Any:
    if not isinstance(table, dict):
        return table
    return {key.replace("-", "_"): item for key, item in table.items()}


def _read_config(path: Path, kinds: Sequence[type[ModelOptions]]) -> dict[str, object]:
    """Each key is checked by the first of `kinds` that has it."""
    try:
        values = _underscored(tomllib.loads(read_text(path)))
    except (RecursionError, ValueError) as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from None
    if isinstance(values.get("layers"), dict):
        values["layers"] = {name: _underscored(table) for name, table in values["layers"].items()}
    for name, kind_of_file in _FILE_OPTIONS.items():
        if name in values:
            if not isinstance(values[name], str) or "\0" in values[name]:
                raise InputError(f"{path}: {name} must be the path of {kind_of_file}.")
            values[name] = path.parent / values[name]
    if "const" in values:
        given = _validated(ModelOptions, {"const": values["const"]}, path).const
        values["const"] = {k: path.parent / x if is_array_file(x) else x for k, x in given.items()}
    unchecked = dict(values)
    for kind in kinds:
        own = {name: unchecked.pop(name) for name in kind.model_fields if name in unchecked}
        _validated(kind, own, path)
    for name in unchecked:
        _refuse_unknown([name], path, (name for kind in kinds for name in kind.model_fields))
    return dict(values)


def plain(given: Any) -> Any:
    """With Python's numbers and lists in place of NumPy's, at any depth."""
    if isinstance(given, np.generic | np.ndarray):
        return given.tolist()
    if isinstance(given, Mapping):
        return {plain(key): plain(item) for key, item in given.items()}
    return list(map(plain, given)) if isinstance(given, list | tuple) else given


def gather(
    kind: type[OptionsType], given: Mapping[str, Any], others: Sequence[type[ModelOptions]] = ()
) -> OptionsType:
    """The options of one command. What is given directly wins over the config file.

    One config can serve several commands, so it may hold the options of `others` too.
    """
    values = {
        name: item if name in _ARRAY_OPTIONS else plain(item)
        for name, item in given.items()
        if item is not None
    }
    config = values.pop("config", None)
    for name in values.keys() - kind.model_fields.keys():
        if any(name in other.model_fields for other in others):
            raise InputError(f"{flag(name)} is not an option of this command.")
    stored = {} if config is None else _read_config(Path(config), [kind, *others])
    wanted = set(kind.model_fields)
    for group in kind.exclusive:
        if not group.isdisjoint(values):
            wanted -= group
    return _validated(kind, {k: v for k, v in stored.items() if k in wanted} | values, None)


def _recorded_constant(given: Path | Array) -> Any:
    if isinstance(given, Path):
        return given.name
    is_listed = given.size <= _MAX_RECORDED and np.isfinite(given).all()  # JSON has no infinity
    return given.tolist() if is_listed else "array"


def recorded(options: ModelOptions) -> dict[str, JsonValue]:
    """The options that were given, for a manifest. They hold no path and no device."""
    omitted = {"calib", "const", "device", "verify"}
    values = options.model_dump(mode="json", exclude_unset=True, exclude_none=True, exclude=omitted)
    if options.const:
        values["const"] = {name: _recorded_constant(x) for name, x in options.const.items()}
    if options.calib is not None:
        is_path = isinstance(options.calib, str | os.PathLike)
        values["calib"] = Path(options.calib).name if is_path else "arrays"
    return dict(sorted(values.items()))


def restored(kind: type[OptionsType], values: Mapping[str, object], source: Path) -> OptionsType:
    """The target's own options and the layer tables, from what `recorded` gave."""
    wanted = kind.model_fields.keys() - ModelOptions.model_fields.keys() | {"layers"}
    return _validated(kind, {k: v for k, v in values.items() if k in wanted}, source)


def as_toml(options: ModelOptions, heading: str) -> str:
    """A config that repeats a quantization."""
    values: dict[str, Any] = {
        k: v for k, v in recorded(options).items() if k in ModelOptions.model_fields
    }
    if options.const:
        values["const"] = {k: read_constant(k, x).tolist() for k, x in options.const.items()}
    values.pop("calib", None)  # an export folder can be moved, so it names no file outside
    return "".join(f"# {line}\n" for line in heading.splitlines()) + tomli_w.dumps(values)
