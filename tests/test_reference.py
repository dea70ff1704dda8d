"""An export is held to the user's own file, and stops where the compiler changes its meaning."""

import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import hwexport
from hwexport import compiler, passes
from hwexport.frontend.operators.activations import FUNCTIONS
from hwexport.ir.graph import Builder
from hwexport.ir.ops.floating import Affine
from tests.support.builder import Net, oracle, quantized, sqnr
from tests.support.commands import command, report, small_cnn

MS = "com.microsoft"


def spoiled(step):
    """The same pass, but it scales one channel of the output by a thousandth too much."""

    def run(model, samples):
        model = step.run(model, samples)
        builder = Builder()
        builder.producers.update(model.graph.producers)
        y = builder.add(Affine(np.array([1, 1.001, 1]), np.zeros(())), *model.graph.outputs)
        return replace(model, graph=builder.finish(model.graph.inputs, [y]))

    return replace(step, run=run)


@pytest.mark.parametrize("calibrated", [True, False])
@pytest.mark.parametrize("index", range(len(passes.PASSES)))
def test_a_wrong_pass_stops_the_export_and_is_named(index, calibrated, tmp_path, monkeypatch):
    planted = list(passes.PASSES)
    planted[index] = spoiled(planted[index])
    monkeypatch.setattr(compiler, "PASSES", planted)
    path = small_cnn(tmp_path)
    calib = tmp_path / "calib.npz" if calibrated else None
    with pytest.raises(hwexport.TargetError, match=f"pass {planted[index].name} changes .*'y'"):
        hwexport.spirv(path, tmp_path / "out", calib=calib, profile="portable")
    assert not (tmp_path / "out").exists()


def test_a_wrong_import_stops_the_export_and_names_the_node(tmp_path, monkeypatch):
    g = Net()
    path = g.save(g.dense(g.op("Erf", g.dense(g.input(4), 4, 4)), 4, 2), tmp_path)
    monkeypatch.setitem(FUNCTIONS, "Erf", lambda x: np.tanh(x))
    with pytest.raises(hwexport.TargetError, match=r"import of node 'Erf_1' \(Erf\)"):
        quantized(path)


def test_the_reference_follows_the_options_that_cut_and_shape_the_model(tmp_path):
    g = Net()
    hidden = g.relu(g.conv(g.input(2, 9, "w"), 2, 3), out="hidden")
    path = g.save(g.op("Mystery", hidden, domain="acme"), tmp_path)
    calib = g.rng.uniform(-1, 1, (32, 2, 4, 5))
    found = hwexport.inspect(path, shape="x=1x2x4x5", outputs="hidden", calib=calib)["accuracy"]
    assert found["reference"] == "onnxruntime"
    assert 30 < found["outputs"][0]["worst_channel_db"] <= found["outputs"][0]["sqnr_db"]


def test_same_padding_is_never_negative(tmp_path):
    g = Net()
    y = g.op("Conv", g.input(1, 8), [[[1]]], strides=[4], auto_pad="SAME_UPPER", out="y")
    saved = quantized(g.save(y, tmp_path), input_format="int8")
    assert hwexport.run(saved, np.arange(8).reshape(1, 1, 8))["y"].tolist() == [[[0, 4]]]
    (warning,) = hwexport.inspect(saved)["warnings"]
    assert "onnxruntime gives another result at node 'Conv_0'" in warning


def test_a_quantized_average_does_not_count_what_lies_beyond_the_padding(tmp_path):
    g = Net()
    form = 1.0, g.const(0, np.uint8)
    window = {"kernel_shape": [3], "strides": [2], "ceil_mode": 1, "count_include_pad": 1}
    x = g.input(1, 4, dtype=np.uint8)
    y = g.op("QLinearAveragePool", x, *form, *form, domain=MS, out="y", **window)
    saved = quantized(g.save(y, tmp_path))
    assert hwexport.run(saved, [[[3, 6, 30, 60]]])["y"].tolist() == [[[13, 45]]]
    assert "beyond the padding" in hwexport.inspect(saved)["warnings"][0]


def causal_attention(queries, folder):
    g = Net()
    q = g.input(queries, 4, name="q")
    k = g.input(5, 4, name="k")
    y = g.op("MultiHeadAttention", q, k, k, domain=MS, num_heads=2, unidirectional=1, out="y")
    return g, g.save(y, folder)


def test_a_lone_causal_query_sees_every_key(tmp_path):
    g, path = causal_attention(1, tmp_path)
    calib, test = g.calibration_and_test()
    found = hwexport.run(quantized(path, calib=calib, bits=16), test)["y"]
    assert sqnr(oracle(path, test)["y"], found) > 60


def test_causal_attention_with_a_few_queries_is_refused(tmp_path):
    with pytest.raises(hwexport.InputError, match="fewer queries than keys"):
        quantized(causal_attention(2, tmp_path)[1])


def test_full_scale_integer_products_do_not_saturate_in_the_reference(tmp_path):
    g = Net()
    y = g.op("MatMulInteger", g.input(64, dtype=np.uint8), g.const(np.full((64, 2), 127), np.int8))
    assert hwexport.inspect(g.save(y, tmp_path))["accuracy"]["reference"] == "onnxruntime"


def test_onnxruntime_sends_no_telemetry_and_the_environment_stays(tmp_path):
    code = (
        "import hwexport, os, sys; hwexport.inspect(sys.argv[1]); "
        "assert 'ORT_DISABLE_TELEMETRY' not in os.environ"
    )
    env = {k: v for k, v in os.environ.items() if k != "ORT_DISABLE_TELEMETRY"}
    env |= {"HOME": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path), "CI": ""}
    subprocess.run([sys.executable, "-c", code, small_cnn(tmp_path)], env=env, check=True)
    assert not list(tmp_path.rglob("deviceid"))


def test_every_warning_reaches_all_four_places(here):
    path = small_cnn(here)
    options = "--calib", "calib.npz", "--input-range", "0:1", "--clock", "2000", "-o", "out"
    stderr = command("verilog", path, *options).stderr
    warnings = report("verilog", path, *options)["warnings"]
    assert [text.split()[0] for text in warnings] == ["--input-range", "The"]
    for text in (
        stderr,
        (here / "out/README.md").read_text(),
        (here / "out/report.html").read_text(),
    ):
        assert all(warning in text for warning in warnings)
    assert "against onnxruntime" in (here / "out/report.html").read_text()
    assert report("inspect", "out")["warnings"] == warnings
