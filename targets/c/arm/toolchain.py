"""Cross-compiles C for a bare Arm core with zig's clang, and caches the program."""

import hashlib
import os
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

from hwexport.errors import TargetError, ToolError
from hwexport.io.swap import write_files
from hwexport.progress import working
from hwexport.targets.c.arm.cores import ArmCore
from hwexport.tools.locate import cache_folder, run, tail

BARE = Path(__file__).with_name("bare")
"""What an export needs of a C library."""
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


def _compile(command: Sequence[str], sources: Mapping[str, bytes], work: Path) -> Path:
    write_files(work, sources)
    units = (name for name in sources if name.endswith(".c"))
    line = [sys.executable, "-m", "ziglang", *command, "-Ibare", *units, "-o", "program"]
    caches = dict.fromkeys(("ZIG_GLOBAL_CACHE_DIR", "ZIG_LOCAL_CACHE_DIR"), str(work))
    done = run(line, work, caches)
    if done.returncode:
        raise TargetError(f"The C does not compile for Arm:\n{tail(done.stdout)}")
    return work / "program"


def cross_compile(
    files: Mapping[str, bytes], core: ArmCore, entries: Sequence[str], flags: Sequence[str] = ()
) -> bytes:
    """An ELF program with the functions `entries`, from C files and the headers that they need."""
    command = ["cc", "-target", core.triple, f"-mcpu={core.features}", *_FLAGS, *flags]
    command += [f"-Wl,--entry={entries[0]}", *(f"-Wl,-u,{name}" for name in entries)]
    sources = {**files, **{f"bare/{x.name}": x.read_bytes() for x in sorted(BARE.glob("string.*"))}}
    key = hashlib.sha256(repr((version("ziglang"), command)).encode())
    for name in sorted(sources):
        key.update(name.encode() + hashlib.sha256(sources[name]).digest())
    store = cache_folder() / "arm"
    program = store / f"{key.hexdigest()[:32]}.elf"
    with suppress(FileNotFoundError):
        os.utime(program)
        return program.read_bytes()
    try:
        store.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=store) as work, working(f"Compiling for {core.name}"):
            _compile(command, sources, Path(work)).replace(program)
    except OSError as error:
        raise ToolError(
            f"{store} cannot be written ({error.strerror}). Set XDG_CACHE_HOME."
        ) from None
    with suppress(FileNotFoundError):  # another process is evicting too
        for old in sorted(store.glob("*.elf"), key=os.path.getmtime)[:-_KEPT]:
            old.unlink()
    return program.read_bytes()
