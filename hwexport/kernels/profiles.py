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
    mixed_dot: bool = False
    """Whether the fast dot product is of signed by unsigned bytes, and not of signed by signed."""
    subgroup: int | None = None
    """A subgroup size that kernels can require, if they can also shuffle within a subgroup."""
    register_bytes: int | None = None
    """For a software driver: the size of all vector registers of a core. None stands for 2,048."""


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
    shares_kernels: bool = False
    """Whether layers whose kernels differ only in constants share one, which compiles faster."""
    wide_loads: bool = False
    """Whether kernels load 128 bits at once. Such a profile has a GPU's schedules and costs."""
    teams: bool = False
    """Whether several invocations may share one sum, through shuffles or shared memory."""
    shared_memory: bool = False
    """Whether shared memory is fast enough to hold operands."""
    latency: int = 0
    """The wait for a load that misses the first cache."""
    bandwidth: int = 32
    """The bytes that a workgroup gets from the last cache in one unit of cost."""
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
        return self.name != "portable"

    def fitted(self, traits: DeviceTraits) -> "Profile":
        """The profile for one device, with those of its traits that the profile can use."""
        if not self.adapts:
            return self
        if self.device_addresses:
            return replace(self, traits=DeviceTraits(register_bytes=traits.register_bytes))
        fits = traits.subgroup and traits.subgroup <= self.workgroup_size
        usable = replace(
            traits,
            matrix=traits.matrix if self.shared_memory else None,
            subgroup=traits.subgroup if fits else None,
            register_bytes=None,
        )
        return replace(self, traits=usable)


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
    shares_kernels=True,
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
    max_unrolled=192,
    concurrent_workgroups=32,
    dispatch_cost=8000,
    wide_loads=True,
    teams=True,
    latency=150,
    bandwidth=8,
)
_GPU = Profile(
    "gpu",
    workgroup_size=128,
    max_accumulators=64,
    max_unrolled=512,
    concurrent_workgroups=48,
    dispatch_cost=3000,
    wide_loads=True,
    teams=True,
    shared_memory=True,
    latency=150,
    traits=DeviceTraits(dot=True),
)
PROFILES: dict[str, Profile] = {p.name: p for p in (_CPU, _PORTABLE, _MOBILE, _GPU)}
