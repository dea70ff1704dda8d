"""Fits the port kernels to a model's ports, for Python. `host/conversions.inc` does so in C."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from hwexport.ir.factors import ceil_div
from hwexport.ir.graph import Array, Value
from hwexport.ir.model import Model, Port
from hwexport.kernels import ports
from hwexport.kernels.codegen.integers import fits_word
from hwexport.kernels.codegen.memory import BINDING_ALIGNMENT
from hwexport.kernels.plans import PortRegion
from hwexport.kernels.ports import ConversionMethod, PortArguments
from hwexport.targets.spirv.plan import Plan
from hwexport.targets.spirv.renderer import render

_MAX_TABLE = 1 << 18
"""In entries. A larger table would take long to fill."""
_INFINITY_KEY = 0x7F800000

_kernel = cache(lambda is_input: ports.pack_kernel() if is_input else ports.unpack_kernel())

_Tabulated = tuple[ConversionMethod, Array]
"""The table is [level, scale], and may have a last axis for the two words of an element."""
_COPIED: _Tabulated = ConversionMethod.COPY, np.zeros((1, 1), np.int32)


class ArrayForm(NamedTuple):
    """How the user's array lies in memory. A copy is fastest to one that lies alike."""

    dtype: np.dtype[Any]
    order: tuple[int, ...] = ()
    """Its axes, from the slowest to the fastest, unless it is row-major."""

    @staticmethod
    def of(array: Array) -> "ArrayForm":
        if array.flags.c_contiguous:
            return ArrayForm(array.dtype)
        order = sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]))
        return ArrayForm(array.dtype, tuple(order))


@dataclass(frozen=True)
class PortConversion:
    """A kernel between a port's codes and an array in the ONNX shape, with what it binds."""

    code: bytes
    grid: tuple[int, int, int]
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """In elements."""
    array_bytes: int
    codes: range
    """The bytes of the arena to bind."""
    table: Array

    def view(self, memory: Array) -> Array:
        strides = [stride * self.dtype.itemsize for stride in self.strides]
        return np.ndarray(self.shape, self.dtype, memory, strides=strides)


def _scale_count(port: Port) -> int:
    return len(port.scale) if isinstance(port.scale, tuple) else 1


def _is_plain(port: Port) -> bool:
    return port.scale == 1 and not port.zero_point


def _thresholds(port: Port, x: Value, levels: int) -> Array:
    """For each code, the least key of a float that reaches it. `encode` is monotonic."""
    wanted = x.bounds.min + np.arange(levels)[:, None]
    low = np.full((levels, _scale_count(port)), -_INFINITY_KEY - 1, np.int64)
    high = np.full_like(low, _INFINITY_KEY + 1)
    for _ in range(32):
        middle = np.minimum((low + high) >> 1, _INFINITY_KEY)
        floats = (middle ^ (middle >> 63 & 0x7FFFFFFF)).astype(np.int32).view(np.float32)
        reaches = port.encode(floats, x) >= wanted
        high = np.where(reaches, middle, high)
        low = np.where(reaches, low, middle + 1)
    return high


def _input_table(port: Port, x: Value, dtype: np.dtype[Any]) -> _Tabulated | None:
    count = _scale_count(port)
    is_exact = _is_plain(port) and port.rounding == "even"
    if dtype.kind in "iub" and is_exact:
        return _COPIED
    if dtype.itemsize <= 2 and count << 8 * dtype.itemsize <= _MAX_TABLE:
        patterns = np.arange(1 << 8 * dtype.itemsize).astype(f"u{dtype.itemsize}")
        values = patterns != 0 if dtype.kind == "b" else patterns.view(dtype)
        codes = port.encode(values[:, None].repeat(count, 1), x)
        return ConversionMethod.LOOK_UP, np.where(np.isnan(codes), x.bounds.min, codes)
    bits = (x.bounds.max - x.bounds.min).bit_length()
    is_small = bits <= ports.MAX_LEVEL_BITS and count << bits <= _MAX_TABLE
    if dtype == np.float32 and is_small and np.min(port.scale) > 0:
        return ConversionMethod.SEARCH, _thresholds(port, x, 1 << bits)
    return None


