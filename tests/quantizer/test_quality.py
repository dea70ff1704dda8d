"""What the quantizer's methods are for, each on a model that needs it."""

import logging

import numpy as np
import pytest

import hwexport
from hwexport.bundle.folder import read_hwx
from tests.support.builder import Net, oracle, quantized, sqnr
from tests.support.commands import small_cnn
from tests.support.targets import check_both


def quality(path, test, **options):
    (expected,) = oracle(path, test).values()
    (found,) = hwexport.run(quantized(path, **options), test).values()
    return sqnr(expected, found)


def mlp(g, x, width):
    return g.dense(g.relu(g.dense(x, width, 24)), 24, 6, out="y")


@pytest.mark.parametrize(
    ("bits", "weight_bits"), [(n, n) for n in (2, 3, 5, 9, 12, 16)] + [(4, 13), (15, 2)]
)
def test_any_width_is_kept_to_and_bit_exact(bits, weight_bits, tmp_path):
    saved = quantized(
        small_cnn(tmp_path), calib=tmp_path / "calib.npz", bits=bits, weight_bits=weight_bits
    )
    layers = [node for node in read_hwx(saved).graph.nodes if node.op.name == "conv"]
    assert [node.inputs[0].bounds.bits for node in layers] == [bits] * 3
    for node in layers:
        assert (
            -(2 ** (weight_bits - 1))
            <= node.op.weights.min()
            <= node.op.weights.max()
            < 2 ** (weight_bits - 1)
        )
    check_both(saved)


def test_two_more_bits_give_better_results_from_larger_hardware(tmp_path):
    g = Net()
    path = g.save(mlp(g, g.input(16), 16), tmp_path)
    calib = g.draw(256)
    levels = []
    sizes = []
    for bits in 4, 6, 8, 10:
        levels.append(quality(path, g.draw(200), calib=calib, bits=bits))
        cells = hwexport.verilog(path.with_suffix(".hwx"), tmp_path / "out", ii=32)["estimate"]
        sizes.append(cells["lut"] + cells["ff"] + 100 * cells["dsp"])
    assert np.diff(levels).min() > 8
    assert sizes == sorted(set(sizes))


def test_rescales_after_8_bit_layers_need_no_multiplier(tmp_path):
    graph = read_hwx(quantized(small_cnn(tmp_path), calib=tmp_path / "calib.npz")).graph
    after = [graph.sole_consumer(node.output).op for node in graph.nodes if node.op.name == "conv"]
    assert [np.unique(op.multipliers[0]).tolist() for op in after] == [[1]] * 3


def test_error_feedback_makes_up_for_narrow_weights_on_correlated_inputs(tmp_path):
    g = Net()
    mix = g.rng.normal(size=(4, 48))
    x = g.input(48, sampler=lambda n: g.rng.uniform(-1, 1, (n, 4)) @ mix + 1)
    path = g.save(g.dense(x, 48, 8), tmp_path)
    test = g.draw(200)
    calib = g.draw(256)
    nearest = quality(path, test, weight_bits=3, input_range=(calib["x"].min(), calib["x"].max()))
    assert quality(path, test, weight_bits=3, calib=calib) > nearest + 12


def test_spare_activation_bits_even_out_narrow_weights(tmp_path):
    g = Net()
    hidden = g.op("MatMul", g.input(24), np.eye(24))
    w = g.weights(8, 24) * np.where(np.arange(24) < 2, 12, 1)  # two columns set every row's step
    path = g.save(g.op("Gemm", hidden, w, transB=1), tmp_path)
    calib = g.draw(256)
    test = g.draw(200)
    layers = {"Gemm_1": {"weight_bits": 3}}
    uniform = {**layers, "MatMul_0": {"format": "Q2.10"}}
    levels = [quality(path, test, calib=calib, bits=12, layers=x) for x in (layers, uniform)]
    assert levels[0] > levels[1] + 2


def test_channels_of_unlike_size_get_ranges_of_their_own(tmp_path):
    g = Net()
    gains = np.logspace(-3, 0, 12)
    hidden = g.op("Gemm", g.input(8), g.weights(12, 8) * gains[:, None], transB=1)
    path = g.save(g.op("Gemm", g.relu(hidden), g.weights(4, 12) / gains, transB=1), tmp_path)
    assert quality(path, g.draw(200), calib=g.draw(256)) > 32


@pytest.mark.parametrize(("bits", "decibels"), [(8, 32), (16, 55)])
def test_raw_features_in_unlike_units(bits, decibels, tmp_path):
    g = Net()
    units = np.array([0.01, 1, 300, 2])
    means = np.array([0.03, 0, -900, 400])
    x = g.input(4, sampler=lambda n: means + units * g.rng.uniform(-1, 1, (n, 4)))
    w = g.weights(3, 4) / units
    path = g.save(g.op("Gemm", x, w, -w @ means, transB=1), tmp_path)
    assert quality(path, g.draw(200), calib=g.draw(256), bits=bits) > decibels


