"""Replaces the mask constants before a softmax (-1e9, the lowest float, -inf) with -65,536.

The softmax is then marked `masked` and gets a fixed input format, so masking works even if no
calibration sample was masked. A large constant might instead be a bias that cancels large sums. So
a rewrite is kept only if the softmax gives the same results on the samples.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from hwexport.ir.branches import condition_of
from hwexport.ir.graph import Array, Builder, Graph, Node, Op, Value, between, rewrite
from hwexport.ir.interpreter import chunks, run
from hwexport.ir.ops.floating import (
    MASK_FLOOR,
    Affine,
    Arithmetic,
    Clip,
    Elementwise,
    Function,
    Round,
    Softmax,
)
from hwexport.ir.ops.movement import Reshape, reshape
from hwexport.ir.ops.pointwise import Constant, Select, constant_of
from hwexport.ir.ops.reductions import Conv, MatMul, Reduce
from hwexport.ir.ops.scan import Scan
from hwexport.ir.step_samples import step_samples
from hwexport.ir.traits import Trait

_MASK_THRESHOLD = 1000
"""A constant counts as a mask if it lowers a logit by at least this much."""
_MASK_SIZE = -2 * MASK_FLOOR
"""The amount by which a rewritten mask lowers a logit."""
_EXTREME = 1e30
_MAX_DEPTH = 32
_LARGEST_SCORE = -MASK_FLOOR / 4
"""The largest unmasked logit that the samples may show. The format has room for four times that."""


def _limited(constant: Array, gain: float) -> Array:
    """`constant`, limited so that `constant * gain` is at least `-_MASK_SIZE`."""
    return np.asarray(np.maximum(constant * gain, -_MASK_SIZE) / gain)


class _MaskRewriter:
    """Walks back from the logits of a softmax, and rebuilds the path with limited mask constants.

    The methods return the new value for a tensor that contains a mask, and None for any other.
    `gain` is the factor between that tensor and the logits. `added` says that the tensor is added
    to something on its way there.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.new = dict[Value, Value]()
        self.builder = Builder()
        self.infinite = False
        """Whether the last walk met a mask of minus infinity."""
        self.rewritten = cache(self._rewritten)
        self.scores: set[Value] = set()
        """The values that depend on a convolution or a matrix product."""
        for node in graph.nodes:
            if isinstance(node.op, Conv | MatMul) or self.scores.intersection(node.inputs):
                self.scores.update(node.outputs)

    def rewrite_logits(self, x: Value, added: bool = False) -> Value | None:
        self.infinite = False
        self.rewritten.cache_clear()
        return self.rewritten(x, 1.0, added, 0)

    def _note_infinity(self, constant: Array, gain: float) -> None:
        self.infinite |= bool(np.any(constant * gain == -np.inf))

    def _contains_mask(self, constant: Array, gain: float) -> bool:
        self._note_infinity(constant, gain)
        return bool(np.any(constant * gain <= -_MASK_THRESHOLD))

    def _is_input(self, x: Value) -> bool:
        while (node := self.graph.producers.get(x)) and node.op.has(Trait.MOVEMENT):
            x = node.inputs[0]
        return node is None

    def _rewritten(self, x: Value, gain: float, added: bool, depth: int) -> Value | None:
        if (node := self.graph.producers.get(x)) is None or depth > _MAX_DEPTH:
            return None
        op = node.op
        deeper = depth + 1
        if isinstance(op, Constant) and self._contains_mask(op.data, gain):
            return self._add(node, replace(op, data=_limited(op.data, gain)))
        if isinstance(op, Affine):
            return self._affine(node, op, gain, added, deeper)
        if isinstance(op, Select) and (found := self._select(node, gain, added, deeper)):
            return found
        kind = op.kind if isinstance(op, Arithmetic | Reduce) else None
        if kind == "add":
            parts = [self._addend(node, x, gain, deeper) for x in node.inputs]
        elif (
            (op.has(Trait.MOVEMENT) or isinstance(op, Clip | Select))
            or kind in ("min", "max")
            or (added and kind == "multiply")
        ):
            parts = [self.rewritten(x, gain, added, deeper) for x in node.inputs]
            if isinstance(op, Select):
                parts[0] = None  # the condition stays as it is
        else:
            return None
        operands = (part or self.new[x] for part, x in zip(parts, node.inputs))
        return self._add(node, op, *operands) if any(parts) else None

    def _add(self, node: Node, op: Op, *operands: Value) -> Value:
        return self.builder.add(op, *operands, origin=node.origin)

    def _addend(self, node: Node, x: Value, gain: float, depth: int) -> Value | None:
        """A mask is clamped, because an integer input could otherwise take any 32-bit value."""
        found = self.rewritten(x, gain, True, depth)
        if self._is_input(x) and self.follows_product(node):  # the user may put a mask there
            found = self.new[x]
        if found is None or x in self.scores:
            return found
        limit = np.array(_MASK_SIZE / abs(gain))
        return self._add(node, Clip(-limit, limit), found)

    def follows_product(self, node: Node | None) -> bool:
        while node and (node.op.has(Trait.MOVEMENT) or isinstance(node.op, Affine | Arithmetic)):
            scores = (self.graph.producers[x] for x in node.inputs if x in self.scores)
            node = next(scores, None)
        return node is not None and isinstance(node.op, MatMul)

    def _affine(self, node: Node, op: Affine, gain: float, added: bool, depth: int) -> Value | None:
        (x,) = node.inputs
        size = float(np.abs(op.scale).max())
        if added and x not in self.scores and _MASK_THRESHOLD <= size * abs(gain) < np.inf:
            small = _MASK_SIZE / abs(gain)
            if small >= size:  # as in (1 - m) * -10000
                limited = replace(op, offset=_limited(op.offset, gain / 2))
                return self._add(node, limited, self.new[x])
            units = np.rint(op.offset / size)
            rest = np.where(np.abs(units) <= 2, op.offset - units * size, 0)
            limited = Affine(op.scale / size * small, np.clip(units, -2, 2) * small + rest)
            return self._add(node, limited, self.new[x])
        is_scalar_gain = not op.scale.ndim and 0 < size < np.inf
        found = self.rewritten(x, gain * float(op.scale), added, depth) if is_scalar_gain else None
        # A mask leaves some elements unchanged. A bias that cancels large sums does not.
        leaves_some = abs((op.offset * gain).max()) < _MASK_THRESHOLD
        if not (leaves_some and self._contains_mask(op.offset, gain)):
            return found and self._add(node, op, found)
        return self._add(node, replace(op, offset=_limited(op.offset, gain)), found or self.new[x])

    def _select(self, node: Node, gain: float, added: bool, depth: int) -> Value | None:
        """Turn a select between a tensor and a mask into a sum, which needs no rounding."""
        condition, *choices = node.inputs
        for side, choice in enumerate(choices):
            mask_value = constant_of(self.graph.producers.get(choice))
            other = choices[1 - side]
            if (
                mask_value is None
                or not self._contains_mask(mask_value, gain)
                or np.any(mask_value * gain > -_MASK_THRESHOLD)
            ):
                continue
            kept = constant_of(self.graph.producers.get(other))
            chosen = constant_of(self.graph.producers.get(condition))
            if kept is None:
                mask_value = np.array(-_MASK_SIZE / gain)
                kept = np.zeros(())
                rest = self.rewritten(other, gain, added, depth) or self.new[other]
            else:
                self._note_infinity(kept, gain)
                mask_value = _limited(mask_value, gain)
                kept = _limited(kept, gain)
                rest = None
            yes, no = (kept, mask_value) if side else (mask_value, kept)
            if rest and chosen is not None:
                return self._add(node, Affine(np.ones(()), np.where(chosen, yes, no)), rest)
            mask = self._add(node, Affine(np.asarray(yes - no), no), self.new[condition])
            return self._add(node, Arithmetic("add"), rest, mask) if rest else mask
        return None


