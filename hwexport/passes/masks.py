"""Gives the masks of a softmax one moderate constant, in place of -1e9, the least float or -inf.

The softmax then takes a fixed format, so its masks work whether or not calibration saw any.
A large constant only proposes a mask. It may be a bias that cancels large sums, so the samples
must show that the softmax keeps its results.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from hwexport.ir.graph import Array, Builder, Graph, Node, Op, Value, between, rewrite
from hwexport.ir.interpreter import chunks, run
from hwexport.ir.ops.floating import MASK_FLOOR, Affine, Arithmetic, Clip, Function, Round, Softmax
from hwexport.ir.ops.movement import Reshape, reshape
from hwexport.ir.ops.pointwise import Constant, Select, constant_of
from hwexport.ir.ops.reductions import Conv, MatMul, Reduce
from hwexport.ir.ops.scan import Scan
from hwexport.ir.step_samples import step_samples
from hwexport.ir.traits import Trait

_LEAST = 1000
"""A constant this far down is a mask."""
_MASK = -2 * MASK_FLOOR
_EXTREME = 1e30
_MAX_DEPTH = 32
_LARGEST_SCORE = -MASK_FLOOR / 4
"""Beside a mask. The format has room for four times what the samples show."""


def _limited(constant: Array, gain: float) -> Array:
    return np.asarray(np.maximum(constant * gain, -_MASK) / gain)


class _Tamer:
    """Each method gives a new form of a tensor that holds a mask, and None for any other.

    A tensor reaches the softmax times `gain`. It is `added` if a sum lies on the way.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.new = dict[Value, Value]()
        self.builder = Builder()
        self.infinite = False
        """Whether a mask of minus infinity has been met."""
        self.tamed = cache(self._tamed)
        self.scores: set[Value] = set()
        """What follows from a sum of products."""
        for node in graph.nodes:
            if isinstance(node.op, Conv | MatMul) or self.scores.intersection(node.inputs):
                self.scores.update(node.outputs)

    def tame(self, x: Value, added: bool = False) -> Value | None:
        self.infinite = False
        self.tamed.cache_clear()
        return self.tamed(x, 1.0, added, 0)

    def _note(self, constant: Array, gain: float) -> None:
        self.infinite |= bool(np.any(constant * gain == -np.inf))

    def _meets_mask(self, constant: Array, gain: float) -> bool:
        self._note(constant, gain)
        return bool(np.any(constant * gain <= -_LEAST))

    def _is_input(self, x: Value) -> bool:
        while (node := self.graph.producers.get(x)) and node.op.has(Trait.MOVEMENT):
            x = node.inputs[0]
        return node is None

    def _tamed(self, x: Value, gain: float, added: bool, depth: int) -> Value | None:
        if (node := self.graph.producers.get(x)) is None or depth > _MAX_DEPTH:
            return None
        op = node.op
        below = depth + 1
        if isinstance(op, Constant) and self._meets_mask(op.data, gain):
            return self._add(node, replace(op, data=_limited(op.data, gain)))
        if isinstance(op, Affine):
            return self._affine(node, op, gain, added, below)
        if isinstance(op, Select) and (found := self._select(node, gain, added, below)):
            return found
        kind = op.kind if isinstance(op, Arithmetic | Reduce) else None
        if kind == "add":
            parts = [self._addend(node, x, gain, below) for x in node.inputs]
        elif (
            (op.has(Trait.MOVEMENT) or isinstance(op, Clip | Select))
            or kind in ("min", "max")
            or (added and kind == "multiply")
        ):
            parts = [self.tamed(x, gain, added, below) for x in node.inputs]
            parts[0] = None if isinstance(op, Select) else parts[0]  # a condition stays as it is
        else:
            return None
        operands = (part or self.new[x] for part, x in zip(parts, node.inputs))
        return self._add(node, op, *operands) if any(parts) else None

    def _add(self, node: Node, op: Op, *operands: Value) -> Value:
        return self.builder.add(op, *operands, origin=node.origin)

    def _addend(self, node: Node, x: Value, gain: float, depth: int) -> Value | None:
        """A mask is clamped, since all that is known of an integer input is its 32 bits."""
        found = self.tamed(x, gain, True, depth)
        if self._is_input(x) and self._follows_product(node):  # the user may put a mask there
            found = self.new[x]
        if found is None or x in self.scores:
            return found
        limit = np.array(_MASK / abs(gain))
        return self._add(node, Clip(-limit, limit), found)

    def _follows_product(self, node: Node | None) -> bool:
        while node and (node.op.has(Trait.MOVEMENT) or isinstance(node.op, Affine | Arithmetic)):
            scores = (self.graph.producers[x] for x in node.inputs if x in self.scores)
            node = next(scores, None)
        return node is not None and isinstance(node.op, MatMul)

    def _affine(self, node: Node, op: Affine, gain: float, added: bool, depth: int) -> Value | None:
        (x,) = node.inputs
        size = float(np.abs(op.scale).max())
        if added and x not in self.scores and _LEAST <= size * abs(gain) < np.inf:
            if (small := _MASK / abs(gain)) >= size:  # as in (1 - m) * -10000
                return self._add(
                    node, replace(op, offset=_limited(op.offset, gain / 2)), self.new[x]
                )
            units = np.rint(op.offset / size)
            rest = np.where(np.abs(units) <= 2, op.offset - units * size, 0)
            tame = Affine(op.scale / size * small, np.clip(units, -2, 2) * small + rest)
            return self._add(node, tame, self.new[x])
        follows = not op.scale.ndim and 0 < size < np.inf
        found = self.tamed(x, gain * float(op.scale), added, depth) if follows else None
        # A mask keeps some elements as they are. A bias that cancels large sums does not.
        if not (abs((op.offset * gain).max()) < _LEAST and self._meets_mask(op.offset, gain)):
            return found and self._add(node, op, found)
        return self._add(node, replace(op, offset=_limited(op.offset, gain)), found or self.new[x])

    def _select(self, node: Node, gain: float, added: bool, depth: int) -> Value | None:
        """A choice between a tensor and a mask becomes their sum, which needs no rounding."""
        condition, *choices = node.inputs
        for side, choice in enumerate(choices):
            pad_value = constant_of(self.graph.producers.get(choice))
            other = choices[1 - side]
            if (
                pad_value is None
                or not self._meets_mask(pad_value, gain)
                or np.any(pad_value * gain > -_LEAST)
            ):
                continue
            kept = constant_of(self.graph.producers.get(other))
            chosen = constant_of(self.graph.producers.get(condition))
            if kept is None:
                pad_value = np.array(-_MASK / gain)
                kept = np.zeros(())
                rest = self.tamed(other, gain, added, depth) or self.new[other]
            else:
                self._note(kept, gain)
                pad_value = _limited(pad_value, gain)
                kept = _limited(kept, gain)
                rest = None
            yes, no = (kept, pad_value) if side else (pad_value, kept)
            if rest and chosen is not None:
                return self._add(node, Affine(np.ones(()), np.where(chosen, yes, no)), rest)
            mask = self._add(node, Affine(np.asarray(yes - no), no), self.new[condition])
            return self._add(node, Arithmetic("add"), rest, mask) if rest else mask
        return None


