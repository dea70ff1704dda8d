"""A small model for each operator, or group of them, with its attributes in use.

Each function fills in a `Net` and returns its outputs.
"""

import numpy as np

MODELS = {}


def model(opset=17, decibels=55):
    def register(build):
        MODELS[build.__name__] = build, opset, decibels
        return build

    return register


def steps(g, *shape, name="x", low=-4, high=4, step=0.25):
    """Values on a grid, so that ties and equalities happen."""
    return g.input(
        *shape,
        name=name,
        sampler=lambda n: step * g.rng.randint(low / step, high / step + 1, (n, *shape)),
    )


@model()
def conv_1d(g):
    x = g.conv(g.input(4, 17), 4, 6, (3,), strides=[2], dilations=[2], pads=[3, 1], group=2)
    return g.conv(g.relu(x), 6, 3, (2,), auto_pad="SAME_LOWER")


@model()
def conv_dilated_on_a_batch(g):
    return g.conv(
        g.input(3, 7, 6, batch=2), 3, 5, (2, 3), dilations=[2, 1], strides=[1, 2], pads=[0, 2, 3, 1]
    )


@model()
def conv_channels_last(g):
    x = g.conv(g.op("Transpose", g.input(5, 6, 3), perm=[0, 3, 1, 2]), 3, 4, auto_pad="VALID")
    return g.op("Transpose", x, perm=[0, 2, 3, 1])


@model()
def conv_after_pad_and_before_batch_norm(g):
    x = g.conv(g.op("Pad", g.input(2, 4, 5), g.ints(0, 0, 1, 0, 0, 0, 2, 1)), 2, 3)
    return g.op(
        "BatchNormalization", x, [1.5, -0.5, 0], g.bias(3), g.bias(3), [0.5, 2, 1], epsilon=0.1
    )


@model()
def conv_transpose_grouped(g):
    settings = {
        "strides": [3, 2],
        "dilations": [1, 2],
        "pads": [1, 0, 0, 2],
        "output_padding": [2, 1],
    }
    return g.op(
        "ConvTranspose", g.input(4, 3, 3), g.weights(4, 3, 2, 3), g.bias(6), group=2, **settings
    )


@model()
def conv_transpose_1d(g):
    x = g.input(2, 5)
    w = g.weights(2, 3, 4)
    return [
        g.op("ConvTranspose", x, w, strides=[2], auto_pad="SAME_UPPER"),
        g.op("ConvTranspose", x, w, strides=[3], auto_pad="SAME_LOWER"),
        g.op("ConvTranspose", x, w, strides=[2], output_shape=[11]),
    ]


@model()
def matmul_of_two_inputs(g):
    a = g.input(2, 3, 4)
    b = g.input(1, 5, 4, name="b")
    return g.op("MatMul", a, g.op("Transpose", b, perm=[0, 1, 3, 2]))


@model()
def matmul_with_constants(g):
    x = g.input(3, 4, batch=2)
    left = g.op("MatMul", g.weights(5, 3), x)
    stacked = g.op("MatMul", x, g.weights(2, 4, 2))
    return [left, stacked, g.op("MatMul", x, g.bias(4))]


@model()
def gemm_transposed(g):
    a = g.input(3, batch=4)
    c = g.input(2, batch=None, name="c")
    return g.op("Gemm", a, g.weights(4, 2), c, transA=1, alpha=0.5, beta=-2.0)


@model(opset=19)
def pools(g):
    x = g.input(3, 7, 8)
    return [
        g.pool("MaxPool", x, 3, 2, [1, 0, 0, 1], ceil_mode=1),
        g.pool("MaxPool", x, 2, 1, dilations=[2, 3]),
        g.pool("AveragePool", x, 3, 2, [1, 1, 1, 1], ceil_mode=1, count_include_pad=1),
        g.pool("AveragePool", x, 3, 3, ceil_mode=1),
        g.op("GlobalAveragePool", x),
        g.op("GlobalMaxPool", x),
    ]


@model()
def pools_1d_and_3d(g):
    x = g.input(2, 9)
    v = g.input(2, 3, 4, 3, name="v")
    return [
        g.op("AveragePool", x, kernel_shape=[4], strides=[2], auto_pad="SAME_UPPER"),
        g.op("MaxPool", v, kernel_shape=[2, 2, 2], strides=[1, 2, 1], pads=[1, 0, 0, 0, 1, 0]),
    ]


