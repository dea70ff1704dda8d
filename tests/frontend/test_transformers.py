"""Attention, masks and normalisation, in the spellings of several exporters."""

import numpy as np
import pytest

import hwexport
from hwexport.frontend.importer import import_model
from hwexport.ir.interpreter import run
from hwexport.ir.ops.floating import Function, Map, Normalize, Softmax
from hwexport.passes import optimize
from tests.support.builder import Net, assert_close, oracle, quantized, sqnr

LEAST = float(np.finfo(np.float32).min)
TOKENS = 6
CAUSAL = np.tri(TOKENS, dtype=bool)


def mean(g, x, axes=(-1,)):
    return g.op("ReduceMean", x, axes=axes)


def rsqrt(g, x, epsilon):
    return g.op("Reciprocal", g.op("Sqrt", g.op("Add", x, epsilon)))


def pytorch_norm(g, x, axes=(-1,)):
    d = g.op("Sub", x, mean(g, x, axes))
    return g.op("Div", d, g.op("Sqrt", g.op("Add", mean(g, g.op("Pow", d, 2.0), axes), 1e-12)))


def keras_norm(g, x):
    d = g.op("Sub", x, center := mean(g, x))
    gain = g.op("Mul", rsqrt(g, mean(g, g.op("Mul", d, d)), 1e-3), 1 + g.bias(8))
    return g.op("Add", g.op("Mul", x, gain), g.op("Sub", g.bias(8), g.op("Mul", center, gain)))


def flax_norm(g, x):
    center = mean(g, x)
    variance = g.op("Sub", mean(g, g.op("Mul", x, x)), g.op("Mul", center, center))
    return g.op("Mul", g.op("Sub", x, center), rsqrt(g, g.relu(variance), 1e-6))


def rms_norm(g, x):
    return g.op(
        "Mul", x, g.op("Div", 1.0, g.op("Sqrt", g.op("Add", mean(g, g.op("Pow", x, 2.0)), 1e-6)))
    )


def stable_softmax(g, x):
    powers = g.op("Exp", g.op("Sub", x, g.op("ReduceMax", x, axes=[1])))
    return g.op("Div", powers, g.op("ReduceSum", powers, g.ints(1)))


def norm_with_epsilon_outside(g, x):
    d = g.op("Sub", x, mean(g, x))
    return g.op("Div", d, g.op("Add", g.op("Sqrt", mean(g, g.op("Mul", d, d))), 0.01))


@pytest.mark.parametrize(
    ("build", "kind"),
    [
        (pytorch_norm, Normalize),
        (lambda g, x: pytorch_norm(g, x, (1, 2)), Normalize),
        (keras_norm, Normalize),
        (flax_norm, Normalize),
        (rms_norm, Normalize),
        (stable_softmax, Softmax),
        (norm_with_epsilon_outside, Map),  # it only looks like one
    ],
)
def test_a_spelled_out_operator_becomes_one(build, kind):
    g = Net()
    model = g.model(build(g, g.op("Add", g.input(5, 8), g.bias(8))))
    plain = import_model(model)
    real = optimize(import_model(model), g.draw(8))
    curved = Function | Map | Normalize | Softmax
    assert [type(n.op) for n in real.graph.nodes if isinstance(n.op, curved)] == [kind]
    for size in 0.01, 1, 50:
        x = {"x": g.draw(4)["x"] * size}
        expected, found = (m.restore(run(m.graph, m.arrange(x))) for m in (plain, real))
        assert sqnr(*expected.values(), *found.values()) > 110


def keep(g, dtype=np.int64):
    return g.input(1, TOKENS, name="mask", low=0, high=1, dtype=dtype)


def scaled_mask(constant, dtype=np.int64):
    def build(g, scores):
        hidden = g.op("Sub", 1.0, g.op("Cast", keep(g, dtype), to=1))
        return g.op("Softmax", g.op("Add", scores, g.op("Mul", hidden, constant)))

    return build


def filled(g, scores):
    return g.op("Softmax", g.op("Where", keep(g, bool), scores, -1e9))


def inverted_and_causal(g, scores):
    inverted = g.op("Sub", 1.0, g.op("Cast", keep(g), to=1))
    padding = g.op("Where", g.op("Cast", inverted, to=9), LEAST, inverted)
    both = g.op("Add", padding, np.where(CAUSAL, 0, LEAST))
    return g.op("Softmax", g.op("Max", g.op("Add", scores, both), LEAST))


def guarded(g, scores):
    mask = g.op("Where", g.op("And", keep(g, bool), g.const(CAUSAL, bool)), 0.0, -np.inf)
    shares = g.op("Softmax", g.op("Add", scores, mask))
    return g.op("Where", g.op("IsNaN", shares), 0.0, shares)


def checked_for_empty_rows(g, scores):
    mask = g.op("Where", keep(g, bool), 0.0, -np.inf)
    empty = g.op("Equal", g.op("ReduceMax", mask, axes=[-1]), -np.inf)
    return g.op("Where", empty, 0.0, g.op("Softmax", g.op("Add", scores, mask)))


def given_by_the_user(g, scores):
    return g.op("Softmax", g.op("Add", scores, keep(g, np.float32)))


