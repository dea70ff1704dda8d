"""The options that all targets share, and the values that each may have.

A target adds its own in a subclass of `ExportOptions`.
"""

import re
from collections.abc import Callable, Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from hwexport.io.constants import parse_constant

EVERY_INPUT = ""

BitWidth = Annotated[int, Field(ge=2, le=16, strict=True)]
Size = Annotated[int, Field(gt=0)]
PositiveCount = Annotated[int, Field(gt=0, strict=True)]
Finite = Annotated[float, Field(allow_inf_nan=False)]


def _named(parse: Callable[[Any], Any], form: str, unnamed: bool = False) -> BeforeValidator:
    """Reads `NAME=VALUE` strings or a mapping. With `unnamed`, a bare value is for every input."""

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


def _constants(given: Any) -> Any:
    """As `_named`, but the first `=` ends the name, since a path may hold another."""
    items = [given] if isinstance(given, str) else given
    if isinstance(items, list | tuple) and all(isinstance(x, str) and "=" in x for x in items):
        given = dict(item.split("=", 1) for item in items)
    if not isinstance(given, Mapping):
        raise ValueError("write it as INPUT=VALUE")
    return {name: parse_constant(item) for name, item in given.items()}


def _axes(given: Any) -> Any:
    """Reads `INPUT:AXIS` strings or a mapping. A name may hold a colon too, as TensorFlow's do."""
    items = [given] if isinstance(given, str) else given
    if isinstance(items, list | tuple):
        found = [re.fullmatch(r"(.+):(-?\d+)", str(item), re.DOTALL) for item in items]
        if all(found):
            return {match[1]: int(match[2]) for match in found if match}
    if not isinstance(given, Mapping):
        raise ValueError("write it as INPUT:AXIS, such as x:2")
    return given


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


class StrictOptions(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class HardwareOptions(StrictOptions):
    """The keys of a layer's table that shape its hardware. They apply to an `.hwx` file too."""

    ii: PositiveCount | None = None
    output_lanes: PositiveCount | None = None
    input_lanes: PositiveCount | None = None
    multipliers: Literal["dsp", "fabric"] | None = None
    weight_memory: Literal["block", "lut"] | None = None
    buffer_memory: Literal["block", "lut"] | None = None


class LayerOptions(HardwareOptions):
    bits: BitWidth | None = None
    weight_bits: BitWidth | None = None
    format: str | None = None
    rounding: Literal["half-up", "half-even", "floor", "ceil"] | None = None


class ModelOptions(StrictOptions):
    """How to import and quantize an ONNX model. An `.hwx` file has these settled."""

    exclusive: ClassVar[tuple[frozenset[str], ...]] = ()
    """Groups of options that set the same thing. A flag overrides its whole group in a config."""

    calib: Any = None
    input_range: Annotated[dict[str, tuple[float, float]], _named(_range, "", unnamed=True)] = {}
    input_format: Annotated[dict[str, str], _named(str, "", unnamed=True)] = {}
    bits: BitWidth = 8
    weight_bits: BitWidth | None = None
    power_of_two: bool = False
    reloadable: bool = False
    min_sqnr: Finite | None = None
    dim: Annotated[dict[str, Size], _named(lambda n: n, "NAME=N")] = {}
    shape: Annotated[dict[str, tuple[Size, ...]], _named(_shape, "INPUT=1x3x64x64")] = {}
    const: Annotated[dict[str, Any], BeforeValidator(_constants)] = {}
    state: Annotated[dict[str, str], _named(str, "INPUT=OUTPUT")] = {}
    continuous: Annotated[
        dict[str, Annotated[int, Field(strict=True)]], BeforeValidator(_axes)
    ] = {}
    outputs: Annotated[list[str], BeforeValidator(_names)] = []
    grad: Annotated[list[str], BeforeValidator(lambda x: [x] if isinstance(x, str) else x)] = []
    train: Annotated[list[str], BeforeValidator(lambda x: [x] if isinstance(x, str) else x)] = []
    loss: Literal["cross-entropy", "mse"] | None = None
    layers: dict[str, LayerOptions] = {}


class ExportOptions(ModelOptions):
    verify: bool = False

    @property
    def verify_device(self) -> str | None:
        """The device on which `--verify` runs the export."""
        return None


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
