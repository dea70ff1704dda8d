"""A graph with the ports that tie it to the ONNX model's inputs and outputs."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from hwexport.ir.bounds import Bounds
from hwexport.ir.error_report import ErrorReport
from hwexport.ir.graph import Array, Graph, Shape, Value

if TYPE_CHECKING:
    from hwexport.ir.training import Training

Distribution = Literal["uniform", "normal"]


@dataclass(frozen=True)
class Port:
    """An ONNX input or output and its quantization: real = scale * (code - zero_point).

    The graph holds the tensor with its axes in the order `axes`, and possibly reshaped.
    """

    name: str
    dtype: str
    shape: Shape
    axes: tuple[int, ...]
    scale: float | tuple[float, ...] = 1.0
    """One scale for the tensor, or one for each channel on the last axis of the graph's tensor."""
    zero_point: float = 0
    rounding: Literal["even", "sticky"] = "even"
    """`sticky` is rounding to odd, which keeps a later, coarser rounding exact."""
    noise: Distribution | None = None
    """Set for an input that ONNX lacks, which holds the random numbers of a random operator."""

    def as_dict(self) -> dict[str, Any]:
        """The form that files hold. Only a noise port has the key `noise`."""
        return {key: item for key, item in asdict(self).items() if item is not None}

    @property
    def is_per_channel(self) -> bool:
        return isinstance(self.scale, tuple)

    def _scales(self, samples: Array) -> Array | float:
        """The scale of each element of a sample. The channels' scales repeat to fill its shape."""
        if isinstance(self.scale, tuple):
            return np.resize(self.scale, samples.shape[1:])
        return self.scale

    def real(self, codes: Array) -> Array:
        """Dequantize to double precision."""
        return np.asarray((codes - float(self.zero_point)) * self._scales(codes))

    def arrange(self, samples: Array, value: Value) -> Array:
        """Transpose and reshape samples from the ONNX shape to that of the graph's `value`."""
        moved = samples.reshape(-1, *self.shape).transpose(0, *(axis + 1 for axis in self.axes))
        return moved.reshape(-1, *value.shape)

    def restore(self, samples: Array) -> Array:
        """The inverse of `arrange`."""
        moved = samples.reshape(-1, *(self.shape[axis] for axis in self.axes))
        return moved.transpose(0, *(self.axes.index(i) + 1 for i in range(len(self.axes))))

    def divides_in_float32(self, bounds: Bounds) -> bool:
        """Whether `encode` divides by the scale in float32, as ONNX's QuantizeLinear does."""
        return (
            self.dtype in ("float16", "float32") and bounds.bits <= 16 and self.rounding == "even"
        )

    def encode(self, real: Array, value: Value) -> Array:
        """Quantize, saturating to the range of `value`. The codes are returned as floats."""
        dtype = np.float32 if self.divides_in_float32(value.bounds) else np.float64
        codes = np.divide(real, self._scales(real), dtype=dtype)
        whole = math.floor(self.zero_point)
        if self.rounding == "sticky":
            half = (codes + self.zero_point) / 2
            codes = np.floor(half) + np.ceil(half)
        else:
            if whole != self.zero_point:
                codes += self.zero_point - whole
            np.rint(codes, out=codes)
            if whole:
                codes += whole
        np.maximum(codes, value.bounds.min, out=codes)
        return np.asarray(np.minimum(codes, value.bounds.max, out=codes))

    def decode(self, codes: Array) -> Array:
        """Dequantize to the port's ONNX type. An integer type saturates."""
        if self.dtype.startswith("float"):
            return self.real(codes).astype(self.dtype)
        whole = codes.astype(np.int64)
        if self.scale != 1 or self.zero_point:
            whole = np.rint((whole - self.zero_point) * self._scales(codes)).astype(np.int64)
        if self.dtype not in ("bool", "int64"):
            limits = np.iinfo(self.dtype)
            whole = np.clip(whole, limits.min, min(limits.max, np.iinfo(np.int64).max))
        return whole.astype(self.dtype)


@dataclass(frozen=True)
class State:
    """A tensor that lasts from one sample to the next. All its elements start at `initial`."""

    name: str
    initial: int = 0


@dataclass(frozen=True)
class StatePorts:
    """In a float model, an input and an output that will become a state."""

    input: str
    output: str
    initial: float = 0
    is_port: bool = False
    """The output stays a port as well, since the model has no other."""
    shift: int | None = None
    """For a delay line, which needs no output: the start of the next state in the concatenation
    that reads this one."""


@dataclass(frozen=True, eq=False)
class Model:
    graph: Graph
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    warnings: tuple[str, ...] = ()
    """Warnings from quantization, which every export of this model repeats."""
    error_report: ErrorReport = field(default_factory=ErrorReport)
    states: tuple[State, ...] = ()
    """Each state has a graph input and a graph output, which follow those of the ports."""
    padded_axes: Mapping[str, int] = field(default_factory=dict)
    """In an imported model, the outputs whose length depends on the data, with that ONNX axis."""
    state_ports: tuple[StatePorts, ...] = ()
    training: Training | None = None

    def input(self, name: str) -> tuple[Port, Value]:
        return next(x for x in zip(self.inputs, self.graph.inputs) if x[0].name == name)

    def output(self, name: str) -> tuple[Port, Value]:
        return next(y for y in zip(self.outputs, self.graph.outputs) if y[0].name == name)

    @property
    def delay_lines(self) -> dict[Value, StatePorts]:
        """By their input tensors."""
        return {self.input(x.input)[1]: x for x in self.state_ports if x.shift is not None}

    @property
    def port_values(self) -> tuple[Value, ...]:
        """The tensors of the input ports, and then those of the output ports."""
        return *self.graph.inputs[: len(self.inputs)], *self.graph.outputs[: len(self.outputs)]

    @property
    def format_version(self) -> int:
        """The version of this model's `.hwx` file and manifest: the least that can hold it."""
        if self.training:
            return 4
        per_channel = any(port.is_per_channel for port in (*self.inputs, *self.outputs))
        return 3 if per_channel or self.graph.has_parameters or self.states else 2

    def arrange(self, samples: Mapping[str, Array]) -> list[Array]:
        """The graph's inputs, from arrays keyed by ONNX name."""
        return [p.arrange(samples[p.name], v) for p, v in zip(self.inputs, self.graph.inputs)]

    def encode(self, samples: Mapping[str, Array]) -> list[Array]:
        return self.encode_arranged(self.arrange(samples))

    def encode_arranged(self, samples: Sequence[Array]) -> list[Array]:
        ports = zip(self.inputs, samples, self.graph.inputs)
        return [port.encode(real, value).astype(np.int64) for port, real, value in ports]

    def restore(self, outputs: Sequence[Array]) -> dict[str, Array]:
        """The graph's outputs, keyed by ONNX name and in the ONNX shapes."""
        return {port.name: port.restore(array) for port, array in zip(self.outputs, outputs)}

    def decode(self, outputs: Sequence[Array]) -> dict[str, Array]:
        return self.restore([port.decode(codes) for port, codes in zip(self.outputs, outputs)])
