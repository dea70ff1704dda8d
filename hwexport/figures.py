"""The figures of a manifest's `design` that commands read back. Version 1 has fewer of them."""

from typing import Annotated, Self

from pydantic import BaseModel, Field, model_validator

Count = Annotated[int, Field(ge=0, lt=1 << 60)]


class _Kernels(BaseModel):
    profile: str
    kernels: Count
    weights_bytes: Count
    arena_bytes: Count
    features: list[str] = []
    batch: Count = 1
    macs: Count = 0


class _Resources(BaseModel):
    lut: Count
    ff: Count
    dsp: Count
    bram_kbit: Count


class _Stage(BaseModel):
    name: str
    cycles: Count
    layer: str = ""
    multipliers: Count = 0
    lut: Count = 0
    ff: Count = 0
    dsp: Count = 0
    bram_kbit: Count = 0


class _Pipeline(BaseModel):
    ii_cycles: Count
    latency_cycles: Count
    macs: Count
    multipliers: Count
    estimate: _Resources
    stages: list[_Stage]
    capacity: dict[str, Count] = {}
    adders: Count = 0
    unrolled_macs: Count = 0
    fps: float = 0
    clock_mhz: float = 0

    @model_validator(mode="after")
    def _has_the_clock_of_its_rate(self) -> Self:
        if self.fps and not self.clock_mhz:
            raise ValueError("fps needs clock_mhz")
        return self


DESIGNS: dict[str, type[BaseModel]] = {"spirv": _Kernels, "verilog": _Pipeline}
