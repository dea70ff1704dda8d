"""The WebGPU target's options."""

from typing import Annotated, Literal

from pydantic import Field

from hwexport.config.options import ExportOptions, PositiveCount


class WebGpuOptions(ExportOptions):
    profile: Literal["auto", "portable", "gpu", "mobile"] = "auto"
    """The page runs on other machines than this one, so `auto` is always `mobile`."""
    batch: PositiveCount = 1
    device: Annotated[str, Field(coerce_numbers_to_str=True)] | None = None
    """Only for `--verify`."""

    @property
    def verify_device(self) -> str | None:
        return self.device
