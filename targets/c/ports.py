"""Writes the C that converts a port between the user's values and the codes in the arena.

`Port.encode` and `Port.decode` define the bits, and `include/floats.h` has their arithmetic.
"""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from hwexport.ir.graph import Value
from hwexport.ir.model import Port

_MOST_QUICK_ZERO_POINT = 1 << 17
_INTEGER_TYPES = {f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}
_NUMBERS = "zero", "whole", "fraction", "is_per_channel", "scale"
"""`whole` and `fraction` are the parts of the zero point. The other channels' scales follow."""


def _indented(lines: list[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def double_literal(x: float) -> str:
    """Decimal, for C++ before 17. The suffix keeps -fsingle-precision-constant from rounding it."""
    return f"(double){x:#.17g}L"


class ConstantStore(Protocol):
    def constant(self, key: Hashable, data: bytes) -> int: ...


def value_dtype(port: Port) -> str:
    """The type in which C has the user's values."""
    if port.dtype in _INTEGER_TYPES:
        return "int64" if port.dtype == "uint64" else port.dtype
    return {"bool": "uint8", "float64": "float64"}.get(port.dtype, "float32")


def value_type(port: Port) -> str:
    dtype = value_dtype(port)
    return {"float32": "float", "float64": "double"}.get(dtype, f"{dtype}_t")


@dataclass(frozen=True)
class PortCode:
    port: Port
    value: Value
    identifier: str
    offset: int
    """Of its codes in the arena, in bytes."""
    numbers: int | None
    """Where the weights have `_NUMBERS` as doubles, unless they are in the code."""

    @staticmethod
    def numbers_of(
        port: Port, x: Value, reloadable: bool, store: ConstantStore, key: Hashable
    ) -> int | None:
        """Other weights may come with a scale for each channel, so there is room for them."""
        if not (reloadable or port.is_per_channel):
            return None
        whole = math.floor(port.zero_point)
        numbers = port.zero_point, whole, port.zero_point - whole, port.is_per_channel
        scales = np.resize(port.scale, x.channels)
        return store.constant(key, np.hstack([*numbers, scales]).astype("<f8").tobytes())

    @property
    def code_type(self) -> str:
        return f"{self.value.bounds.dtype.name}_t"

    @property
    def value_type(self) -> str:
        return value_type(self.port)

    def _number(self, name: str) -> str:
        if self.numbers is not None:
            return f"hw_load_double(weights + {self.numbers + 8 * _NUMBERS.index(name)})"
        port = self.port
        whole = math.floor(port.zero_point)
        numbers = {"zero": port.zero_point, "whole": whole, "fraction": port.zero_point - whole}
        return double_literal(float(numbers.get(name, np.ravel(port.scale)[0])))

    def _with_scale(self, body: Callable[[str], list[str]]) -> list[str]:
        """One scale for the whole tensor has a loop of its own, which compilers can vectorize."""
        plain = self._loops(body(self._number("scale")))
        channels = self.value.channels
        if self.numbers is None or channels == 1:
            return plain
        start = self.numbers + 8 * _NUMBERS.index("scale")
        each = self._loops(body(f"hw_load_double(weights + {start} + n % {channels} * 8)"))
        condition = f"if ({self._number('is_per_channel')} > 0) {{"
        return [condition, *_indented(each), "} else {", *_indented(plain), "}"]

    def _loops(self, body: list[str]) -> list[str]:
        """Over all elements: `n` counts them in the graph's order, and `at` in ONNX's."""
        shape = self.port.shape
        runs: list[tuple[int, int]] = []
        for axis in (axis for axis in self.port.axes if shape[axis] > 1):
            stride = math.prod(shape[axis + 1 :])
            is_adjacent = runs and runs[-1][1] == stride * shape[axis]
            runs.append((shape[axis] * (runs.pop()[0] if is_adjacent else 1), stride))
        lengths = [length for length, _ in runs]
        n = " + ".join(f"i{k} * {math.prod(lengths[k + 1 :])}" for k in range(len(runs)))
        at = " + ".join(f"i{k} * {stride}" for k, (_, stride) in enumerate(runs))
        lines = [f"const size_t n = {n or 0};", f"const size_t at = {at or 0};", *body]
        for k, length in reversed(list(enumerate(lengths))):
            header = f"for (size_t i{k} = 0; i{k} < {length}; i{k}++) {{"
            lines = [header, *_indented(lines), "}"]
        return lines

    def _code(self, scale: str) -> str:
        port = self.port
        bounds = self.value.bounds
        limits = f"INT64_C({bounds.min}), INT64_C({bounds.max})"
        zero, whole, fraction = map(self._number, ("zero", "whole", "fraction"))
        if port.rounding == "sticky":
            return f"hw_encode_sticky((double)values[at] / {scale} + {zero}, {limits})"
        if port.divides_in_float32(bounds):
            quotient = f"values[at] / (float){scale}"
            if self.numbers is not None or abs(port.zero_point) > _MOST_QUICK_ZERO_POINT:
                return f"hw_encode_float({quotient}, (float){fraction}, (float){whole}, {limits})"
            numbers = f"{math.floor(port.zero_point)}, {bounds.min}, {bounds.max}"
            return f"hw_encode_quickly({quotient}, (float){fraction}, {numbers})"
        general = f"hw_encode_double((double)values[at] / {scale}, {fraction}, {whole}, {limits})"
        if port.dtype.endswith("int64"):  # a double cannot hold them all
            return f"hw_is_identity({scale}, {zero}) ? hw_clamp(values[at], {limits}) : {general}"
        return general

    def _value(self, scale: str) -> str:
        zero = self._number("zero")
        if self.value_type in ("float", "double"):
            return f"((double)code - {zero}) * {scale}"
        value = f"hw_decode_integer((int64_t)code, {scale}, {zero})"
        if self.port.dtype in ("bool", "int64"):
            return value + " != 0" * (self.port.dtype == "bool")
        limits = np.iinfo(self.port.dtype)
        most = min(limits.max, np.iinfo(np.int64).max)
        return f"hw_clamp({value}, INT64_C({limits.min}), INT64_C({most}))"

    @property
    def encoder(self) -> list[str]:
        return self._with_scale(
            lambda scale: [
                f"const {self.code_type} code = ({self.code_type})({self._code(scale)});",
                "HW_COPY(codes + n * sizeof code, &code, sizeof code);",
            ]
        )

    @property
    def decoder(self) -> list[str]:
        return self._with_scale(
            lambda scale: [
                f"{self.code_type} code;",
                "HW_COPY(&code, codes + n * sizeof code, sizeof code);",
                f"values[at] = ({self.value_type})({self._value(scale)});",
            ]
        )
