"""Export folders: their manifest, and writing them whole or not at all."""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ValidationError

from hwexport.errors import InputError
from hwexport.ir import hwx
from hwexport.ir.bounds import IRError
from hwexport.ir.model import Model

VERSION = 2
MANIFEST = "manifest.json"
MODEL = "model.hwx"


def _inside(name: str) -> str:
    if Path(name).is_absolute() or ".." in Path(name).parts:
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


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def read_hwx(path: Path) -> Model:
    try:
        return hwx.load(path)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    except IRError as error:
        raise InputError(f"{path} cannot be used: {error}.") from None


def read_manifest(folder: Path) -> Manifest:
    try:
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
def _writing(path: Path, place: Path) -> Iterator[Path]:
    """A scratch folder in `place`, from which a rename can put things where they belong."""
    try:
        place.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".hwexport-", dir=place) as scratch:
            yield Path(scratch)
    except OSError as error:
        raise InputError(
            f"{path} cannot be written: {error.strerror}. Choose another -o."
        ) from None


def write_file(path: Path, data: bytes) -> None:
    target = path.resolve()
    with _writing(path, target.parent) as scratch:
        if target.exists() and not target.is_file():  # such as /dev/null, which must stay
            target.write_bytes(data)
        else:
            (scratch / "new").write_bytes(data)
            (scratch / "new").replace(target)


def earlier_files(path: Path) -> list[str]:
    """The files of the export that a new one would replace. Any other content is refused."""
    try:
        if not path.exists() or (path.is_dir() and not any(path.iterdir())):
            return []
        return [*read_manifest(path).files, MANIFEST]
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


def write_folder(path: Path, files: Mapping[str, bytes]) -> None:
    """Everything is written aside first. If a rename then fails, those before it are undone."""
    target = path.resolve()
    old = [name for name in earlier_files(path) if not _is_users_now(target, name, files)]
    for name in files.keys() - old:
        if os.path.lexists(target / name):
            raise InputError(
                f"{path / name} is your own file, and the export needs its name. Move it."
            )
    existed = target.exists()
    with _writing(path, target if existed else target.parent) as scratch:
        for name, data in files.items():
            (scratch / "new" / name).parent.mkdir(parents=True, exist_ok=True)
            (scratch / "new" / name).write_bytes(data)
        if not existed:
            (scratch / "new").rename(target)
            return
        moves = [(target / n, scratch / "old" / n) for n in old if (target / n).is_file()]
        moves += [(scratch / "new" / name, target / name) for name in files]
        done = []
        try:
            for source, destination in moves:
                destination.parent.mkdir(parents=True, exist_ok=True)
                shutil.move(source, destination)
                done.append((destination, source))
        except BaseException:
            for source, destination in reversed(done):
                shutil.move(source, destination)
            raise
        for folder in {(target / name).parent for name in old} - {target}:
            if folder.is_dir() and not folder.is_symlink() and not any(folder.iterdir()):
                folder.rmdir()