def _before_reshapes(producers: Mapping[Value, Node], x: Value) -> Value:
    while (node := producers.get(x)) and isinstance(node.op, Reshape):
        x = node.inputs[0]
    return x


def _is_nan_guard(graph: Graph, node: Node) -> bool:
    """Whether `node` is `Where(IsNaN(p), 0, p)`, with which PyTorch zeroes a fully masked row."""
    if not isinstance(node.op, Select):
        return False
    test, zero, p = (graph.producers.get(_before_reshapes(graph.producers, x)) for x in node.inputs)
    return bool(
        (test and isinstance(test.op, Function) and test.op.title == "IsNaN")
        and (zero and isinstance(zero.op, Constant) and not zero.op.data.any())
        and (p and isinstance(p.op, Softmax))
        and _before_reshapes(graph.producers, test.inputs[0]) is p.output
    )


def _rewrite_mask_test(rewriter: _MaskRewriter, node: Node, op: Round) -> Value | None:
    """Rewrite a comparison with -inf or the lowest float, by which a model tests for its mask."""
    x = node.inputs[0]
    gain = float(1 / op.step)
    offset = 0.0
    builder = rewriter.builder
    while (source := rewriter.graph.producers.get(x)) and isinstance(source.op, Affine):
        if source.op.scale.ndim or source.op.offset.ndim or abs(offset) > _EXTREME:
            break
        offset = offset + gain * float(source.op.offset)
        gain = gain * float(source.op.scale)
        x = source.inputs[0]
    if not gain or not offset / gain > _EXTREME:
        return None
    mask = rewriter.rewrite_logits(x, added=True)
    if mask is None or gain < 0 or (np.isinf(offset) and not rewriter.infinite):
        known = Constant(np.array(float(gain > 0)), x.shape)
        return builder.add(known) if mask or np.isinf(offset) else None
    above = builder.add(Affine(np.ones(()), np.array(-MASK_FLOOR)), mask)
    return builder.add(replace(op, step=np.ones(())), above)


