"""The cores on which Arm exports are emulated."""

from dataclasses import dataclass

from hwexport.targets.c.cpus import CPUS, runs_here
from hwexport.tools.extras import require


@dataclass(frozen=True)
class ArmCore:
    name: str
    triple: str
    features: str
    """As zig's `-mcpu` spells them."""

    @property
    def is_thumb(self) -> bool:
        return self.triple.startswith("thumb")


M4 = ArmCore("Cortex-M4", "thumb-freestanding-eabi", "cortex_m4")
A53 = ArmCore("Cortex-A53", "aarch64-freestanding-none", "cortex_a53")
"""It has NEON without dot products."""
A76 = ArmCore("Cortex-A76", "aarch64-freestanding-none", "cortex_a76")
"""It has NEON with dot products."""

_CORES = {"cortex-m4": (M4,), "neon": (A76, A53)}


def emulated_cores(cpu: str) -> tuple[ArmCore, ...]:
    """The cores that stand in for a `--cpu` that this machine lacks. `run` takes the first."""
    return _CORES[cpu] if cpu in _CORES and not runs_here(CPUS[cpu]) else ()


def require_emulator() -> None:
    require("arm", "Running Arm code on this machine", "ziglang", "unicorn", "elftools")
