"""The options of an export, from flags, keyword arguments or a TOML file."""

import json
import os
import re
import tomllib
from collections.abc import Callable, Iterable, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from hwexport.errors import InputError
from hwexport.sheets import read_text

EVERY_INPUT = ""

Bits = Annotated[int, Field(ge=2, le=16, strict=True)]
Size = Annotated[int, Field(gt=0)]
Count = Annotated[int, Field(gt=0, strict=True)]
Rate = Annotated[float, Field(ge=1e-6, le=1e12, strict=True)]
Finite = Annotated[float, Field(allow_inf_nan=False)]


def _named(parse: Callable[[Any], Any], form: str, unnamed: bool = False) -> BeforeValidator:
    """A table by name, from `NAME=VALUE` strings or a mapping."""

    def convert(given: Any) -> Any:
        if isinstance(given, Mapping):
            return {name: parse(item) for name, item in given.items()}
        several = isinstance(given, list | tuple) and all(isinstance(item, str) for item in given)
        table = {}
        for item in given if several else [given]:
            name, _, rest = item.rpartition("=") if isinstance(item, str) else ("", "", item)
            if not (name or unnamed):
                raise ValueError(f"write it as {form}")
            table[name] = parse(rest)
        return table

    return BeforeValidator(convert)


def _range(given: Any) -> tuple[float, float]:
    try:
        lo, hi = map(float, given.split(":") if isinstance(given, str) else given)
    except (TypeError, ValueError):
        raise ValueError("write it as LO:HI, such as 0:255") from None
    if not -1e30 < lo < hi < 1e30:
        raise ValueError("LO must be less than HI, and both finite")
    return lo, hi


def _shape(given: Any) -> Any:
    return re.split("[x,]", given) if isinstance(given, str) else given


def _names(given: Any) -> Any:
    return [name for name in given.split(",") if name] if isinstance(given, str) else given


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class HardwareOptions(_Strict):
    """What a layer's table can say to the Verilog target."""

    ii: Count | None = None
    output_lanes: Count | None = None
    input_lanes: Count | None = None
    multipliers: Literal["dsp", "fabric"] | None = None
    weight_memory: Literal["block", "lut"] | None = None
    buffer_memory: Literal["block", "lut"] | None = None


class PartOptions(_Strict):
    like: str | None = None
    family: Literal["xc7", "xcup", "ecp5", "ice40"] | None = None
    lut: Count | None = None
    ff: Count | None = None
    dsp: Annotated[int, Field(ge=0, strict=True)] | None = None
    bram: Annotated[int, Field(ge=0, strict=True)] | None = None

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        counted = None not in (self.family, self.lut, self.dsp, self.bram)
        if (self.like is None and not counted) or (self.like is not None and self.family):
            raise ValueError("give either like, or family with lut, dsp and bram")
        return self


class LayerOptions(HardwareOptions):
    bits: Bits | None = None
    weight_bits: Bits | None = None
    format: str | None = None
    rounding: Literal["half-up", "half-even", "floor", "ceil"] | None = None


class ModelOptions(_Strict):
    """Those that concern an ONNX model, and that an `.hwx` file has settled."""

    calib: Any = None
    input_range: Annotated[dict[str, tuple[float, float]], _named(_range, "", unnamed=True)] = {}
    input_format: Annotated[dict[str, str], _named(str, "", unnamed=True)] = {}
    bits: Bits = 8
    weight_bits: Bits | None = None
    power_of_two: bool = False
    min_sqnr: Finite | None = None
    dim: Annotated[dict[str, Size], _named(lambda n: n, "NAME=N")] = {}
    shape: Annotated[dict[str, tuple[Size, ...]], _named(_shape, "INPUT=1x3x64x64")] = {}
    outputs: Annotated[list[str], BeforeValidator(_names)] = []
    grad: Annotated[list[str], BeforeValidator(lambda x: [x] if isinstance(x, str) else x)] = []
    layers: dict[str, LayerOptions] = {}


class Options(ModelOptions):
    profile: Literal["auto", "portable", "cpu", "gpu", "mobile"] = "auto"
    batch: Annotated[int, Field(gt=0, strict=True)] = 1
    device: Annotated[str, Field(coerce_numbers_to_str=True)] | None = None
    ii: Count | None = None
    fps: Rate | None = None
    part: str | None = None
    parts: dict[str, PartOptions] = {}
    clock: Rate | None = None
    latency: Count | None = None
    interface: Literal["axis", "plain"] = "axis"
    top: str | None = None
    verify: bool = False


SPIRV_OPTIONS = "profile", "batch", "device", "verify"
VERILOG_OPTIONS = "ii", "fps", "part", "parts", "clock", "latency", "interface", "top", "verify"


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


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
    config, allowed = values.pop("config", None), {*ModelOptions.model_fields, *extra}
    for name in values.keys() & Options.model_fields.keys() - allowed:
        raise InputError(f"{flag(name)} is not an option of this command.")
    stored = _read_config(Path(config)) if config is not None else {}
    if values.keys() & {"ii", "fps"}:  # they are two ways to say one thing
        allowed -= {"ii", "fps"}
    return _validated({**{k: v for k, v in stored.items() if k in allowed}, **values}, None)


def recorded(options: Options) -> dict[str, Any]:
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


def as_toml(options: Options, heading: str) -> str:
    """A config that repeats a quantization."""

    def text(item: Any) -> str:
        if isinstance(item, dict):
            return "{ " + ", ".join(f"{text(k)} = {text(v)}" for k, v in item.items()) + " }"
        return json.dumps(item, ensure_ascii=False).replace("\x7f", "\\u007f")  # unlike JSON

    values = {k: v for k, v in recorded(options).items() if k in ModelOptions.model_fields}
    layers = values.pop("layers", {})
    values.pop("calib", None)  # an export folder can be moved, so it names no file outside
    lines = [f"# {line}" for line in heading.splitlines()]
    lines += [f"{name} = {text(item)}" for name, item in values.items()]
    for pattern, table in layers.items():
        lines += ["", f"[layers.{text(pattern)}]", *(f"{k} = {text(v)}" for k, v in table.items())]
    return "\n".join(lines) + "\n"
