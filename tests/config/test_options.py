"""Config files, formats per layer, and the search for widths."""

import math
from pathlib import Path

import numpy as np
import pytest

import hwexport
from hwexport import InputError, TargetError
from hwexport.bundle.folder import read_hwx
from hwexport.quantizer.number_format import parse_format
from tests.support.builder import Net, oracle, quantized, sqnr
from tests.support.commands import report, small_cnn
from tests.support.targets import check_both

CONFIG = """
calib = "../calib.npz"
bits = 6
weight-bits = 5
ii = 400
profile = "portable"

[layers."Gemm_*"]
weight_bits = 3

[layers.Gemm_6]
weight_bits = 7

[layers.Relu_1]
format = "UQ2.3"
rounding = "floor"
"""


def widths(found):
    return {layer["name"]: (layer["bits"], layer["weight_bits"]) for layer in found["layers"]}


def test_one_config_serves_both_targets_and_flags_win(here):
    small_cnn(here)
    (here / "settings").mkdir()
    (config := here / "settings" / "net.toml").write_bytes(
        b"\xef\xbb\xbf" + CONFIG.replace("\n", "\r\n").encode()
    )
    kernels = report("spirv", "model.onnx", "--config", config)
    core = report("verilog", "model.onnx", "--config", config, "--bits", 9)
    assert widths(kernels) == {
        "x": (6, None),
        "Conv_0": (5, 5),
        "Gemm_4": (6, 3),
        "Gemm_6": (16, 7),
    }
    assert widths(core)["Gemm_4"] == (9, 3)
    assert (kernels["profile"], kernels["warnings"]) == ("portable", [])
    assert 300 < core["ii_cycles"] <= 400
    check_both(here / "model_spirv" / "model.hwx")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("bits = ", "not valid TOML"),
        ("bitz = 4", "bitz is not an option. Try bits"),
        ('bits = "four"', "bits cannot be 'four'"),
        ("bits = true", "bits cannot be True"),
        ("[layers.Conv_9]\nbits = 4", r"'Conv_9' matches no node or input.*'Conv_0'"),
        ("[layers.Conv_0]\nwidth = 4", "layers.Conv_0.width is not an option"),
        ('[layers.Conv_0]\nrounding = "up"', "half-even"),
        ('[layers.Conv_0]\nformat = "Q40.40"', "not a number format"),
        ("min_sqnr = 30", "needs --calib"),
        ('min_sqnr = 30\nbits = 4\ncalib = "calib.npz"', "cannot go with --bits"),
    ],
)
def test_bad_config(text, cause, tmp_path):
    (tmp_path / "bad.toml").write_text(text)
    with pytest.raises(InputError, match=cause):
        quantized(small_cnn(tmp_path), config=tmp_path / "bad.toml")


def test_an_hwx_file_cannot_be_quantized_again(tmp_path):
    with pytest.raises(InputError, match="--bits cannot apply"):
        hwexport.spirv(quantized(small_cnn(tmp_path)), tmp_path / "out", bits=4)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("uint8", (1, 0, 0, 255)),
        ("int12*0.5", (0.5, 0, -2048, 2047)),
        ("uint8*1/255", (1 / 255, 0, 0, 255)),
        ("Q4.4", (1 / 16, 0, -128, 127)),
        ("UQ0.8", (1 / 256, 0, 0, 255)),
        ("bipolar", (2, 0.5, 0, 1)),
    ],
)
def test_formats(text, expected):
    assert tuple(vars(parse_format(text)).values()) == expected


@pytest.mark.parametrize(
    ("rounding", "expected"),
    [
        ("half-up", [-1, 0, 1, 2]),
        ("half-even", [-2, 0, 0, 2]),
        ("floor", [-2, -1, 0, 1]),
        ("ceil", [-1, 0, 1, 2]),
    ],
)
def test_rounding_of_a_layer(rounding, expected, tmp_path):
    g = Net()
    path = g.save(g.op("Mul", g.input(4), 0.5, out="y"), tmp_path)
    saved = quantized(
        path, input_format="int8", layers={"Mul_0": {"format": "int4", "rounding": rounding}}
    )
    assert hwexport.run(saved, [[-3, -1, 1, 3]])["y"].tolist() == [expected]


def test_power_of_two_gives_plain_fixed_point(tmp_path):
    path = small_cnn(tmp_path)
    found = hwexport.inspect(
        saved := quantized(path, calib=tmp_path / "calib.npz", power_of_two=True)
    )
    for port in found["inputs"] + found["outputs"]:
        assert (math.frexp(port["scale"])[0], port["zero_point"]) == (0.5, 0)
    assert all(layer["format"].startswith(("Q", "UQ")) for layer in found["layers"])
    graph = read_hwx(saved).graph
    for node in (node for node in graph.nodes if node.op.name == "conv"):
        assert np.all(np.frexp(graph.sole_consumer(node.output).op.multipliers[0])[0] == 0.5)
    assert found["accuracy"]["outputs"][0]["sqnr_db"] > 30


def lopsided(folder):
    """The large branch hardly matters, and the small one does."""
    g = Net()
    x = g.input(16)
    large = g.op("Mul", g.dense(g.relu(g.dense(x, 16, 96)), 96, 4), 0.02)
    return g, g.save(g.op("Add", large, g.dense(g.relu(g.dense(x, 16, 6)), 6, 4), out="y"), folder)


def test_min_sqnr_beats_a_single_width_and_its_config_repeats_it(tmp_path):
    g, path = lopsided(tmp_path)
    calib = g.draw(256)
    test = g.draw(300)
    found = hwexport.quantize(path, saved := tmp_path / "chosen.hwx", calib=calib, min_sqnr=40)
    assert found["cross_validated_sqnr_db"] >= 40
    assert 38.5 < sqnr(oracle(path, test)["y"], hwexport.run(saved, test)["y"]) < 46
    assert (
        found["bit_operations"]
        < 0.7 * hwexport.inspect(path, calib=calib, bits=8)["bit_operations"]
    )
    assert (
        quantized(path, calib=calib, config=Path(found["config"])).read_bytes()
        == saved.read_bytes()
    )
    check_both(saved)


def test_min_sqnr_out_of_reach(tmp_path):
    g, path = lopsided(tmp_path)
    with pytest.raises(TargetError, match=r"16 bits reach \d+\.\d dB.*arises in '"):
        quantized(path, calib=g.draw(64), min_sqnr=120)
