"""QONNX's quantizers, as Brevitas and QKeras export them."""

import numpy as np

from hwexport.frontend.call import Call, lowers
from hwexport.frontend.operators.quantized import dequantize, rounded
from hwexport.frontend.tensor import Tensor, Unsupported, floats
from hwexport.ir.graph import Array
from hwexport.ir.ops.floating import StraightThrough

QONNX = "qonnx.custom_op.general", "finn.custom_op.general", "onnx.brevitas"


def _qonnx_round(call: Call, default: str, x: Tensor, scale: Array, lo: float, hi: float) -> Tensor:
    mode = call.attribute("rounding_mode", default).upper()
    direct = {"ROUND": "even", "HALF_EVEN": "even", "FLOOR": "floor", "CEIL": "ceil"}
    if mode in direct:
        return rounded(x, direct[mode], scale, 0, lo, hi)
    # The other modes are symmetric. Each rounds the magnitude like this, after an offset.
    symmetric = {
        "DOWN": ("floor", 0),
        "ROUND_TO_ZERO": ("floor", 0),
        "UP": ("ceil", 0),
        "HALF_UP": ("floor", 0.5),
        "HALF_DOWN": ("ceil", -0.5),
    }
    if mode not in symmetric:
        raise Unsupported(f"rounding_mode={mode} is not supported")
    direction, offset = symmetric[mode]
    # The first half carries the gradient of both. Below zero it rounds the other way.
    lowest = lo if offset else lo + (1 if direction == "ceil" else -1)
    above = rounded(x + offset * scale, direction, scale, 0, 0, hi, StraightThrough(lowest, hi))
    below = rounded(offset * scale - x, direction, scale, 0, 0, -lo, StraightThrough(slope=0))
    return above - below


def _bit_width(call: Call, at: int) -> int:
    widths = np.unique(call.constant(at, "bit width"))
    if len(widths) != 1 or widths[0] != int(widths[0]) or widths[0] < 1:
        raise Unsupported("its bit width is not one positive whole number")
    return int(widths[0])


def _code_range(call: Call, bits: int) -> tuple[int, int]:
    narrow = call.attribute("narrow", 0)
    if call.attribute("signed", 1):
        return -(1 << bits - 1) + narrow, (1 << bits - 1) - 1
    return 0, (1 << bits) - 1 - narrow


def _bipolar(x: Tensor) -> Tensor:
    """The sign. Its gradient is one from -1 to 1, as in binarized networks."""
    return x.round("floor", zero=1, lo=0, hi=1, through=StraightThrough(0, 1, 0.5)) * 2 - 1


@lowers("Quant", "IntQuant", domains=QONNX, folds=True)
def quant(call: Call) -> Tensor:
    scale = floats(call.constant(1, "scale"))
    zero = floats(call.constant(2, "zeropoint"))
    x = call[0] + zero * scale
    bits = _bit_width(call, 3)
    lo, hi = _code_range(call, bits)
    if bits == 1 and call.attribute("signed", 1):
        call.ignore("rounding_mode")  # one signed bit is the sign
        return dequantize(_bipolar(x), scale, zero)
    return dequantize(_qonnx_round(call, "ROUND", x, scale, lo, hi), scale, zero)


@lowers("BipolarQuant", domains=QONNX, folds=True)
def bipolar_quant(call: Call) -> Tensor:
    return dequantize(_bipolar(call[0]), floats(call.constant(1, "scale")), floats(0))


@lowers("Trunc", domains=QONNX, folds=True)
def trunc(call: Call) -> Tensor:
    scale = floats(call.constant(1, "scale"))
    zero = floats(call.constant(2, "zeropoint"))
    codes = (call[0] + zero * scale).round("even", scale, through=StraightThrough())
    bits = _bit_width(call, 3)
    if len(call.operands) == 5:  # the first version drops low bits and keeps the scale
        step = floats(2.0 ** (bits - _bit_width(call, 4)))
        return dequantize(_qonnx_round(call, "FLOOR", codes, step, -np.inf, np.inf), scale, zero)
    out_scale = floats(call.constant(4, "out_scale"))
    step = floats(2 ** np.round(np.log2(out_scale / scale)))
    lo, hi = _code_range(call, _bit_width(call, 5))
    return dequantize(_qonnx_round(call, "FLOOR", codes, step, lo, hi), out_scale, zero / step)