@pytest.mark.parametrize(("bits", "decibels"), [(8, 30), (16, 60)])
@pytest.mark.parametrize(
    "build",
    [
        scaled_mask(-1e4),
        scaled_mask(LEAST),
        scaled_mask(-1e9, np.float32),
        filled,
        inverted_and_causal,
        guarded,
        checked_for_empty_rows,
        given_by_the_user,
    ],
)
def test_a_mask_works_though_calibration_masked_nothing(build, bits, decibels, tmp_path):
    """The first test sample is masked throughout."""
    g = Net()
    q = g.input(TOKENS, 4, name="q")
    k = g.input(4, TOKENS, name="k")
    path = g.save(build(g, g.op("Mul", g.op("MatMul", q, k), 0.5)), tmp_path)
    calib, test = g.calibration_and_test()
    kept = g.rng.random(test["mask"].shape) < 0.7
    kept[0] = False
    on, off = (0, LEAST) if build is given_by_the_user else (1, 0)
    calib["mask"][:] = on
    test["mask"][:] = np.where(kept, on, off)
    found = hwexport.run(quantized(path, calib=calib, bits=bits), test)
    assert sqnr(*oracle(path, test).values(), *found.values()) > decibels


def check(g, y, folder, decibels=55):
    path = g.save(y, folder)
    calib, test = g.calibration_and_test()
    expected = oracle(path, test)
    found = hwexport.run(quantized(path, calib=calib, bits=16), test)
    assert_close(expected, {k: v.reshape(expected[k].shape) for k, v in found.items()}, decibels)


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("abc,cde->abde", [(2, 3, 4), [4, 2, 3]]),  # a list is the shape of a constant
        ("aecd,abcd->acbe", [(2, 3, 2, 4), (2, 5, 2, 4)]),
        ("...ij,...jk", [(2, 1, 3, 4), (1, 3, 4, 2)]),
        ("hqd,hde,e->qh", [(2, 3, 4), [2, 4, 5], (5,)]),
        ("iij,k->ki", [(3, 3, 2), (4,)]),
    ],
)
def test_einsum(equation, shapes, tmp_path):
    g = Net()
    operands = [
        g.rng.normal(size=s) if isinstance(s, list) else g.input(*s, name=f"x{i}", batch=None)
        for i, s in enumerate(shapes)
    ]
    check(g, g.op("Einsum", *operands, equation=equation), tmp_path)


def test_positions_are_counted_and_looked_up(tmp_path):
    g = Net()
    places = g.op("CumSum", g.input(TOKENS, low=0, high=1, dtype=np.int64), g.const(1, np.int64))
    kinds = g.op("GatherElements", g.const([[2, 0, 1, 1, 0, 2, 1]], np.int64), places, axis=1)
    check(g, [places, g.op("Trilu", g.op("Gather", g.weights(3, 5), kinds), g.ints(-1))], tmp_path)


def test_the_operators_of_an_optimised_encoder(tmp_path):
    g = Net()

    def op(name, *inputs, **attributes):
        return g.op(name, *inputs, domain="com.microsoft", **attributes)

    def prefixes(count):
        return np.arange(TOKENS) < g.rng.randint(1, TOKENS + 1, (count, 1))

    ids = g.input(TOKENS, name="ids", low=0, high=19, dtype=np.int32)
    mask = g.input(TOKENS, name="mask", sampler=prefixes, dtype=np.int32)
    tables = (g.weights(20, 8), g.weights(9, 8), "")
    gain = 1 + g.bias(8)
    x, lengths = op("EmbedLayerNormalization", ids, "", *tables, gain, g.bias(8), mask, results=2)
    y = op("Attention", x, g.weights(8, 24), g.bias(24), lengths, num_heads=2)
    y = op("SkipLayerNormalization", y, x, gain, g.bias(8), g.bias(8))
    parts = op("BiasGelu", y, g.bias(8)), op("FastGelu", y), op("QuickGelu", y)
    z = op("MultiHeadAttention", *parts, g.bias(24), mask, num_heads=4, unidirectional=1)
    z = op("SkipSimplifiedLayerNormalization", z, y, gain)
    check(g, op("FusedMatMul", z, y, transB=1, alpha=0.5), tmp_path)


def test_a_huge_bias_is_no_mask():
    g = Net()
    weights = np.array([[1e5, -2e5, 0], [1, 2, 3]]) / 1000
    sums = g.op("Gemm", g.input(2, low=999.99, high=1000.01), weights, [-1e5, 2e5, 0])
    model = g.model(g.op("Softmax", sums))
    x = g.draw(8)
    plain = import_model(model)
    real = optimize(import_model(model), g.draw(8))
    expected, found = (run(m.graph, m.arrange(x))[0] for m in (plain, real))
    assert sqnr(expected, found) > 100


def test_scores_too_large_for_the_format_of_a_mask_keep_their_own(tmp_path):
    g = Net()
    y = filled(g, g.input(TOKENS, TOKENS, low=99_998, high=100_002))
    g.samplers["mask"] = lambda n: np.arange(TOKENS) < g.rng.randint(1, TOKENS, (n, 1, 1, 1))
    check(g, y, tmp_path)
