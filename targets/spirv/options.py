"""The SPIR-V target's options."""

from typing import Annotated, Literal

from pydantic import Field

from hwexport.config.options import ExportOptions, PositiveCount


class SpirvOptions(ExportOptions):
    profile: Literal["auto", "portable", "cpu", "gpu", "mobile"] = "auto"
    batch: PositiveCount = 1
    device: Annotated[str, Field(coerce_numbers_to_str=True)] | None = None

    @property
    def verify_device(self) -> str | None:
        return self.device