def _before_reshapes(producers: Mapping[Value, Node], x: Value) -> Value:
    while (node := producers.get(x)) and isinstance(node.op, Reshape):
        x = node.inputs[0]
    return x


def _is_guard(graph: Graph, node: Node) -> bool:
    """`Where(IsNaN(p), 0, p)`, with which PyTorch mends a row that is masked throughout."""
    if not isinstance(node.op, Select):
        return False
    test, zero, p = (graph.producers.get(_before_reshapes(graph.producers, x)) for x in node.inputs)
    return bool(
        (test and isinstance(test.op, Function) and test.op.title == "IsNaN")
        and (zero and isinstance(zero.op, Constant) and not zero.op.data.any())
        and (p and isinstance(p.op, Softmax))
        and _before_reshapes(graph.producers, test.inputs[0]) is p.output
    )


def _mask_test(tamer: _Tamer, node: Node, op: Round) -> Value | None:
    """A comparison with minus infinity or the least float, which asks what is masked."""
    x = node.inputs[0]
    gain = float(1 / op.step)
    offset = 0.0
    builder = tamer.builder
    while (source := tamer.graph.producers.get(x)) and isinstance(source.op, Affine):
        if source.op.scale.ndim or source.op.offset.ndim or abs(offset) > _EXTREME:
            break
        offset = offset + gain * float(source.op.offset)
        gain = gain * float(source.op.scale)
        x = source.inputs[0]
    if not gain or not offset / gain > _EXTREME:
        return None
    mask = tamer.tame(x, added=True)
    if mask is None or gain < 0 or (np.isinf(offset) and not tamer.infinite):
        known = Constant(np.array(float(gain > 0)), x.shape)
        return builder.add(known) if mask or np.isinf(offset) else None
    above = builder.add(Affine(np.ones(()), np.array(-MASK_FLOOR)), mask)
    return builder.add(replace(op, step=np.ones(())), above)


