"""`--reloadable` and `weights`: the code never depends on the weights, and the core loads them."""

import shutil
import subprocess
import sys
import zlib
from dataclasses import replace

import numpy as np
import pytest

import hwexport
from hwexport.bundle.folder import read_hwx
from hwexport.ir.interpreter import run
from hwexport.ir.stimuli import stimuli
from hwexport.sim import verilator
from hwexport.targets.hdl.dataflow import streams
from hwexport.targets.hdl.runner import core_of
from hwexport.targets.table import open_export
from hwexport.tools.locate import environment
from tests.support.builder import Net, oracle, quantized, sqnr
from tests.support.retraining import FAMILIES, Training, trained, trigger_cnn
from tests.support.targets import check_verilog

FIRST = {"gain": 0.3, "dead": 0.5, "untrained": True}
SECOND = {"gain": 3.0, "dead": 0.25}


def contents(folder, *patterns):
    files = {x.name: x.read_bytes() for pattern in patterns for x in folder.glob(pattern)}
    assert files
    return files


@pytest.mark.parametrize("family", FAMILIES)
def test_other_weights_give_the_same_code(family, tmp_path):
    first, calib, _ = trained(family, tmp_path / "first", **FIRST)
    second, new_calib, test = trained(family, tmp_path / "second", **SECOND)
    old = quantized(first, calib=calib, reloadable=True)
    new = quantized(second, calib=new_calib, reloadable=True)

    hwexport.spirv(old, tmp_path / "a", profile="cpu")
    hwexport.weights(tmp_path / "a", second, tmp_path / "b", calib=new_calib)
    code = "kernels/*.spv", "kernels/plan.json"
    assert contents(tmp_path / "a", *code) == contents(tmp_path / "b", *code)
    assert hwexport.verify(tmp_path / "b", samples=8)["passed"]

    hwexport.webgpu(old, tmp_path / "web")  # `weights` refuses if the code would change
    hwexport.weights(tmp_path / "web", new, tmp_path / "web")
    for cpu in "portable", "avx2", "avx512":
        hwexport.c(old, tmp_path / cpu, cpu=cpu)
        hwexport.weights(tmp_path / cpu, new, tmp_path / cpu)

    truth = oracle(second, test)["y"]
    found = sqnr(truth, hwexport.run(tmp_path / "b", test, on="reference")["y"])
    fixed = sqnr(truth, hwexport.run(quantized(second, calib=new_calib), test)["y"])
    assert found >= min(fixed - 4, 40)

    # Two exports that know nothing of each other.
    hwexport.quantize(second, new, calib=new_calib, reloadable=True)
    hwexport.verilog(old, tmp_path / "c", ii=300)
    check_verilog(new, ii=300)
    assert contents(tmp_path / "c", "rtl/*") == contents(new.parent / "verilog", "rtl/*")


@pytest.fixture(scope="module")
def cores(tmp_path_factory):
    """A Verilog export, and the same with weights of another scale."""
    folder = tmp_path_factory.mktemp("cores")
    first, calib, _ = trained(trigger_cnn, folder / "first", dead=0.5)
    second, new_calib, test = trained(trigger_cnn, folder / "second", gain=40.0)
    hwexport.verilog(first, folder / "a", calib=calib, reloadable=True, ii=150, port_bits=16)
    hwexport.weights(folder / "a", second, folder / "b", calib=new_calib)
    return folder / "a", folder / "b", second, test


def test_retrained_core_is_accurate_and_unchanged(cores):
    a, b, model, test = cores
    assert contents(a, "rtl/*") == contents(b, "rtl/*")
    assert sqnr(oracle(model, test)["y"], hwexport.run(b, test, on="reference")["y"]) >= 28
    report = hwexport.inspect(b)
    image = (b / "weights.bin").read_bytes()
    figures = {"bytes": len(image), "crc32": zlib.crc32(image), "data_bits": 16}
    assert report["weights_file"] == figures
    assert report["weights"] == 4 * 9 + 36 * 8 + 8 * 3


@pytest.mark.parametrize("seed", [0, 1])
def test_one_simulation_loads_two_sets_in_turn(cores, seed):
    folders = *cores[:2], cores[0]
    core = core_of(open_export(folders[0])[1])
    images = [(folder / "weights.bin").read_bytes() for folder in folders]
    models = [read_hwx(folder / "model.hwx") for folder in folders]
    (codes,) = stimuli(models[0], 4)
    core = replace(core, loads=replace(core.loads, images=images))
    (found,) = verilator.simulate(core, [np.concatenate([codes] * 3)], seed).outputs
    expected = [run(model.graph, [codes])[0] for model in models]
    assert (expected[0] != expected[1]).any()
    np.testing.assert_array_equal(found.ravel(), np.ravel(expected))


def test_exported_benches_load_the_weights(cores, tmp_path):
    rtl = cores[1] / "rtl"
    program = tmp_path / "bench.vvp"
    build = ["iverilog", "-o", program, "../tb/model_tb.v", *rtl.glob("*.v")]
    subprocess.run(build, cwd=rtl, env=environment(), check=True)
    done = subprocess.run(["vvp", program], cwd=rtl, env=environment(), capture_output=True)
    assert b"PASS" in done.stdout
    bench = [sys.executable, cores[1] / "tb" / "test_model.py"]
    assert subprocess.run(bench, capture_output=True).returncode == 0


