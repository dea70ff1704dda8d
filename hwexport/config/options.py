"""The options of an export, and the values that each may have."""

import re
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

EVERY_INPUT = ""

BitWidth = Annotated[int, Field(ge=2, le=16, strict=True)]
Size = Annotated[int, Field(gt=0)]
PositiveCount = Annotated[int, Field(gt=0, strict=True)]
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

    ii: PositiveCount | None = None
    output_lanes: PositiveCount | None = None
    input_lanes: PositiveCount | None = None
    multipliers: Literal["dsp", "fabric"] | None = None
    weight_memory: Literal["block", "lut"] | None = None
    buffer_memory: Literal["block", "lut"] | None = None


class PartOptions(_Strict):
    like: str | None = None
    family: Literal["xc7", "xcup", "ecp5", "ice40"] | None = None
    lut: PositiveCount | None = None
    ff: PositiveCount | None = None
    dsp: Annotated[int, Field(ge=0, strict=True)] | None = None
    bram: Annotated[int, Field(ge=0, strict=True)] | None = None

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        counted = None not in (self.family, self.lut, self.dsp, self.bram)
        if (self.like is None and not counted) or (self.like is not None and self.family):
            raise ValueError("give either like, or family with lut, dsp and bram")
        return self


class LayerOptions(HardwareOptions):
    bits: BitWidth | None = None
    weight_bits: BitWidth | None = None
    format: str | None = None
    rounding: Literal["half-up", "half-even", "floor", "ceil"] | None = None


class ModelOptions(_Strict):
    """Those that concern an ONNX model, and that an `.hwx` file has settled."""

    calib: Any = None
    input_range: Annotated[dict[str, tuple[float, float]], _named(_range, "", unnamed=True)] = {}
    input_format: Annotated[dict[str, str], _named(str, "", unnamed=True)] = {}
    bits: BitWidth = 8
    weight_bits: BitWidth | None = None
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
    ii: PositiveCount | None = None
    fps: Rate | None = None
    part: str | None = None
    parts: dict[str, PartOptions] = {}
    clock: Rate | None = None
    latency: PositiveCount | None = None
    interface: Literal["axis", "plain"] = "axis"
    top: str | None = None
    verify: bool = False


SPIRV_OPTIONS = "profile", "batch", "device", "verify"
VERILOG_OPTIONS = "ii", "fps", "part", "parts", "clock", "latency", "interface", "top", "verify"


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
