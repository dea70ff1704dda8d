"""Prepares the samples that calibrate a model: the user's data, or else seeded noise."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from hwexport.ir.graph import Array, Value
from hwexport.ir.model import Model
from hwexport.ir.noise import drawn_noise
from hwexport.ir.ops.reductions import Conv
from hwexport.ir.traits import Trait
from hwexport.quantizer.calibration.streaming import with_streamed_states
from hwexport.quantizer.number_format import Format, type_format

MIN_SAMPLES = 16
"""With fewer samples than this, none is held out."""
_MAX_HELD_OUT = 256
_OUTLIER_RATIO = 20
"""A sample is an outlier if its peak is this many times the 95th percentile of all peaks."""
_NOISE_ELEMENTS = 1 << 21
_PROJECTED_SIZE = 256
"""Samples are compared after a random projection to this many dimensions."""
_MAX_COMPARED = 2304
"""Duplicates are sought among this many samples: 256 held out and 2,048 to fit weights to."""
_NEAR = 1 / 3
_VERY_NEAR = 1 / 12
"""Limits on a cluster's radius over its distance to other samples: small and larger clusters."""
_SMALL_CLUSTER = 12
_MIN_CLUSTERS = 4


@dataclass(frozen=True)
class SampleSet:
    """Samples by input name, in the ONNX shapes, split into calibration and held-out samples."""

    arrays: Mapping[str, Array]
    calibrating: Array
    """The indices of the samples that calibrate the model."""
    held_out: Array
    """The indices of the samples that measure the result. Duplicates are in neither list."""
    from_user: bool
    """False for seeded noise."""
    warnings: tuple[str, ...] = ()
    in_order: Mapping[str, Array] = field(default_factory=dict)
    """Copies of calibrating samples, with the states that the user's own stream gives them."""

    def __len__(self) -> int:
        return len(next(iter(self.arrays.values())))

    def subset(self, indices: Array) -> dict[str, Array]:
        return {name: array[indices] for name, array in self.arrays.items()}

    def for_calibration(self) -> dict[str, Array]:
        arrays = self.subset(self.calibrating)
        for name, copies in self.in_order.items():
            arrays[name] = np.concatenate([arrays[name], copies])
        return arrays


def _by_name(model: Model, samples: Sequence[Array]) -> dict[str, Array]:
    return {port.name: array for port, array in zip(model.inputs, samples)}


def _distinguishing_inputs(model: Model) -> list[int]:
    """The inputs by which samples differ. Noise counts only if weights are applied to it."""
    graph = model.graph
    weighted = set[Value]()
    for node in reversed(graph.nodes):
        is_learned = type(node.op) is Conv or node.op.has(Trait.LOOP)
        if is_learned or weighted.intersection(node.outputs):
            weighted.update(node.inputs)
    ports = enumerate(zip(model.inputs, graph.inputs))
    return [index for index, (port, x) in ports if not port.noise or x in weighted] or [0]


def user_samples(model: Model, samples: Sequence[Array]) -> SampleSet:
    """Drop outliers and duplicates, and split the rest. The ports must have their ONNX layout."""
    compared = _distinguishing_inputs(model)
    is_outlier = _is_outlier([samples[i] for i in compared])
    warnings = []
    if is_outlier.any():
        warnings.append(
            f"Calibration left out {is_outlier.sum()} sample(s), from number "
            f"{is_outlier.argmax()} on, whose values are far larger than those of the others. "
            "Inputs like them will saturate."
        )
        samples = pick(samples, np.flatnonzero(~is_outlier))
    calibrating, held_out = _split([samples[i] for i in compared])
    streamed, first = with_streamed_states(model, samples, from_user=True)
    # Without these, the very signal that calibrated a model could saturate it.
    states = [(a, b) for a, b in zip(streamed, first) if a is not b]
    others = [n for n in calibrating if any(np.any(a[n] != b[n]) for a, b in states)]
    return SampleSet(
        _by_name(model, streamed),
        calibrating,
        held_out,
        from_user=True,
        warnings=tuple(warnings),
        in_order=_by_name(model, pick(first, np.array(others))) if others else {},
    )


