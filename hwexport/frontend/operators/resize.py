"""Resize and Upsample. Each axis in turn is interpolated as a weighted sum of a few gathers."""

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from hwexport.frontend.call import Call, lowers
from hwexport.frontend.tensor import Tensor, Unsupported, floats
from hwexport.ir.graph import Array

_NEAREST: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda p: np.ceil(p - 0.5),
    "round_prefer_ceil": lambda p: np.floor(p + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


@dataclass(frozen=True)
class _ResizedAxis:
    index: int
    length: int
    size: int
    scale: float
    start: float = 0
    end: float = 1

    def sources(self, transform: str) -> Array:
        """Where in the input each output position lies."""
        out = np.arange(self.size, dtype=np.float64)
        last = self.length - 1
        centered = (out + 0.5) / self.scale - 0.5
        fraction = out / max(self.size - 1, 1)
        crop = fraction if self.size > 1 else out + 0.5
        positions = {
            "half_pixel": centered,
            "half_pixel_symmetric": centered + (self.length - self.size / self.scale) / 2,
            "pytorch_half_pixel": centered if self.size > 1 else out,
            "tf_half_pixel_for_nn": centered + 0.5,
            "align_corners": fraction * last,
            "asymmetric": out / self.scale,
            "tf_crop_and_resize": (self.start + crop * (self.end - self.start)) * last,
        }
        if transform not in positions:
            raise Unsupported(f"coordinate_transformation_mode={transform} is not supported")
        # A scale like 1/3 is stored with an error, which must not flip a tie or a floor.
        found = positions[transform]
        halves = np.rint(2 * positions[transform]) / 2
        return np.where(np.abs(found - halves) <= 1.2e-7 * (np.abs(halves) + 1), halves, found)


def _axes(call: Call, x: Tensor, cropping: bool) -> list[_ResizedAxis]:
    indices = [x.axis(axis) for axis in call.attribute("axes", range(x.rank))]
    lengths = np.array([x.shape[index] for index in indices])
    policy = call.choice(
        "keep_aspect_ratio_policy", "stretch", ("stretch", "not_larger", "not_smaller")
    )
    if call.version < 11 or call.type == "Upsample":
        scales = floats(call.setting("scales", 1, 9))
        sizes = floats([])
    else:
        scales, sizes = (floats(call.constant(i, n, [])) for i, n in ((2, "scales"), (3, "sizes")))
    if sizes.size:
        scales = sizes / lengths
        if policy != "stretch":
            scales[:] = scales.min() if policy == "not_larger" else scales.max()
            sizes = np.floor(scales * lengths + 0.5)
    else:  # runtimes take this product in single precision
        sizes = np.floor(scales.astype(np.float32) * lengths.astype(np.float32))
    full_roi = [0] * len(indices) + [1] * len(indices)
    starts, ends = floats(call.constant(1, "roi", full_roi) if cropping else full_roi).reshape(
        2, -1
    )
    rows = zip(indices, lengths.tolist(), map(int, sizes), scales, starts, ends, strict=True)
    return [_ResizedAxis(*row) for row in rows]


def interpolation_kernel(distance: Array, cubic: float | None) -> Array:
    d = np.abs(distance)
    if cubic is None:
        return np.asarray(np.maximum(1 - d, 0))
    near = ((cubic + 2) * d - cubic - 3) * d * d + 1
    far = cubic * (((d - 5) * d + 8) * d - 4)
    return np.where(d <= 1, near, np.where(d < 2, far, 0))


def _along(vector: Array, axis: _ResizedAxis, x: Tensor) -> Array:
    return vector.reshape(-1, *(1,) * (x.rank - axis.index - 1))


@lowers("Resize", "Upsample")
def resize(call: Call) -> Tensor:
    x = call[0]
    is_legacy = call.version < 11 or call.type == "Upsample"
    mode = call.choice("mode", "nearest", ("nearest", "linear", "bilinear", "cubic"))
    default = "asymmetric" if is_legacy else "half_pixel"
    transform = call.attribute("coordinate_transformation_mode", default)
    nearest = call.choice("nearest_mode", "round_prefer_floor", _NEAREST)
    cubic = call.attribute("cubic_coeff_a", -0.75)
    antialias = call.attribute("antialias", 0)
    exclude = call.attribute("exclude_outside", 0)
    extrapolation = call.attribute("extrapolation_value", 0)
    cropping = transform == "tf_crop_and_resize"
    inside = floats(1)
    if x.is_integer and mode != "nearest":
        raise Unsupported("it interpolates integers, which runtimes round in different ways")
    for axis in _axes(call, x, cropping):
        if axis.scale == 1 and not cropping:
            continue
        sources = axis.sources(transform)
        last = axis.length - 1
        if cropping:
            inside = inside * _along((sources >= 0) & (sources <= last), axis, x)
        if mode == "nearest":
            rounding = ("floor" if axis.scale > 1 else "ceil") if is_legacy else nearest
            x = x.take(axis.index, np.clip(_NEAREST[rounding](sources), 0, last))
            continue
        filter_scale = min(axis.scale, 1) if antialias else 1
        radius = math.ceil((2 if mode == "cubic" else 1) / filter_scale)
        taps = np.floor(sources)[:, None] + np.arange(1 - radius, radius + 1)
        weights = interpolation_kernel(
            (taps - sources[:, None]) * filter_scale, cubic if mode == "cubic" else None
        )
        if exclude:
            weights *= (taps >= 0) & (taps <= last)
        weights /= np.maximum(weights.sum(1, keepdims=True), 1e-30)
        terms = [
            x.take(axis.index, np.clip(column, 0, last)) * _along(weight, axis, x)
            for column, weight in zip(taps.T, weights.T)
            if weight.any()
        ]
        x = functools.reduce(operator.add, terms)
    return x.affine(inside, (1 - inside) * extrapolation)
