"""Export folders: their manifest, and writing them whole or not at all."""

import hashlib
import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, ValidationError, model_validator

from hwexport import swap
from hwexport.errors import InputError
from hwexport.figures import DESIGNS
from hwexport.ir import hwx
from hwexport.ir.bounds import IRError
from hwexport.ir.model import Model
from hwexport.progress import working

VERSION = 2
MANIFEST = "manifest.json"
MODEL = "model.hwx"
REPORT = "report.html"
"""It changes as results join it, so the manifest does not list it. We know ours by its start."""
_REPORT_MARK = b'<meta name="generator" content="hwexport">'


def _inside(name: str) -> str:
    if not swap.is_inside(name):
        raise ValueError("a path leaves the folder")
    return name


class PortEntry(BaseModel):
    name: str
    dtype: str
    shape: list[int]
    scale: float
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
        DESIGNS[self.target].model_validate(self.design, strict=True)
        return self


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def read_hwx(path: Path) -> Model:
    try:
        with working("Reading the model"):
            return hwx.load(path)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    except IRError as error:
        raise InputError(f"{path} cannot be used: {error}.") from None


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


@dataclass(frozen=True)
class Export:
    path: Path
    manifest: Manifest
    model: Model

    @staticmethod
    def open(path: Path) -> "Export":
        manifest = read_manifest(path)
        for name in manifest.files:
            spare = name.endswith((".md", ".toml")) or name.startswith(("tb/", "syn/", "host/"))
            if not spare and not (path / name).is_file():
                raise InputError(f"{path / name} is missing. Export again.")
        return Export(path, manifest, read_hwx(path / MODEL))

    def read(self, name: str) -> bytes:
        try:
            return (self.path / name).read_bytes()
        except OSError as error:
            raise InputError(f"{self.path / name} cannot be read: {error.strerror}.") from None

    def changed_files(self, suffix: str = "") -> list[str]:
        named = (name for name in self.manifest.files if name.endswith(suffix))
        present = (name for name in named if (self.path / name).is_file())
        return [name for name in present if digest(self.read(name)) != self.manifest.files[name]]


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"{path} cannot be written: {error.strerror}. Choose another -o."
        ) from None


@contextmanager
def _beside(target: Path) -> Iterator[Path]:
    """A scratch folder, from which a rename can put things where they belong."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".hwexport-", dir=target.parent) as scratch:
        yield Path(scratch)


def write_file(path: Path, data: bytes) -> None:
    target = path.resolve()
    with _writing(path), _beside(target) as scratch:
        if target.exists() and not target.is_file():  # such as /dev/null, which must stay
            target.write_bytes(data)
        else:
            (scratch / "new").write_bytes(data)
            (scratch / "new").replace(target)


def has_report(folder: Path) -> bool:
    try:
        with (folder / REPORT).open("rb") as page:
            return _REPORT_MARK in page.read(256)
    except OSError:
        return False


def earlier_files(path: Path) -> list[str]:
    """The files of the export that a new one would replace. Any other content is refused."""
    with _writing(path):
        if not path.exists():
            return []
        with swap.held(path) if path.is_dir() else nullcontext():
            return _earlier_files(path)


def _earlier_files(path: Path) -> list[str]:
    try:
        if path.is_dir() and not any(path.iterdir()):
            return []
        return [MANIFEST, *read_manifest(path).files, *[REPORT] * has_report(path)]
    except OSError as error:
        raise InputError(f"{path} cannot be used: {error.strerror}. Choose another -o.") from None
    except InputError:
        raise InputError(
            f"{path} exists and is not an export that this hwexport can replace. Choose another "
            "-o, or remove it."
        ) from None


def _is_users_now(folder: Path, name: str, files: Mapping[str, bytes]) -> bool:
    """A config is there to be used and edited. Only an untouched one gives way, to a new one."""
    if not name.endswith(".toml") or not (folder / name).is_file():
        return False
    return (
        name not in files
        or digest((folder / name).read_bytes()) != read_manifest(folder).files[name]
    )


def _created(target: Path, files: Mapping[str, bytes]) -> bool:
    """False if another run made the folder first."""
    with _beside(target) as scratch:
        swap.write_files(scratch / "new", files)
        try:
            (scratch / "new").rename(target)
        except OSError:
            if not target.exists():
                raise
            return False
    return True


def write_folder(path: Path, files: Mapping[str, bytes]) -> None:
    """The manifest leaves first and comes last, so that no host can open a mixture."""
    target = path.resolve()
    with _writing(path):
        if not target.exists() and _created(target, files):
            return
        with swap.held(target):
            old = [name for name in _earlier_files(path) if not _is_users_now(target, name, files)]
            for name in files.keys() - old:
                if os.path.lexists(target / name):
                    raise InputError(
                        f"{path / name} is your own file, and the export needs its name. Move it."
                    )
            ordered = dict(sorted(files.items(), key=lambda item: item[0] == MANIFEST))
            swap.swap(
                target, [name for name in dict.fromkeys(old) if (target / name).is_file()], ordered
            )
