"""Cross-compiles C for a bare Arm core with zig's clang, and caches the program."""

import hashlib
import sys
import tempfile
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from pathlib import Path

from hwexport.errors import TargetError
from hwexport.progress import working
from hwexport.targets.c.arm.cores import ArmCore
from hwexport.tools.locate import cache_folder, run, tail

_BARE = Path(__file__).with_name("bare")
_KEPT = 64
_FLAGS = (
    "-std=c99",
    "-g",  # or zig strips the symbols
    "-gline-tables-only",
    "-nostdlib",
    "-fbuiltin",
    "-fomit-frame-pointer",
    "-fno-stack-protector",
    "-fno-unwind-tables",
    "-ffunction-sections",
    "-fdata-sections",
)


def cross_compile(
    files: Mapping[str, bytes], core: ArmCore, entries: Sequence[str], flags: Sequence[str] = ()
) -> bytes:
    """An ELF program with the functions `entries`, from C files and the headers that they need."""
    command = ["cc", "-target", core.triple, f"-mcpu={core.features}", *_FLAGS, *flags]
    command += [f"-Wl,--entry={entries[0]}", *(f"-Wl,-u,{name}" for name in entries)]
    sources = {**files, **{f"bare/{x.name}": x.read_bytes() for x in _BARE.glob("string.*")}}
    key = repr((version("ziglang"), command, sorted(sources.items())))
    store = cache_folder() / "arm"
    program = store / hashlib.sha256(key.encode()).hexdigest()[:32]
    if program.exists():
        return program.read_bytes()

    store.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=store) as scratch, working(f"Compiling for a {core.name}"):
        work = Path(scratch)
        for name, data in sources.items():
            (work / name).parent.mkdir(parents=True, exist_ok=True)
            (work / name).write_bytes(data)
        command += ["-Ibare", "-I.", *(x for x in sources if x.endswith(".c")), "-o", "program"]
        caches = dict.fromkeys(("ZIG_GLOBAL_CACHE_DIR", "ZIG_LOCAL_CACHE_DIR"), scratch)
        done = run([sys.executable, "-m", "ziglang", *command], work, caches)
        if done.returncode:
            raise TargetError(f"The C does not compile for a {core.name}:\n{tail(done.stdout)}")
        data = (work / "program").read_bytes()
        (work / "program").replace(program)
    return data
