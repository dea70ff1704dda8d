"""Compiles simulations with Verilator, and caches them by a hash of their sources."""

import hashlib
import shutil
import tempfile
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from hwexport.errors import TargetError, ToolError
from hwexport.progress import working
from hwexport.sim.job import SimulatedCore
from hwexport.tools.locate import INSTALL_HINT, cache_folder, find, run, tail

_KEPT = 64
_LARGE = 1_000_000
"""In bytes of Verilog. A smaller design is compiled as one file, which parses the headers once."""
_LONG = 300_000
"""Runs of more cycles are optimised, which triples both their speed and the time to build them."""
_LIBRARY = "verilated.o", "verilated_threads.o", "verilated_dpi.o", "verilated_vpi.o"


def _store() -> Path:
    store = cache_folder() / "simulations"
    try:
        store.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ToolError(f"{store} cannot be made ({error.strerror}). Set XDG_CACHE_HOME.") from None
    return store


def _key(*parts: object) -> str:
    return hashlib.sha256(repr((find("verilator"), parts)).encode()).hexdigest()[:32]


def _keep(source: Path, name: str) -> None:
    partial = _store() / f"{name}.{source.parent.name}"
    shutil.copy(source, partial)
    partial.replace(_store() / name)


def _build(
    core: SimulatedCore, options: Sequence[str], names: Sequence[str], work: Path, level: int
) -> None:
    """Verilator's runtime library takes most of the time, so all cores share a cached build."""
    library = _key(options)
    make = f"OPT_FAST=-O{level} OPT_GLOBAL=-O0"
    if sum(path.stat().st_size for path in core.sources) < _LARGE:
        make += " VM_PARALLEL_BUILDS=0"
    for name in _LIBRARY:
        with suppress(FileNotFoundError):
            shutil.copy(_store() / f"{library}-{name}", work / name)
            make += f" --old-file={name}"
    flags = "--cc", "--exe", "--build", "-j", "0", "-Wno-fatal", "--top-module", core.top
    line = ["verilator", *flags, *options, "-MAKEFLAGS", make, "-Mdir", ".", "-o", "program"]
    with working("Compiling the simulation"):
        done = run([*line, *names], cwd=work)
    if done.returncode and "make" not in done.stdout:
        raise TargetError(f"Verilator rejects the Verilog in {core.folder}:\n{tail(done.stdout)}")
    if done.returncode:
        raise ToolError(f"The simulation did not compile:\n{tail(done.stdout)}\n{INSTALL_HINT}")
    for old in sorted(_store().iterdir(), key=_last_use)[:-_KEPT]:
        old.unlink(missing_ok=True)
    for name in (name for name in _LIBRARY if (work / name).exists()):
        _keep(work / name, f"{library}-{name}")


def verilate(
    core: SimulatedCore,
    samples: int,
    options: Sequence[str],
    sources: Callable[[Path], Iterable[Path]],
) -> Path:
    """The path of a program that simulates `core` with the C++ files that `sources` writes.

    `samples` decides whether to optimise. ROM files are read at start-up, so they are not hashed.
    """
    with tempfile.TemporaryDirectory(prefix="hwexport-") as scratch:
        work = Path(scratch)
        for path in core.sources:  # make cannot cope with every folder name
            shutil.copy(path, work)
        names = [path.name for path in (*core.sources, *sources(work))]
        contents = [path.read_bytes() for path in sorted(work.iterdir())]
        programs = [_store() / _key(core.top, options, contents, level) for level in (0, 1)]
        level = int(programs[1].exists() or samples * core.interval + core.latency > _LONG)
        if not (program := programs[level]).exists():
            _build(core, options, names, work, level)
            _keep(work / "program", program.name)
        program.touch()
        return program


def _last_use(path: Path) -> float:
    try:
        return path.stat().st_mtime
    except FileNotFoundError:  # another process has evicted it
        return 0
