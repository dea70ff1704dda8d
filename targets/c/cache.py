"""Keeps the latest programs that a compiler has built, by a hash of all that went into them."""

import hashlib
import os
import tempfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from hwexport.errors import ToolError
from hwexport.io.swap import write_files
from hwexport.tools.locate import cache_folder

_KEPT = 64


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def cached_build(
    files: Mapping[str, bytes], settings: object, suffix: str, build: Callable[[Path], Path]
) -> Path:
    """`build` gets a folder with the files, and gives the program that it has made there.

    A program's name also has a hash of its bytes, since loading a damaged one can crash.
    """
    key = _digest(repr((settings, [(x, _digest(files[x])) for x in sorted(files)])).encode())
    store = cache_folder() / "c"
    for program in store.glob(f"{key}-*"):
        with suppress(OSError):
            if program.stem.endswith(_digest(program.read_bytes())):
                with suppress(OSError):  # the cache may be read-only
                    os.utime(program)
                return program
    try:
        store.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=store) as work:
            write_files(Path(work), files)
            built = build(Path(work))
            program = built.replace(store / f"{key}-{_digest(built.read_bytes())}{suffix}")
    except OSError as error:
        raise ToolError(
            f"{store} cannot be written ({error.strerror}). Set XDG_CACHE_HOME."
        ) from None
    with suppress(OSError):  # another process is evicting too
        for old in sorted(store.glob(f"*{suffix}"), key=os.path.getmtime)[:-_KEPT]:
            old.unlink()
    return program
