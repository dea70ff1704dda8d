"""Chooses among a device's memory types. `host/buffers.inc` makes the same choices in C."""

from collections.abc import Sequence
from typing import Literal

_DEVICE_LOCAL = 0x1
_MAPPABLE = 0x2 | 0x4  # host-visible and host-coherent
_HOST_CACHED = 0x8
_ORDINARY = _DEVICE_LOCAL | _MAPPABLE | _HOST_CACHED
"""A type with any other flag is for a special purpose, or needs a feature."""

Use = Literal["device", "upload", "shared"]
"""The host never touches the buffer, only writes it, or also reads it."""


def ranked_types(types: Sequence[int], use: Use) -> list[int]:
    """The indices of the types that can serve, the best first. `types` has the flags of each.

    The host reads uncached memory many times more slowly. Among equals, the driver's order holds.
    """
    required = 0 if use == "device" else _MAPPABLE
    preferred = _DEVICE_LOCAL | (_HOST_CACHED if use == "shared" else 0)
    usable = [i for i, x in enumerate(types) if x & required == required and not x & ~_ORDINARY]
    return sorted(usable, key=lambda i: -(types[i] & preferred))


def is_unified(types: Sequence[int]) -> bool:
    """Whether the best memory for the host is the device's own, so that no copy is needed."""
    return any(types[i] & _DEVICE_LOCAL for i in ranked_types(types, "shared")[:1])
