"""Replaces files in a folder, all or none, even if the process is killed or has a rival.

The folder itself stays, since it may be a mount point or someone's working directory.
"""

import json
import os
import shutil
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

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
    """While there is a journal, the swap has not happened. Undoing can be interrupted too."""
    journal = folder / ASIDE / _JOURNAL
    with suppress(FileNotFoundError, TypeError, ValueError):  # nothing moves until it is whole
        old, new = ([*filter(is_inside, names)] for names in json.loads(journal.read_bytes()))
        for source, destination in reversed(_moves(folder, old, new)):
            if os.path.lexists(destination) and not os.path.lexists(source):
                shutil.move(destination, source)
    journal.unlink(missing_ok=True)
    shutil.rmtree(folder / ASIDE, ignore_errors=True)


@contextmanager
def held(folder: Path) -> Iterator[None]:
    """Waits for other writers, and clears up after one that was killed."""
    with ExitStack() as stack:
        if sys.platform != "win32":
            import fcntl

            stack.callback(os.close, handle := os.open(folder, os.O_RDONLY))
            with suppress(OSError):  # some network file systems have no locks
                fcntl.flock(handle, fcntl.LOCK_EX)
        _undo(folder)
        yield


def settle(folder: Path) -> None:
    """For a reader: brings a folder that is in the middle of a swap to one side of it."""
    if (folder / ASIDE / _JOURNAL).exists():
        with held(folder):
            pass


def swap(folder: Path, old: Sequence[str], files: Mapping[str, bytes]) -> None:
    """The folder must be `held`. Files leave and come in the order given."""
    try:
        write_files(folder / ASIDE / "new", files)
        (folder / ASIDE / _JOURNAL).write_text(json.dumps([old, list(files)]))
        for source, destination in _moves(folder, old, list(files)):
            destination.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(source, destination)
        (folder / ASIDE / _JOURNAL).unlink()
    finally:
        _undo(folder)
        for inner in {(folder / name).parent for name in (*old, *files)} - {folder}:
            with suppress(OSError):
                inner.rmdir()