def _keeps_results(op: Softmax, logits: Array, rewritten: Array) -> bool:
    """Whether each logit is unchanged or masked, and no probability moves by more than 0.01."""
    masked = (logits <= -_MASK_THRESHOLD / 2) & (rewritten <= -_MASK_THRESHOLD / 2)
    unchanged = (np.abs(rewritten - logits) <= 1e-6) & (np.abs(logits) <= _LARGEST_SCORE)
    moved = np.abs(replace(op, masked="even").evaluate(rewritten) - op.evaluate(logits)) > 0.01
    # Below -2^24, float32 cannot tell the scores of a row apart anyway.
    resolved = logits.max(op.axis + 1, keepdims=True) > -(2.0**24)
    return bool(np.all(masked | unchanged | np.isnan(logits)) and not np.any(moved & resolved))


def _confirmed(graph: Graph, samples: Sequence[Array]) -> set[Node]:
    """The softmaxes whose large constants act as masks on the samples."""
    rewriter = _MaskRewriter(graph)
    rewriter.new.update(zip(graph.values, graph.values))
    rewriter.builder.producers.update(graph.producers)
    proposals: dict[Node, tuple[Softmax, Value]] = {}
    for node in graph.nodes:
        op = node.op
        if not isinstance(op, Softmax) or op.log or op.masked:
            continue
        if rewritten := rewriter.rewrite_logits(node.inputs[0]):
            proposals[node] = op, rewritten
    if not proposals:
        return set()
    pairs = [x for node, (_, rewritten) in proposals.items() for x in (node.inputs[0], rewritten)]
    both = replace(between(rewriter.builder.producers, graph.inputs, pairs), inputs=graph.inputs)
    confirmed = set(proposals)
    for part in chunks(both, len(samples[0])):
        found = run(both, [array[part] for array in samples])
        for (node, (op, _)), before, after in zip(proposals.items(), found[::2], found[1::2]):
            with np.errstate(all="ignore"):
                if not _keeps_results(op, before, after):
                    confirmed.discard(node)
    return confirmed


