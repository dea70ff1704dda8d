"""Derives the step and the range that the outputs require of the tensors that lead to them.

A format must resolve an output's smallest channel, as when scores share a tensor with box
coordinates. It must also hold the whole of a known range, such as a sigmoid's, so that an event
that calibration never saw can still show in the output.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from hwexport.ir.channels import channel_means
from hwexport.ir.graph import Array, Graph, Node, Value
from hwexport.ir.model import Model
from hwexport.ir.ops.floating import Affine, ArgMax, Arithmetic, Clip, Map, Round, Softmax
from hwexport.ir.ops.forest import Forest
from hwexport.ir.ops.pointwise import Select
from hwexport.ir.ops.reductions import Pool, Reduce
from hwexport.ir.ops.suppression import Suppress
from hwexport.ir.traits import Trait
from hwexport.quantizer.calibration.statistics import Calibration
from hwexport.quantizer.formats.sensitivity import channel_sensitivities

Interval = tuple[float, float]

_RELATIVE_STEP = 2.0**-9
"""The step that a channel requires, as a fraction of its RMS. It gives an SQNR of 65 dB."""
_SLACK = 4
"""A step may be this many times coarser, so that similar channels do not widen a port."""
_MIN_ACTIVITY = 1 / 64
"""The RMS of a probability or a ReLU's result counts as at least this share of its potential."""
_UNUSED = 2.0**-40
"""A channel whose RMS is under this share of the largest channel's counts as unused."""
_SATURATED = 2.0**-13
"""A function has saturated once it is within this share of its range from its limit."""
_LOOSE_CLIP = 2.0**10
"""A clamp this many times wider than its operand is only a safeguard, and sets no range."""
_MIN_SPREAD = 2.0**-22
"""Candidates that differ by less than this share of their tensor's peak count as tied."""
_FAINT_ROWS = 0.1
"""The share of rows that may be too faint for an argmax to rank them to the full precision."""


@dataclass(frozen=True)
class Requirement:
    step: Array = field(default_factory=lambda: np.array(np.inf))
    """The step for each channel. A format whose step exceeds `slack` times this gets more bits."""
    slack: float = 1
    cover: Interval | None = None
    """An interval that the format must hold."""


def _saturation(op: Map) -> tuple[Interval, Interval] | None:
    """For a function that saturates on both sides: its range, and the inputs where it varies."""
    if isinstance(op.body.nodes[-1].op, Round):
        return None
    far = np.geomspace(1e-6, 1e9, 481)
    x = np.concatenate([-far[::-1], [0], far])
    y = op.evaluate(x[None])[0]
    if not np.isfinite(y).all() or not np.ptp(y):
        return None
    near = _SATURATED * np.ptp(y)
    first = np.flatnonzero(np.abs(y - y[0]) > near)[0]
    last = np.flatnonzero(np.abs(y - y[-1]) > near)[-1]
    if max(-x[first], x[last]) > 1e6:
        return None
    return (float(y.min()), float(y.max())), (float(x[first - 1]), float(x[last + 1]))


def _propagates_magnitude(node: Node) -> bool:
    """Whether the magnitude of the node's result follows from those of its operands."""
    if isinstance(node.op, Arithmetic):
        return node.op.kind != "divide"
    return node.op.has(Trait.MOVEMENT) or isinstance(node.op, Affine | Pool | Reduce | Select)


def _result_range(node: Node, ranges: dict[Value, Interval]) -> Interval | None:
    """The known range of a node's result, given the known ranges of its operands."""
    op = node.op
    operands = node.inputs[1:] if isinstance(op, Select) else node.inputs
    known = [ranges[x] for x in operands if x in ranges]
    if not known or (isinstance(op, Arithmetic) and len(known) < 2):
        return None
    if op.has(Trait.MOVEMENT) or isinstance(op, Select):
        ends = np.array(known)
    elif isinstance(op, Arithmetic):
        ends = op.evaluate(np.array(known[0])[:, None], np.array(known[1]))
    else:
        shape = node.inputs[0].shape
        ends = op.evaluate(np.stack([np.full(shape, end) for end in known[0]]))
    return float(ends.min()), float(ends.max())