@model()
def resize_nearest(g):
    x = g.input(2, 3, 4)
    settings = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    return [
        g.op("Resize", x, "", [1, 1, 2, 2], **settings),
        g.op("Resize", x, "", "", g.ints(1, 2, 5, 3)),
    ]


@model()
def resize_linear(g):
    x = g.input(2, 3, 4)
    corners = {"coordinate_transformation_mode": "align_corners"}
    return [
        g.op("Resize", x, "", [1, 1, 2, 1.5], mode="linear"),
        g.op("Resize", x, "", "", g.ints(1, 2, 5, 3), mode="linear", **corners),
    ]


@model()
def resize_by_scales_that_float32_cannot_hold(g):
    x = g.input(1, 15, 12)
    settings = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    return [
        g.op("Resize", x, "", [1, 1, a, b], **settings) for a, b in ((0.4, 1 / 3), (1.2, 2 / 3))
    ]


@model(opset=9)
def upsample(g):
    x = g.input(2, 3, 2)
    return [g.op("Upsample", x, [1, 1, 2, 3], mode=mode) for mode in ("nearest", "linear")]


@model(opset=10)
def resize_of_opset_10(g):
    x = g.input(1, 5, 4)
    return [g.op("Resize", x, [1, 1, 0.6, 1.5], mode=mode) for mode in ("nearest", "linear")]


@model()
def depth_and_space(g):
    x = g.input(8, 2, 4)
    moves = [g.op("DepthToSpace", x, blocksize=2, mode=mode) for mode in ("DCR", "CRD")]
    return [*moves, g.op("SpaceToDepth", x, blocksize=2)]


@model()
def layer_norm(g):
    gain = 10.0 ** g.rng.uniform(-1, 0.5, (96, 3, 1))
    x = g.input(3, 8, sampler=lambda n: gain[:n] * g.rng.uniform(-1, 1, (n, 3, 8)))
    wide = g.op("LayerNormalization", x, g.weights(3, 8), axis=1, epsilon=0.3)
    return [g.op("LayerNormalization", x, 1 + g.bias(8), g.bias(8)), wide]


@model(opset=13, decibels=50)
def layer_norm_spelled_out(g):
    x = g.input(3, 8)
    centered = g.op("Sub", x, g.op("ReduceMean", x, axes=[-1]))
    variance = g.op("ReduceMean", g.op("Pow", centered, 2), axes=[-1])
    return g.op("Div", centered, g.op("Sqrt", g.op("Add", variance, 1e-5)))


@model(opset=21)
def instance_and_group_norm(g):
    x = g.conv(g.input(2, 4, 5), 2, 4)
    groups = g.op("GroupNormalization", x, 1 + g.bias(4), g.bias(4), num_groups=2)
    return [g.op("InstanceNormalization", x, 1 + g.bias(4), g.bias(4)), groups]


@model()
def softmax_on_any_axis(g):
    x = g.input(3, 4, 5, low=-6, high=6)
    return [g.op("Softmax", x, axis=1), g.op("Softmax", x), g.op("LogSoftmax", x, axis=-2)]


@model(opset=11)
def softmax_of_opset_11(g):
    x = g.input(3, 4, low=-3, high=3)
    return [g.op("Softmax", x), g.op("LogSoftmax", x, axis=1)]


@model()
def softmax_under_a_mask(g):
    x = g.input(4, 4, low=-5, high=5)
    mask = np.tri(4)
    chosen = g.op("Where", g.const(mask, bool), x, -1e9)
    return [g.op("Softmax", g.op("Add", x, -1e4 * (1 - mask))), g.op("Softmax", chosen)]


@model()
def softmax_spelled_out(g):
    x = g.input(6, low=-15, high=15)
    powers = g.op("Exp", x)
    return [
        g.op("Div", powers, g.op("ReduceSum", powers, g.ints(1))),
        g.op("Log", g.op("Softmax", x)),
    ]


@model()
def arg_max_of_a_saturated_function(g):
    return g.op("ArgMax", g.op("Sigmoid", steps(g, 8, low=6, high=14)), axis=1)


