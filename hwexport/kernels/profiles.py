"""Profiles: the device features that kernels may use, and what things cost on such a device."""

from dataclasses import dataclass, replace
from typing import Literal

Name = Literal["portable", "cpu", "gpu", "mobile"]


@dataclass(frozen=True)
class MatrixShape:
    """A cooperative product of an m-by-k and a k-by-n matrix of signed bytes, by one subgroup."""

    m: int
    n: int
    k: int
    subgroup: int


@dataclass(frozen=True)
class DeviceTraits:
    """What differs between the devices of one profile. The defaults are what Vulkan guarantees."""

    dot: bool = False
    """Packed dot products of bytes."""
    matrix: MatrixShape | None = None
    binding_bytes: int = 1 << 27


@dataclass(frozen=True)
class Profile:
    """Costs count the arithmetic instructions that a workgroup could run in the same time."""

    name: Name
    workgroup: int
    accumulators: int
    """The most that one invocation holds."""
    body: int
    """The most multiplications in one pass of a loop."""
    parallel: int
    """How many workgroups run at once."""
    dispatch_cost: int
    load_cost: int = 16
    least_cost: int = 0
    """Starting a workgroup takes time, so cheaper ones are merged into a loop."""
    addresses: bool = False
    """Kernels use device addresses, and multiply widened weights in floating point."""
    shared_memory: bool = False
    traits: DeviceTraits = DeviceTraits()

    def waves(self, groups: int) -> float:
        """The time of this many workgroups, in units of one's."""
        return 1 + (groups - 1) / self.parallel

    @property
    def adapts(self) -> bool:
        """Whether it makes use of a device's traits."""
        return self.name in ("gpu", "mobile")

    def fitted(self, traits: DeviceTraits) -> "Profile":
        if not self.adapts:
            return self
        return replace(self, traits=traits if self.shared_memory else replace(traits, matrix=None))


_CPU = Profile(
    "cpu",
    workgroup=8,
    accumulators=24,
    body=600,
    parallel=2,
    dispatch_cost=200_000,
    load_cost=40,
    least_cost=15_000,
    addresses=True,
)
_PORTABLE = Profile(
    "portable", workgroup=64, accumulators=32, body=400, parallel=8, dispatch_cost=4000
)
_MOBILE = Profile(
    "mobile", workgroup=64, accumulators=16, body=128, parallel=16, dispatch_cost=8000
)
_GPU = Profile(
    "gpu",
    workgroup=128,
    accumulators=32,
    body=512,
    parallel=48,
    dispatch_cost=3000,
    shared_memory=True,
    traits=DeviceTraits(dot=True),
)
PROFILES: dict[str, Profile] = {p.name: p for p in (_CPU, _PORTABLE, _MOBILE, _GPU)}