def _score_ranges(graph: Graph) -> dict[Value, Interval]:
    """The ranges of the scores of trees, which hold leaves that no sample reaches."""
    ranges: dict[Value, Interval] = {}
    for node in graph.nodes:
        if isinstance(node.op, Forest):
            lo, hi = node.op.extremes
            ranges[node.output] = float(lo.min()), float(hi.max())
        elif isinstance(node.op, Affine) and (found := _result_range(node, ranges)):
            ranges[node.output] = found
    return ranges


def _operand_steps(node: Node, steps: Array) -> Iterator[tuple[Value, Array]]:
    """The step that each element of an operand requires, given the steps of the result."""
    op = node.op
    if isinstance(op, Affine):
        yield node.inputs[0], np.where(op.scale == 0, np.inf, steps / np.abs(op.scale))
    elif isinstance(op, Clip):
        yield node.inputs[0], steps
    elif isinstance(op, Select):
        yield from ((x, steps) for x in node.inputs[1:] if x.shape == steps.shape)
    elif op.has(Trait.MOVEMENT):
        starts = np.cumsum([0, *(x.size for x in node.inputs)])
        places = [at + np.arange(x.size).reshape(1, *x.shape) for x, at in zip(node.inputs, starts)]
        finest = np.full(starts[-1], np.inf)
        np.minimum.at(finest, op.evaluate(*places).ravel(), steps.ravel())
        for x, part in zip(node.inputs, np.split(finest, starts[1:-1])):
            yield x, part.reshape(x.shape)