def _output_table(port: Port, y: Value, dtype: np.dtype[Any]) -> _Tabulated | None:
    if dtype.kind in "iu" and _is_plain(port):
        limits = np.iinfo(dtype)
        if limits.min <= y.bounds.min and y.bounds.max <= limits.max:
            return _COPIED
    if (y.bounds.max - y.bounds.min + 1) * _scale_count(port) > _MAX_TABLE:
        return None
    codes = np.arange(y.bounds.min, y.bounds.max + 1)[:, None].repeat(_scale_count(port), 1)
    patterns = port.decode(codes)[..., None].view(f"u{min(dtype.itemsize, 4)}")
    return ConversionMethod.LOOK_UP, patterns


def _strides(shape: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    """Those of a dense array whose axes lie in this order."""
    later = (order[order.index(axis) + 1 :] for axis in range(len(shape)))
    return tuple(math.prod(shape[axis] for axis in axes) for axes in later)


def _merged_axes(
    shape: Sequence[int], written: Sequence[int], read: Sequence[int]
) -> list[tuple[int, int]]:
    """The sizes and strides that gather one order of the axes from another, the fastest first."""
    strides = _strides(shape, read)
    found: list[tuple[int, int]] = []
    for axis in (axis for axis in reversed(written) if shape[axis] > 1):
        size = shape[axis]
        stride = strides[axis]
        if found and math.prod(found[-1]) == stride:
            inner, stride = found.pop()
            size *= inner
        found.append((size, stride))
    return found


def _conversion(
    port: Port, x: Value, region: PortRegion, form: ArrayForm, is_input: bool, most_bytes: int
) -> PortConversion | None:
    packing = region.packing
    elements = packing.rows * packing.channels
    shape = elements // x.size, *port.shape
    dtype = form.dtype
    of_codes = 0, *(axis + 1 for axis in port.axes)
    of_array = form.order or range(len(shape))
    written, read = (of_codes, of_array) if is_input else (of_array, of_codes)
    axes = _merged_axes(shape, written, read)
    array_words = ceil_div(elements * dtype.itemsize, 4)
    first_word = region.offset_words % BINDING_ALIGNMENT
    fits = 4 * max(array_words, first_word + packing.words) <= most_bytes
    is_usual = dtype.isnative and dtype.itemsize <= 8 and fits_word(x.bounds.min, x.bounds.max)
    if not (fits and is_usual and len(axes) <= ports.MAX_AXES):
        return None
    with np.errstate(all="ignore"):  # a table covers infinities too
        tabulated = (_input_table if is_input else _output_table)(port, x, dtype)
    if tabulated is None:
        return None
    method, table = tabulated
    arguments = PortArguments(
        method=method,
        words=packing.words if is_input else array_words,
        element_bits=8 * dtype.itemsize,
        element_signed=dtype.kind == "i",
        origin=0,
        code_bits=packing.bits,
        code_signed=packing.signed,
        first_word=first_word,
        rows=packing.rows,
        channels=packing.channels,
        interleaved=packing.interleaved,
        least=x.bounds.min,
        greatest=x.bounds.max,
        levels=table.shape[0],
        tables=table.shape[1],
        table_stride=1,
    )
    sizes, strides = zip(*axes, *[(1, 0)] * (ports.MAX_AXES - len(axes)))
    kernel = ports.with_arguments(_kernel(is_input), [*arguments, *sizes, *strides])
    workgroups = ceil_div(arguments.words, ports.WORKGROUP_SIZE)
    return PortConversion(
        code=render(kernel).code,
        grid=(min(workgroups, ports.GRID_WIDTH), ceil_div(workgroups, ports.GRID_WIDTH), 1),
        dtype=dtype,
        shape=shape,
        strides=_strides(shape, of_array),
        array_bytes=4 * array_words,
        codes=range(
            4 * (region.offset_words - first_word), 4 * (region.offset_words + packing.words)
        ),
        table=table.swapaxes(0, 1).astype(np.int64).astype("<i4").ravel(),
    )


def conversions(
    model: Model, plan: Plan, inputs: Sequence[ArrayForm], largest_binding: int
) -> list[PortConversion | None]:
    """For these inputs, and then for the outputs. None leaves a port to the host."""
    count = len(model.inputs)
    regions = plan.inputs[:count] + plan.outputs[: len(model.outputs)]
    forms = *inputs, *(ArrayForm(np.dtype(port.dtype)) for port in model.outputs)
    found = zip((*model.inputs, *model.outputs), model.port_values, regions, forms)
    return [_conversion(*x, i < count, largest_binding) for i, x in enumerate(found)]
