"""Compiles an export with the local compiler, and caches the result by a hash of its sources."""

import hashlib
import os
import platform
import shlex
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

from hwexport.errors import TargetError, ToolError
from hwexport.io.swap import write_files
from hwexport.progress import working
from hwexport.tools.locate import cache_folder, run, tail

_KEPT = 64
_WAY_OUT = (
    "Install gcc or clang, such as with `apt install gcc`, or name one in the variable CC. "
    "`hwexport run --on reference` gives the same results without one."
)
_PROBE = {"probe.c": b"#include <stdint.h>\n#include <string.h>\nint probe;\n"}


def compiler() -> tuple[str, ...]:
    """`CC` may have arguments, as in make."""
    try:
        given = shlex.split(os.environ.get("CC", ""))
    except ValueError as error:
        raise ToolError(f"The variable CC cannot be read: {error}.") from None
    for name, *arguments in [given] if given else [["cc"], ["gcc"], ["clang"]]:
        if path := shutil.which(name):
            return str(Path(path).absolute()), *arguments
    missing = f"CC names {given[0]!r}, which is" if given else "A C compiler is"
    raise ToolError(f"{missing} not installed. {_WAY_OUT}")


@cache
def version(command: tuple[str, ...]) -> str:
    return run([*command, "--version"]).stdout.partition("\n")[0]


def _compile(
    command: Sequence[str], files: Mapping[str, bytes], units: Sequence[str], work: Path
) -> str | None:
    """The compiler's complaint, if it fails."""
    write_files(work, files)
    done = run([*command, "-shared", "-fPIC", "-o", "library.so", *units], cwd=work)
    return tail(done.stdout) or "It fails, and gives no reason." if done.returncode else None


def shared_library(
    files: Mapping[str, bytes], units: Sequence[str], flags: Sequence[str], origin: Path
) -> Path:
    """Compiles the `units` among the files, which came from the folder `origin`."""
    program = compiler()
    command = [*program, *flags]
    key = hashlib.sha256(repr((command, version(program), platform.machine())).encode())
    for name in sorted(files):
        key.update(name.encode() + hashlib.sha256(files[name]).digest())
    store = cache_folder() / "libraries"
    library = store / f"{key.hexdigest()[:32]}.so"
    with suppress(FileNotFoundError):
        os.utime(library)
        return library
    try:
        store.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=store) as work, working("Compiling the C"):
            if complaint := _compile(command, files, units, Path(work, "model")):
                if _compile(command, _PROBE, list(_PROBE), Path(work, "probe")):
                    raise ToolError(f"{program[0]} cannot compile this:\n{complaint}\n{_WAY_OUT}")
                raise TargetError(f"The C in {origin} does not compile:\n{complaint}")
            Path(work, "model", "library.so").replace(library)
    except OSError as error:
        raise ToolError(
            f"{store} cannot be written ({error.strerror}). Set XDG_CACHE_HOME."
        ) from None
    with suppress(FileNotFoundError):  # another process is evicting too
        for old in sorted(store.glob("*.so"), key=os.path.getmtime)[:-_KEPT]:
            old.unlink()
    return library
