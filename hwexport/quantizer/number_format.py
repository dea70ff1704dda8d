"""Affine integer formats: a scale, a zero point and a range of codes."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import SupportsInt

import numpy as np
from numpy.typing import ArrayLike

from hwexport.errors import InputError
from hwexport.ir.arrays import compact
from hwexport.ir.bounds import width
from hwexport.ir.graph import Array


def as_floats(data: ArrayLike) -> Array:
    """A float64 array, without the axes along which it is constant."""
    return compact(np.asarray(data, np.float64))


def select_channels(per_channel: Array, picks: slice | Array) -> Array:
    """Index a per-channel array. A scalar stands for all channels, and stays as it is."""
    return as_floats(per_channel[picks]) if per_channel.ndim else per_channel


@dataclass(frozen=True, eq=False)
class Format:
    """real value = scale * (code - zero), for integer codes from `lo` to `hi`.

    `scale` and `zero` are scalars, or have one entry for each channel.
    """

    scale: Array
    zero: Array
    lo: int
    hi: int

    @staticmethod
    def of(scale: ArrayLike, zero: ArrayLike, lo: SupportsInt, hi: SupportsInt) -> Format:
        return Format(as_floats(scale), as_floats(zero), int(lo), int(hi))

    @property
    def bits(self) -> int:
        return width(self.lo, self.hi)

    def __str__(self) -> str:
        """The notation of `--input-format`, followed by the zero point if there is one."""
        name = f"{'int' if self.lo < 0 else 'uint'}{self.bits}"
        mantissa, exponent = np.frexp(self.scale.max())
        if mantissa == 0.5 and exponent < 1 and not (self.scale.ndim or self.zero.any()):
            return f"{'Q' if self.lo < 0 else 'UQ'}{self.bits + exponent - 1}.{1 - exponent}"
        if self.scale.ndim:
            name += f"*({self.scale.min():.3g}..{self.scale.max():.3g})"
        elif self.scale != 1:
            name += f"*{self.scale:.4g}"
        if self.zero.ndim:
            return f"{name} zero ({self.zero.min():g}..{self.zero.max():g})"
        return f"{name} zero {self.zero:g}" if self.zero else name

    def refined(self, bits: int) -> Format:
        """The same range with `bits` more bits of resolution."""
        factor = 1 << bits
        return Format.of(
            self.scale / factor, self.zero * factor, self.lo * factor, (self.hi + 1) * factor - 1
        )

    def channels(self, picks: slice) -> Format:
        return Format.of(
            select_channels(self.scale, picks), select_channels(self.zero, picks), self.lo, self.hi
        )

    def real(self, codes: ArrayLike) -> Array:
        """Dequantize."""
        return np.asarray(self.scale * (np.asarray(codes) - self.zero))

    def codes(self, real: Array) -> Array:
        """Quantize: round half up and saturate. The codes are returned as floats."""
        return np.asarray(np.clip(np.floor(real / self.scale + self.zero + 0.5), self.lo, self.hi))


def parse_format(text: str) -> Format:
    """Parse `uintN` or `intN` with optional `*SCALE`, `Qm.n` (m counts the sign), or `bipolar`."""
    if text == "bipolar":
        return Format.of(2, 0.5, 0, 1)
    try:
        if found := re.fullmatch(r"(u?)int(\d+)(?:\*([^/]+)(?:/(.+))?)?", text):
            bits = int(found[2])
            scale = float(found[3] or 1) / float(found[4] or 1)
        elif found := re.fullmatch(r"(U?)Q(-?\d+)\.(\d+)", text):
            bits = int(found[2]) + int(found[3])
            scale = 2.0 ** -int(found[3])
    except (ValueError, ZeroDivisionError):
        found = None
    if not found or not 1 <= bits <= 32 or not 1e-30 < scale < 1e30:
        raise InputError(
            f"{text!r} is not a number format. Give uintN or intN (as in uint8 or uint8*0.00392), "
            "Qm.n (as in Q4.4), or bipolar, with 1 to 32 bits and a positive scale."
        )
    lo = 0 if found[1] else -(1 << bits - 1)
    return Format.of(scale, 0, lo, lo + (1 << bits) - 1)


def type_format(dtype: str) -> Format | None:
    """The format that an integer or boolean input has by its type, limited to 32 bits."""
    if dtype.startswith("float"):
        return None
    if dtype == "bool":
        return Format.of(1, 0, 0, 1)
    limits = np.iinfo(dtype.replace("64", "32"))
    return Format.of(1, 0, limits.min, limits.max)


def is_whole(numbers: ArrayLike) -> Array:
    """True where a number is an integer, apart from float64 rounding errors."""
    x = np.asarray(numbers)
    return np.asarray(np.abs(x - np.rint(x)) <= 1e-9 + 1e-14 * np.abs(x))
