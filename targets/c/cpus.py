"""The processors that an export can be tuned for."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

OPTIMISATION = "-O3"
"""Below this, gcc does not vectorize the loops that convert the ports."""


class DotProduct(NamedTuple):
    """An intrinsic `function(sum, inputs, weights)`, where each word holds `depth` factors."""

    function: str
    inputs: np.dtype[np.integer]
    weights: np.dtype[np.integer]
    """As they are stored."""
    weight_kind: str = "i32"
    """How a word of weights is read."""

    @property
    def depth(self) -> int:
        return 4 // self.inputs.itemsize

    @property
    def widens(self) -> bool:
        return self.weights.itemsize < self.inputs.itemsize


MIXED_BYTES = DotProduct("dot4_mixed", np.dtype("u1"), np.dtype("i1"))
SIGNED_BYTES = DotProduct("dot4_signed", np.dtype("i1"), np.dtype("i1"))
HALVES_BY_BYTES = DotProduct("dot2", np.dtype("<i2"), np.dtype("i1"), "i8x2")
HALVES = DotProduct("dot2", np.dtype("<i2"), np.dtype("<i2"))


@dataclass(frozen=True)
class Cpu:
    name: str
    title: str
    lanes: int = 1
    """The words of a vector. With one lane, all code is scalar."""
    registers: int = 14
    """How many of them can hold a vector."""
    header: str | None = None
    """The file of `include/` with its intrinsics. `include/vectors.h` tells what that defines."""
    flags: tuple[str, ...] = ()
    """What gcc and clang need for those."""
    features: tuple[str, ...] = ()
    """NumPy's names for what a machine needs in order to run it."""
    products: tuple[DotProduct, ...] = ()
    """The fastest comes first."""
    lane_product: str | None = None
    """An intrinsic like `dot2`, if that is faster than a multiplication and an addition."""
    narrows: bool = False
    """Whether its header has `v_narrow_*` and `v_quarter_*`."""
    interleaves: bool = False
    """Whether its header has `v_interleave_*`."""
    permutes: bool = False
    """Whether its header has `v_permute`."""
    optimisation: str = OPTIMISATION
    small_memory: bool = False
    """Whether `strips/` writes the layers that it can."""
    extensions: tuple[tuple[str, str], ...] = ()
    """Features that the code uses if it may, each with the flag that allows it."""


PORTABLE = Cpu("portable", "any processor", header="portable.h", small_memory=True)
AVX2 = Cpu(
    "avx2",
    "x86-64 with AVX2",
    lanes=8,
    registers=16,
    header="avx2.h",
    flags=("-mavx2",),
    features=("AVX2",),
    products=(HALVES_BY_BYTES, HALVES),
    lane_product="dot2",
    narrows=True,
)
AVX512 = Cpu(
    "avx512",
    "x86-64 with AVX-512 and VNNI",
    lanes=16,
    registers=32,
    header="avx512.h",
    flags=("-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mavx512vnni"),
    features=("AVX512F", "AVX512BW", "AVX512DQ", "AVX512VL", "AVX512VNNI"),
    products=(MIXED_BYTES, HALVES_BY_BYTES, HALVES),
    lane_product="dot2",
    narrows=True,
    interleaves=True,
    permutes=True,
)
NEON = Cpu(
    "neon",
    "Arm with NEON",
    lanes=4,
    registers=28,
    header="neon.h",
    features=("ASIMD",),
    products=(SIGNED_BYTES, HALVES_BY_BYTES, HALVES),
    narrows=True,
    interleaves=True,
    extensions=(("ASIMDDP", "-march=armv8.2-a+dotprod"),),
)
CORTEX_M4 = Cpu(
    "cortex-m4",
    "the Cortex-M4",
    header="cortex_m4.h",
    features=("M-profile",),  # which no machine with Python has
    products=(DotProduct("mla_both", np.dtype("<i2"), np.dtype("<i2")),),
    optimisation="-O2",  # -O3 unrolls loops, for more flash and no gain
    small_memory=True,
)

CPUS = {cpu.name: cpu for cpu in (AVX512, AVX2, NEON, PORTABLE, CORTEX_M4)}
"""`native` is the first that this machine can run."""


def _has(feature: str) -> bool:
    """NumPy has asked both the processor and the operating system."""
    from numpy._core._multiarray_umath import __cpu_features__ as found

    return bool(found.get(feature))


def runs_here(cpu: Cpu) -> bool:
    return all(map(_has, cpu.features))


def flags_here(cpu: Cpu) -> list[str]:
    """For a build that runs on this machine."""
    return [*cpu.flags, *(flag for feature, flag in cpu.extensions if _has(feature))]


def native_cpu() -> Cpu:
    return next(filter(runs_here, CPUS.values()))
