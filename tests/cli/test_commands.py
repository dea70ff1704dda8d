import json
import os
import shutil

import numpy as np
import pytest

from tests.support.builder import Net, oracle, sqnr
from tests.support.commands import command, report, small_cnn


@pytest.fixture
def model(here):
    return small_cnn(here).name


def test_spirv_needs_no_option_and_warns_without_calibration(model, here):
    done = command("spirv", model)
    assert "UNKNOWN" in done.stderr
    assert "Profile" in done.stdout
    assert report("verify", "model_spirv")["mismatches"] == 0
    timing = report("bench", "model_spirv")
    assert 0 < timing["min_ms"] <= timing["latency_ms"]
    assert timing["device"] in command("tools").stdout
    assert "GMAC/s" in command("bench", "model_spirv").stdout


def test_verilog_reports_what_verify_then_measures(model):
    design = report(
        "verilog", model, "--calib", "calib.npz", "--ii", 500, "--top", "net", "-o", "out"
    )
    assert design["macs"] == 36 * 72 + 36 * 8 + 8 * 3
    assert design["macs"] <= design["multipliers"] * design["ii_cycles"]
    assert set(design["estimate"]) == {"lut", "ff", "dsp", "bram_kbit"}
    for engine in "verilator", "cocotb":
        verdict = report("verify", "out", "--on", engine, "--samples", 3)
        assert (verdict["samples"], verdict["mismatches"]) == (3, 0)
        assert verdict["ii_cycles"] == design["ii_cycles"] <= 500
        assert verdict["latency_cycles"] == design["latency_cycles"]
    assert "Module net" in command("inspect", "out").stdout


def test_every_engine_writes_the_same_results(model):
    assert "SQNR" in command("quantize", model, "--calib", "calib.npz", "-o", "m.hwx").stdout
    command("spirv", "m.hwx", "--verify")
    command("verilog", "m.hwx")
    for source in "m.hwx", "m_spirv", "m_verilog":
        assert command("run", source, "--input", "test.npz", "-o", f"{source}.npz").stderr == ""
        np.testing.assert_array_equal(
            np.load(f"{source}.npz")["y"], np.load("m.hwx.npz")["y"], strict=True
        )
    expected = oracle(model, {"x": np.load("test.npz")["x"][:, None]})["y"][:, 0]
    assert np.load("m.hwx.npz")["y"].shape == expected.shape
    assert sqnr(expected, np.load("m.hwx.npz")["y"]) > 35


def test_raw_codes_mean_what_the_manifest_says(model, here):
    command("spirv", model, "--calib", "calib.npz", "-o", "out")
    manifest = json.loads((here / "out" / "manifest.json").read_text())
    (x,) = manifest["inputs"]
    (y,) = manifest["outputs"]
    codes = np.rint(np.load("test.npz")["x"] / np.float32(x["scale"])) + x["zero_point"]
    np.save("codes.npy", codes.clip(x["min"], x["max"]).astype(int))
    command("run", "out", "--input", "codes.npy", "--raw", "-o", "raw.npz")
    command("run", "out", "--input", "test.npz", "-o", "real.npz")
    decoded = y["scale"] * (np.load("raw.npz")["y"] - y["zero_point"])
    np.testing.assert_allclose(decoded, np.load("real.npz")["y"], 1e-6)
    np.save("codes.npy", codes + 1000)
    assert (
        "from 0 to 255"
        in command("run", "out", "--input", "codes.npy", "--raw", "-o", "raw.npz", code=2).stderr
    )


@pytest.mark.parametrize("target", ["spirv", "verilog"])
def test_one_changed_weight_fails_verify(target, model, here):
    command(target, model, "--calib", "calib.npz", "-o", "out")
    path = min(
        [*here.glob("out/kernels/*.bin"), *here.glob("out/rtl/*Conv_0_weights.hex")], default=None
    )
    path = path or min(here.glob("out/rtl/*_weights.hex"))
    data = bytearray(path.read_bytes())
    if target == "spirv":
        data[6] ^= 0x40  # the lowest bytes of a weight that is a double count for nothing
    else:
        data[0] = ord("4" if data[0] != ord("4") else "c")
    path.write_bytes(data)
    verdict = report("verify", "out", code=1)
    assert verdict["mismatches"] > 0
    assert verdict["first_difference"]["expected"] != verdict["first_difference"]["found"]
    text = command("verify", "out", code=1).stdout
    assert "First difference: sample" in text
    assert f"{path.name}, {'byte 6' if target == 'spirv' else 'line 1'}" in text


