"""The C target's options."""

from typing import Annotated, Literal

from pydantic import AfterValidator

from hwexport.config.options import ExportOptions
from hwexport.ir.names import identifier

TAKEN_NAMES = "hw", "hwexport", "in", "out", "cnd", "mtx", "res", "sem"
"""The export's own helpers and parameters have such prefixes, or the C library has `NAME_init`."""


def _check_name(name: str) -> str:
    if name != identifier(name) or name[0].isdigit():
        raise ValueError(
            "it takes up to 40 letters, digits and single underscores, from a letter on"
        )
    if name in TAKEN_NAMES:
        raise ValueError(f"other C names begin with {name}_")
    return name


class COptions(ExportOptions):
    cpu: Literal["native", "portable", "avx2", "avx512", "neon", "cortex-m4"] = "native"
    name: Annotated[str, AfterValidator(_check_name)] | None = None
    """The prefix of the files and the functions."""
