"""Compiles simulations with Verilator, and caches them by a hash of their sources."""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from hwexport.errors import TargetError, ToolError
from hwexport.progress import working
from hwexport.sim.job import SimulatedCore
from hwexport.tools.locate import INSTALL_HINT, cache_folder, find, follow, run, tail

_KEPT = 64
_LEVELS = {0: "-O0", 300_000: "-Og", 10_000_000: "-O1"}
"""The optimisation for a run of at least so many cycles. -Og gives a large design about the speed
of -O1, in half the time to compile."""
_UNIT = 1_500_000
"""A compilation unit is closed at this many bytes. Each spends a second on Verilator's headers."""
# The compiler's time grows faster than the length of a function.
_SPLIT = "--output-split-cfuncs", "100", "--output-split", "20000"
_MAKEFILE = """\
include {prefix}.mk
library.cpp:
\tprintf '#include "%s.cpp"\\n' $(VM_GLOBAL_FAST) $(VM_GLOBAL_SLOW) > $@
{objects} library.o: %.o: %.cpp
\t$(OBJCACHE) $(CXX) $(CXXFLAGS) $(CPPFLAGS) $(LEVEL) -c $<
\t@echo compiled $@
fast%.o: LEVEL = {level}
program: library.o {objects}
\t$(LINK) $(LDFLAGS) $^ $(LDLIBS) $(LIBS) -o $@
"""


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


def _units(work: Path, prefix: str, level: str) -> dict[str, int]:
    """Join the C++ files in `work` into a few units. Gives each one's object file and its size.

    Verilator's `Slow` files run once, so they are never optimised. The harness is slow to
    optimise, which pays only in the longest runs.
    """
    groups: dict[str, list[list[Path]]] = {"fast": [], "slow": []}
    for path in sorted(work.glob("*.cpp")):
        wanted = level == "-O1" or (level == "-Og" and path.name.startswith(prefix))
        is_hot = wanted and not path.stem.endswith("__Slow")
        units = groups["fast" if is_hot else "slow"]
        limit = _UNIT if units is groups["fast"] else 4 * _UNIT
        if not units or sum(x.stat().st_size for x in units[-1]) > limit:
            units.append([])
        units[-1].append(path)
    sizes = {}
    for speed, units in groups.items():
        for n, paths in enumerate(units):
            lines = (f'#include "{path.name}"\n' for path in paths)
            (work / f"{speed}{n}.cpp").write_text("".join(lines), "utf-8")
            sizes[f"{speed}{n}.o"] = sum(path.stat().st_size for path in paths)
    return sizes


def _compile(work: Path, level: str, library: str) -> None:
    """Verilator's runtime library takes much of the time, so all cores share a cached build."""
    (classes,) = work.glob("*_classes.mk")
    prefix = classes.name.removesuffix("_classes.mk")
    sizes = _units(work, prefix, level)
    makefile = _MAKEFILE.format(prefix=prefix, objects=" ".join(sizes), level=level)
    (work / "Makefile").write_text(makefile, "utf-8")
    line = [os.environ.get("MAKE", "make"), "-s", "-j", str(os.cpu_count() or 1), "program"]
    with suppress(FileNotFoundError):
        shutil.copy(_store() / library, work / "library.o")
        line.append("--old-file=library.o")
    phases = {f"^compiled {name}": name for name in sizes}
    with working("Compiling the simulation", sum(sizes.values())) as advance:
        try:
            status, log = follow(line, work, phases, lambda name: advance(sizes[name]))
        except OSError as error:
            status, log = 1, f"{line[0]} cannot run: {error.strerror}."
    if status:
        raise ToolError(f"The simulation did not compile:\n{log}\n{INSTALL_HINT}")


def _build(
    core: SimulatedCore, options: Sequence[str], names: Sequence[str], work: Path, level: str
) -> None:
    flags = "--cc", "--exe", "-Wno-fatal", *_SPLIT, "--top-module", core.top, "-Mdir", "."
    with working("Translating the Verilog"):
        done = run(["verilator", *flags, *options, *names], cwd=work)
    if done.returncode:
        raise TargetError(f"Verilator rejects the Verilog in {core.folder}:\n{tail(done.stdout)}")
    library = f"{_key(options)}-library.o"
    _compile(work, level, library)
    for old in sorted(_store().iterdir(), key=_last_use)[:-_KEPT]:
        old.unlink(missing_ok=True)
    _keep(work / "library.o", library)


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
        programs = {x: _store() / _key(core.top, options, contents, x) for x in _LEVELS.values()}
        cycles = samples * core.interval + core.latency
        level = [x for least, x in _LEVELS.items() if cycles >= least or programs[x].exists()][-1]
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