def test_an_awkward_output_leaves_the_weights_port_a_byte_wide(tmp_path, monkeypatch):
    monkeypatch.setattr(streams, "_WIDE_PORT", 8)
    g = Net()
    path = quantized(g.save(g.dense(g.input(2), 2, 11), tmp_path), reloadable=True)
    check_verilog(path, ii=3)
    core = core_of(open_export(tmp_path / "verilog")[1])
    assert core.outputs[0].data_bits
    assert core.loads.weights.pins["tdata"] == 8


def test_damaged_weights_are_found(cores, tmp_path):
    folder = shutil.copytree(cores[1], tmp_path / "copy")
    image = bytearray((folder / "weights.bin").read_bytes())
    image[100] ^= 1
    (folder / "weights.bin").write_bytes(image)
    report = hwexport.verify(folder, samples=1)
    assert not report["passed"] and "weights.bin, byte 100" in report["altered"][0]
    with pytest.raises(hwexport.InputError, match="is not the file that was exported"):
        hwexport.run(folder, cores[3])
    (folder / "weights.bin").write_bytes(image[:-2])
    with pytest.raises(hwexport.InputError, match="and this core takes"):
        hwexport.verify(folder)


def test_integer_port_with_a_zero_point_stays_exact(tmp_path):
    g = Training("port")
    x = g.op(
        "DequantizeLinear",
        g.input(2, 4, 4, low=0, high=255, dtype=np.uint8),
        2**-7,
        g.const(99, np.uint8),
    )
    y = g.op("Conv", x, g.quantized(g.weights(4, 2, 3, 3)), pads=[1] * 4)
    path = g.save(g.fake_quantized(y, 2), tmp_path)
    test = g.draw(16)
    (truth,) = oracle(path, test).values()
    (found,) = hwexport.run(quantized(path, reloadable=True), test).values()
    assert np.mean(~np.isclose(found, truth, atol=1e-5)) < 0.002


@pytest.mark.parametrize("board", ["icebreaker", "pynq-z2"])
def test_boards_load_the_weights(board, tmp_path):
    g = Net()
    path = g.save(g.dense(g.input(4), 4, 3), tmp_path)
    hwexport.verilog(path, tmp_path / "core", board=board, reloadable=True)
    assert hwexport.verify(tmp_path / "core", on="board-sim", samples=3)["passed"]


@pytest.mark.parametrize(("part", "cell"), [("ice40up5k", "SB_SPRAM256KA"), ("xck26", "URAM288")])
def test_large_layers_take_the_huge_memories(part, cell, tmp_path):
    g = Net()
    path = g.save(g.dense(g.input(256), 256, 128), tmp_path)
    design = hwexport.verilog(path, tmp_path / "core", part=part, ii=40000, reloadable=True)
    found = hwexport.synth(tmp_path / "core")
    assert found["passed"] and found["cells"][cell]
    assert found["huge_ram_kbit"] == design["estimate"]["huge_ram_kbit"]


def test_another_structure_is_refused_with_the_first_difference(cores, tmp_path):
    g = Training("wider")
    h = g.op("Flatten", g.pool("MaxPool", g.relu(g.conv(g.input(1, 8, 8), 1, 4)), 2, 2))
    path = g.save(g.dense(g.relu(g.dense(h, 36, 9)), 9, 3, out="y"), tmp_path)
    with pytest.raises(hwexport.InputError, match=r"layer 'Gemm_4' has results of shape .*9.*8"):
        hwexport.weights(cores[0], path, tmp_path / "new")
    assert not (tmp_path / "new").exists()


def test_a_model_with_nothing_to_replace_is_told_so(tmp_path):
    g = Net()
    x = g.input(2, 4, 4, low=0, high=255, dtype=np.uint8)
    path = g.save(g.pool("MaxPool", x, 2, 2), tmp_path)
    hwexport.spirv(path, tmp_path / "out", profile="portable", reloadable=True)
    with pytest.raises(hwexport.InputError, match="has no weights or scales"):
        hwexport.weights(tmp_path / "out", path, tmp_path / "new")


def test_refusals_name_their_cause(tmp_path):
    path, calib, _ = trained(trigger_cnn, tmp_path)
    hwexport.spirv(path, tmp_path / "fixed", profile="portable")
    with pytest.raises(hwexport.InputError, match="has its weights built in"):
        hwexport.weights(tmp_path / "fixed", path, tmp_path / "new")
    for options in (
        {"min_sqnr": 30},
        {"power_of_two": True},
        {"dram": 8},
        {"ii": 1, "interface": "plain"},
    ):
        with pytest.raises(hwexport.InputError, match="--reloadable"):
            hwexport.verilog(path, tmp_path / "new", calib=calib, reloadable=True, **options)


def test_edits_that_the_new_folder_lacks_are_named(cores, tmp_path):
    folder = shutil.copytree(cores[0], tmp_path / "edited")
    with (folder / "rtl/model.v").open("a") as source:
        source.write("// mine\n")
    (note,) = hwexport.weights(folder, cores[1] / "model.hwx", tmp_path / "new")["notes"]
    assert note == f"{folder / 'rtl/model.v'} has your edits, which {tmp_path / 'new'} lacks"
