"""`kernels/plan.json` of a WebGPU export: all that a host needs to run it. See docs/formats.md."""

from typing import Literal

from pydantic import BaseModel, NonNegativeInt, PositiveInt

from hwexport.kernels.plans import Binding, PortRegion, Repeat

ProfileName = Literal["portable", "gpu", "mobile"]

LIMITS = {
    "max-buffer-size": 1 << 28,
    "max-storage-buffer-binding-size": 1 << 27,
    "max-storage-buffers-per-shader-stage": 8,
    "max-compute-workgroup-storage-size": 16384,
    "max-compute-invocations-per-workgroup": 256,
    "max-compute-workgroup-size-x": 256,
    "max-compute-workgroups-per-dimension": 65535,
    "min-storage-buffer-offset-alignment": 256,
    "min-uniform-buffer-offset-alignment": 256,
}
"""Those of WebGPU's default limits that kernels can come near."""
ITERATION_STRIDE = LIMITS["min-uniform-buffer-offset-alignment"]
"""WebGPU has no push constants, so a uniform buffer lists the iterations, this many bytes apart."""


class WgslDispatch(BaseModel):
    file: str
    groups: tuple[PositiveInt, PositiveInt, PositiveInt]
    bindings: tuple[Binding, ...]
    repeat: Repeat | None = None
    work: PositiveInt
    """The estimated time of one iteration, in the units of `WgslPlan.submission_work`."""
    layers: list[str]
    macs: NonNegativeInt


class StateRegions(BaseModel):
    """After a run, the `output` is the next run's `input`. Both are packed alike."""

    initial: int
    input: PortRegion
    output: PortRegion


class WgslPlan(BaseModel):
    profile: ProfileName
    long_loops: bool
    """Whether an invocation runs more loop iterations than old software drivers allow."""
    batch: PositiveInt
    arena_bytes: PositiveInt
    weights_bytes: PositiveInt
    submission_work: PositiveInt
    """A host starts a new submission before it would pass this, for the GPU's watchdog."""
    inputs: list[PortRegion]
    outputs: list[PortRegion]
    states: list[StateRegions]
    dispatches: list[WgslDispatch]

    def dumps(self) -> bytes:
        return self.model_dump_json(indent=1, exclude_none=True).encode() + b"\n"
