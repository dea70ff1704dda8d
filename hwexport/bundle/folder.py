"""Opens export folders, and writes them with no harm to the user's own files."""

import itertools
import os
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Generic

from pydantic_core import from_json, to_json

from hwexport.bundle.manifest import (
    MANIFEST,
    F,
    Manifest,
    digest,
    read_manifest,
    read_typed_manifest,
)
from hwexport.bundle.results import stored_in
from hwexport.errors import InputError
from hwexport.io import swap
from hwexport.io.swap import scratch_beside, writing
from hwexport.ir import hwx
from hwexport.ir.bounds import IRError
from hwexport.ir.model import Model
from hwexport.progress import working

Files = dict[str, bytes]
"""The content of each file, by its path in the export folder."""

MODEL = "model.hwx"
README = "README.md"
TRAINED_ONNX = "trained.onnx"
TRAINED_CHECKPOINT = "trained.ckpt"
_NEW_README = "README.new.md"
_NOT_MOVED = ".toml", ".bin", ".hwx", ".spv", ".npz"
"""A config stays in place, and a changed binary file is damage, not an edit."""
_FOR_THE_USER = ".md", ".toml", ".html", ".js", ".ts", ".npz", ".onnx", ".ckpt", "CMakeLists.txt"
"""An export still opens without these."""
REPORT = "report.html"
"""Commands add their results to it, so the manifest has no checksum of it."""
_REPORT_MARK = b'<meta name="generator" content="hwexport">'


def read_hwx(path: Path) -> Model:
    try:
        with working("Reading the model"):
            return hwx.load(path)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    except IRError as error:
        raise InputError(f"{path} cannot be used: {error}.") from None


@dataclass(frozen=True)
class Export(Generic[F]):
    """An export folder whose manifest and model have been read."""

    path: Path
    manifest: Manifest[F]
    model: Model

    @staticmethod
    def open(path: Path, figures: type[F]) -> "Export[F]":
        manifest = read_typed_manifest(path, figures)
        for name in manifest.files:
            optional = name.endswith(_FOR_THE_USER) or name.startswith(("tb/", "syn/", "host/"))
            if not optional and not (path / name).is_file():
                raise InputError(f"{path / name} is missing. Export again.")
        return Export(path, manifest, read_hwx(path / MODEL))

    def read(self, name: str) -> bytes:
        try:
            return (self.path / name).read_bytes()
        except OSError as error:
            raise InputError(f"{self.path / name} cannot be read: {error.strerror}.") from None

    def is_current(self) -> bool:
        """False if the folder was exported again since it was opened."""
        return self.manifest.model_validate_json(self.read(MANIFEST)) == self.manifest

    def has_same_json(self, name: str) -> bool:
        """Whether a file is as exported, but for the spacing that an editor or git may change."""
        stored = self.read(name).replace(b"\r\n", b"\n")
        tidy = to_json(from_json(stored), indent=1) + b"\n"  # its class would add newer fields
        return self.manifest.files.get(name) in (digest(stored), digest(tidy))

    def changed_files(self, suffix: str = "") -> list[str]:
        named = (name for name in self.manifest.files if name.endswith(suffix))
        present = (name for name in named if (self.path / name).is_file())
        return [name for name in present if digest(self.read(name)) != self.manifest.files[name]]


def has_report(folder: Path) -> bool:
    try:
        with (folder / REPORT).open("rb") as page:
            return _REPORT_MARK in page.read(256)
    except OSError:
        return False


def built_files(folder: Path) -> list[str]:
    """What `hwexport bitstream` added to the export. Its report lists them."""
    built = stored_in((folder / REPORT).read_bytes()).bitstream if has_report(folder) else None
    return [name for name in built.files if swap.is_inside(name)] if built else []


def earlier_files(path: Path) -> list[str]:
    """The files of the export that a new one would replace. Any other content is refused."""
    with writing(path):
        if not path.exists():
            return []
        with swap.locked(path) if path.is_dir() else nullcontext():
            return _earlier_files(path)