@model()
def masks_before_other_operators(g):
    x = g.input(4, 4, low=-3, high=3)
    mask = np.tri(4)
    padded = g.op("Pad", g.op("Unsqueeze", x, g.ints(0)), g.ints(0, 0, 1, 0, 0, 0, 0, 1), -3.4e38)
    return [
        g.op("ReduceMax", g.op("Where", g.const(mask, bool), x, -1e9), axes=[2]),
        g.op("Sigmoid", g.op("Add", x, -1e4 * (1 - mask))),
        g.pool("MaxPool", padded, 2, 1),
    ]


@model(decibels=np.inf)
def functions_that_the_model_rounds(g):
    g.input(64, dtype=np.int16, low=-30000, high=30000, name="n")
    x = g.op("Mul", g.op("Cast", "n", to=1), 2.0**-13)
    return [
        g.op("Greater", g.op("Sigmoid", x), 0.7),
        g.op("Sign", g.op("Tanh", x)),
        g.op("Floor", g.op("Mul", g.op("Sin", x), 2.5)),
        g.op("Floor", g.op("LeakyRelu", g.op("Mul", x, 8), alpha=0.25)),
    ]


@model()
def comparisons_with_decimal_constants(g):
    x = steps(g, 16, low=0, high=1, step=0.1)
    return [g.op("Equal", x, 0.1), g.op("Greater", x, 0.2)]


@model(decibels=50)
def logarithms_over_many_decades(g):
    x = g.input(8, sampler=lambda n: 10 ** g.rng.uniform(-3, 2, (n, 8)))
    return g.dense(g.op("Log", g.op("Add", x, 1e-4)), 8, 4)


@model()
def normalized_integers(g):
    wide = g.input(8, dtype=np.int64, low=-40, high=40)
    narrow = g.input(8, name="v", dtype=np.uint8, low=99, high=104)
    return [g.op("LayerNormalization", g.op("Cast", x, to=1), np.ones(8)) for x in (wide, narrow)]


@model()
def features_in_unlike_units_are_picked_and_joined(g):
    units = np.array([1e-2, 1, 2e3, 20])
    x = g.input(4, sampler=lambda n: units * g.rng.uniform(-1, 1, (n, 4)))
    picked = g.op("Gather", x, g.ints(2, 0, 3), axis=1)
    joined = g.op("Concat", picked, g.input(2, name="v", low=0, high=1e-3), axis=1)
    return g.op(
        "MatMul", joined, g.weights(3, 5).T / np.array([2e3, 1e-2, 20, 1e-3, 1e-3])[:, None]
    )


@model()
def piecewise_linear(g):
    x = g.input(3, 5, low=-3, high=3)
    slopes = g.op("PRelu", x, [[0.1], [-0.5], [2.0]])
    return [
        slopes,
        g.op("Clip", x, -0.5, 2),
        g.op("Clip", x, "", 1),
        g.op("Abs", x),
        g.op("Neg", x),
    ]


@model(opset=9)
def attributes_of_opset_9(g):
    x = g.op(
        "Pad", g.op("Clip", g.input(3, 5), min=-0.5, max=0.7), pads=[0, 1, 0, 0, 0, 2], value=0.3
    )
    x = g.op("Slice", x, starts=[1, -6], ends=[9, -1], axes=[1, 2])
    x = g.op("Squeeze", g.op("Unsqueeze", x, axes=[0, 3]), axes=[0])
    first, second = g.op("Split", x, split=[1, 2], axis=1, results=2)
    return [g.op("ReduceSum", second, axes=[1]), g.op("Dropout", first, ratio=0.3)]


@model(decibels=np.inf)
def rounding(g):
    x = steps(g, 24)
    return [g.op(name, x) for name in ("Floor", "Ceil", "Round", "Sign")]


@model(decibels=np.inf)
def rounding_of_doubles_next_to_integers(g):
    near = [0, 1e-13, -1e-13, 0.5, 0.5 + 1e-13]
    x = g.input(
        24,
        dtype=np.float64,
        sampler=lambda n: g.rng.randint(-9, 9, (n, 24)) + g.rng.choice(near, (n, 24)),
    )
    return [g.op(name, x) for name in ("Floor", "Round", "Sign")] + [
        g.op("Neg", g.op("Floor", g.op("Neg", x)))
    ]


