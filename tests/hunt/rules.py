"""The steps that random models are made of. Each takes a `Draft` and a tensor, and gives one."""

import numpy as np
from onnx import helper, parser

from hwexport.frontend.operators.activations import FUNCTIONS
from hwexport.frontend.operators.qonnx import QONNX
from tests.hunt.draft import SIZES, Discard, value_info

RULES = []
"""Each is here as many times as its weight."""
ML = "ai.onnx.ml"
MS = "com.microsoft"


def rule(weight=1, takes="f4"):
    """Its operand is cast to the type `takes`. With None, any type will do."""

    def register(build):
        RULES.extend([lambda m, x: build(m, m.cast(x, takes or x.dtype))] * weight)
        return build

    return register


def maybe(m, item):
    return item if m.odds() else None


def window(m, x):
    count = x.rank - 2
    kernel = m.each(count, 1, 2, 3, 3, 4, 5)
    settings = {"kernel_shape": kernel, "strides": maybe(m, m.each(count, 1, 1, 2, 3))}
    if m.odds(0.2):
        mode = m.pick("SAME_UPPER", "SAME_LOWER", "VALID")
        # Where a stride passes the kernel, onnxruntime pads by a negative amount.
        strides = [min(pair) for pair in zip(kernel, settings["strides"] or [1] * count)]
        if mode == "VALID" and np.any(np.array(kernel) > x.shape[2:]):
            raise Discard
        return {"kernel_shape": kernel, "strides": strides, "auto_pad": mode}
    settings["pads"] = [m.r.randrange(k) for k in kernel * 2]
    settings["dilations"] = m.each(count, 1, 2, 3) if m.odds(0.3) else None
    spans = (np.array(kernel) - 1) * (settings["dilations"] or 1) + 1
    if np.any(spans > x.shape[2:] + np.reshape(settings["pads"], (2, -1)).sum(0)):
        raise Discard
    return settings


