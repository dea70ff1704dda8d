"""An If on run-time data."""

import numpy as np
import pytest
from onnx import helper

import hwexport
from hwexport.bundle.folder import read_hwx
from hwexport.frontend.operators.activations import FUNCTIONS
from tests.support.builder import Net, assert_close, oracle, quantized, sqnr
from tests.support.targets import check_both


def branched(g, condition, then, otherwise, results=None):
    """An If whose branches are the nodes that two functions add to `g`."""

    def body(build):
        start = len(g.nodes)
        outputs = build()
        nodes = g.nodes[start:]
        # Placeholders keep the numbers in the names of later nodes unique.
        g.nodes[start:] = [
            helper.make_node("Constant", [], [f"{node.output[0]}/spare"], value_int=0)
            for node in nodes
        ]
        names = outputs if results else [outputs]
        infos = list(map(helper.make_empty_tensor_value_info, names))
        return helper.make_graph(nodes, names[0], [], infos)

    return g.op(
        "If", condition, then_branch=body(then), else_branch=body(otherwise), results=results
    )


def signed_rows(g, size, other):
    """Half of the samples lie in 0.1..1, and the others are `other` times that."""
    return g.input(
        size, sampler=lambda n: g.rng.uniform(0.1, 1, (n, size)) * g.rng.choice([1, other], (n, 1))
    )


def logarithm_if_positive(folder):
    g = Net()
    x = signed_rows(g, 4, -1)
    positive = g.op("Greater", g.op("ReduceMin", x, keepdims=0), 0)
    y = branched(g, positive, lambda: g.dense(g.op("Log", x), 4, 3), lambda: g.dense(x, 4, 3))
    return g, g.save(y, folder)


def test_the_branch_not_taken_may_hold_nan(tmp_path):
    g, path = logarithm_if_positive(tmp_path)
    calib, test = g.calibration_and_test()
    assert_close(oracle(path, test), hwexport.run(quantized(path, calib=calib, bits=16), test), 60)
    saved = quantized(path, calib=calib)
    assert_close(oracle(path, test), hwexport.run(saved, test), 30)
    check_both(saved)


def test_nan_in_one_branch_does_not_hide_a_fault_in_the_other(tmp_path, monkeypatch):
    g = Net()
    x = signed_rows(g, 4, -1)
    positive = g.op("Greater", g.op("ReduceMin", x, keepdims=0), 0)
    path = g.save(branched(g, positive, lambda: g.op("Log", x), lambda: g.op("Erf", x)), tmp_path)
    monkeypatch.setitem(FUNCTIONS, "Erf", lambda x: np.tanh(x))
    with pytest.raises(hwexport.TargetError, match="onnxruntime"):
        quantized(path, calib=g.draw(64))


@pytest.mark.parametrize(("bits", "decibels"), [(8, 28), (16, 50)])
def test_wild_values_in_the_branch_not_taken_cost_no_precision(bits, decibels, tmp_path):
    g = Net()
    x = signed_rows(g, 4, 50)
    small = g.op("Less", g.op("ReduceMax", x, keepdims=0), 2)
    y = branched(
        g,
        small,
        lambda: g.dense(g.op("Exp", g.dense(x, 4, 6)), 6, 3),
        lambda: g.dense(g.op("Log", x), 4, 3),
    )
    path = g.save(y, tmp_path)
    found = hwexport.quantize(path, saved := tmp_path / "m.hwx", calib=g.draw(256), bits=bits)
    assert found["warnings"] == []
    assert min(layer["sqnr_db"] for layer in found["layers"]) > 20
    test = g.draw(64)
    expected = oracle(path, test)[y]
    ours = hwexport.run(saved, test)[y]
    is_small = test["x"].max((1, 2)) < 2
    for side in is_small, ~is_small:
        assert sqnr(expected[side], ours[side]) > decibels


def test_nested_branches_with_several_results_stay_exact(tmp_path):
    g = Net()
    x = g.input(3, dtype=np.int32, low=-99, high=99)
    a, b = (g.input(1, name=name, dtype=bool, low=0, high=1) for name in "ab")

    def inner():
        return branched(g, b, lambda: g.op("Neg", x), lambda: g.op("Mul", x, x))

    y, shape = branched(
        g,
        a,
        lambda: [inner(), g.op("Shape", x)],
        lambda: [g.op("Abs", x), g.op("Shape", x)],
        results=2,
    )
    path = g.save(g.op("Reshape", y, shape), tmp_path)
    test = g.draw(32)
    saved = quantized(path, input_format="x=int8")
    assert_close(oracle(path, test), hwexport.run(saved, test), np.inf)


def test_a_branch_that_calibration_never_takes_gets_a_warning(tmp_path):
    g, path = logarithm_if_positive(tmp_path)
    warnings = hwexport.inspect(path, calib=np.abs(g.draw(32)["x"]))["warnings"]
    assert any("is false in 0 of" in text for text in warnings)


def test_a_refusal_names_the_node_inside_the_branch(tmp_path):
    g = Net()
    x = g.input(4)
    flag = g.input(name="flag", batch=None, dtype=bool)
    path = g.save(branched(g, flag, lambda: g.op("Unique", x), lambda: g.relu(x)), tmp_path)
    (problem,) = hwexport.inspect(path)["unsupported"]
    assert "Unique_0" in problem["cause"]
    assert "--const flag=VALUE" in problem["cause"]
    assert hwexport.inspect(path, const="flag=false")["unsupported"] == []


def test_dynamic_quantization_in_a_branch_takes_silence(tmp_path):
    g = Net()
    x = g.input(8, sampler=lambda n: g.rng.normal(0, 1e-3, (n, 8)) * g.rng.randint(0, 2, (n, 1)))

    def layer():
        codes, scale, zero = g.op("DynamicQuantizeLinear", x, results=3)
        sums = g.op("MatMulInteger", codes, g.const(g.rng.randint(0, 99, (8, 3)), "u1"), zero)
        return g.op("Mul", g.op("Cast", sums, to=1), g.op("Mul", scale, 0.01))

    path = g.save(branched(g, g.op("Greater", g.input(1, name="c"), 0), layer, layer), tmp_path)
    calib = g.draw(64)
    assert_close(
        oracle(path, calib), hwexport.run(quantized(path, calib=calib, bits=16), calib), 50
    )
    loud = calib | {x: g.rng.normal(0, 1, calib[x].shape)}
    assert not read_hwx(quantized(path, calib=loud, bits=16)).warnings