@model()
def arithmetic_with_broadcasting(g):
    a = g.input(2, 3, 4)
    b = g.input(3, 1, batch=None, name="b", low=0.5, high=2)
    return [g.op(name, a, b) for name in ("Add", "Sub", "Mul", "Div", "Min", "Max")]


@model(decibels=50)
def division_by_either_sign(g):
    x = g.input(8, sampler=lambda n: g.rng.choice([-1, 1], (n, 8)) * g.rng.uniform(0.3, 9, (n, 8)))
    return [g.op("Div", 2.0, x), g.op("Div", g.input(8, name="a"), x), g.op("Reciprocal", x)]


@model()
def variadic(g):
    a = g.input(2, 3)
    b = g.input(3, name="b")
    return [g.op(name, a, b, g.bias((2, 1))) for name in ("Sum", "Mean", "Min", "Max")]


@model()
def powers(g):
    x = g.input(3, low=0.2, high=2)
    return [g.op("Pow", x, 2), g.op("Pow", x, -1.5), g.op("Pow", x, [1, 3, 0.5]), g.op("Pow", 2, x)]


@model()
def comparisons_and_logic(g):
    a = steps(g, 2, 8, low=-1, high=1)
    b = steps(g, 8, name="b", low=-2, high=2)
    tests = [
        g.op(name, a, b) for name in ("Less", "LessOrEqual", "Equal", "Greater", "GreaterOrEqual")
    ]
    flag = g.input(8, name="flag", dtype=bool, low=0, high=1)
    logic = [g.op(name, tests[0], flag) for name in ("And", "Or", "Xor")] + [g.op("Not", flag)]
    return [*tests, *logic, g.op("Where", tests[3], a, g.op("Mul", b, 3)), g.op("Greater", a, 0.25)]


@model()
def integers(g):
    def draw(n):
        return g.rng.randint(-(2**31), 2**31, (n, 8)) >> g.rng.randint(0, 31, (n, 8))

    x = g.input(8, dtype=np.int32, sampler=draw)
    divisors = g.const([1, 2, 3, 7, -7, 10, 255, 1000003], np.int32)
    return [
        g.op("Div", x, divisors),
        g.op("Mod", x, divisors),
        g.op("Max", x, divisors),
        g.op("Cast", x, to=2),
    ]


@model()
def narrow_integers_wrap(g):
    a, b = (g.input(8, name=name, dtype=np.uint8, low=0, high=255) for name in "ab")
    return [g.op("Add", a, b), g.op("Sub", a, b), g.op("Mul", a, b), g.op("Cast", a, to=3)]


@model()
def casts(g):
    x = steps(g, 12)
    whole = g.op("Cast", x, to=7)
    return [whole, g.op("Cast", x, to=9), g.op("Cast", whole, to=11), g.op("Cast", x, to=10)]


@model()
def float16(g):
    x = g.input(6, dtype=np.float16)
    return g.op("Cast", g.dense(g.op("Cast", x, to=1), 6, 4), to=10)


@model(opset=18)
def reductions(g):
    x = g.input(3, 4, 5)
    return [
        g.op("ReduceSum", x, g.ints(1, 3), keepdims=0),
        g.op("ReduceMean", x, g.ints(-1, -2)),
        g.op("ReduceMax", x, keepdims=0),
        g.op("ReduceMin", x, g.ints(1)),
        *(
            g.op(name, x, g.ints(2))
            for name in ("ReduceL1", "ReduceL2", "ReduceSumSquare", "ReduceLogSumExp")
        ),
        g.op("ReduceProd", x, g.ints(1)),
    ]


@model()
def arg_extremes_with_ties(g):
    x = g.input(5, 6, dtype=np.int8, low=-2, high=2)
    last = g.op("ArgMax", x, axis=-1, select_last_index=1)
    return [g.op("ArgMax", x, axis=1, keepdims=0), g.op("ArgMin", x, axis=2), last]


