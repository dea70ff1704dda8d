"""Noise ports, which hold the random numbers of a model's random operators, and values for them.

Uniform noise is `(code + 0.5) / 2^bits`, so it is never 0 or 1. Normal noise is Q4.12.
"""

from collections.abc import Sequence

import numpy as np

from hwexport.ir.graph import Array, Shape
from hwexport.ir.model import Distribution, Port

NOISE_BITS = 16
_NORMAL_LIMIT = 8


def noise_port(name: str, shape: Shape, kind: Distribution, bits: int = NOISE_BITS) -> Port:
    """Unlike other ports, it has its format in the float model already."""
    axes = tuple(range(len(shape)))
    if kind == "uniform":
        return Port(name, "float32", shape, axes, 2.0**-bits, -0.5, noise=kind)
    return Port(name, "float32", shape, axes, 2 * _NORMAL_LIMIT * 2.0**-bits, noise=kind)


def _step(port: Port) -> float:
    assert not isinstance(port.scale, tuple)
    return port.scale


def noise_range(port: Port) -> tuple[int, int]:
    """The least and the greatest code."""
    if port.noise == "uniform":
        return 0, round(1 / _step(port)) - 1
    top = round(_NORMAL_LIMIT / _step(port))
    return -top, top - 1


def noise_codes(port: Port, real: Array) -> Array:
    codes = np.rint(np.asarray(real, np.float64) / _step(port) + port.zero_point)
    return np.clip(codes, *noise_range(port)).astype(np.int64)


class NoiseSource:
    """An endless series of samples for one noise port. How it is cut into draws does not matter."""

    def __init__(self, port: Port, seed: int) -> None:
        self._port = port
        generator = np.random.default_rng([seed, *port.name.encode()])
        self._draw = generator.random if port.noise == "uniform" else generator.standard_normal

    def draw(self, count: int) -> Array:
        """The codes of the next samples."""
        return noise_codes(self._port, self._draw((count, *self._port.shape)))


def drawn_codes(ports: Sequence[Port], count: int, seed: int = 0) -> dict[str, Array]:
    """`count` samples of codes for each noise port. A larger count only adds samples."""
    return {port.name: NoiseSource(port, seed).draw(count) for port in ports if port.noise}


def drawn_noise(ports: Sequence[Port], count: int, seed: int = 0) -> dict[str, Array]:
    """The real values of `drawn_codes`."""
    codes = drawn_codes(ports, count, seed)
    return {port.name: port.real(codes[port.name]) for port in ports if port.noise}
