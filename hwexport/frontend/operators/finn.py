"""The layers of FINN's streamlined models, and QONNX's channels-last operators."""

import numpy as np

from hwexport.frontend.call import Call, Lower, lowers
from hwexport.frontend.operators.normalization import batch_norm
from hwexport.frontend.operators.qonnx import QONNX
from hwexport.frontend.operators.windows import conv, max_pool
from hwexport.frontend.products import product
from hwexport.frontend.tensor import Tensor, Unsupported, concat
from hwexport.ir.graph import checked_shape
from hwexport.ir.ops.floating import StraightThrough
from hwexport.ir.ops.reductions import Pool
from hwexport.ir.ops.window import WindowAxis

FINN = *QONNX, "finn"
CHANNELS_LAST = "qonnx.custom_op.channels_last", "finn.custom_op.channels_last"


def _channels_last(call: Call, lower: Lower, moved: int) -> Tensor:
    """ONNX's operator, on a node whose first `moved` inputs and result have the channels last."""
    operands = [*(call[at].move_axis(-1, 1) for at in range(moved)), *call.operands[moved:]]
    y = lower(call.recast(call.type, operands))
    assert isinstance(y, Tensor)
    return y.move_axis(1, -1)


@lowers("Conv", domains=CHANNELS_LAST)
def conv_last(call: Call) -> Tensor:
    """As ONNX's, with the channels of the input and of the weights last."""
    return _channels_last(call, conv, 2)


@lowers("MaxPool", domains=CHANNELS_LAST)
@lowers("MaxPoolNHWC", domains=FINN)
def max_pool_last(call: Call) -> Tensor:
    """As ONNX's MaxPool, with the channels last."""
    return _channels_last(call, max_pool, 1)


@lowers("BatchNormalization", domains=CHANNELS_LAST)
def batch_norm_last(call: Call) -> Tensor:
    """As ONNX's, with the channels last."""
    return _channels_last(call, batch_norm, 1)


@lowers("XnorPopcountMatMul", domains=FINN)
def xnor_popcount(call: Call) -> Tensor:
    a, b = ((call[at] * 2 - 1).as_quantized() for at in (0, 1))
    return (product(a, b) + a.shape[-1]) / 2


@lowers("DebugMarker", domains=FINN)
def debug_marker(call: Call) -> Tensor:
    call.ignore("export_debug_name")
    return call[0]


def _image(call: Call) -> Tensor:
    if call[0].rank != 4:
        raise Unsupported(f"its input has the shape {list(call[0].shape)}, and needs four axes")
    return call[0]


@lowers("QuantAvgPool2d", domains=FINN)
def quant_average_pool(call: Call) -> Tensor:
    call.ignore("signed")  # it describes the result, and does not change it
    axis = 3 if call.choice("data_layout", "NCHW", ("NCHW", "NHWC")) == "NHWC" else 1
    kernel = call.attribute("kernel")
    window = (WindowAxis(kernel, call.attribute("stride")),) * 2
    total = _image(call).move_axis(axis, 3).apply(Pool("sum", window))
    greatest = ((1 << call.choice("ibits", 1, range(1, 33))) - 1) * kernel**2
    shift = max(greatest.bit_length() - call.choice("obits", 1, range(1, 33)), 0)
    whole = total.round("even", through=StraightThrough())
    return whole.round("floor", 2.0**shift, through=StraightThrough()).move_axis(3, axis)


def _for_each(call: Call, name: str, default: int, count: int) -> list[int]:
    """An attribute with `count` entries. Older files have one number for all of them."""
    return list(map(int, np.broadcast_to(call.attribute(name, default), count)))


@lowers("Im2Col", domains=FINN)
def im2col(call: Call) -> Tensor:
    """With zeros as padding."""
    call.ignore("input_shape", "depthwise")  # hints for FINN's later steps
    call.choice("pad_value", 0, (0,))
    x = _image(call)
    sizes = (_for_each(call, name, 1, 2) for name in ("kernel_size", "stride", "dilations"))
    pads = _for_each(call, "pad_amount", 0, 4)
    window = [WindowAxis(*row) for row in zip(*sizes, pads[:2], pads[2:])]
    batch, *lengths, channels = x.shape
    _, height, width, _ = Pool("sum", tuple(window)).infer(x.shape)
    shape = checked_shape([batch, height, window[0].kernel, width, window[1].kernel, channels])
    for axis, (window_axis, length) in enumerate(zip(window, lengths), 1):
        taps = window_axis.taps(length).ravel()
        inside = (taps >= 0) & (taps < length)
        if not inside.all():
            x = concat([x, x.like(np.zeros((*x.shape[:axis], 1, *x.shape[axis + 1 :])))], axis)
        x = x.take(axis, np.where(inside, taps, length))
    return x.reshape(shape).move_axis(2, 3).merged(3, 6)
