"""DFT and STFT, as dense layers with the transform's coefficients for weights.

A long transform is split in two by one step of the Cooley-Tukey algorithm. For a length of n, that
takes about 3 * n^1.5 weights and as many MACs, where one matrix would take n^2.
"""

from dataclasses import dataclass

import numpy as np

from hwexport.frontend.call import Call, lowers
from hwexport.frontend.tensor import Tensor, Unsupported, floats
from hwexport.frontend.volumes import zero_padded
from hwexport.ir.factors import ceil_div, divisors
from hwexport.ir.graph import Array, checked_shape
from hwexport.ir.ops.floating import FourierConv

_MAX_WEIGHTS = 1 << 25
_SMALL = 1 << 13
"""A matrix of up to this many weights is not worth a second layer."""


def _real_form(coefficients: Array, taken: int, given: int) -> Array:
    """Complex [..., output, input] as real [..., output, part, input, part].

    A number has a real part, and maybe an imaginary one. The inputs have `taken` parts, and the
    outputs `given`.
    """
    factors = np.array([[1, 1j], [-1j, 1]])[:given, None, :taken]
    return np.ascontiguousarray((coefficients[..., None, :, None] * factors).real)


def _layer(x: Tensor, weights: Array) -> Tensor:
    """Multiply [..., group, input, part] by `weights` [group, output, part, input, part]."""
    groups, outputs, given, inputs, taken = weights.shape
    op = FourierConv(weights.reshape(-1, 1, inputs * taken), groups=groups)
    return x.merged(x.rank - 3, x.rank).apply(op).reshape((*x.shape[:-2], outputs, given))


@dataclass(frozen=True)
class _Transform:
    """y[k] = the sum over n of gains[n] * x[n] * exp(sign * 2 pi i * k * n / length)."""

    length: int
    bins: int
    """How many results are wanted, from k = 0 on."""
    sign: int = -1
    parts: int = 2
    """1 if only the real part of the result is wanted."""

    def _roots(self, exponents: Array) -> Array:
        roots = np.exp(self.sign * 2j * np.pi * np.arange(self.length) / self.length)
        is_axial = np.arange(self.length) * 4 % self.length == 0  # their zeros must be exact
        return np.asarray(np.where(is_axial, np.rint(roots), roots)[exponents % self.length])

    def _weight_count(self, samples: int, parts: int, columns: int) -> int:
        """For `samples` inputs of `parts` numbers each, which are laid out in `columns` columns."""
        if columns == 1:
            return samples * parts * self.bins * self.parts
        rows = self.length // columns
        groups = rows // 2 + 1 if parts == 1 else rows
        outputs = ceil_div(self.bins, rows) * (2 if parts == 1 else 1)
        return groups * 2 * columns * (ceil_div(samples, columns) * parts + outputs * self.parts)

    def _columns(self, samples: int, parts: int) -> int:
        """The factor of the length at which to split, or 1 for a single matrix."""
        counts = {n: self._weight_count(samples, parts, n) for n in divisors(self.length)}
        best = min(counts, key=counts.__getitem__)
        if counts[best] > _MAX_WEIGHTS:
            raise Unsupported(
                f"a transform of length {self.length} needs {counts[best]:,} weights, past the "
                "limit of 2^25; use a shorter one, or a length with small factors"
            )
        return 1 if counts[1] <= min(max(_SMALL, 2 * counts[best]), _MAX_WEIGHTS) else best

    def __call__(self, x: Tensor, gains: Array) -> Tensor:
        """Transform [..., sample, part]. Samples that have no gain count as zero."""
        *batch, _, parts = x.shape
        samples = len(gains)
        checked_shape((*batch, self.bins, self.parts))
        columns = self._columns(samples, parts)
        if columns > 1:
            return self._in_two_steps(x, gains, columns)
        matrix = self._roots(np.outer(np.arange(self.bins), np.arange(samples))) * gains
        x = x.take(x.rank - 2, np.arange(samples)).reshape((*batch, 1, samples, parts))
        y = _layer(x, _real_form(matrix[None], parts, self.parts))
        return y.reshape((*batch, self.bins, self.parts))

    def _in_two_steps(self, x: Tensor, gains: Array, columns: int) -> Tensor:
        """Transform each column of the samples, and then combine the columns for each bin."""
        *batch, _, parts = x.shape
        samples = len(gains)
        rows = self.length // columns
        places = np.arange(ceil_div(samples, columns) * columns).reshape(-1, columns).T
        sources = np.minimum(places, samples - 1)
        x = x.take(x.rank - 2, sources.ravel()).reshape((*batch, *places.shape, parts))
        # A real column's spectrum is symmetric, so its upper half is the conjugate of the lower.
        groups = rows // 2 + 1 if parts == 1 else rows
        roots = self._roots(np.outer(np.arange(groups), places[0]))
        coefficients = roots * (gains[sources] * (places < samples))[:, None]
        x = _layer(x, _real_form(coefficients, parts, 2))

        bins = np.arange(self.bins)
        is_mirrored = bins % rows >= groups
        group = np.where(is_mirrored, -bins % rows, bins % rows)
        slot = bins // rows * 2 + is_mirrored if parts == 1 else bins // rows
        weights = np.zeros((groups, slot.max() + 1, self.parts, columns, 2))
        signs = np.stack([np.ones(self.bins), np.where(is_mirrored, -1, 1)], 1)[:, None, None]
        roots = self._roots(np.outer(bins, np.arange(columns)))
        weights[group, slot] = _real_form(roots, 2, self.parts) * signs
        y = _layer(x.move_axis(-3, -2), weights)
        return y.merged(y.rank - 3, y.rank - 1).take(y.rank - 3, group * y.shape[-2] + slot)