def _earlier_files(path: Path) -> list[str]:
    try:
        if path.is_dir() and not any(path.iterdir()):
            return []
        names = [MANIFEST, *read_manifest(path).files]
        return [*names, *built_files(path), REPORT] if has_report(path) else names
    except OSError as error:
        raise InputError(f"{path} cannot be used: {error.strerror}. Choose another -o.") from None
    except InputError:
        raise InputError(
            f"{path} exists and is not an export that this hwexport can replace. Choose another "
            "-o, or remove it."
        ) from None


def _keeps_config(folder: Path, name: str, files: Mapping[str, bytes]) -> bool:
    """Whether to keep a config. One is replaced only if it is unedited and there is a new one."""
    if not name.endswith(".toml") or not (folder / name).is_file():
        return False
    return (
        name not in files
        or digest((folder / name).read_bytes()) != read_manifest(folder).files[name]
    )


def _created(target: Path, files: Mapping[str, bytes]) -> bool:
    """False if another run made the folder first."""
    with scratch_beside(target) as scratch:
        swap.write_files(scratch / "new", files)
        try:
            (scratch / "new").rename(target)
        except OSError:
            if not target.exists():
                raise
            return False
    return True


def _around_edits(path: Path, files: Mapping[str, bytes]) -> tuple[dict[str, bytes], list[str]]:
    """The files to write so that no edit of the user's is lost, and a note on each edit.

    An edited README stays where it is. Other text files must match the new export, so an edited
    one is renamed.
    """
    placed = dict(files)
    notes = []
    listed = read_manifest(path).files if (path / MANIFEST).exists() else {}
    for name in (name for name in listed if (path / name).is_file()):
        data = (path / name).read_bytes()
        if name.endswith(_NOT_MOVED) or digest(data) == listed[name] or data == files.get(name):
            continue
        if name == README:
            placed[_NEW_README] = placed.pop(README)
            notes.append(f"{path / name} has your edits, so the new one is {_NEW_README}")
        else:
            names = (f"{name}.edited{number or ''}" for number in itertools.count())
            free = next(other for other in names if not os.path.lexists(path / other))
            placed[free] = data
            notes.append(f"{path / name} had your edits, which are now in {free}")
    return placed, notes


def _earlier_training(path: Path, old: Sequence[str], files: Mapping[str, bytes]) -> dict[str, str]:
    """New names for the results of training, which a new export could not make again."""
    lost = [x for x in (TRAINED_ONNX, TRAINED_CHECKPOINT) if x in old and x not in files]
    choices = (
        {x: f"earlier{n or ''}.{x}" for x in lost if (path / x).is_file()}
        for n in itertools.count()
    )
    return next(x for x in choices if not any(os.path.lexists(path / name) for name in x.values()))


def write_folder(path: Path, files: Mapping[str, bytes]) -> list[str]:
    """Gives a note on each file that the user had edited or trained.

    The old manifest is removed first and the new one written last, so that no host can open a
    mixture of two exports.
    """
    target = path.resolve()
    with writing(path):
        if not target.exists() and _created(target, files):
            return []
        with swap.locked(target):
            old = [name for name in _earlier_files(path) if not _keeps_config(target, name, files)]
            placed, notes = _around_edits(path, files)
            for name, kept in _earlier_training(path, old, files).items():
                placed[kept] = (path / name).read_bytes()
                notes.append(f"{path / name} came from training, and is now {kept}")
            if _NEW_README in placed:
                old[old.index(README)] = _NEW_README
            for name in placed.keys() - old:
                if os.path.lexists(target / name):
                    raise InputError(
                        f"{path / name} is your own file, and the export needs its name. Move it."
                    )
            ordered = dict(sorted(placed.items(), key=lambda item: item[0] == MANIFEST))
            swap.swap(
                target, [name for name in dict.fromkeys(old) if (target / name).is_file()], ordered
            )
    return notes
