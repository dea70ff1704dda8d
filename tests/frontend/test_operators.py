"""Each operator against onnxruntime, and on both targets."""

import numpy as np
import pytest

import hwexport
from hwexport.frontend.operators.activations import FUNCTIONS
from tests.support.builder import Net, assert_close, oracle, quantized
from tests.support.cases import CASES
from tests.support.operators import MODELS
from tests.support.targets import check_both

# To test a one-input operator, add a line: its name, its input's range, and its attributes.
ONE_INPUT = [
    ("Acos", -0.9, 0.9, {}),
    ("Acosh", 1.1, 5, {}),
    ("Asin", -0.9, 0.9, {}),
    ("Asinh", -5, 5, {}),
    ("Atan", -5, 5, {}),
    ("Atanh", -0.9, 0.9, {}),
    ("Celu", -4, 4, {"alpha": 2.0}),
    ("Cos", -7, 7, {}),
    ("Cosh", -3, 3, {}),
    ("Elu", -4, 4, {"alpha": 0.5}),
    ("Erf", -3, 3, {}),
    ("Exp", -4, 3, {}),
    ("Gelu", -4, 4, {}),
    ("Gelu", -4, 4, {"approximate": "tanh"}),
    ("HardSigmoid", -4, 4, {"alpha": 0.3, "beta": 0.4}),
    ("HardSwish", -5, 5, {}),
    ("LeakyRelu", -4, 4, {"alpha": 0.2}),
    ("Log", 0.01, 9, {}),
    ("Mish", -4, 4, {}),
    ("Reciprocal", 0.1, 5, {}),
    ("Selu", -4, 4, {}),
    ("Selu", -4, 4, {"alpha": 2.0, "gamma": 0.5}),
    ("Sigmoid", -9, 9, {}),
    ("Sin", -7, 7, {}),
    ("Sinh", -3, 3, {}),
    ("Softplus", -5, 5, {}),
    ("Softsign", -5, 5, {}),
    ("Sqrt", 0, 9, {}),
    ("Tan", -1.2, 1.2, {}),
    ("Tanh", -4, 4, {}),
]


def test_every_table_function_is_tested():
    assert set(FUNCTIONS) <= {name for name, *_ in ONE_INPUT}


@pytest.mark.parametrize(("bits", "decibels"), [(8, 30), (16, 60)])
@pytest.mark.parametrize(("name", "low", "high", "attributes"), ONE_INPUT)
def test_one_input_function(name, low, high, attributes, bits, decibels, tmp_path):
    g = Net(name, opset=20)
    path = g.save(g.op(name, g.input(32, low=low, high=high), **attributes), tmp_path)
    calib, test = g.calibration_and_test()
    assert_close(
        oracle(path, test), hwexport.run(quantized(path, calib=calib, bits=bits), test), decibels
    )


def against_onnxruntime(g, outputs, folder, decibels):
    path = g.save(outputs, folder)
    calib, test = g.calibration_and_test()
    expected = oracle(path, test)
    results = hwexport.run(quantized(path, calib=calib, bits=16), test)
    assert_close(
        expected,
        {k: v.reshape(len(v), *expected[k].shape[1:]) for k, v in results.items()},
        decibels,
    )
    check_both(quantized(path, calib=calib))


@pytest.mark.parametrize("name", MODELS)
def test_operator(name, tmp_path):
    build, opset, decibels = MODELS[name]
    g = Net(name, opset)
    against_onnxruntime(g, build(g), tmp_path, decibels)


@pytest.mark.parametrize("name", CASES)
def test_case_that_broke_another_compiler(name, tmp_path):
    g = Net(name)
    against_onnxruntime(g, CASES[name](g), tmp_path, 40)


def test_ceil_of_doubles_is_exact(tmp_path):
    g = Net()
    path = g.save(g.op("Ceil", g.input(4, dtype=np.float64), out="y"), tmp_path)
    x = np.array([[-1.5, -1e-14, 2.0, 2 + 1e-14]])
    assert hwexport.run(quantized(path, input_range="-4:4"), x)["y"].tolist() == [[-1, 0, 2, 3]]
