"""Dynamic quantization, as onnxruntime's `quantize_dynamic` and its optimiser write it.

The model finds a scale and a zero point for each sample. The float graph does the same, so the
weights stay the model's own integers, and the products see the model's own codes.
"""

import numpy as np

from hwexport.frontend.call import MICROSOFT, Call, lowers
from hwexport.frontend.dynamic_scales import UNSEEN_SCALE
from hwexport.frontend.operators.quantized import centered, dequantized_by
from hwexport.frontend.operators.recurrent import recurrent_layer
from hwexport.frontend.operators.transformers import allow_inputs, embed, self_attention
from hwexport.frontend.products import product, weighted_sum
from hwexport.frontend.tensor import Tensor, Unsupported
from hwexport.ir.graph import Array
from hwexport.ir.ops.floating import Arithmetic, StraightThrough

_TOP = 255
_LEAST_SPAN = 1e-30
"""Keeps a tensor of zeros from being divided by zero."""


def _quantized(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The uint8 codes of `x`, and the scale and zero point that span it and zero."""
    below, above = (side.reduce("max", range(x.rank)).clip(lo=0) for side in (-x, x))
    scale = (below + above).clip(lo=_LEAST_SPAN, slope=0) / _TOP
    divide = Arithmetic("divide", single=True)
    zero = below.apply(divide, scale).round(lo=0, hi=_TOP, through=StraightThrough(slope=0))
    steps = x.apply(divide, scale).round(lo=-_TOP, hi=_TOP, through=StraightThrough())
    codes = (steps + zero).clip(0, _TOP, slope=1)
    return codes.typed(np.uint8), scale.reshape(()), zero.reshape(()).typed(np.uint8)


@lowers("DynamicQuantizeLinear", folds=True)
def dynamic_quantize(call: Call) -> tuple[Tensor, Tensor, Tensor]:
    """See [dynamic quantization](optimized.md#dynamic-quantization)."""
    codes, scale, zero = _quantized(call[0])
    if not call.attribute(UNSEEN_SCALE, 0):  # a tensor of zeros has the scale 1
        peak = abs(call[0]).reduce("max", range(call[0].rank)).reshape(())
        scale = peak.positive().select(scale, scale.like(1.0))
    return codes, scale, zero


def _by_column(call: Call, at: int, scale_at: int, zero_at: int) -> Tensor:
    """The dequantized weights of input `at`, which have one format or one for each column."""
    return dequantized_by(call[at], call[scale_at], call.optional(zero_at), -1)


def _scaled_product(call: Call, codes: Tensor, scale: Tensor, *indices: int) -> Tensor:
    """`codes` times input 1. `indices` are those of its scale, its zero point and the bias."""
    scale_at, zero_at, bias_at = indices
    sums = product(codes, centered(call[1], call.optional(zero_at), -1))
    y = sums * scale * _scalar_if_single(call[scale_at])
    bias = call.optional(bias_at)
    return (y + bias if bias else y).typed(call[scale_at].dtype)


def _scalar_if_single(x: Tensor) -> Tensor:
    return x.reshape(()) if x.shape == (1,) else x


@lowers("DynamicQuantizeMatMul", domains=MICROSOFT)
def dynamic_matmul(call: Call) -> Tensor:
    codes, scale, zero = _quantized(call[0])
    return _scaled_product(call, codes - zero, scale, 2, 3, 4)


@lowers("MatMulIntegerToFloat", domains=MICROSOFT)
def matmul_to_float(call: Call) -> Tensor:
    codes = centered(call[0], call.optional(4), -2)
    return _scaled_product(call, codes, _scalar_if_single(call[2]), 3, 5, 6)


def _dynamic_dense(x: Tensor, source: Tensor, weights: Array) -> Tensor:
    codes, scale, zero = _quantized(x)
    return weighted_sum(codes - zero, source, weights).typed(x.dtype) * scale


def _lstm_weights(call: Call, at: int, scale_at: int) -> Tensor:
    """Dequantized, and in the order of ONNX's LSTM: [direction, gate and unit, input]."""
    if call[at].rank != 3:
        raise Unsupported(f"its input {at} needs three axes")
    scale, zero = (call[i].reshape((call[at].shape[0], 1, -1)) for i in (scale_at, scale_at + 1))
    return dequantized_by(call[at], scale, zero, -1).move_axis(1, 2)


@lowers("DynamicQuantizeLSTM", domains=MICROSOFT)
def dynamic_lstm(call: Call) -> list[Tensor]:
    """The input has one format for the whole sequence, and the state has one for each step."""
    for index, role in (1, "W"), (2, "R"), (8, "W_scale"), (10, "R_scale"):
        call.constant(index, role)
    x = call[0]
    if lengths := call.optional(4):  # steps past the longest sequence do not widen the format
        steps = np.arange(x.shape[0]).reshape(-1, 1, 1)
        x = (lengths.reduce("max", [0]) - steps).positive().select(x, x.like(0.0))
    operands = [x, _lstm_weights(call, 1, 8), _lstm_weights(call, 2, 10), *call.operands[3:8]]
    return recurrent_layer(call.recast("LSTM", operands), _dynamic_dense)


@lowers("QAttention", domains=MICROSOFT)
def quantized_attention(call: Call) -> Tensor:
    """With no cache and no rotary embedding."""
    allow_inputs(call, *range(8))
    call.choice("past_present_share_buffer", 0, (0,))
    codes = centered(call[0], call.optional(6), -1)
    scale = _scalar_if_single(call[3])

    def project(weights: Tensor) -> Tensor:
        return product(codes, weights).typed(scale.dtype) * scale

    return self_attention(call, project, _by_column(call, 1, 4, 7), call.optional(5), None)


@lowers("QEmbedLayerNormalization", domains=MICROSOFT)
def quantized_embed(call: Call) -> list[Tensor]:
    tables = [call.optional(at) and _by_column(call, at, at + 6, at + 11) for at in range(2, 7)]
    operands = [call[0], call.optional(1), *tables, call.optional(7)]
    y, lengths, _ = embed(call.recast("EmbedLayerNormalization", operands))
    return [y, lengths]