def test_a_changed_weight_that_no_sample_shows_still_fails_verify(here):
    g = Net()
    sums = g.op("MatMul", g.input(4), g.weights(4, 4))
    g.save(g.op("Greater", sums, 1000), here)
    command("spirv", "model.onnx", "-o", "out")
    weights = here / "out" / "kernels" / "weights.bin"
    weights.write_bytes(bytes([weights.read_bytes()[0] ^ 1]) + weights.read_bytes()[1:])
    assert "did not show it" in command("verify", "out", code=1).stdout


def test_broken_files_give_messages(model, here):
    command("spirv", model, "-o", "kernels")
    command("verilog", model, "-o", "core")
    min(here.glob("kernels/kernels/*.spv")).write_bytes(b"not a module")
    assert "not valid SPIR-V" in command("verify", "kernels", code=1).stderr
    source = here / "core" / "rtl" / "model.v"
    source.write_text(source.read_text()[:-900])
    assert "rejects the Verilog" in command("verify", "core", code=1).stderr
    source.unlink()
    assert "is missing" in command("verify", "core", code=2).stderr


@pytest.mark.parametrize(
    ("arguments", "code", "part"),
    [
        ("spirv absent.onnx", 2, "absent.onnx cannot be read"),
        ("spirv model.onnx --bits 17", 2, "--bits cannot be 17"),
        ("spirv model.onnx --profile huge", 2, "'portable'"),
        ("spirv model.onnx --input-range 3", 2, "LO:HI"),
        ("spirv model.onnx --input-range y=0:1", 2, "the inputs are ['x']"),
        ("spirv model.onnx --input-format float8", 2, "not a number format"),
        ("spirv model.onnx --calib model.onnx", 2, "Give an .npz"),
        ("spirv model.onnx --device nonesuch", 3, "The devices are 0:"),
        ("spirv model.onnx -o calib.npz", 2, "Choose another -o"),
        ("spirv model.onnx -o calib.npz/out", 2, "Choose another -o"),
        ("verilog model.onnx --ii 0", 2, "--ii cannot be 0"),
        ("verilog model.onnx --ii 1 --part ice40up5k", 1, "--ii "),
        ("verilog model.onnx --part xc7z02", 2, "xc7z020"),
        ("verilog model.onnx --top wire", 2, "keywords"),
        ("quantize model.onnx -o model.onnx", 2, "must end in .hwx"),
        ("run model.hwx --input test.npz -o y.csv", 2, "must end in .npz"),
        ("verify .", 2, "not an export folder"),
        ("run model.onnx --input test.npz -o y.npz", 2, "not an export folder"),
    ],
)
def test_failure_has_its_code_and_leaves_nothing(arguments, code, part, model, here):
    before = sorted(here.iterdir())
    assert part in report(*arguments.split(), code=code)["error"]
    assert sorted(here.iterdir()) == before


def test_inspect_lists_unsupported_nodes(here):
    g = Net()
    g.save(g.op("Unique", g.input(4)), here)
    assert report("inspect", "model.onnx", code=2)["unsupported"][0]["node"] == "Unique_0"


def test_missing_tools_give_exit_3_and_exporting_needs_none(model, here):
    empty = {
        "PATH": "",
        "XDG_CACHE_HOME": str(here / "cache"),
        "VK_DRIVER_FILES": str(here / "none.json"),
    }
    bare = {**os.environ, **empty}
    assert "Profile portable" in command("spirv", model, env=bare).stdout
    command("verilog", model)
    for folder in "model_spirv", "model_verilog":
        assert "hwexport tools install" in command("verify", folder, env=bare, code=3).stderr
    assert "missing" in command("tools", env=bare).stdout


@pytest.mark.parametrize("target", ["spirv", "verilog"])
def test_export_is_reproducible_and_can_be_moved(target, model, here):
    for index in 0, 1:
        seeded = {**os.environ, "PYTHONHASHSEED": str(index)}
        command(
            target,
            here / model,
            "--calib",
            here / "calib.npz",
            "-o",
            here / f"out{index}",
            env=seeded,
        )
    first, second = (
        {p.relative_to(d): p.read_bytes() for p in d.rglob("*.*")} for d in here.glob("out?")
    )
    assert first == second
    paths = bytes(here), b"site-packages", b"/home/"
    assert not any(path in data for path in paths for data in first.values())
    command("verify", shutil.move("out0", "a folder's new name"))
