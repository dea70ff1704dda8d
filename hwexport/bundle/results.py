"""What `verify`, `bench` and `synth` found. The page keeps it, so a new export starts clean."""

import re

from pydantic import BaseModel, ValidationError

from hwexport.targets.spirv.plan import Plan

_STORED = re.compile(rb'<script id="results" type="application/json">(.*?)</script>')


class Verified(BaseModel):
    passed: bool
    engine: str
    samples: int
    mismatches: int
    altered: list[str]
    device: str | None = None
    ii_cycles: int | None = None
    latency_cycles: int | None = None


class KernelTime(BaseModel):
    file: str
    layers: list[str]
    macs: int
    ms: float | None = None


def kernels_of(plan: Plan) -> list[KernelTime]:
    return [KernelTime(file=d.file, layers=list(d.layers), macs=d.macs) for d in plan.dispatches]


class Timed(BaseModel):
    device: str
    batch: int
    latency_ms: float
    kernels: list[KernelTime]


class Hop(BaseModel):
    layer: str
    ns: float


class Synthesised(BaseModel):
    part: str | None
    fits: bool | None
    short: list[str]
    lut: int
    ff: int
    dsp: int
    bram_kbit: int
    capacity: dict[str, int] = {}
    clock_mhz: float | None = None
    fmax_mhz: float | None = None
    critical_path: list[Hop] = []


class Results(BaseModel):
    verify: Verified | None = None
    bench: Timed | None = None
    synth: Synthesised | None = None


def stored_in(page: bytes) -> Results:
    """None of them, if the page was damaged."""
    found = _STORED.search(page)
    try:
        return Results.model_validate_json(found[1] if found else b"")
    except ValidationError:
        return Results()
