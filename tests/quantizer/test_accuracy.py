"""Accuracy against the user's own file, in every channel, and the warnings where it falls short."""

import numpy as np
import pytest

import hwexport
from tests.support.accuracy import CASES, normal, worst_channel
from tests.support.builder import Net, oracle, quantized, sqnr
from tests.support.targets import check_both


def results(path, samples, **options):
    saved = quantized(path, **options)
    (expected,) = oracle(path, samples).values()
    (found,) = hwexport.run(saved, samples).values()
    return expected, found, hwexport.inspect(saved)


@pytest.mark.parametrize("name", CASES)
def test_every_channel_is_good_at_16_bits(name, tmp_path):
    g = Net(name)
    path = g.save(CASES[name](g), tmp_path)
    expected, found, report = results(path, g.draw(256), calib=g.draw(128), bits=16)
    assert worst_channel(expected, found) > 40
    assert report["accuracy"]["reference"] == "onnxruntime"
    assert [text for text in report["warnings"] if "a scale for each channel" not in text] == []
    ports = report["inputs"] + report["outputs"] * (name != "masked_logits_output")
    assert max(port["max"] - port["min"] for port in ports) < 2**32


@pytest.mark.parametrize("name", ["raw_table", "regression_in_unlike_units", "log_mel"])
def test_widened_models_run_on_both_targets(name, tmp_path):
    g = Net(name)
    check_both(quantized(g.save(CASES[name](g), tmp_path), calib=g.draw(64), bits=16))


@pytest.mark.parametrize("bits", [8, 16])
@pytest.mark.parametrize("last", ["Sigmoid", "Tanh", "Clip", "Softmax"])
def test_an_event_that_calibration_never_saw_can_fire(last, bits, tmp_path):
    g = Net()
    x = g.input(64, sampler=lambda n: g.rng.normal(0, 1, (n, 64)))
    sums = g.op("Gemm", x, np.full((64, 2), [1 / 8, 0]), [-9, 0])
    sums = sums if last == "Softmax" else g.op("Gather", sums, g.ints(0), axis=1)
    path = g.save(g.op(last, sums, *[-10, 1] * (last == "Clip")), tmp_path)
    events = {"x": g.draw(16)["x"] / 4 + 1.6}
    expected, found, _ = results(path, events, calib=g.draw(128), bits=bits)
    assert expected[..., 0].min() > 0.5
    assert sqnr(expected, found) > 30


@pytest.mark.parametrize("jitter", [0, 0.05])
def test_repeated_samples_neither_overfit_nor_flatter(jitter, tmp_path):
    g = Net()
    hidden = g.relu(g.dense(g.relu(g.dense(normal(g, 32), 32, 64)), 64, 64))
    path = g.save(g.dense(hidden, 64, 8), tmp_path)
    calib = g.draw(32)["x"].repeat(4, 0)
    calib += g.rng.normal(0, jitter, calib.shape)
    expected, found, report = results(path, g.draw(256), calib=calib)
    assert sqnr(expected, found) > 30
    assert report["accuracy"]["outputs"][0]["sqnr_db"] < sqnr(expected, found) + 6
    assert report["accuracy"]["calibration_samples"] == 28


@pytest.mark.parametrize("weights", ["whole", "float"])
def test_faint_channels_keep_their_sign(weights, tmp_path):
    g = Net()
    domain = "qonnx.custom_op.general"
    w = g.rng.choice([-1.0, 1.0], (64, 4)) * (1 if weights == "whole" else 0.37)
    gain = np.array([1, 0.8, 1e-6, -2e-6])
    offset = np.array([0.1, -0.2, -3e-7, -1e-6])
    sums = g.op("MatMul", g.op("BipolarQuant", g.input(64), 1.0, domain=domain), w)
    normed = g.op("BatchNormalization", sums, gain, offset, np.full(4, 0.5), np.full(4, 64.0))
    path = g.save(g.op("BipolarQuant", normed, 1.0, domain=domain, out="y"), tmp_path)
    x = g.draw(500)["x"]
    expected = np.where((np.where(x >= 0, 1, -1) @ w - 0.5) / 8 * gain + offset >= 0, 1, -1)
    saved = quantized(path, calib=g.draw(64))
    np.testing.assert_array_equal(hwexport.run(saved, x)["y"], expected)
    assert hwexport.inspect(saved)["accuracy"]["reference"] == "imported graph"


def test_a_wide_column_under_a_window_gets_a_wider_port(tmp_path):
    g = Net()
    spans = np.array([60, 1, 1, 1, 1, 1])
    x = g.input(1, 12, 6, sampler=lambda n: g.rng.uniform(-1, 1, (n, 12, 6)) * spans)
    y = g.conv(g.relu(g.conv(x, 1, 32, pads=[1] * 4)), 32, 32)
    report = hwexport.inspect(g.save(y, tmp_path), calib=g.draw(64))
    assert report["layers"][0]["bits"] > 12
    assert report["bit_operations"] <= 1.1 * 64 * report["macs"]


