"""`kernels/plan.json`: all that a host needs to run the kernels. See docs/formats.md.

A plan of format version 1 lacks some keys, and the defaults give their meaning there.
"""

from collections.abc import Iterator
from dataclasses import replace

from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt

from hwexport.bundle.manifest import PortFormat
from hwexport.kernels.codegen.ir import BufferName
from hwexport.kernels.plans import FOLDER, Binding, PortRegion, Repeat, running_order
from hwexport.kernels.profiles import PROFILES, DeviceTraits, Name, Profile
from hwexport.kernels.schedules import LayerFusion, ScanChoice, Schedule
from hwexport.kernels.storage import Packing

VARIABLES_FILE = f"{FOLDER}/variables.bin"
"""A checkpoint with the variables that a trainable export starts from."""


class Dispatch(BaseModel):
    file: str
    groups: tuple[PositiveInt, PositiveInt, PositiveInt]
    bindings: tuple[Binding, ...] | None = Field(None, max_length=4)
    subgroup_size: PositiveInt | None = None
    repeat: Repeat | None = None
    layers: list[str]
    macs: NonNegativeInt


class Tuning(BaseModel):
    """The choices of `tune`, which override the profile's cost model."""

    device: str = ""
    schedules: dict[int, Schedule] = {}
    scans: dict[int, ScanChoice] = {}
    """Both are keyed by the index of the fusion group."""
    dispatch_cost: float | None = None
    fusions: dict[int, LayerFusion] | None = None
    """If given, just these layers are fused. A key is the index of the first group of a run."""


class PlacedPort(PortFormat):
    offset_words: NonNegativeInt
    packing: Packing

    @property
    def region(self) -> PortRegion:
        return PortRegion(offset_words=self.offset_words, packing=self.packing)


class ArenaCopy(BaseModel):
    """All three count words."""

    source: NonNegativeInt
    target: NonNegativeInt
    words: PositiveInt


class PhasePlan(BaseModel):
    inputs: list[PlacedPort]
    outputs: list[PlacedPort]
    dispatches: list[Dispatch]
    copies: list[ArenaCopy]
    """They follow the dispatches, and give the variables their new values."""


class TrainingPlan(BaseModel):
    identity: list[int]
    classes: NonNegativeInt
    rate: float
    variables: list[PlacedPort]
    step: PhasePlan
    update: PhasePlan


class Plan(BaseModel):
    profile: Name
    traits: DeviceTraits = DeviceTraits()
    device_addresses: bool
    features: list[str] = []
    long_loops: bool = False
    """Whether an invocation runs more loop iterations than old software drivers allow."""
    batch: PositiveInt = 1
    arena_bytes: PositiveInt
    weights_bytes: PositiveInt
    inputs: list[PortRegion]
    outputs: list[PortRegion]
    states: list[int] | None = None
    """The initial code of each state. Their regions end `inputs` and `outputs`, in this order."""
    dispatches: list[Dispatch]
    tuning: Tuning | None = None
    training: TrainingPlan | None = None

    def dumps(self) -> bytes:
        return self.model_dump_json(indent=1, exclude_none=True).encode() + b"\n"

    @property
    def all_dispatches(self) -> list[Dispatch]:
        """Those of inference, and then those of training."""
        phases = (self.training.step, self.training.update) if self.training else ()
        return [*self.dispatches, *(x for phase in phases for x in phase.dispatches)]

    @property
    def made_for(self) -> Profile:
        return replace(PROFILES[self.profile], traits=self.traits)

    @property
    def needs(self) -> set[str]:
        """The device features to enable."""
        addressing = {"shaderInt64", "bufferDeviceAddress"} if self.device_addresses else set()
        return addressing.union(self.features)

    @property
    def environment(self) -> str:
        """The oldest Vulkan that the kernels are valid for, as spirv-val names it."""
        return "vulkan1.2" if self.needs - {"shaderIntegerDotProduct"} else "vulkan1.1"

    def order(self) -> Iterator[tuple[int, int | None]]:
        """The index of each dispatch to record, with its iteration if it is repeated."""
        return running_order([dispatch.repeat for dispatch in self.dispatches])

    def size(self, buffer: BufferName) -> int:
        return self.arena_bytes if buffer == "arena" else self.weights_bytes

    def bindings(self, dispatch: Dispatch) -> tuple[Binding, ...]:
        """A plan of version 1 lists no bindings, and binds whole buffers."""
        if dispatch.bindings is not None:
            return dispatch.bindings
        whole: list[BufferName] = ["arena"] if self.device_addresses else ["arena", "weights"]
        return tuple(Binding(buffer=b, offset=0, bytes=self.size(b)) for b in whole)
