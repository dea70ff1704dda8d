"""Cross-compiles C for a bare Arm core with zig's clang."""

import sys
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from pathlib import Path

from hwexport.errors import TargetError
from hwexport.progress import working
from hwexport.targets.c.arm.cores import ArmCore
from hwexport.targets.c.cache import cached_build
from hwexport.tools.locate import run, tail

BARE = Path(__file__).with_name("bare")
"""What an export needs of a C library."""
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
    sources = {**files, **{f"bare/{x.name}": x.read_bytes() for x in sorted(BARE.glob("string.*"))}}
    command = ["cc", "-target", core.triple, f"-mcpu={core.features}", *_FLAGS, *flags, "-Ibare"]
    command += [f"-Wl,--entry={entries[0]}", *(f"-Wl,-u,{name}" for name in entries)]
    command += [*(name for name in sources if name.endswith(".c")), "-o", "program"]

    def build(work: Path) -> Path:
        caches = dict.fromkeys(("ZIG_GLOBAL_CACHE_DIR", "ZIG_LOCAL_CACHE_DIR"), str(work))
        with working(f"Compiling for {core.name}"):
            done = run([sys.executable, "-m", "ziglang", *command], work, caches)
        if done.returncode:
            raise TargetError(f"The C does not compile for Arm:\n{tail(done.stdout)}")
        return work / "program"

    return cached_build(sources, (version("ziglang"), command), ".elf", build).read_bytes()
