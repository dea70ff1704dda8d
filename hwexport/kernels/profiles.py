"""Profiles: the device features that kernels may use, and the constants of the cost model."""

from dataclasses import dataclass, replace
from typing import Literal

Name = Literal["portable", "cpu", "gpu", "mobile"]


@dataclass(frozen=True)
class MatrixShape:
    """A cooperative matrix product, m-by-k times k-by-n signed bytes, in one subgroup."""

    m: int
    n: int
    k: int
    subgroup: int
    """The subgroup size that the product needs."""


@dataclass(frozen=True)
class DeviceTraits:
    """What differs between the devices of one profile. The defaults are what Vulkan guarantees."""

    dot: bool = False
    """Whether to use packed dot products of bytes."""
    matrix: MatrixShape | None = None
    binding_bytes: int = 1 << 27
    """The size of the largest binding."""


@dataclass(frozen=True)
class Profile:
    """The unit of cost is the time of one arithmetic instruction in a whole workgroup."""

    name: Name
    workgroup_size: int
    max_accumulators: int
    """The limit on the accumulators of one invocation."""
    max_unrolled: int
    """The limit on the multiplications in one iteration of a loop."""
    concurrent_workgroups: int
    dispatch_cost: int
    load_cost: int = 16
    min_workgroup_cost: int = 0
    """Workgroups that cost less are merged into a loop, since starting one takes time."""
    device_addresses: bool = False
    """Whether kernels use device addresses and 64-bit integers, and may multiply in floats."""
    shared_memory: bool = False
    traits: DeviceTraits = DeviceTraits()

    def waves(self, workgroups: int) -> float:
        """The time of this many workgroups, as a multiple of the time of one."""
        return 1 + (workgroups - 1) / self.concurrent_workgroups

    @property
    def binding_words(self) -> int | None:
        """The size of the largest binding, or None if kernels use no bindings."""
        return None if self.device_addresses else self.traits.binding_bytes // 4

    @property
    def adapts(self) -> bool:
        """Whether `fitted` takes over a device's traits."""
        return self.name in ("gpu", "mobile")

    def fitted(self, traits: DeviceTraits) -> "Profile":
        """The profile for one device. Cooperative matrices need shared memory."""
        if not self.adapts:
            return self
        return replace(self, traits=traits if self.shared_memory else replace(traits, matrix=None))


_CPU = Profile(
    "cpu",
    workgroup_size=8,
    max_accumulators=24,
    max_unrolled=600,
    concurrent_workgroups=2,
    dispatch_cost=200_000,
    load_cost=40,
    min_workgroup_cost=15_000,
    device_addresses=True,
)
_PORTABLE = Profile(
    "portable",
    workgroup_size=64,
    max_accumulators=32,
    max_unrolled=400,
    concurrent_workgroups=8,
    dispatch_cost=4000,
)
_MOBILE = Profile(
    "mobile",
    workgroup_size=64,
    max_accumulators=16,
    max_unrolled=128,
    concurrent_workgroups=16,
    dispatch_cost=8000,
)
_GPU = Profile(
    "gpu",
    workgroup_size=128,
    max_accumulators=32,
    max_unrolled=512,
    concurrent_workgroups=48,
    dispatch_cost=3000,
    shared_memory=True,
    traits=DeviceTraits(dot=True),
)
PROFILES: dict[str, Profile] = {p.name: p for p in (_CPU, _PORTABLE, _MOBILE, _GPU)}