def _flag_levels(graph: Graph, *kinds: type[Op]) -> dict[Value, tuple[Value, float, float]]:
    """The tensors that one input leads to through movements and pointwise operators of `kinds`.

    Each has that input, and what a 0 and a 1 there become.
    """
    levels = {x: (x, 0.0, 1.0) for x in graph.inputs}
    for node in graph.nodes:
        op = node.op
        if not node.inputs or not all(x in levels for x in node.inputs):
            continue
        sources, *ends = zip(*(levels[x] for x in node.inputs))
        is_scalar = not (isinstance(op, Elementwise) and any(a.ndim for a in op.arrays.values()))
        if op.has(Trait.MOVEMENT) and len(node.inputs) == 1:
            levels[node.output] = levels[node.inputs[0]]
        elif isinstance(op, kinds) and is_scalar and len(set(sources)) == 1:
            with np.errstate(all="ignore"):
                zero, one = op.evaluate(*np.transpose(ends)).tolist()
            levels[node.output] = sources[0], zero, one
    return levels


def _is_switched_mask(zero: float, one: float) -> bool:
    return min(zero, one) <= -_MASK_THRESHOLD and max(zero, one) == 0


def flag_inputs(graph: Graph) -> set[Value]:
    """The inputs that switch a mask, as m does in (1 - m) * -10000. They hold zeros and ones."""
    levels = _flag_levels(graph, Affine).values()
    return {source for source, *ends in levels if _is_switched_mask(*ends)}


def policy_masks(graph: Graph) -> set[Value]:
    """The inputs that switch a mask on the logits of a layer, but not on attention scores.

    Such logits often reach an ArgMax, a logarithm or an output, which have no fixed format.
    """
    levels = _flag_levels(graph, Affine, Arithmetic, Clip, Round)
    rewriter = _MaskRewriter(graph)
    found: set[Value] = set()
    for node in graph.nodes:
        op = node.op
        sources = [graph.producers[x] for x in node.inputs if x in rewriter.scores]
        if not sources or any(map(rewriter.follows_product, sources)):
            continue
        if isinstance(op, Arithmetic) and op.kind == "add":
            addends = (levels[x] for x in node.inputs if x in levels)
            found.update(source for source, *ends in addends if _is_switched_mask(*ends))
        elif isinstance(op, Select) and node.inputs[0] in levels and not condition_of(graph, node):
            choices = (constant_of(graph.producers.get(x)) for x in node.inputs[1:])
            if any(x is not None and x.max() <= -_MASK_THRESHOLD for x in choices):
                found.add(levels[node.inputs[0]][0])
    return found


def saturate_masks(graph: Graph, samples: Sequence[Array]) -> Graph:
    rewriter = _MaskRewriter(graph)
    confirmed = _confirmed(graph, samples)
    infinite: set[Value] = set()

    def in_body(builder: Builder, node: Node, operands: tuple[Value, ...]) -> dict[int, Value]:
        op = node.op
        assert isinstance(op, Scan)
        if any(isinstance(inner.op, Softmax | Round) for inner in op.body.nodes):
            steps = step_samples(graph, [node], samples)[node]
            op = replace(op, body=saturate_masks(op.body, steps))
        return dict(enumerate(builder.add_all(op, *operands)))

    def masked(node: Node, op: Softmax) -> Value | None:
        logits = rewriter.rewrite_logits(node.inputs[0])
        if rewriter.infinite:
            infinite.add(node.output)
        return logits and rewriter.builder.add(replace(op, masked="even"), logits)

    def rule(builder: Builder, node: Node, operands: tuple[Value, ...]) -> Value | None:
        op = node.op
        rewriter.builder = builder
        found = None
        if isinstance(op, Softmax) and node in confirmed:
            found = masked(node, op)
        elif isinstance(op, Round) and op.compares and not op.step.ndim:
            found = _rewrite_mask_test(rewriter, node, op)
        elif _is_nan_guard(graph, node):
            found = operands[2]
            source = builder.producers[_before_reshapes(builder.producers, found)]
            probabilities = _before_reshapes(graph.producers, node.inputs[2])
            if probabilities in infinite and isinstance(source.op, Softmax):
                zeroed = replace(source.op, masked="zero")
                found = builder.add(zeroed, *source.inputs, origin=source.origin + node.origin)
                found = reshape(builder, found, node.output.shape)
        return found

    return rewrite(graph, rule, rewriter.new, in_body)
