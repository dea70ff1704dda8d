"""The samples that calibrate a model: the user's, or else seeded noise."""

from collections.abc import Mapping, Sequence

import numpy as np

from hwexport.ir.graph import Array
from hwexport.ir.model import Model
from hwexport.quantizer.ports import type_format
from hwexport.quantizer.settings import Settings

FEW = 16
"""With fewer samples than this, none is held out."""
_MAX_HELD_OUT = 256
_WILD = 20
_NOISE_ELEMENTS = 1 << 21


def noise(
    model: Model, settings: Settings, ranges: Mapping[str, tuple[float, float]]
) -> list[Array]:
    """Uniform over the given range, else over a fixed format or a narrow type, else -1 to 1."""
    largest = max(x.size for x in model.graph.values)
    generator, count = np.random.default_rng(0), min(max(_NOISE_ELEMENTS // largest, 8), 256)
    samples = []
    for port, x in zip(model.inputs, model.graph.inputs):
        given = settings.input_formats.get(port.name)
        fixed = given or type_format(port.dtype)
        span = (
            fixed.real([fixed.lo, fixed.hi]) if fixed and (given or fixed.bits <= 16) else (-1, 1)
        )
        lo, hi = ranges.get(port.name, span)
        if fixed:
            first, last = fixed.codes(np.array([lo, hi])).astype(np.int64)
            samples.append(fixed.real(generator.integers(first, last + 1, (count, *x.shape))))
        else:
            samples.append(generator.uniform(lo, hi, (count, *x.shape)))
    return samples


def ordinary(samples: Sequence[Array]) -> Array:
    """The indices of all samples but those few that dwarf the rest, as a glitch does."""
    keep = np.ones(len(samples[0]), bool)
    for array in samples if len(keep) >= FEW else ():
        flat = array.reshape(len(array), -1)
        peaks = np.maximum(flat.max(1).astype(float), -flat.min(1).astype(float))
        usual = np.quantile(peaks, 0.95, method="lower")
        keep &= (peaks <= _WILD * usual) | (usual == 0)
    return np.flatnonzero(keep)


def split(indices: Array) -> tuple[Array, Array]:
    """Samples to calibrate on and samples to judge by, both in a random order."""
    shuffled = np.random.default_rng(0).permutation(indices)
    held = min(len(indices) // 8, _MAX_HELD_OUT) if len(indices) >= FEW else 0
    return shuffled[held:], shuffled[:held]


def pick(samples: Sequence[Array], indices: Array) -> list[Array]:
    return [array[indices] for array in samples]
