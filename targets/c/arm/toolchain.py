"""Cross-compiles C for a bare Arm core with zig's clang, and caches the program."""

import hashlib
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from hwexport.errors import TargetError
from hwexport.progress import working
from hwexport.tools.extras import require
from hwexport.tools.locate import cache_folder, run, tail

_BARE = Path(__file__).with_name("bare")
_KEPT = 64
_FLAGS = (
    "-std=c99",
    "-O2",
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


@dataclass(frozen=True)
class ArmCore:
    name: str
    triple: str
    features: str
    """As zig's `-mcpu` spells them."""

    @property
    def is_thumb(self) -> bool:
        return self.triple.startswith("thumb")


CORTEX_M4 = ArmCore("Cortex-M4", "thumb-freestanding-eabi", "cortex_m4")
CORTEX_A53 = ArmCore("Cortex-A53", "aarch64-freestanding-none", "cortex_a53")
"""It has NEON without dot products."""
CORTEX_A76 = ArmCore("Cortex-A76", "aarch64-freestanding-none", "cortex_a76")
"""It has NEON with dot products."""


def cross_compile(
    files: Mapping[str, bytes], core: ArmCore, entries: Sequence[str], flags: Sequence[str] = ()
) -> bytes:
    """An ELF program with the functions `entries`, from C files and the headers that they need."""
    require("arm", "Running Arm code on this machine", "ziglang", "unicorn", "elftools")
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
