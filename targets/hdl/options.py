"""The Verilog target's options, and the request to the planner that they amount to."""

from dataclasses import replace
from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from hwexport.config.options import ExportOptions, HardwareOptions, PositiveCount, StrictOptions
from hwexport.errors import InputError
from hwexport.sim.ports import PORT_BITS, Resync
from hwexport.targets.hdl.boards.requests import for_board
from hwexport.targets.hdl.devices.families import FAMILIES
from hwexport.targets.hdl.devices.parts import find_part
from hwexport.targets.hdl.request import Override, Request

_Rate = Annotated[float, Field(ge=1e-6, le=1e12, strict=True)]
_Amount = Annotated[int, Field(ge=0, strict=True)]


class PartOptions(StrictOptions):
    """A config's `[parts.NAME]` table."""

    like: str | None = None
    family: str | None = None
    lut: PositiveCount | None = None
    ff: PositiveCount | None = None
    dsp: _Amount | None = None
    bram: _Amount | None = None
    huge: _Amount | None = None

    @field_validator("family")
    @classmethod
    def _is_known(cls, family: str | None) -> str | None:
        if family is not None and family not in FAMILIES:
            raise ValueError(f"it should be one of {', '.join(FAMILIES)}")
        return family

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        counted = None not in (self.family, self.lut, self.dsp, self.bram)
        if (self.like is None and not counted) or (self.like is not None and self.family):
            raise ValueError("give either like, or family with lut, dsp and bram")
        return self


class VerilogOptions(ExportOptions):
    exclusive = (frozenset({"ii", "fps"}), frozenset({"part", "board"}))

    ii: PositiveCount | None = None
    fps: _Rate | None = None
    part: str | None = None
    parts: dict[str, PartOptions] = Field(default_factory=dict)
    clock: _Rate | None = None
    latency: PositiveCount | None = None
    interface: Literal["axis", "plain"] = "axis"
    port_bits: PositiveCount | None = None
    resync: Resync | None = None
    board: str | None = None
    baud: PositiveCount | None = None
    top: str | None = None

    @field_validator("port_bits")
    @classmethod
    def _is_a_width(cls, bits: int | None) -> int | None:
        if bits is not None and bits not in PORT_BITS:
            raise ValueError(f"it should be a power of two from 8 to {PORT_BITS[-1]}")
        return bits

    def request(self) -> Request:
        if self.ii is not None and self.fps is not None:
            raise InputError("--ii and --fps both set the speed. Give one of them.")
        own = {name: entry.model_dump(exclude_none=True) for name, entry in self.parts.items()}
        part = None if self.part is None else find_part(self.part, own)
        overrides = []
        for pattern, layer in self.layers.items():
            table = layer.model_dump(include=set(HardwareOptions.model_fields), exclude_none=True)
            if table:
                overrides.append(Override(pattern, **table))
        plain = self.interface == "plain"
        if plain and self.resync:
            raise InputError("--interface plain has no frames for --resync to find. Leave one out.")
        request = Request(self.ii, self.fps, part, self.clock, self.latency, overrides, plain)
        request = replace(request, port_bits=self.port_bits, resync=self.resync)
        if self.board is not None:
            return for_board(request, self.board, self.baud)
        if self.baud is not None:
            raise InputError("--baud is the rate of a board's serial link. Give --board too.")
        return request