@model()
def slices_and_joins(g):
    x = g.input(4, 5, 6)
    back = g.op("Slice", x, g.ints(-1, 1), g.ints(-(2**62), 2**63 - 1), g.ints(3, 1), g.ints(-2, 2))
    a, b = g.op("Split", x, g.ints(2, 3), axis=2, results=2)
    return [
        back,
        g.op("Concat", b, g.op("Identity", a), b, axis=-2),
        g.op("Gather", x, g.const([[3, -1], [0, 0]], np.int64), axis=2),
    ]


@model(opset=19)
def pads(g):
    x = g.input(2, 4, 3)
    amounts = g.ints(0, 0, 2, 1, 0, 0, 1, 2)
    cropped = g.op("Pad", x, g.ints(1, -1, 0, 2), 0.5, g.ints(1, -1))
    return [cropped, *(g.op("Pad", x, amounts, mode=mode) for mode in ("reflect", "edge", "wrap"))]


@model()
def gather_nd(g):
    return g.op("GatherND", g.input(3, 4, 2), g.const([[[0, 2, -1]], [[0, 0, 1]]], np.int64))


@model()
def expand_and_tile(g):
    x = g.input(3, 1)
    return [g.op("Expand", x, g.ints(2, 1, 1, 4)), g.op("Tile", x, g.ints(2, 2, 3))]


@model()
def rank_5_and_channel_shuffle(g):
    x = g.op("Reshape", g.conv(g.input(2, 4, 5), 2, 6), g.ints(0, 2, 3, 2, -1))
    shuffled = g.op("Reshape", g.op("Transpose", x, perm=[0, 2, 1, 3, 4]), g.ints(1, 6, 2, 3))
    return [g.conv(shuffled, 6, 2, (1, 1)), g.op("Transpose", x)]


@model()
def scalars(g):
    x = g.input(batch=None)
    return [g.op("Tanh", x), g.op("Mul", x, g.input(3, name="v")), x]


@model()
def gather_at_run_time(g):
    ids = g.input(4, dtype=np.int64, low=-5, high=4)
    return [g.op("Gather", g.weights(5, 3), ids), g.op("Gather", g.input(5, name="v"), ids, axis=1)]


@model()
def constant_output_beside_a_live_one(g):
    x = g.input(2, 3)
    return [g.relu(x), g.op("Shape", x)]


@model()
def squeeze_and_excite(g):
    x = g.op("HardSwish", g.conv(g.input(2, 5, 4), 2, 6, pads=[1] * 4))
    gate = g.op("HardSigmoid", g.conv(g.op("GlobalAveragePool", x), 6, 6, (1, 1)))
    return g.conv(g.op("Mul", x, gate), 6, 3, (1, 1))


@model(opset=18)
def operators_defined_as_functions(g):
    x = g.input(2, 3, 4, low=-2, high=2)
    return [
        g.op("MeanVarianceNormalization", x, axes=[2, 3]),
        g.op("Shrink", steps(g, 9, name="v"), lambd=1.5, bias=0.5),
    ]


@model()
def sklearn_classifier_on_unlike_units(g):
    units = np.array([1e-2, 1, 2e3, 20])
    x = g.input(4, sampler=lambda n: units * g.rng.uniform(1, 2, (n, 4)))
    ml = {"domain": "ai.onnx.ml"}
    x = g.op("Scaler", x, offset=(1.5 * units).tolist(), scale=(3 / units).tolist(), **ml)
    linear = {
        "coefficients": g.weights(3, 4).ravel().tolist(),
        "intercepts": g.bias(3).tolist(),
        **ml,
    }
    label, scores = g.op(
        "LinearClassifier",
        x,
        classlabels_ints=[7, -2, 300],
        post_transform="LOGISTIC",
        results=2,
        **linear,
    )
    norms = [g.op("Normalizer", scores, norm=norm, **ml) for norm in ("L1", "L2", "MAX")]
    return [label, *norms, g.op("LinearRegressor", x, targets=3, **linear)]


@model()
def sklearn_mlp_tail(g):
    p = g.op("Sigmoid", g.dense(g.input(5), 5, 1))
    both = g.op("Concat", g.op("Sub", 1, p), p, axis=1)
    classes = g.op(
        "ArrayFeatureExtractor",
        g.const([3, 8], np.int32),
        g.op("ArgMax", both, axis=1),
        domain="ai.onnx.ml",
    )
    return [g.op("Cast", g.op("Reshape", classes, g.ints(-1)), to=7), both]
