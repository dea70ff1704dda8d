"""Replaces a file, or several files in a folder, atomically: with a lock and an undo journal.

The folder itself stays, since it may be a mount point or someone's working directory.
"""

import json
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from hwexport.errors import InputError

ASIDE = ".hwexport-swap"
_JOURNAL = "journal.json"


def is_inside(name: str) -> bool:
    path = Path(name)
    return bool(path.parts) and not (path.is_absolute() or ".." in path.parts or "\0" in name)


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)


def _moves(folder: Path, old: Sequence[str], new: Sequence[str]) -> list[tuple[Path, Path]]:
    out = [(folder / name, folder / ASIDE / "old" / name) for name in old]
    return out + [(folder / ASIDE / "new" / name, folder / name) for name in new]


def _undo(folder: Path) -> None:
    """Roll back an unfinished swap, which is one whose journal exists. Safe to interrupt."""
    journal = folder / ASIDE / _JOURNAL
    with suppress(FileNotFoundError, TypeError, ValueError):  # a partial journal: no moves yet
        old, new = ([*filter(is_inside, names)] for names in json.loads(journal.read_bytes()))
        for source, destination in reversed(_moves(folder, old, new)):
            if os.path.lexists(destination) and not os.path.lexists(source):
                shutil.move(destination, source)
    journal.unlink(missing_ok=True)
    shutil.rmtree(folder / ASIDE, ignore_errors=True)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Lock the folder, and roll back the swap of a writer that was killed."""
    with ExitStack() as stack:
        if sys.platform != "win32":
            import fcntl

            stack.callback(os.close, handle := os.open(folder, os.O_RDONLY))
            with suppress(OSError):  # some network file systems have no locks
                fcntl.flock(handle, fcntl.LOCK_EX)
        _undo(folder)
        yield


def settle(folder: Path) -> None:
    """Before reading: wait for a swap in progress, or roll back one that was abandoned."""
    if (folder / ASIDE / _JOURNAL).exists():
        with locked(folder):
            pass


def swap(folder: Path, old: Sequence[str], files: Mapping[str, bytes]) -> None:
    """Remove `old` and add `files`, each in the order given. The folder must be `locked`."""
    try:
        write_files(folder / ASIDE / "new", files)
        (folder / ASIDE / _JOURNAL).write_text(json.dumps([old, list(files)]), "utf-8")
        for source, destination in _moves(folder, old, list(files)):
            destination.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(source, destination)
        (folder / ASIDE / _JOURNAL).unlink()
    finally:
        _undo(folder)
        for inner in {(folder / name).parent for name in (*old, *files)} - {folder}:
            with suppress(OSError):
                inner.rmdir()


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"{path} cannot be written: {error.strerror}. Choose another -o."
        ) from None


@contextmanager
def scratch_beside(target: Path) -> Iterator[Path]:
    """A scratch folder on the target's file system, so that a rename from it is atomic."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".hwexport-", dir=target.parent) as scratch:
        yield Path(scratch)


def write_file(path: Path, data: bytes, durable: bool = False) -> None:
    """With `durable`, the data is on the disk before the old file goes, in case of a power cut."""
    target = path.resolve()
    with writing(path), scratch_beside(target) as scratch:
        if target.exists() and not target.is_file():  # such as /dev/null, which must stay
            target.write_bytes(data)
        else:
            with (scratch / "new").open("wb") as file:
                file.write(data)
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            (scratch / "new").replace(target)
