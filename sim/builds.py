"""Keeps compiled simulations, by the content of what they were made from."""

import hashlib
import shutil
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

from hwexport.errors import TargetError, ToolError
from hwexport.progress import working
from hwexport.sim.job import Core, tail
from hwexport.tools.locate import INSTALL_HINT, cache_folder, find, run

_KEPT = 64
# Compiling takes longer than most runs. One file parses the headers once, which saves a third.
_MAKE_FLAGS = "OPT_FAST=-O1 OPT_GLOBAL=-O0 VM_PARALLEL_BUILDS=0"


def _store() -> Path:
    store = cache_folder() / "simulations"
    try:
        store.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ToolError(f"{store} cannot be made ({error.strerror}). Set XDG_CACHE_HOME.") from None
    return store


def verilate(core: Core, options: Iterable[str], sources: Callable[[Path], Iterable[Path]]) -> Path:
    """A program built from a core, and from the C++ files that `sources` puts in a folder.

    ROMs are read when it starts, so their contents do not count.
    """
    flags = [
        "--cc",
        "--exe",
        "--build",
        "-j",
        "0",
        "-Wno-fatal",
        "--top-module",
        core.top,
        *options,
    ]
    flags += "-MAKEFLAGS", _MAKE_FLAGS
    with tempfile.TemporaryDirectory(prefix="hwexport-") as scratch:
        work = Path(scratch)
        for path in core.sources:  # make cannot cope with every folder name
            shutil.copy(path, work)
        names = [path.name for path in (*core.sources, *sources(work))]
        digest = hashlib.sha256(repr((flags, find("verilator"))).encode())
        for path in sorted(work.iterdir()):
            digest.update(path.read_bytes())
        program = _store() / digest.hexdigest()[:32]
        if not program.exists():
            with working("Compiling the simulation"):
                done = run(["verilator", *flags, "-Mdir", ".", "-o", "program", *names], cwd=work)
            if done.returncode and "make" not in done.stdout:
                raise TargetError(
                    f"Verilator rejects the Verilog in {core.folder}:\n{tail(done.stdout)}"
                )
            if done.returncode:
                raise ToolError(
                    f"The simulation did not compile:\n{tail(done.stdout)}\n{INSTALL_HINT}"
                )
            for old in sorted(_store().iterdir(), key=_last_use)[:-_KEPT]:
                old.unlink(missing_ok=True)
            partial = program.with_suffix(f".{work.name}")
            shutil.copy(work / "program", partial)
            partial.replace(program)
        program.touch()
        return program


def _last_use(path: Path) -> float:
    try:
        return path.stat().st_mtime
    except FileNotFoundError:  # another process has tidied it away
        return 0