def _keeps_results(op: Softmax, logits: Array, tamed: Array) -> bool:
    """Whether each logit is unchanged or masked, and each row has the shares that it had."""
    masked = (logits <= -_LEAST / 2) & (tamed <= -_LEAST / 2)
    unchanged = (np.abs(tamed - logits) <= 1e-6) & (np.abs(logits) <= _LARGEST_SCORE)
    moved = np.abs(replace(op, masked="even").evaluate(tamed) - op.evaluate(logits)) > 0.01
    # Further down, single precision has no digits left for the scores of a row.
    resolved = logits.max(op.axis + 1, keepdims=True) > -(2.0**24)
    return bool(np.all(masked | unchanged | np.isnan(logits)) and not np.any(moved & resolved))


def _confirmed(graph: Graph, samples: Sequence[Array]) -> set[Node]:
    """The softmaxes whose large constants act as masks on the samples."""
    tamer = _Tamer(graph)
    tamer.new.update(zip(graph.values, graph.values))
    tamer.builder.producers.update(graph.producers)
    proposals = {
        node: (op, tamed)
        for node in graph.nodes
        if isinstance(op := node.op, Softmax) and not (op.log or op.masked)
        if (tamed := tamer.tame(node.inputs[0]))
    }
    if not proposals:
        return set()
    pairs = [x for node, (_, tamed) in proposals.items() for x in (node.inputs[0], tamed)]
    both = replace(between(tamer.builder.producers, graph.inputs, pairs), inputs=graph.inputs)
    confirmed = set(proposals)
    for part in chunks(both, len(samples[0])):
        found = run(both, [array[part] for array in samples])
        for (node, (op, _)), before, after in zip(proposals.items(), found[::2], found[1::2]):
            with np.errstate(all="ignore"):
                if not _keeps_results(op, before, after):
                    confirmed.discard(node)
    return confirmed


def flag_inputs(graph: Graph) -> set[Value]:
    """The inputs that switch a mask, as m does in (1 - m) * -10000. They hold zeros and ones."""
    flags = set()
    ends = {x: (x, 0.0, 1.0) for x in graph.inputs}  # the input, and what 0 and 1 there become
    for node in graph.nodes:
        if len(node.inputs) != 1 or node.inputs[0] not in ends:
            continue
        op = node.op
        (source, *values) = ends[node.inputs[0]]
        if isinstance(op, Affine) and not (op.scale.ndim or op.offset.ndim):
            values = [x * float(op.scale) + float(op.offset) for x in values]
        elif not op.has(Trait.MOVEMENT):
            continue
        ends[node.output] = source, values[0], values[1]
        if min(values) <= -_LEAST and max(values) == 0:
            flags.add(source)
    return flags


def tame_masks(graph: Graph, samples: Sequence[Array]) -> Graph:
    tamer = _Tamer(graph)
    confirmed = _confirmed(graph, samples)
    infinite: set[Value] = set()

    def in_body(builder: Builder, node: Node, operands: tuple[Value, ...]) -> dict[int, Value]:
        op = node.op
        assert isinstance(op, Scan)
        if any(isinstance(inner.op, Softmax | Round) for inner in op.body.nodes):
            op = replace(op, body=tame_masks(op.body, step_samples(graph, node, samples)))
        return dict(enumerate(builder.add_all(op, *operands)))

    def masked(node: Node, op: Softmax) -> Value | None:
        logits = tamer.tame(node.inputs[0])
        infinite.update([node.output] * tamer.infinite)
        return logits and tamer.builder.add(replace(op, masked="even"), logits)

    def rule(builder: Builder, node: Node, operands: tuple[Value, ...]) -> Value | None:
        op = node.op
        tamer.builder = builder
        found = None
        if isinstance(op, Softmax) and node in confirmed:
            found = masked(node, op)
        elif isinstance(op, Round) and op.compares and not op.step.ndim:
            found = _mask_test(tamer, node, op)
        elif _is_guard(graph, node):
            found = operands[2]
            source = builder.producers[_before_reshapes(builder.producers, found)]
            shares = _before_reshapes(graph.producers, node.inputs[2])
            if shares in infinite and isinstance(source.op, Softmax):
                zeroed = replace(source.op, masked="zero")
                found = builder.add(zeroed, *source.inputs, origin=source.origin + node.origin)
                found = reshape(builder, found, node.output.shape)
        return found

    return rewrite(graph, rule, tamer.new, in_body)