def test_a_port_gives_up_values_that_the_model_does_not_tell_apart(tmp_path):
    g = Net()
    x = g.input(
        32, sampler=lambda n: np.where(g.rng.rand(n, 32) < 0.2, -9, g.rng.uniform(-1, 1, (n, 32)))
    )
    path = g.save(g.dense(g.op("Sigmoid", g.op("MatMul", x, 3 * np.eye(32))), 32, 4), tmp_path)
    (port,) = hwexport.inspect(path, calib=g.draw(128))["inputs"]
    assert -5 < -port["scale"] * port["zero_point"] < -2


def test_one_wild_sample_does_not_ruin_the_ranges(tmp_path, caplog):
    g = Net()
    path = g.save(mlp(g, g.input(16), 16), tmp_path)
    calib = g.draw(128)
    calib["x"][77] *= 1e4
    assert quality(path, g.draw(200), calib=calib) > 33
    assert "number 77" in caplog.text


def test_sixteen_bits_leave_room_for_what_calibration_did_not_see(tmp_path):
    g = Net()
    path = g.save(mlp(g, g.input(16), 16), tmp_path)
    assert quality(path, {"x": 2.5 * g.draw(100)["x"]}, calib=g.draw(64), bits=16) > 60


def test_dead_channels_are_removed_and_quiet_ones_are_kept(tmp_path):
    g = Net()
    w = g.weights(16, 2, 1, 1)
    b = g.bias(16)
    last = g.weights(3, 16, 1, 1)
    w[:6] *= 1e-30  # constants, of either sign before the ReLU
    last[:, 6:9] *= 1e-30  # never read
    b[9] = -3  # quiet until the input grows
    x = g.relu(g.conv(g.input(2, 4, 4), 2, 16, (1, 1), w=w, b=b))
    path = g.save(g.conv(g.relu(g.conv(x, 16, 16, group=16)), 16, 3, (1, 1), w=last), tmp_path)
    assert quality(path, {"x": 3 * g.draw(50)["x"]}, calib=g.draw(64), bits=16) > 60
    assert hwexport.inspect(path)["macs"] == 16 * 2 * 8 + 4 * 9 * 8 + 4 * 8 * 3


@pytest.mark.parametrize(
    ("samples", "warning"),
    [(np.ones((1, 16)), "only 1 sample"), (np.zeros((40, 16)), "never varied")],
)
def test_poor_calibration_gives_a_warning_and_a_valid_export(samples, warning, tmp_path, caplog):
    g = Net()
    check_both(quantized(g.save(mlp(g, g.input(16), 16), tmp_path), calib=samples))
    assert warning in caplog.text


def test_the_error_report_names_the_narrow_layer_and_predicts_the_error(tmp_path):
    g = Net()
    path = g.save(g.dense(g.relu(mlp(g, g.input(16), 16)), 6, 5), tmp_path)
    measured = quality(
        path, g.draw(400), calib=g.draw(800), bits=10, layers={"Gemm_2": {"bits": 4}}
    )
    report = hwexport.inspect(path.with_suffix(".hwx"))
    layers = {layer["name"]: layer for layer in report["layers"]}
    accuracy = report["accuracy"]
    assert [layer["bits"] for layer in layers.values()] == [10, 10, 4, 16]
    assert layers["Gemm_2"]["error_share"] > 0.95
    assert layers["Gemm_2"]["sqnr_db"] < 30 < 45 < layers["Gemm_0"]["sqnr_db"]
    assert (accuracy["calibration_samples"], accuracy["held_out_samples"]) == (700, 100)
    assert accuracy["outputs"][0]["sqnr_db"] == pytest.approx(measured, abs=2)
    assert 0.7 < accuracy["outputs"][0]["top1_agreement"] <= 1


def test_a_ruined_output_and_a_format_that_is_too_small_are_warned_of(tmp_path):
    g = Net()
    path = g.save(mlp(g, g.input(16, low=-90, high=90), 16), tmp_path)
    first, second = hwexport.inspect(path, calib=g.draw(64), input_format="Q4.4")["warnings"]
    assert "input 'x' cannot hold 9" in first
    assert "'y' is FAR FROM" in second


def test_the_error_report_counts_clipped_values(tmp_path):
    g = Net()
    path = g.save(g.op("Mul", g.input(64, low=-2, high=2), 1.1), tmp_path)
    report = hwexport.inspect(path, calib=g.draw(400), layers={"Mul_0": {"format": "Q1.7"}})
    assert report["layers"][-1]["clipped"] == pytest.approx(1 - 1 / 2.2, abs=0.03)


def test_run_warns_of_data_far_outside_the_calibrated_range(tmp_path, caplog):
    g = Net()
    saved = quantized(g.save(mlp(g, g.input(16), 16), tmp_path), calib=g.draw(64))
    with caplog.at_level(logging.WARNING):
        hwexport.run(saved, 1.2 * g.draw(8)["x"])
        assert caplog.text == ""
        hwexport.run(saved, 255 * g.draw(8)["x"])
    assert "outside the range that it was exported for" in caplog.text
