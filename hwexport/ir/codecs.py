"""Converts between the user's arrays and a graph's codes, for a model that runs many times.

`Port.encode` and `Port.decode` define the bits. These classes give the same ones faster: they work
in blocks that stay in the cache, and transpose narrow codes, not floats.
"""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from hwexport.ir.graph import Array, Value
from hwexport.ir.model import Model, Port

_BLOCK = 1 << 16
_ROUNDER = 3 << 22
"""Adding this to a float32 rounds it to even, and leaves the integer in the float's low bits."""
_MAX_ZERO_POINT = 1 << 17
"""Up to here, float32's errors stay far below a quarter of a code."""
_TABLE_BITS = 16


class Encoded(NamedTuple):
    codes: Array
    """In the graph's shape and the narrowest integer type. It may be a view, in any order."""
    least: float
    greatest: float
    """Of the values that were given. If one is not finite, the codes mean nothing."""


def extremes(array: Array) -> tuple[float, float]:
    """Both are NaN if any element is."""
    if array.size > _BLOCK // 8 or not array.flags.c_contiguous:
        return array.min().item(), array.max().item()
    return array.item(array.argmin()), array.item(array.argmax())  # these start much sooner


class PortEncoder:
    """It has a scratch buffer, so only one thread may use it at a time."""

    def __init__(self, port: Port, value: Value) -> None:
        self.port = port
        self._value = value
        self._dtype = value.bounds.dtype
        self._onnx_shape = -1, *port.shape
        self._axes = 0, *(axis + 1 for axis in port.axes)
        self._graph_shape = -1, *value.shape
        scale = port.scale
        self._has_blocks = False
        if isinstance(scale, tuple) or not port.divides_in_float32(value.bounds):
            return
        if abs(port.zero_point) > _MAX_ZERO_POINT or not 1e-30 < scale < 1e30:
            return
        self._has_blocks = True
        whole = math.floor(port.zero_point)
        self._scale = np.array(scale, np.float32)  # NumPy takes a 0-D array fastest
        self._fraction = port.zero_point - whole
        self._odd = whole % 2  # in the rounder, it would send ties the other way
        self._rounder = np.array(_ROUNDER + whole - self._odd, np.float32)
        ends = value.bounds.min - 0.25, value.bounds.max + 0.25
        self._limits = [np.float32((end - port.zero_point) * scale) for end in ends]
        self._lowest, self._highest = map(float, self._limits)
        self._scratch = np.empty(_BLOCK, np.float32)

    def _arranged(self, samples: Array) -> Array:
        return samples.reshape(self._onnx_shape).transpose(self._axes).reshape(self._graph_shape)

    def narrowed(self, codes: Array) -> Array:
        """For samples that are codes already, and in range."""
        return self._arranged(codes.astype(self._dtype, copy=False))

    def encode(self, samples: Array) -> Encoded:
        if not self._has_blocks:
            return self._encode_by_port(samples)
        if samples.flags.c_contiguous:
            codes, least, greatest = self._encode_flat(samples.ravel())
            return Encoded(self._arranged(codes), least, greatest)
        # An image that was transposed to channels first is often in the graph's order underneath.
        codes, least, greatest = self._encode_flat(self._arranged(samples).ravel())
        return Encoded(codes.reshape(self._graph_shape), least, greatest)

    def _encode_by_port(self, samples: Array) -> Encoded:
        least, greatest = extremes(samples)
        port = self.port
        bounds = self._value.bounds
        are_codes = samples.dtype.kind != "f" and port.scale == 1 and not port.zero_point
        if are_codes and port.rounding == "even" and bounds.min <= least <= greatest <= bounds.max:
            return Encoded(self.narrowed(samples), least, greatest)
        with np.errstate(all="ignore"):
            codes = port.encode(self._arranged(samples), self._value).astype(self._dtype)
        return Encoded(codes, least, greatest)

    def _encode_flat(self, real: Array) -> tuple[Array, float, float]:
        codes = np.empty(len(real), self._dtype)
        least = math.inf
        greatest = -math.inf
        for start in range(0, len(real), _BLOCK):
            block = real[start : start + _BLOCK]
            scratch = self._scratch[: len(block)]
            low, high = extremes(block)
            if not self._lowest <= low <= high <= self._highest:
                if math.isnan(low):
                    return codes, low, low
                block = block.clip(*self._limits, out=scratch)
            least = min(least, low)
            greatest = max(greatest, high)
            np.divide(block, self._scale, scratch, dtype=np.float32)
            if self._fraction:
                scratch += self._fraction
            np.add(scratch, self._rounder, scratch)
            codes[start : start + _BLOCK] = scratch.view(np.int32)
        if self._odd:
            codes += 1
        return codes, least, greatest


class PortDecoder:
    """Its results are new arrays in C order, as [sample, *ONNX shape]."""

    def __init__(self, port: Port, value: Value) -> None:
        self.port = port
        self._dtype = value.bounds.dtype
        self._index = np.dtype(f"u{self._dtype.itemsize}")
        self._has_table = value.bounds.bits <= _TABLE_BITS and not port.is_per_channel
        self._moved_shape = -1, *(port.shape[axis] for axis in port.axes)
        self._axes = 0, *(port.axes.index(axis) + 1 for axis in range(len(port.axes)))

    @cached_property
    def _table(self) -> Array:
        every = np.arange(1 << 8 * self._index.itemsize, dtype=self._index).view(self._dtype)
        with np.errstate(all="ignore"):  # a code that never occurs may overflow the port's type
            return self.port.decode(every.astype(np.int64))

    @cached_property
    def _scales(self) -> Array:
        scales = np.resize(self.port.scale, math.prod(self.port.shape))
        return np.ascontiguousarray(self._restored(scales))

    def _restored(self, codes: Array) -> Array:
        return codes.reshape(self._moved_shape).transpose(self._axes)

    def widened(self, codes: Array) -> Array:
        return self._restored(codes).astype(np.int64, order="C")

    def decode(self, codes: Array) -> Array:
        port = self.port
        if self._has_table:
            indices = self._restored(codes).astype(self._index, order="C", copy=False)
            return np.asarray(self._table.take(indices))
        if not port.dtype.startswith("float"):
            return np.ascontiguousarray(self._restored(port.decode(codes)))
        real = np.subtract(self._restored(codes), port.zero_point, dtype=np.float64, order="C")
        real *= self._scales if port.is_per_channel else port.scale
        return np.asarray(real.astype(port.dtype, copy=False))


class ModelCodec:
    """`Model.encode` and `Model.decode`, but with narrow codes. It checks nothing."""

    def __init__(self, model: Model) -> None:
        self.encoders = list(map(PortEncoder, model.inputs, model.graph.inputs))
        self.decoders = list(map(PortDecoder, model.outputs, model.graph.outputs))

    def encode(self, samples: Mapping[str, Array]) -> list[Array]:
        return [encoder.encode(samples[encoder.port.name]).codes for encoder in self.encoders]

    def decode(self, outputs: Sequence[Array]) -> dict[str, Array]:
        return {x.port.name: x.decode(codes) for x, codes in zip(self.decoders, outputs)}