def _parts(x: Tensor) -> int:
    if x.rank < 2 or x.shape[-1] > 2:
        raise Unsupported(
            f"its signal has the shape {list(x.shape)}, and needs a last axis of 1 for real "
            "numbers or 2 for complex ones"
        )
    return x.shape[-1]


def _positive(number: Array | int, role: str) -> int:
    count = int(np.asarray(number).item())
    if not 1 <= count <= _MAX_WEIGHTS:
        raise Unsupported(f"its `{role}` is {count}, and must be from 1 to 2^25")
    return count


def _bins(length: int, onesided: bool, parts: int) -> int:
    if onesided and parts == 2:
        raise Unsupported("a complex signal has no one-sided spectrum; set onesided=0")
    return length // 2 + 1 if onesided else length


@lowers("DFT")
def dft(call: Call) -> Tensor:
    """With a constant length and axis. See [Signals and volumes](signals.md#fourier-transforms)."""
    x = call[0]
    parts = _parts(x)
    inverse = call.attribute("inverse", 0)
    onesided = call.attribute("onesided", 0)
    axis = x.axis(np.asarray(call.setting("axis", 2, 20, 1 if call.version < 20 else -2)).item())
    if axis == x.rank - 1:
        raise Unsupported("its axis is the last one, which holds the parts of a complex number")
    given = x.shape[axis]
    to_real = inverse and onesided
    usual = 2 * (given - 1) if to_real else given
    length = _positive(call.constant(1, "dft_length", usual), "dft_length")
    samples = min(given, length // 2 + 1 if to_real else length)
    gains = np.full(samples, 1 / length if inverse else 1.0)
    if to_real:
        if parts == 1:
            raise Unsupported("a one-sided inverse needs a complex input")
        transform = _Transform(length, length, sign=1, parts=1)
        gains = gains * np.where(np.arange(samples) * 2 % length, 2, 1)  # for the mirrored bins
    else:
        transform = _Transform(length, _bins(length, onesided, parts), 1 if inverse else -1)
    return transform(x.move_axis(axis, -2), gains).move_axis(-2, axis)


def _frames(x: Tensor, length: int, step: int) -> Tensor:
    """Cut [batch, sample, part] into [batch, frame, sample, part].

    Whole steps are moved at a time, which keeps the tables of indices short. A frame can therefore
    have more samples than `length`.
    """
    batch, samples, parts = x.shape
    count = (samples - length) // step + 1
    step = step if count > 1 else length
    steps = ceil_div(length, step)
    shape = checked_shape((batch, count, steps * step, parts))
    wanted = (count + steps - 1) * step
    x = zero_padded(x.take(1, np.arange(min(wanted, samples))), 1, 0, max(wanted - samples, 0))
    sources = np.add.outer(np.arange(count), np.arange(steps))
    x = x.reshape((batch, wanted // step, step * parts)).take(1, sources.ravel())
    return x.reshape(shape)


@lowers("STFT")
def stft(call: Call) -> Tensor:
    """With a constant step and length. See [Signals and volumes](signals.md#fourier-transforms)."""
    x = call[0]
    if x.rank == 2:  # PyTorch leaves out the last axis of a real signal, and onnxruntime allows it
        x = x.reshape((*x.shape, 1))
    if x.rank != 3:
        raise Unsupported(f"its signal has {x.rank} axes, and must be [batch, sample, 1 or 2]")
    window = call.optional(2)
    step = _positive(call.constant(1, "frame_step"), "frame_step")
    usual = x.shape[1] if window is None else window.shape[0]
    length = _positive(call.constant(3, "frame_length", usual), "frame_length")
    if length > x.shape[1]:
        raise Unsupported(f"its frames of {length} are longer than its signal of {x.shape[1]}")
    if window is not None and window.shape != (length,):
        raise Unsupported(f"its window of shape {list(window.shape)} is not one frame of {length}")
    transform = _Transform(length, _bins(length, call.attribute("onesided", 1), _parts(x)))
    frames = _frames(x, length, step)
    if window is None:
        return transform(frames, np.ones(length))
    if not window.is_constant:
        tapered = frames.take(2, np.arange(length)) * window.reshape((length, 1))
        return transform(tapered, np.ones(length))
    if not np.isfinite(floats(window.array)).all():
        raise Unsupported("its window holds infinity")
    return transform(frames, floats(window.array))