def test_a_poor_channel_is_reported_and_warned_of_with_its_cause(tmp_path):
    g = Net()
    hidden = g.op("Mul", g.dense(normal(g, 8), 8, 3), [100, 100, 0.01])
    path = g.save(g.relu(g.op("Neg", hidden), "y"), tmp_path)
    layers = {"Relu_3": {"format": "UQ9.3"}}
    report = hwexport.inspect(path, calib=g.draw(256), bits=16, layers=layers)
    (output,) = report["accuracy"]["outputs"]
    (warning,) = report["warnings"]
    assert output["worst_channel_db"] < 3 < 50 < output["sqnr_db"]
    assert "'y', at index 2 of axis 1," in warning
    assert "arises at 'Gemm_0'. Give it a wider format." in warning


def test_a_float_mask_needs_no_calibration(tmp_path):
    g = Net()
    mask = g.input(6, name="m", sampler=lambda n: np.arange(6) < g.rng.randint(2, 7, (n, 1)))
    scores = g.op("Add", g.dense(g.input(8), 8, 6), g.op("Mul", g.op("Sub", 1, mask), -3e38))
    expected, found, _ = results(g.save(g.op("Softmax", scores), tmp_path), g.draw(64), bits=16)
    assert sqnr(expected, found) > 60


@pytest.mark.parametrize("kind", ["classes", "states", "phases"])
def test_independent_samples_with_correlated_features_are_all_kept(kind, tmp_path):
    g = Net()
    noise = g.rng.normal(0, 0.1, (400, 32))
    centres = {
        "classes": g.rng.normal(0, 1, (10, 32))[g.rng.randint(0, 10, 400)],
        "states": 30.0 * (g.rng.rand(400, 1) < 0.2),
        "phases": np.sin(np.arange(32) / 3 + g.rng.uniform(0, 6.3, (400, 1))),
    }
    path = g.save(g.dense(normal(g, 32), 32, 4), tmp_path)
    accuracy = hwexport.inspect(path, calib=centres[kind] + noise)["accuracy"]
    assert (accuracy["calibration_samples"], accuracy["held_out_samples"]) == (350, 50)


@pytest.mark.parametrize("last", ["Identity", "LogSoftmax"])
def test_a_mask_input_costs_an_output_nothing_and_is_not_counted_as_signal(last, tmp_path):
    g = Net()

    def masks(count):
        return -1e9 * (np.arange(6) >= g.rng.randint(2, 7, (count, 1)))

    logits = g.op("Add", g.dense(normal(g, 8), 8, 6), g.input(6, name="m", sampler=masks))
    path = g.save(g.op(last, logits), tmp_path)
    expected, found, report = results(path, g.draw(256), calib=g.draw(128), bits=16)
    level = sqnr(expected[expected > -1e8], found[expected > -1e8])
    assert level > 60
    assert found[expected < -1e8].max() < -1e8
    assert abs(report["accuracy"]["outputs"][0]["sqnr_db"] - level) < 6


def test_a_normalization_serves_quiet_samples_too(tmp_path):
    g = Net()

    def sounds(count):
        return g.rng.normal(0, 1, (count, 16)) * 10 ** g.rng.uniform(-4, 0, (count, 1))

    path = g.save(g.op("LpNormalization", g.input(16, sampler=sounds)), tmp_path)
    expected, found, _ = results(path, g.draw(256), calib=g.draw(128), bits=16)
    assert worst_channel(expected, found) > 40


@pytest.mark.parametrize(("function", "limit"), [("Sqrt", 0.4), ("Log", -1.0)])
def test_a_comparison_of_a_function_that_the_least_code_leaves_undefined(function, limit, tmp_path):
    g = Net()
    y = g.op("Greater", g.op(function, g.op("Sub", g.input(6, low=0.1), 0.1)), limit)
    path = g.save(y, tmp_path)
    samples = g.draw(64)
    found = hwexport.run(quantized(path, calib=samples, bits=16), samples)
    np.testing.assert_array_equal(found[y], oracle(path, samples)[y])


def test_a_flat_function_that_the_least_code_leaves_undefined(tmp_path):
    g = Net()
    x = g.relu(g.input(6, low=0.0))
    path = g.save(y := g.op("Div", x, g.op("Sqrt", g.op("Mul", x, x))), tmp_path)
    samples = g.draw(64)
    found = hwexport.run(quantized(path, calib=samples), samples)
    np.testing.assert_allclose(found[y], 1, atol=1e-3)


@pytest.mark.parametrize("axis", [1, 2])
def test_an_argmax_ranks_faint_candidates_beside_loud_ones(axis, tmp_path):
    g = Net()
    units = np.moveaxis(np.array([1e5, 1.0]).reshape(1, 1, 2), 2, 3 - axis)
    shape = (7, 2) if axis == 1 else (2, 7)
    x = g.input(*shape, sampler=lambda n: g.rng.normal(0, 1, (n, *shape)) * units)
    path = g.save(g.op("ArgMax", x, axis=axis), tmp_path)
    expected, found, _ = results(path, g.draw(200), calib=g.draw(64))
    assert np.mean(found == expected) > 0.98
