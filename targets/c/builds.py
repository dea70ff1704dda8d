"""Compiles an export with the local compiler, as a shared library."""

import os
import platform
import shlex
import shutil
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path

from hwexport.errors import TargetError, ToolError
from hwexport.progress import working
from hwexport.targets.c.cache import cached_build
from hwexport.tools.locate import run, tail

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


def _compile(command: Sequence[str], units: Sequence[str], work: Path) -> str | None:
    """The compiler's complaint, if it fails."""
    done = run([*command, "-shared", "-fPIC", "-o", "library.so", *units], cwd=work)
    return tail(done.stdout) or "It fails, and gives no reason." if done.returncode else None


def shared_library(
    files: Mapping[str, bytes], units: Sequence[str], flags: Sequence[str], origin: Path
) -> Path:
    """Compiles the `units` among the files, which came from the folder `origin`."""
    program = compiler()
    command = [*program, *flags]

    def build(work: Path) -> Path:
        with working("Compiling the C"):
            complaint = _compile(command, units, work)
        if not complaint:
            return work / "library.so"
        if _compile(command, list(_PROBE), work):
            raise ToolError(f"{program[0]} cannot compile this:\n{complaint}\n{_WAY_OUT}")
        raise TargetError(f"The C in {origin} does not compile:\n{complaint}")

    settings = command, version(program), platform.machine()
    return cached_build({**files, **_PROBE}, settings, ".so", build)