class OutputRequirements:
    """Computed on first use, since a model that is already quantized needs no calibration."""

    def __init__(self, model: Model, calibration: Calibration) -> None:
        self._model = model
        self._graph = model.graph
        self._calibration = calibration

    @cached_property
    def _tail(self) -> list[Node]:
        """The nodes that only move, scale or combine values for the outputs, and their sources."""
        reached = set(self._graph.outputs)
        tail = []
        for node in reversed(self._graph.nodes):
            if not node.op.has(Trait.LOOP) and node.output in reached:
                tail.append(node)
                reached.update(node.inputs if _propagates_magnitude(node) else ())
        return tail[::-1]

    def _own_range(self, node: Node) -> Interval | None:
        """The range that the operator itself gives its result, whatever its operand is."""
        op = node.op
        if isinstance(op, Softmax) and not op.log:
            return 0.0, 1.0
        if isinstance(op, Map) and (saturation := _saturation(op)):
            return saturation[0]
        if isinstance(op, Clip):
            seen = self._calibration[node.inputs[0]]
            lo = float(op.lo.min())
            hi = float(op.hi.max())
            if hi - lo <= _LOOSE_CLIP * max(-seen.lo.min(), seen.hi.max()):
                return lo, hi
        return None

    @cached_property
    def _ranges(self) -> dict[Value, Interval]:
        ranges = _score_ranges(self._graph)
        for node in self._tail:
            found = (
                _result_range(node, ranges)
                if _propagates_magnitude(node)
                else self._own_range(node)
            )
            if found and np.isfinite(found).all():
                ranges[node.output] = found
        for node in self._tail:
            if isinstance(node.op, Map) and (saturation := _saturation(node.op)):
                ranges.setdefault(node.inputs[0], saturation[1])
        return ranges

    def _potential(self, node: Node, found: dict[Value, Array]) -> Array | float:
        """How large each element could plausibly be, even if the samples keep it near zero."""
        op = node.op
        if isinstance(op, Round | ArgMax | Suppress):
            return 0.5 / _MIN_ACTIVITY
        if _propagates_magnitude(node):
            operands = [found.get(x, np.zeros(x.shape))[None] for x in node.inputs]
            if isinstance(op, Affine):
                return np.asarray(operands[0][0] * np.abs(op.scale))
            if isinstance(op, Select):
                return np.asarray(np.maximum(*operands[1:])[0])
            return np.asarray(op.evaluate(*operands)[0])
        if isinstance(op, Clip):
            sizes = np.sqrt(np.square(self._calibration[node.inputs[0]].rows).mean(0))
            return np.asarray(np.minimum(sizes if node.output.shape else sizes[0], op.hi - op.lo))
        lo, hi = self._ranges.get(node.output, (0, 0))
        return hi - lo if self._own_range(node) else 0.0

    @cached_property
    def powers(self) -> list[Array]:
        """The signal power that each output element's error is compared with, in ONNX shapes."""
        found: dict[Value, Array] = {}
        for node in self._tail:
            found[node.output] = np.broadcast_to(self._potential(node, found), node.output.shape)
        powers = []
        for port, y in zip(self._model.outputs, self._graph.outputs):
            power = np.maximum(
                self._calibration.statistics.output_powers[y],
                np.square(_MIN_ACTIVITY * found.get(y, 0)),
            )
            powers.append(port.restore(np.where(power < _UNUSED**2 * power.max(), 0, power))[0])
        return powers

    @cached_property
    def sizes(self) -> dict[Value, Array]:
        """For each output element, the RMS of its channel or its column, whichever is smaller."""
        sizes = {}
        for port, y, power in zip(self._model.outputs, self._graph.outputs, self.powers):
            smallest = np.full(power.shape, np.inf)
            for mean in channel_means(power):
                smallest = np.minimum(smallest, np.where(mean > 0, mean, np.inf))
            sizes[y] = np.sqrt(port.arrange(smallest, y)[0])
        return sizes

    def _ranking_steps(self) -> Iterator[tuple[Value, Array]]:
        """An argmax must tell its candidates apart, in a faint channel or row as in a loud one."""
        for node in self._graph.nodes:
            if isinstance(node.op, ArgMax):
                x = node.inputs[0]
                rows = self._calibration[x].rows
                along_rows = node.op.axis == len(x.shape) - 1
                spreads = rows.std(1 if along_rows else 0)
                spreads[~(spreads > _MIN_SPREAD * np.abs(rows).max())] = np.inf
                if along_rows:
                    spreads = np.quantile(spreads, _FAINT_ROWS, method="lower")
                yield x, np.broadcast_to(_RELATIVE_STEP * spreads, x.shape)

    @cached_property
    def _requirements(self) -> dict[Value, Requirement]:
        steps = {y: _RELATIVE_STEP * size for y, size in self.sizes.items()}
        for x, own in self._ranking_steps():
            steps[x] = np.minimum(steps.get(x, np.inf), own)
        with np.errstate(all="ignore"):
            for node in (node for node in reversed(self._graph.nodes) if node.outputs[0] in steps):
                for x, own in _operand_steps(node, steps[node.outputs[0]]):
                    steps[x] = np.minimum(steps.get(x, np.inf), own)
        found = {
            x: Requirement(np.broadcast_to(step, x.shape).reshape(-1, x.channels).min(0), _SLACK)
            for x, step in steps.items()
        }
        for x, interval in self._ranges.items():
            found[x] = replace(found.get(x, Requirement()), cover=interval)
        return found

    @cached_property
    def sensitivities(self) -> dict[Value, Array]:
        return channel_sensitivities(self._calibration, self.sizes)

    @property
    def clamps_outputs(self) -> bool:
        """Whether an output comes from a clamp, whose potential depends on calibration."""
        return any(isinstance(node.op, Clip) for node in self._tail)

    def of(self, x: Value) -> Requirement:
        return self._requirements.get(x, Requirement())
