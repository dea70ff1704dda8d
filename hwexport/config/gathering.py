"""Gathers options from flags, keywords and a TOML file, and writes them down again."""

import os
import tomllib
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import tomli_w
from pydantic import ValidationError

from hwexport.config.options import (
    VERILOG_OPTIONS,
    LayerOptions,
    ModelOptions,
    Options,
    PartOptions,
    flag,
)
from hwexport.errors import InputError
from hwexport.io.sheets import read_text


def _validated(values: Mapping[str, Any], source: Path | None) -> Options:
    try:
        return Options(**values)
    except ValidationError as errors:
        error = errors.errors()[0]
    path = [str(part) for part in error["loc"]]
    place = f"{source}: {'.'.join(path)}" if source else " ".join([flag(path[0]), *path[1:]])
    if error["type"] == "extra_forbidden":
        table = PartOptions if path[0] == "parts" else LayerOptions
        known = list((table if len(path) > 1 else Options).model_fields)
        near = get_close_matches(path[-1], known) or known
        raise InputError(f"{place} is not an option. Try {', '.join(near)}.")
    cause = error["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    given = error["input"]
    shown = " ".join(map(str, given)) if isinstance(given, list) else given
    raise InputError(f"{place} cannot be {shown!r}: {cause}.")


def _read_config(path: Path) -> dict[str, Any]:
    def underscored(table: Any) -> Any:
        return (
            {k.replace("-", "_"): v for k, v in table.items()} if isinstance(table, dict) else table
        )

    try:
        values: dict[str, Any] = underscored(tomllib.loads(read_text(path)))
    except (RecursionError, ValueError) as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from None
    if isinstance(values.get("layers"), dict):
        values["layers"] = {name: underscored(table) for name, table in values["layers"].items()}
    if "calib" in values:
        if not isinstance(values["calib"], str) or "\0" in values["calib"]:
            raise InputError(f"{path}: calib must be the path of a data file.")
        values["calib"] = path.parent / values["calib"]
    _validated(values, path)
    return values


def gather(given: Mapping[str, Any], extra: Iterable[str] = ()) -> Options:
    """The options of one command. What is given directly wins over the config file.

    A config may serve both targets, so it can hold options that this command has no use for.
    """
    values = {name: item for name, item in given.items() if item is not None}
    config = values.pop("config", None)
    allowed = {*ModelOptions.model_fields, *extra}
    for name in values.keys() & Options.model_fields.keys() - allowed:
        raise InputError(f"{flag(name)} is not an option of this command.")
    stored = _read_config(Path(config)) if config is not None else {}
    if values.keys() & {"ii", "fps"}:  # they are two ways to say one thing
        allowed -= {"ii", "fps"}
    return _validated({**{k: v for k, v in stored.items() if k in allowed}, **values}, None)


def recorded(options: ModelOptions) -> dict[str, Any]:
    """The options that were given, for a manifest. It holds no path."""
    values = options.model_dump(
        mode="json", exclude_unset=True, exclude_none=True, exclude={"calib", "device", "verify"}
    )
    if options.calib is not None:
        values["calib"] = (
            Path(options.calib).name if isinstance(options.calib, str | os.PathLike) else "arrays"
        )
    return dict(sorted(values.items()))


def restored(values: Mapping[str, Any], source: Path) -> Options:
    """The options that `recorded` gave, as far as the Verilog target reads them."""
    return _validated(
        {k: v for k, v in values.items() if k in (*VERILOG_OPTIONS, "layers")}, source
    )


def as_toml(options: ModelOptions, heading: str) -> str:
    """A config that repeats a quantization."""
    values = {k: v for k, v in recorded(options).items() if k in ModelOptions.model_fields}
    values.pop("calib", None)  # an export folder can be moved, so it names no file outside
    return "".join(f"# {line}\n" for line in heading.splitlines()) + tomli_w.dumps(values)
