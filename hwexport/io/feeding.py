"""Turns the user's data into a graph's inputs, with every check, for one call or for many."""

import logging
import sys
from typing import Any

from hwexport.io.samples import UserSamples, check_values, shaped_samples
from hwexport.ir.codecs import PortEncoder, extremes
from hwexport.ir.graph import Array
from hwexport.ir.model import Model, Port
from hwexport.ir.noise import NoiseSource

_log = logging.getLogger("hwexport")
_FINITE = -sys.float_info.max, sys.float_info.max


class Feeder:
    """Noise that the data lacks is drawn from `seed`, and goes on from one call to the next."""

    def __init__(self, model: Model, seed: int = 0) -> None:
        self._ports = model.inputs
        self._seed = seed
        self._encoders = list(map(PortEncoder, model.inputs, model.graph.inputs))
        self._codes = {
            port.name: (x.bounds.min, x.bounds.max)
            for port, x in zip(model.inputs, model.graph.inputs)
        }
        self._integers = {
            port.name: self._codes[port.name]
            for port in model.inputs
            if not port.dtype.startswith("float") and port.scale == 1 and not port.zero_point
        }
        self._unwarned = dict(model.error_report.input_ranges)
        self.restart_noise()

    def restart_noise(self) -> None:
        self._noise = {x.name: NoiseSource(x, self._seed) for x in self._ports if x.noise}

    def read(self, data: Any) -> UserSamples:
        """Only the shapes are checked so far."""
        return shaped_samples(data, self._ports)

    def check(self, samples: UserSamples) -> None:
        """Check real values that an engine will quantize itself."""
        for port in self._ports:
            array = self._numbers(samples, port, raw=False)
            self._check_range(samples, port, False, *extremes(array))

    def encode(self, samples: UserSamples, raw: bool) -> list[Array]:
        """Check the values, and give their narrow codes. With `raw`, they are codes already."""
        given = {
            x.port.name: self._encode_port(samples, x, raw)
            for x in self._encoders
            if x.port.name in samples.arrays
        }
        if not self._noise:
            return list(given.values())
        for x in (x for x in self._encoders if x.port.name not in given):  # only for valid data
            given[x.port.name] = x.narrowed(self._noise[x.port.name].draw(len(samples)))
        return [given[port.name] for port in self._ports]

    def quiet_limits(self) -> list[tuple[float, float]] | None:
        """For each input, the real values that pass all checks silently. None if there is noise."""
        if self._noise:
            return None
        limits = []
        for port in self._ports:
            least, greatest = self._integers.get(port.name) or _FINITE
            if port.name in self._unwarned:
                lo, hi = self._unwarned[port.name]
                least = max(least, lo - (hi - lo) / 2)
                greatest = min(greatest, hi + (hi - lo) / 2)
            limits.append((least, greatest))
        return limits

    def _encode_port(self, samples: UserSamples, encoder: PortEncoder, raw: bool) -> Array:
        port = encoder.port
        array = self._numbers(samples, port, raw)
        if raw or port.name in self._integers:
            self._check_range(samples, port, raw, *extremes(array))
            return encoder.narrowed(array)
        codes, least, greatest = encoder.encode(array)
        self._check_range(samples, port, raw, least, greatest)
        return codes

    def _limits(self, port: Port, raw: bool) -> tuple[int, int] | None:
        return (self._codes if raw else self._integers).get(port.name)

    def _numbers(self, samples: UserSamples, port: Port, raw: bool) -> Array:
        """The port's array, checked for whatever its extremes cannot show."""
        array = samples.arrays[port.name]
        whole = self._limits(port, raw)
        if array.dtype.kind not in ("iub" if whole else "fiub") or not len(array) or port.noise:
            check_values(array, port, samples.source, whole)
        return array

    def _check_range(
        self, samples: UserSamples, port: Port, raw: bool, least: float, greatest: float
    ) -> None:
        """The slow checks, which find the cause, run only if the extremes are wrong."""
        whole = self._limits(port, raw)
        lo, hi = whole or _FINITE
        if not lo <= least <= greatest <= hi:
            check_values(samples.arrays[port.name], port, samples.source, whole)
        if not raw and port.name in self._unwarned:
            self._warn_of_saturation(port.name, least, greatest)

    def _warn_of_saturation(self, name: str, least: float, greatest: float) -> None:
        """Once for each input, or a camera loop would fill the log."""
        lo, hi = self._unwarned[name]
        if max(lo - least, greatest - hi) > (hi - lo) / 2:
            del self._unwarned[name]
            _log.warning(
                f"Input {name!r} runs from {least:.4g} to {greatest:.4g}, well outside "
                f"the range that it was exported for, {lo:.4g} to {hi:.4g}. Values will saturate. "
                "Check its scaling, or export again for data like it."
            )