def noise_samples(
    model: Model,
    formats: Mapping[str, Format],
    ranges: Mapping[str, tuple[float, float]],
    flags: Collection[Value],
) -> SampleSet:
    """Uniform noise over an input's range, else its format or a type of up to 16 bits, else -1..1.

    The inputs in `flags` get zeros and ones. No sample is held out.
    """
    largest = max(x.size for x in model.graph.values)
    generator = np.random.default_rng(0)
    count = min(max(_NOISE_ELEMENTS // largest, 8), 256)
    noise = drawn_noise(model.inputs, count)
    samples = []
    for port, x in zip(model.inputs, model.graph.inputs):
        if port.noise:
            samples.append(noise[port.name])
            continue
        given = formats.get(port.name)
        fixed = given or type_format(port.dtype)
        if x in flags and not fixed and ranges.get(port.name, (0, 1)) == (0, 1):
            fixed = type_format("bool")
        span = np.array([-1, 1])
        if fixed and (given or fixed.bits <= 16):
            span = fixed.real([fixed.lo, fixed.hi])
        lo, hi = ranges.get(port.name, span)
        if fixed:
            first, last = fixed.codes(np.array([lo, hi])).astype(np.int64)
            samples.append(fixed.real(generator.integers(first, last + 1, (count, *x.shape))))
        else:
            samples.append(generator.uniform(lo, hi, (count, *x.shape)))
    streamed, _ = with_streamed_states(model, samples, from_user=False)
    return SampleSet(_by_name(model, streamed), np.arange(count), np.arange(0), from_user=False)


def with_varied_flags(samples: Mapping[str, Array], names: Collection[str]) -> Mapping[str, Array]:
    """Add copies of a third of the samples, in which these inputs of zeros and ones vary.

    Of the elements that never change, each copy flips every third. The formats then hold masked
    values, even if the data allows every action.
    """
    fixed = {name: np.all(samples[name] == samples[name][0], 0) for name in names}
    if not any(elements.any() for elements in fixed.values()):
        return samples
    count = len(next(iter(samples.values())))
    numbers = np.arange(max(count // 3, 3))
    copies = {name: array[numbers % count] for name, array in samples.items()}
    for name, elements in fixed.items():
        places = np.arange(elements.size).reshape(elements.shape)
        flipped = elements & (np.add.outer(numbers, places) % 3 == 0)
        copies[name] = ((copies[name] != 0) ^ flipped).astype(copies[name].dtype)
    return {name: np.concatenate([array, copies[name]]) for name, array in samples.items()}


def _is_outlier(samples: Sequence[Array]) -> Array:
    """True for the few samples that are far larger than the rest, such as a sensor glitch."""
    outliers = np.zeros(len(samples[0]), bool)
    if len(outliers) < MIN_SAMPLES:
        return outliers
    for array in samples:
        flat = array.reshape(len(array), -1)
        peaks = np.maximum(flat.max(1).astype(float), -flat.min(1).astype(float))
        usual = np.quantile(peaks, 0.95, method="lower")
        outliers |= (peaks > _OUTLIER_RATIO * usual) & (usual != 0)
    return outliers


def _projections(samples: Sequence[Array]) -> Array:
    """A random projection of each sample that keeps distances. Features are standardized first."""
    generator = np.random.default_rng(0)
    parts = []
    for array in samples:
        flat = array.reshape(len(array), -1)
        sums = np.zeros((len(flat), min(flat.shape[1], _PROJECTED_SIZE)))
        for start in range(0, flat.shape[1], _PROJECTED_SIZE):
            block = flat[:, start : start + _PROJECTED_SIZE].astype(np.float64)
            signs = generator.choice([-1, 1], block.shape[1])
            deviation = np.where(np.ptp(block, axis=0) > 0, block.std(0), np.inf)
            sums[:, : block.shape[1]] += (block - block.mean(0)) * (signs / deviation)
        parts.append(sums)
    return np.concatenate(parts, 1)


def _is_duplicate(points: Array) -> Array:
    """Whether each point is an exact or a near duplicate of an earlier one.

    Near duplicates are a small cluster of points that lie far closer to each other than to all the
    rest. They count only if most points are in such clusters. The samples of one class form a
    larger cluster, and are kept.
    """
    sizes = np.square(points).sum(1)
    distances = np.maximum(sizes[:, None] + sizes - 2 * points @ points.T, 0)
    ordered = np.sort(distances, 1)[:, : max(len(points) // _MIN_CLUSTERS, _SMALL_CLUSTER) + 1]
    # Column k tells whether a gap separates a point's k + 1 nearest neighbours from the others.
    limits = np.where(np.arange(ordered.shape[1] - 2) < _SMALL_CLUSTER - 1, _NEAR, _VERY_NEAR)
    gaps = ordered[:, 1:-1] < limits**2 * ordered[:, 2:]
    radii = ordered[:, 1:-1].max(1, where=gaps, initial=0) * (gaps.any(1).mean() > 0.5)
    near = distances <= (radii + 1e-12 * (sizes + sizes.mean()))[:, None]
    return np.asarray(np.tril(near, -1).any(1))


def _split(samples: Sequence[Array]) -> tuple[Array, Array]:
    """The indices of the calibration samples and of the held-out ones, in a random order.

    Duplicates are left out. They would let the weights overfit, and the held-out samples would not
    show it.
    """
    order = np.random.default_rng(0).permutation(len(samples[0]))
    if len(order) >= MIN_SAMPLES:
        compared = order[:_MAX_COMPARED]
        order = np.delete(order, np.flatnonzero(_is_duplicate(_projections(samples)[compared])))
    count = min(len(order) // 8, _MAX_HELD_OUT) if len(order) >= MIN_SAMPLES else 0
    return order[count:], order[:count]


def pick(samples: Sequence[Array], indices: Array) -> list[Array]:
    return [array[indices] for array in samples]
