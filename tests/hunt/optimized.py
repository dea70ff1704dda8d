"""Steps that make what onnxruntime's tools and FINN leave in a file. See `rules.py`."""

import numpy as np
from onnx import parser

from hwexport.frontend.operators.finn import CHANNELS_LAST, FINN
from tests.hunt.draft import SIZES, Discard
from tests.hunt.rules import MS, filters, maybe, rule
from tests.hunt.sequences import tame
from tests.support.optimized import packed, rotary_tables

_ACTIVATIONS = {"Relu": [], "Tanh": [], "LeakyRelu": [0.2], "HardSigmoid": [0.3, 0.4]}


def _function(m, inputs, body):
    """A body from which onnxruntime can run an operator that it does not know."""
    header = f'<domain: "local", opset_import: ["": {m.opset}]>'
    return parser.parse_function(f"{header} f ({inputs}) => (y) {{ {body} }}")


@rule()
def fused_layer(m, x):
    name = m.pick(*_ACTIVATIONS)
    parameters = _ACTIVATIONS[name]
    if m.odds():
        x = m.ranked(x, 2)
        settings = dict(zip(("activation_alpha", "activation_beta"), parameters))
        w = m.weights(m.pick(*SIZES), x.shape[1])
        return m.op("FusedGemm", x, w, transB=1, activation=name, domain=MS, **settings)
    x = m.ranked(x, 4)
    shape, settings = filters(m, x)
    operands = [x, m.weights(*shape), m.numbers(shape[0])]
    if m.odds():
        operands.append(m.op("Conv", x, m.weights(*shape), **settings))
    settings |= {"activation": name, "activation_params": parameters or None}
    return m.op("FusedConv", *operands, domain=MS, **settings)


def _codes(m, *shape):
    """Unsigned, since onnxruntime's sums with signed weights saturate on some processors."""
    return m.const(m.rng.randint(0, 256, shape), np.uint8)


@rule()
def dynamic_quantization(m, x):
    x = m.ranked(x, m.pick(2, 3, 4))
    columns = m.pick(*SIZES)
    w = _codes(m, x.shape[-1], columns)
    w_zero = m.const(m.pick(0, 100, 128), np.uint8)
    if m.odds(0.3):
        return m.op("DynamicQuantizeMatMul", x, w, 0.01, w_zero, m.numbers(columns), domain=MS)
    codes, scale, zero = m.op("DynamicQuantizeLinear", x, results=3)
    if m.odds(0.3):
        return m.op("MatMulIntegerToFloat", codes, w, scale, 0.01, zero, w_zero, domain=MS)
    if x.rank == 4:
        shape, settings = filters(m, x)
        sums = m.op("ConvInteger", codes, _codes(m, *shape), zero, w_zero, **settings)
    else:
        sums = m.op("MatMulInteger", codes, w, zero, w_zero)
    return m.op("Mul", m.cast(sums, "f4"), m.op("Mul", scale, 0.01))


@rule()
def block_weights(m, x):
    x = m.ranked(x, m.pick(1, 2, 2, 3))
    bits = m.pick(4, 4, 8)
    rows = m.pick(*SIZES)
    blocks = -(-x.shape[-1] // 16)
    codes, zeros = (
        m.const(packed(m.rng.randint(0, 1 << bits, shape), bits), np.uint8)
        for shape in ((rows, blocks, 16), (rows, blocks))
    )
    scales = m.weights(rows, blocks) / (1 << bits)
    settings = {"K": x.shape[-1], "N": rows, "bits": bits, "block_size": 16}
    return m.op("MatMulNBits", x, codes, scales, maybe(m, zeros) or "", domain=MS, **settings)


@rule()
def grouped_attention(m, x):
    x = m.within(m.ranked(x, 3), -2, 2)
    batch, tokens, width = x.shape
    held = m.pick(0, 0, 2) if batch == 1 or tokens == 1 else 0
    heads = m.pick(1, 2)
    parts = [m.op("MatMul", x, tame(m, 16 * count, width).T) for count in (heads, 1, 1)]
    past = [tame(m, batch, 1, held, 16) if held else "" for _ in "kv"]
    total = held + tokens
    lengths = m.const([total - 1] * batch, np.int32), m.const(total, np.int32)
    tables = maybe(m, rotary_tables(m, total, 16)) or ()
    settings = {
        "do_rotary": int(bool(tables)),
        "rotary_interleaved": m.pick(0, 1),
        "local_window_size": maybe(m, 2),
        "softcap": maybe(m, 1.5),
    }
    settings |= {"num_heads": heads, "kv_num_heads": 1, "domain": MS, "results": 3}
    return m.op("GroupQueryAttention", *parts, *past, *lengths, *tables, **settings)[0]


@rule()
def multi_threshold(m, x):
    if m.opset < 13 or not x.rank:
        raise Discard
    shape = m.pick(1, x.shape[-1]), m.pick(1, 3, 7, 20)
    steps = np.arange(shape[1]) + m.rng.random((shape[0], 1))
    fractions = steps / shape[1] if m.odds() else m.rng.random(shape)
    thresholds = x.data.min() + np.ptp(x.data) * fractions
    body = """
        last = Constant <value = int64[1] {-1}> ()
        column = Unsqueeze (x, last)
        passed = GreaterOrEqual (column, t)
        ones = Cast <to = 1> (passed)
        y = ReduceSum <keepdims = 0> (ones, last)
    """
    settings = {"data_layout": "NHWC", "domain": m.pick(*FINN)}
    return m.op("MultiThreshold", x, thresholds, function=_function(m, "x, t", body), **settings)


@rule()
def xnor_popcount(m, x):
    x = m.ranked(x, 2)
    bits = m.cast(m.op("Greater", x, float(x.data.mean())), "f4")
    w = m.rng.randint(0, 2, (x.shape[1], m.pick(*SIZES)))
    body = """
        one = Constant <value = float {1}> ()
        not_x = Sub (one, x)
        not_w = Sub (one, w)
        ones = MatMul (x, w)
        zeros = MatMul (not_x, not_w)
        y = Add (ones, zeros)
    """
    function = _function(m, "x, w", body)
    return m.op("XnorPopcountMatMul", bits, w, function=function, domain=m.pick(*FINN))


@rule()
def channels_last(m, x):
    x = m.ranked(x, 4)
    w = m.weights(m.pick(1, 2, 5), m.pick(1, 2, 3), m.pick(1, 2), x.shape[3])
    body = """
        image = Transpose <perm = [0, 3, 1, 2]> (x)
        kernel = Transpose <perm = [0, 3, 1, 2]> (w)
        sums = Conv <pads = [1, 0, 1, 1]> (image, kernel)
        y = Transpose <perm = [0, 2, 3, 1]> (sums)
    """
    settings = {"pads": [1, 0, 1, 1], "domain": m.pick(*CHANNELS_LAST)}
    return m.op("Conv", x, w, function=_function(m, "x, w", body), **settings)
