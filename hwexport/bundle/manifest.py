"""An export's `manifest.json`, as typed data. See docs/formats.md."""

import hashlib
from pathlib import Path
from typing import Annotated, Generic, Literal, Self, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, JsonValue, ValidationError

from hwexport.errors import InputError
from hwexport.io import swap
from hwexport.ir.graph import Value
from hwexport.ir.hwx import VERSION
from hwexport.ir.model import Port

MANIFEST = "manifest.json"

Figure = Annotated[int, Field(ge=0, lt=1 << 60, strict=True)]
JsonObject = dict[str, JsonValue]


class Figures(BaseModel):
    """The manifest's `design`: what a target says of its export. Each target has a subclass."""

    model_config = ConfigDict(extra="allow", strict=True)


F = TypeVar("F", bound=Figures)


def _inside(name: str) -> str:
    if not swap.is_inside(name):
        raise ValueError("a path leaves the folder")
    return name


class PortFormat(BaseModel):
    """How a port's values map to integer codes."""

    name: str
    dtype: str
    shape: list[int]
    scale: float | list[float]
    zero_point: int | float
    rounding: str
    min: int
    max: int
    layout: list[int]
    noise: str | None = None

    @classmethod
    def of(cls, port: Port, x: Value, **more: object) -> Self:
        limits = {"min": x.bounds.min, "max": x.bounds.max}
        return cls.model_validate({**port.as_dict(), **limits, "layout": port.axes, **more})


class PortEntry(PortFormat):
    packing: JsonObject
    """Where the codes lie. Only the target can interpret it."""


class _Header(BaseModel):
    format: Literal["hwexport"]
    version: int


class Manifest(_Header, Generic[F]):
    target: str
    options: JsonObject
    """The options that were given. `config.gathering.restored` types them again."""
    top: str | None = None
    inputs: list[PortEntry]
    outputs: list[PortEntry]
    design: F
    files: dict[Annotated[str, AfterValidator(_inside)], str]
    """The SHA-256 of every file that the export wrote, by its path."""

    def dumps(self) -> bytes:
        return self.model_dump_json(indent=1, exclude_none=True, by_alias=True).encode() + b"\n"


def manifest_type(figures: type[F]) -> type[Manifest[F]]:
    return Manifest[figures]  # type: ignore[valid-type]


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def read_manifest(folder: Path) -> Manifest[Figures]:
    """The manifest of any target, with its figures unchecked."""
    return read_typed_manifest(folder, Figures)


def read_typed_manifest(folder: Path, figures: type[F]) -> Manifest[F]:
    try:
        swap.settle(folder)
        text = (folder / MANIFEST).read_bytes()
        version = _Header.model_validate_json(text).version
        if version > VERSION:
            raise InputError(
                f"{folder} has format version {version}, and this hwexport reads up to {VERSION}. "
                "Upgrade hwexport."
            )
        return manifest_type(figures).model_validate_json(text)
    except OSError:
        raise InputError(
            f"{folder} is not an export folder: it has no {MANIFEST}. Make one with "
            "`hwexport spirv`, `hwexport webgpu`, `hwexport c` or `hwexport verilog`."
        ) from None
    except ValidationError:
        raise InputError(
            f"{folder / MANIFEST} is damaged, or not ours. Export again, to a new folder."
        ) from None
