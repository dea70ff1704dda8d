"""The fused operators that onnxruntime's optimiser leaves in a transformer encoder."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from hwexport.frontend.call import MICROSOFT, Call, lowers
from hwexport.frontend.operators.activations import gelu_of, named_function
from hwexport.frontend.operators.gathers import gather_along
from hwexport.frontend.products import product
from hwexport.frontend.tensor import Tensor, Unsupported
from hwexport.ir.ops.floating import Normalize, Softmax


def _plus(x: Tensor, *others: Tensor | None) -> Tensor:
    return sum(filter(None, others), x)


def allow_inputs(call: Call, *indices: int) -> None:
    for index in range(len(call.operands)):
        if call.optional(index) and index not in indices:
            raise Unsupported(f"its input {index} is not supported; export it with no cache")


@lowers("BiasGelu", "FastGelu", domains=MICROSOFT)
def bias_gelu(call: Call) -> Tensor:
    return gelu_of(_plus(call[0], call.optional(1)), "tanh" if call.type == "FastGelu" else "none")


@lowers("QuickGelu", domains=MICROSOFT)
def quick_gelu(call: Call) -> Tensor:
    return call[0] * named_function(call[0] * call.attribute("alpha", 1.702), "Sigmoid")


def _fused_operand(call: Call, index: int) -> Tensor:
    x = call[index]
    name = "AB"[index]
    if call.attribute(f"transBatch{name}", 0):
        x = x.move_axis(0, -2)
    return x.move_axis(-1, -2) if call.attribute(f"trans{name}", 0) and x.rank > 1 else x


@lowers("FusedMatMul", "TransposeMatMul", domains=MICROSOFT)
def fused_matmul(call: Call) -> Tensor:
    y = product(_fused_operand(call, 0), _fused_operand(call, 1))
    return y * float(call.attribute("alpha", 1.0))


def _normalized(call: Call, x: Tensor, gain: Tensor, center: bool = True) -> Tensor:
    return x.apply(Normalize(x.rank - 1, call.attribute("epsilon", 1e-12), center)) * gain


@lowers("SkipLayerNormalization", "SkipSimplifiedLayerNormalization", domains=MICROSOFT)
def skip_norm(call: Call) -> list[Tensor]:
    """Without the outputs `mean` and `inv_std_var`."""
    if any(call.outputs[1:3]):
        raise Unsupported("its statistics are used, as in training")
    center = call.type == "SkipLayerNormalization"
    total = _plus(call[0], call.optional(4 if center else 3), call[1])
    y = _plus(_normalized(call, total, call[2], center), call.optional(3) if center else None)
    return [y, y, y, total]


@lowers("EmbedLayerNormalization", domains=MICROSOFT)
def embed(call: Call) -> list[Tensor]:
    call.choice("mask_index_type", 1, (0, 1))
    ids = call[0]
    mask = call.optional(7)
    positions = call.optional(8) or call.tensor(np.arange(ids.shape[1]))
    total = gather_along(call[2], ids, 0) + gather_along(call[3], positions, 0)
    if segments := call.optional(1):
        total += gather_along(call[4], segments, 0)
    lengths = mask.clip(0, 1).reduce("sum", [1]) if mask else ids.like(np.zeros(ids.shape[0]))
    return [_normalized(call, total, call[5]) + call[6], lengths.reshape(ids.shape[:1]), total]


def _masked_keys(call: Call, mask: Tensor | None, scores: Tensor) -> Tensor:
    """One where a key is masked. `mask` holds a length for each sample, or ones and zeros."""
    batch, _, queries, keys = scores.shape
    masked = scores.like(np.zeros(()))
    if mask and mask.shape == (batch,):
        masked = (np.arange(1, keys + 1) - mask.reshape((batch, 1, 1, 1))).clip(0, 1)
    elif mask and mask.shape in ((batch, keys), (batch, queries, keys)):
        masked = (1 - mask.reshape((batch, 1, math.prod(mask.shape[1:-1]), keys))).clip(0, 1)
    elif mask:
        raise Unsupported(f"a mask of shape {list(mask.shape)} is not supported")
    return masked


def _attend(call: Call, parts: list[Tensor], mask: Tensor | None, bias: Tensor | None) -> Tensor:
    heads = call.attribute("num_heads")
    mask_value = call.attribute("mask_filter_value", -10000.0)
    if any(x.rank != 3 for x in parts):
        raise Unsupported("its queries, keys and values must each be [batch, token, channel]")
    q, k, v = (x.reshape((*x.shape[:2], heads, x.shape[2] // heads)).move_axis(2, 1) for x in parts)
    scores = product(q, k.move_axis(2, 3)) * (call.attribute("scale", 0.0) or q.shape[3] ** -0.5)
    scores = _plus(scores, bias) + _masked_keys(call, mask, scores).typed(scores.dtype) * mask_value
    queries, keys = scores.shape[2:]
    if call.attribute("unidirectional", 0) and queries > 1:  # a lone query is the latest token
        if queries < keys:
            raise Unsupported(
                "it is causal with fewer queries than keys, and the specification does not say "
                "how the two align; give it an explicit mask instead"
            )
        scores += np.where(np.tri(queries, keys), 0, -np.inf)
    return product(scores.apply(Softmax(3)), v).move_axis(1, 2).merged(2, 4)


def self_attention(
    call: Call,
    project: Callable[[Tensor], Tensor],
    weights: Tensor,
    mask: Tensor | None,
    score_bias: Tensor | None,
) -> Tensor:
    """`project` multiplies the node's input by some columns of the packed `weights`."""
    call.choice("do_rotary", 0, (0,))
    bias = call.optional(2)
    sizes = call.attribute("qkv_hidden_sizes", [weights.shape[1] // 3] * 3)
    columns = np.split(np.arange(sum(sizes)), np.cumsum(sizes[:2]))
    parts = [_plus(project(weights.take(1, c)), bias and bias.take(0, c)) for c in columns]
    return _attend(call, parts, mask, score_bias)


@lowers("Attention", domains=MICROSOFT)
def attention(call: Call) -> Tensor:
    """With no cache and no rotary embedding."""
    allow_inputs(call, 0, 1, 2, 3, 5)
    project = partial(product, call[0])
    return self_attention(call, project, call[1], call.optional(3), call.optional(5))


@lowers("MultiHeadAttention", domains=MICROSOFT)
def multi_head_attention(call: Call) -> Tensor:
    """With separate queries, keys and values, and no cache. If causal, with one query or all."""
    allow_inputs(call, 0, 1, 2, 3, 4, 5)
    parts = [call[0], call[1], call[2]]
    bias = call.optional(3)
    ends = np.cumsum([x.shape[-1] for x in parts])
    biases = (bias and bias.take(0, range(end - x.shape[-1], end)) for x, end in zip(parts, ends))
    return _attend(call, list(map(_plus, parts, biases)), call.optional(4), call.optional(5))
