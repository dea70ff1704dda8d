"""The SPIR-V target's options."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, PlainSerializer

from hwexport.config.options import ExportOptions, PositiveCount


class SpirvOptions(ExportOptions):
    profile: Literal["auto", "portable", "cpu", "gpu", "mobile"] = "auto"
    batch: PositiveCount = 1
    device: Annotated[str, Field(coerce_numbers_to_str=True)] | None = None
    tuning: Annotated[Path, PlainSerializer(lambda path: path.name)] | None = None
    """A manifest holds no path, so it records only the file's name."""

    @property
    def verify_device(self) -> str | None:
        return self.device
