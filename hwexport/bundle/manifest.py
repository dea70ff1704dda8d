"""An export's `manifest.json`. See docs/formats.md."""

import hashlib
import math
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, Field, ValidationError, model_validator

from hwexport.errors import InputError
from hwexport.io import swap

VERSION = 3
MANIFEST = "manifest.json"
Figure = Annotated[int, Field(ge=0, lt=1 << 60)]


class _Kernels(BaseModel):
    profile: str
    kernels: Figure
    weights_bytes: Figure
    arena_bytes: Figure
    features: list[str] = []
    batch: Figure = 1
    macs: Figure = 0


class _Resources(BaseModel):
    lut: Figure
    ff: Figure
    dsp: Figure
    bram_kbit: Figure


class _Stage(BaseModel):
    name: str
    cycles: Figure
    layer: str = ""
    multipliers: Figure = 0
    lut: Figure = 0
    ff: Figure = 0
    dsp: Figure = 0
    bram_kbit: Figure = 0


class _Pipeline(BaseModel):
    ii_cycles: Figure
    latency_cycles: Figure
    macs: Figure
    multipliers: Figure
    estimate: _Resources
    stages: list[_Stage]
    capacity: dict[str, Figure] = {}
    adders: Figure = 0
    unrolled_macs: Figure = 0
    fps: float = 0
    clock_mhz: float = 0
    expected_mhz: float = 0

    @model_validator(mode="after")
    def _has_the_clock_of_its_rate(self) -> Self:
        if self.fps and not self.clock_mhz:
            raise ValueError("fps needs clock_mhz")
        return self


_DESIGNS: dict[str, type[BaseModel]] = {"spirv": _Kernels, "verilog": _Pipeline}
"""The figures of a `design` that commands read back. Version 1 has fewer of them."""


def _inside(name: str) -> str:
    if not swap.is_inside(name):
        raise ValueError("a path leaves the folder")
    return name


class PortEntry(BaseModel):
    name: str
    dtype: str
    shape: list[int]
    scale: float | list[float]
    zero_point: int | float
    rounding: str
    min: int
    max: int
    layout: list[int]
    packing: dict[str, Any]


class _Header(BaseModel):
    format: Literal["hwexport"]
    version: int


class Manifest(_Header):
    target: Literal["spirv", "verilog"]
    options: dict[str, Any]
    top: str | None = None
    inputs: list[PortEntry]
    outputs: list[PortEntry]
    design: dict[str, Any]
    files: dict[Annotated[str, AfterValidator(_inside)], str]
    """The SHA-256 of every file that the export wrote, by its path."""

    @model_validator(mode="after")
    def _has_its_figures(self) -> Self:
        _DESIGNS[self.target].model_validate(self.design, strict=True)
        return self

    @property
    def warnings(self) -> list[str]:
        """Those about the design. The model has its own."""
        design = self.design
        latency = self.options.get("latency")
        if design.get("expected_mhz", math.inf) >= design.get("clock_mhz", 0):
            return []
        reach = f"is expected to reach about {design['expected_mhz']:.0f} MHz"
        reach += f", not {design['clock_mhz']:g}"
        if latency and "adders" in design:
            return [
                f"With --latency {latency}, the design {reach}. Give a longer --latency, or none."
            ]
        return [
            f"The design is pipelined as deeply as it can be, and {reach}. Give a lower --clock "
            "for a smaller design and a true sample rate."
        ]


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def read_manifest(folder: Path) -> Manifest:
    try:
        swap.settle(folder)
        text = (folder / MANIFEST).read_bytes()
        if (version := _Header.model_validate_json(text).version) > VERSION:
            raise InputError(
                f"{folder} has format version {version}, and this hwexport reads up to {VERSION}. "
                "Upgrade hwexport."
            )
        return Manifest.model_validate_json(text)
    except OSError:
        raise InputError(
            f"{folder} is not an export folder: it has no {MANIFEST}. Make one with "
            "`hwexport spirv` or `hwexport verilog`."
        ) from None
    except ValidationError:
        raise InputError(
            f"{folder / MANIFEST} is damaged, or not ours. Export again, to a new folder."
        ) from None