def filters(m, x):
    """The shape of a convolution's weights, and its attributes."""
    c = x.shape[1]
    settings = window(m, x)
    group = m.pick(1, 1, c, m.pick(*(n for n in range(1, c + 1) if c % n == 0)))
    outputs = m.pick(*SIZES) if group == 1 else group * m.pick(1, 1, 2, 3)
    return (outputs, c // group, *settings["kernel_shape"]), settings | {"group": group}


@rule(12)
def conv(m, x):
    x = m.ranked(x, x.rank if x.rank in (3, 4) else m.pick(3, 4, 4))
    shape, settings = filters(m, x)
    y = m.op("Conv", x, m.weights(*shape), B=maybe(m, m.numbers(shape[0])), **settings)
    return m.relu(y) if m.odds(0.4) else y


@rule(3)
def conv_transpose(m, x):
    x = m.ranked(x, m.pick(3, 4))
    (outputs, inputs, *kernel), settings = filters(m, x)
    group = settings["group"]
    strides = settings["strides"] or [1] * len(kernel)
    if "pads" in settings and m.odds(0.2):
        settings |= {"pads": None, "output_shape": [n * s for n, s in zip(x.shape[2:], strides)]}
    elif m.odds():
        settings["output_padding"] = [m.r.randrange(s) for s in strides]
    w = m.weights(inputs * group, outputs // group, *kernel)
    return m.op("ConvTranspose", x, w, B=maybe(m, m.numbers(outputs)), **settings)


@rule(6)
def pool(m, x):
    x = m.ranked(x, x.rank if 3 <= x.rank <= 5 else m.pick(3, 4, 4, 5))
    if m.odds(0.2):
        return m.op(m.pick("GlobalAveragePool", "GlobalMaxPool"), x)
    settings = window(m, x) | {"count_include_pad": m.pick(0, 1), "storage_order": m.pick(0, 1)}
    ceil = "pads" in settings and not settings["dilations"] and m.odds(0.3)
    return m.op(m.pick("MaxPool", "AveragePool"), x, ceil_mode=int(ceil), **settings)


@rule(6)
def gemm(m, x):
    x = m.op("Flatten", x, axis=m.pick(min(x.rank, 1), m.axis(x)))
    flip_a = int(m.odds(0.2))
    flip_b = m.pick(0, 1)
    n = m.pick(*SIZES)
    w = m.weights(n, x.shape[1 - flip_a])
    factors = {"alpha": maybe(m, m.r.uniform(-2, 2)), "beta": maybe(m, m.r.uniform(-2, 2))}
    bias = m.numbers(*m.narrower([x.shape[flip_a], n]))
    y = m.op("Gemm", x, w if flip_b else w.T, bias, transA=flip_a, transB=flip_b, **factors)
    return m.relu(y) if m.odds(0.4) else y


def swapped(m, x):
    return m.op("Transpose", x, perm=[*range(x.rank - 2), x.rank - 1, x.rank - 2])


@rule(5)
def matmul(m, x):
    x = m.ranked(x, max(x.rank, 2))
    n = m.pick(*SIZES)
    match m.pick("right", "right", "left", "vector", "stacked", "live", "live"):
        case "right":
            return m.op("MatMul", x, m.weights(n, x.shape[-1]).T)
        case "left":
            return m.op("MatMul", m.weights(n, x.shape[-2]), x)
        case "vector":
            return m.op("MatMul", x, m.numbers(x.shape[-1]))
        case "stacked":
            return m.op("MatMul", x, m.numbers(*m.narrower(x.shape[:-2]), x.shape[-1], n))
    return m.op("MatMul", *m.r.sample([x, swapped(m, m.twin(x))], 2))


DOMAINS = {
    **dict.fromkeys(("Acos", "Asin", "Atanh"), (-0.9, 0.9)),
    **dict.fromkeys(("Cos", "Sin", "Cosh", "Sinh", "Exp"), (-6, 6)),
    **dict.fromkeys(("Log", "Reciprocal"), (0.05, 1e4)),
    "Acosh": (1.1, 1e4),
    "Sqrt": (1e-3, 1e6),
    "Tan": (-1.3, 1.3),
}


@rule(8)
def function(m, x):
    name = m.pick(*FUNCTIONS, "Gelu", "Shrink", "ThresholdedRelu", "Sigmoid", "Tanh")
    settings = {k: maybe(m, m.r.uniform(0.1, 2)) for k in ("alpha", "beta", "gamma", "lambd")}
    x = m.within(x, *DOMAINS.get(name, (-np.inf, np.inf)))
    if name == "Gelu" and m.opset < 20:
        return m.op(name, x, domain=MS)
    return m.op(name, x, approximate=m.pick("none", "tanh"), **settings)


@rule(4)
def piecewise(m, x):
    lo, hi = sorted(m.rng.choice(x.data.ravel(), 2).tolist())
    name = m.pick("Relu", "Abs", "Neg", "Clip", "Clip", "PRelu")
    slopes = [m.numbers(*m.narrower(x.shape))] * (name == "PRelu")
    return m.op(name, x, *slopes, min=maybe(m, lo), max=maybe(m, hi))


@rule(2)
def rounding(m, x):
    return m.op(
        m.pick("Floor", "Ceil", "Round", "Sign"),
        m.op("Mul", x, m.pick(1, 2, 2.3 / x.peak, 9.1 / x.peak)),
    )


@rule(10, takes=None)
def arithmetic(m, x):
    if x.dtype == bool:
        return logic(m, x)
    name = m.pick("Add", "Add", "Sub", "Mul", "Mul", "Min", "Max", "Sum", "Mean")
    operands = [x, m.partner(x)] + [m.partner(x)] * (
        name[1:] not in ("dd", "ub", "ul") and m.odds()
    )
    y = m.op(name, *m.r.sample(operands, len(operands)))
    if x.dtype.kind == "i" and x.dtype.itemsize >= 4 and y.peak > 1e4:
        raise Discard  # a product of such would wrap, which wide integers do not here
    return y


@rule(2)
def divide(m, x):
    if m.odds(0.3):
        shape = m.narrower(x.shape)
        return m.op("Div", x, m.rng.choice([-1, 1], shape) * m.rng.uniform(0.1, 9, shape))
    divisor = m.within(x, *m.pick((0.2, 50), (-50, -0.2)))
    return m.op("Div", m.partner(x), divisor)


@rule()
def power(m, x):
    match m.pick("whole", "fraction", "base"):
        case "whole":
            return m.op("Pow", x, m.pick(0, 1, 2, 3))
        case "base":
            return m.op("Pow", m.pick(0.5, 2, 10), m.within(x, -2, 2))
    return m.op("Pow", m.within(x, 0.2, 9), m.rng.choice([-1.5, 0.5, 1, 2], m.narrower(x.shape)))


@rule(2, takes=None)
def integers(m, x):
    if x.dtype.kind not in "iu":
        x = m.op("Mul", m.cast(x, "f4"), m.pick(5, 100) / x.peak)
    x = m.cast(m.cast(x, "i4"), m.pick("i1", "u1", "i2", "u2", "i4", "i8"))
    divisors = [1, 2, 3, 7, 10] + [-2, -5] * (x.dtype.kind == "i")
    divisor = m.const(m.rng.choice(divisors, m.narrower(x.shape)), x.dtype)
    if m.odds(0.3):
        return m.op(m.pick("Abs", "Neg", "Sign", "Identity"), x)
    return m.op(m.pick("Div", "Mod", "Add", "Mul"), x, divisor, fmod=m.pick(0, 1))


@rule(takes=None)
def cast(m, x):
    if x.dtype.kind == "f":
        return m.cast(m.op("Identity", m.cast(x, m.pick("f8", "?"))), "f4")
    return m.op("CastLike", x, m.const(0, m.pick("f4", "i1", "u1", "?")))


def condition(m, x):
    names = "Less", "LessOrEqual", "Equal", "Greater", "GreaterOrEqual"
    return x if x.dtype == bool else m.op(m.pick(*names), *m.r.sample([x, m.partner(x)], 2))


@rule(2, takes=None)
def logic(m, x):
    x = condition(m, x)
    name = m.pick("And", "Or", "Xor", "Not")
    return m.op(name, x) if name == "Not" else m.op(name, x, m.partner(x))


@rule(2)
def where(m, x):
    fixed = m.odds(0.3) and m.const(m.rng.random(m.narrower(x.shape)) < 0.5, bool)
    return m.op("Where", fixed or condition(m, m.twin(x)), *m.r.sample([x, m.partner(x)], 2))


@rule(4)
def reduce(m, x):
    kinds = "Sum Mean Max Min Sum Mean Max Prod L1 L2 SumSquare LogSum LogSumExp"
    kind = m.pick(*kinds.split())
    ranges = {"LogSum": (0.1, 1e4), "Prod": (0.8, 1.25), "LogSumExp": (-30, 30)}
    x = m.within(x, *ranges.get(kind, (-np.inf, np.inf)))
    settings = {"axes": m.axes(x) if m.odds(0.9) else None, "keepdims": int(m.odds(0.7))}
    y = m.op(f"Reduce{kind}", x, noop_with_empty_axes=int(m.odds(0.2)), **settings)
    return m.op(m.pick("Sub", "Mul"), x, y) if settings["keepdims"] and m.odds() else y


@rule(2, takes=None)
def arg_extreme(m, x):
    settings = {"keepdims": m.pick(0, 1), "select_last_index": m.pick(0, 1)}
    return m.op(m.pick("ArgMax", "ArgMin"), x, axis=m.axis(x), **settings)


@rule(3)
def softmax(m, x):
    x = m.within(x, -20, 20)
    if m.odds(0.2):
        masked = m.op(
            "Add",
            x,
            -1e4
            * (m.rng.random(x.shape[-1:]) < 0.3)
            * (np.arange(x.shape[-1] if x.rank else 1) > 0),
        )
        return m.op("Softmax", masked, axis=masked.rank - 1)
    return m.op(m.pick("Softmax", "Softmax", "LogSoftmax"), x, axis=m.axis(x))


@rule(2)
def batch_norm(m, x):
    x = m.ranked(x, max(x.rank, 2))
    c = x.shape[1]
    epsilon = maybe(m, m.pick(1e-3, 0.5))
    parameters = m.numbers(c), m.numbers(c), m.numbers(c, size=x.peak), m.rng.uniform(0, 2, c)
    return m.op("BatchNormalization", x, *parameters, epsilon=epsilon, momentum=maybe(m, 0.8))


@rule(4)
def normalize(m, x):
    x = m.ranked(x, max(x.rank, 3))
    epsilon = maybe(m, m.pick(1e-3, 0.5))
    axis = m.axis(x)
    c = x.shape[1]
    name = m.pick("Layer", "Layer", "RMS", "Instance", "Group", "Lp") + "Normalization"
    if name == "RMSNormalization" and m.opset < 23:  # onnxruntime's own name for it
        return m.op("SimplifiedLayerNormalization", x, m.numbers(x.shape[-1]))
    if name[:3] in ("Ins", "Gro"):  # onnxruntime errs where the variance is tiny
        epsilon = m.pick(1e-3, 0.5) * x.peak**2
    shape = x.shape[axis:] if name[:3] in ("Lay", "RMS") else [c]
    operands = [m.numbers(*shape) for _ in range({"Lp": 0, "RM": 1}.get(name[:2], 2))]
    groups = m.pick(*(n for n in range(1, c + 1) if c % n == 0))
    return m.op(name, x, *operands, axis=axis, epsilon=epsilon, num_groups=groups, p=m.pick(1, 2))


@rule(3)
def resize(m, x):
    x = m.ranked(x, 4)
    mode = m.pick("nearest", "nearest", "linear", "cubic")
    scales = [1.0, 1.0, *m.each(2, 0.5, 0.75, 1.0, 1.5, 2.0, 3.0)]
    if m.opset < 11:
        return m.op("Upsample" if m.opset < 10 else "Resize", x, scales, mode=mode)
    # onnxruntime's single precision tips the ties of `nearest`, unless the positions are exact.
    smooth = mode != "nearest"
    transforms = "half_pixel pytorch_half_pixel asymmetric" + " align_corners" * smooth
    transforms += " half_pixel_symmetric" * (smooth and m.opset >= 19)
    settings = {
        "coordinate_transformation_mode": m.pick(*transforms.split()),
        "nearest_mode": m.pick("round_prefer_floor", "round_prefer_ceil", "floor", "ceil"),
        "cubic_coeff_a": maybe(m, -0.5),
        "exclude_outside": int(mode == "cubic" and m.odds()),
    }
    sizes = [max(int(n * s), 1) for n, s in zip(x.shape, scales)]
    if tuple(sizes) == x.shape:
        raise Discard  # onnxruntime copies the input, whatever the scales
    empty = np.zeros(0) if m.opset < 13 else None
    sized = {"scales": empty, "sizes": sizes} if m.odds() and smooth else {"scales": scales}
    return m.op("Resize", x, roi=empty, mode=mode, **sized, **settings)


@rule(4, takes=None)
def transpose(m, x):
    return m.op("Transpose", x, perm=m.r.sample(range(x.rank), x.rank) or None)


@rule(3, takes=None)
def reshape(m, x):
    match m.pick("rank", "rank", "squeeze", "unsqueeze", "computed", "dropout"):
        case "rank":
            return m.ranked(x, m.r.randint(1, 5))
        case "squeeze":
            return m.op("Squeeze", x, axes=[a for a, n in enumerate(x.shape) if n == 1][:2] or None)
        case "unsqueeze":
            return m.op("Unsqueeze", x, axes=[m.r.randint(0, x.rank)])
        case "dropout":
            return m.op("Dropout", x, ratio=0.3)
    size = m.op("Unsqueeze", m.op("Size", x), axes=[0])
    return m.op("Reshape", m.op("Reshape", x, size), m.op("Shape", m.op("Transpose", x)))


@rule(4, takes=None)
def concat(m, x):
    parts = [x, *(m.twin(x) for _ in range(m.pick(1, 1, 2)))]
    if m.odds(0.2):
        parts.append(m.const(x.data[0], x.dtype))
    return m.op("Concat", *m.r.sample(parts, len(parts)), axis=m.axis(x))


@rule(2, takes=None)
def split(m, x):
    axis = m.axis(x)
    first = m.r.randint(1, x.shape[axis])
    parts = m.op("Split", x, split=[first, x.shape[axis] - first], axis=axis, results=2)
    return m.op("Concat", *parts[::-1], axis=axis) if m.odds() else m.pick(*parts)


@rule(3, takes=None)
def crop(m, x):
    axes = m.axes(x)
    steps = m.each(len(axes), 1, 1, 2, 3, -1, -2) if m.opset >= 10 else [1] * len(axes)
    spans = [(m.r.randrange(x.shape[a]) // 2, m.pick(-1, x.shape[a], 2**62)) for a in axes]
    starts, ends = zip(*((lo, hi) if s > 0 else (hi, -99) for (lo, hi), s in zip(spans, steps)))
    return m.op("Slice", x, starts=starts, ends=ends, axes=axes, steps=steps)


@rule(3)
def pad(m, x):
    x = m.ranked(x, max(x.rank, 1))
    mode = m.pick("constant", "constant", "edge", "reflect", "wrap")
    amounts = (0, 0, 0, 1, 2) + (-1,) * (mode == "constant")
    pads = [min(m.pick(*amounts), n - (mode == "reflect")) for n in x.shape * 2]
    if (mode == "wrap" and m.opset < 19) or any(n < 3 and p < 0 for n, p in zip(x.shape * 2, pads)):
        raise Discard
    value = maybe(m, m.r.uniform(-2, 2) * x.peak)
    return m.op("Pad", x, pads=pads, mode=mode, value=value, constant_value=value)


@rule(2, takes=None)
def gather(m, x):
    axis = m.axis(x)
    if m.odds(0.2):
        return m.op("GatherND", x, indices=m.rng.randint(0, x.shape[:2], (3, len(x.shape[:2]))))
    length = x.shape[axis]
    shape = m.each(m.pick(0, 1, 1, 2), 1, 2, 5)
    return m.op("Gather", x, indices=m.rng.randint(-length, length, shape), axis=axis)


@rule(2)
def gather_at_run_time(m, x):
    axis = m.axis(x)
    picks = m.op("ArgMax", m.twin(x), axis=axis, keepdims=m.pick(0, 1))
    if m.odds():
        return m.op("Gather", m.numbers(x.shape[axis], m.pick(1, 3, 4)), picks)
    return m.op("Gather", x, picks, axis=axis)


@rule(takes=None)
def repeat(m, x):
    if m.odds():
        return m.op("Tile", x, m.ints(*m.each(x.rank, 1, 1, 2, 3)))
    return m.op("Expand", x, m.ints(m.pick(1, 2), *(n if n > 1 else m.pick(1, 3) for n in x.shape)))


@rule(2)
def depth_and_space(m, x):
    name = m.pick("DepthToSpace", "SpaceToDepth")
    mode = m.pick("DCR", "CRD")
    return m.op(name, m.ranked(x, 4), blocksize=m.pick(2, 2, 3), mode=mode)


@rule()
def constant_branch(m, x):
    def body(name):
        node = helper.make_node(name, [x], [f"{name}{len(m.nodes)}"])
        return helper.make_graph([node], name, [], [value_info(node.output[0], x.data)])

    return m.op("If", m.const(m.odds(), bool), then_branch=body("Tanh"), else_branch=body("Abs"))


@rule(2)
def classical(m, x):
    x = m.ranked(x, 2)
    c = x.shape[1]
    n = m.pick(2, 3, 5)
    transform = m.pick("NONE", "LOGISTIC", "SOFTMAX")
    linear = {"coefficients": m.weights(n, c).ravel().tolist(), "intercepts": m.numbers(n).tolist()}
    match m.pick("scaler", "normalizer", "binarizer", "regressor", "classifier", "extractor"):
        case "scaler":
            factors = {key: m.numbers(c).tolist() for key in ("offset", "scale")}
            return m.op("Scaler", x, domain=ML, **factors)
        case "normalizer":
            return m.op(
                "Normalizer", m.within(x, 0.1, 99), norm=m.pick("L1", "L2", "MAX"), domain=ML
            )
        case "binarizer":
            return m.op("Binarizer", x, threshold=float(x.data.mean()), domain=ML)
        case "regressor":
            return m.op("LinearRegressor", x, targets=n, domain=ML, **linear)
        case "extractor":
            return m.op("ArrayFeatureExtractor", x, m.ints(*m.rng.randint(0, c, n)), domain=ML)
    linear |= {"classlabels_ints": m.r.sample(range(-9, 300), n), "post_transform": transform}
    return m.pick(*m.op("LinearClassifier", x, results=2, domain=ML, **linear))


def grid(m, peak, dtype):
    """A scale and a zero point."""
    scale = peak / m.pick(20, 127, 300)
    scale = 2.0 ** np.round(np.log2(scale)) if m.odds() else scale
    middle = 128 * (np.dtype(dtype).kind == "u")
    return m.const(scale), m.const(middle + m.pick(0, 0, -100, 7), dtype)


def codes(m, x, dtype="u1"):
    form = grid(m, x.peak, dtype)
    return m.op("QuantizeLinear", x, *form), *form


def integer_weights(m, shape, dtype):
    """Small ones, or onnxruntime's own sums saturate on some processors."""
    middle = 128 * (dtype == "u1")
    w = m.const(middle + m.rng.randint(-60, 61, shape), dtype)
    return w, m.const(0.01), m.const(middle + m.pick(0, 0, 3), dtype)


@rule(4)
def quantize_and_dequantize(m, x):
    dtype = m.pick("u1", "i1", *("i2", "u2") * (m.opset >= 21))
    if m.opset >= 13 and m.odds(0.3):
        axis = m.axis(x)
        scales = m.const(x.peak / m.rng.uniform(20, 200, x.shape[axis]))
        form = scales, m.const(m.rng.randint(0, 100, x.shape[axis]), dtype)
        return m.op(
            "DequantizeLinear", m.op("QuantizeLinear", x, *form, axis=axis), *form, axis=axis
        )
    y = m.op("DequantizeLinear", *codes(m, x, dtype))
    if x.rank and m.odds():
        w = integer_weights(m, (x.shape[-1], m.pick(*SIZES)), "i1")
        return m.op("MatMul", y, m.op("DequantizeLinear", *w))
    return y


@rule(3)
def integer_layer(m, x):
    name = m.pick("QLinearConv", "ConvInteger", "QLinearMatMul", "MatMulInteger", "QGemm")
    x = m.ranked(x, 4 if "Conv" in name else 2)
    shape, settings = filters(m, x) if "Conv" in name else ((x.shape[1], m.pick(*SIZES)), {})
    a = codes(m, x)
    w = integer_weights(m, shape, m.pick("u1", "i1"))
    form = grid(m, x.peak, "u1")
    if "Integer" in name:
        return m.cast(m.op(name, a[0], w[0], a[2], w[2], **settings), "f4")
    bias = m.const(m.rng.randint(-999, 999, shape["Conv" not in name]), "i4")
    rest = {"QLinearConv": (*form, bias), "QLinearMatMul": form, "QGemm": (bias, *form)}[name]
    y = m.op(name, *a, *w, *rest, domain=MS * (name == "QGemm"), **settings)
    return m.op("DequantizeLinear", y, *form)


@rule(3)
def integer_operator(m, x):
    names = "Add Mul Sigmoid LeakyRelu Softmax AveragePool GlobalAveragePool Concat Where"
    name = m.pick(*names.split())
    x = m.ranked(x, 4) if "Pool" in name else x
    peak = {"Sigmoid": 1, "Softmax": 2, "Mul": x.peak**2}.get(name, x.peak)
    # A scale with no ties, which these kernels of onnxruntime round in ways of their own.
    operands = list(codes(m, x))
    form = (m.const(peak / m.r.uniform(20, 300)), m.const(100, "u1"))
    settings = {}
    if name in ("Add", "Mul", "Concat", "Where"):
        operands += codes(m, m.twin(x))
    match name:
        case "LeakyRelu":
            settings = {"alpha": m.r.random()}
        case "Softmax":  # onnxruntime knows only this format
            form = m.const(1 / 256), m.const(0, "u1")
            settings = {"axis": m.axis(x), "opset": m.pick(11, 13)}
        case "AveragePool":
            last = m.pick(0, 1)
            kernel = [min(m.pick(1, 2, 3), n) for n in x.shape[2 - last : 4 - last]]
            settings = {"kernel_shape": kernel, "channels_last": last}
        case "GlobalAveragePool":
            settings = {"channels_last": m.pick(0, 1)}
        case "Concat":
            settings = {"axis": m.axis(x)}
        case "Where":
            operands.insert(0, condition(m, x))
    operands = [*form, *operands] if name == "Concat" else [*operands, *form]
    y = m.op(f"QLinear{name}", *operands, domain=MS, **settings)
    return m.op("DequantizeLinear", y, *form)


@rule(3)
def qonnx(m, x):
    """onnxruntime gets each operator as a function, which hwexport does not read."""

    def call(name, body, *operands, **attributes):
        formal = ", ".join("xszbc"[: len(operands)])
        text = f'<opset_import: ["": {m.opset}], domain: "d"> f ({formal}) => (y) {{ {body} }}'
        function = parser.parse_function(text)
        function.attribute.extend(attributes)
        return m.op(name, *operands, domain=m.pick(*QONNX), function=function, **attributes)

    def number(name, value):
        return f"{name} = Constant <value = float {{{value}}}> ()"

    def quant(x):
        bits = m.pick(2, 2, 3, 4, 8)
        signed = m.pick(0, 1)
        narrow = m.pick(0, 1)
        lo = -(1 << bits - 1) + narrow if signed else 0
        hi = (1 << bits - signed) - 1 - narrow * (not signed)
        mode = m.pick("Round", "Floor", "Ceil")
        scale = 2.0 ** np.round(np.log2(x.peak / hi))
        body = f"""{number("lo", lo)} {number("hi", hi)} t = Div(x, s) u = Add(t, z) v = Max(u, lo)
            w = Min(v, hi) q = {mode}(w) r = Sub(q, z) y = Mul(r, s)"""
        settings = {"signed": signed, "narrow": narrow, "rounding_mode": mode.upper()}
        operands = x, scale, m.pick(0, 0, 1), bits
        return call(m.pick("Quant", "IntQuant"), body, *operands, **settings), scale

    if m.odds(0.25):
        body = f"{number('o', 0)} n = Neg(s) t = Less(x, o) y = Where(t, n, s)"
        return call("BipolarQuant", body, x, m.pick(1, 0.3))
    y, scale = quant(x)
    if m.odds(0.2):
        body = f"{number('k', 2)} t = Div(x, s) u = Div(t, k) v = Floor(u) y = Mul(v, s)"
        return call("Trunc", body, y, scale, 0, 8, 7, rounding_mode="FLOOR")
    return y
