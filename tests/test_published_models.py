"""Other people's models, as they are, against the results of their own runtimes."""

import numpy as np
import pytest

import hwexport
from tests.support.builder import sqnr

# The interval to export at, and the SQNR of onnxruntime's quantize_static.
FLOAT = {
    "mnist8_float": (10000, 33.7),
    "resnet8_float": (None, 23.0),
    "dscnn_float": (25000, 24.9),
    "vww_mobilenet_float": (None, 27.4),
    "autoencoder_float": (None, 37.7),
}
# The share of samples that must get the expected class, or None if every value must be exact.
QUANTIZED = {
    "resnet8_int8_qdq": 0.995,
    "dscnn_int8_qdq": 0.995,
    "mnist12_qoperator": 0.995,
    "tfc_2w2a_qonnx": 1.0,
    "unsw_nb15_mlp_qonnx": None,
    "jet_logits_qonnx": None,
    "matrix8": None,
    "matrix16": None,
}
UNROLLED = {"matrix8"}
# Their simulations take a minute each. The FPGA benchmark runs them, or their float twins.
VULKAN_ONLY = {"vww_mobilenet_float", "resnet8_float", "resnet8_int8_qdq", "dscnn_int8_qdq"}
# Shaders are slow to compile. The WebGPU benchmark verifies every model.
ON_WEBGPU = {"mnist12_qoperator", "jet_tagger_qonnx", "matrix16"}
# `./dev bench sanitized` runs every model as C.
AS_C = {"dscnn_float", "mnist12_qoperator", "tfc_2w2a_qonnx"}


def on_both_targets(folder, work, ii=None, **options):
    """Vulkan's results on all test samples, once both targets have matched the reference."""
    report = hwexport.quantize(folder / "model.onnx", saved := work / "model.hwx", **options)
    assert report["warnings"] == []
    hwexport.spirv(saved, work / "spirv")
    verdict = hwexport.verify(work / "spirv", folder / "test.npz")
    assert verdict["passed"], verdict
    assert verdict["checks"] == ["spirv-val", "validation layer"]
    if folder.name in ON_WEBGPU:
        hwexport.webgpu(saved, work / "webgpu")
        assert hwexport.verify(work / "webgpu", folder / "test.npz", samples=32)["passed"]
    if folder.name in AS_C:
        hwexport.c(saved, work / "c")
        assert hwexport.verify(work / "c", folder / "test.npz", samples=32)["passed"]
    if folder.name not in VULKAN_ONLY:
        design = hwexport.verilog(saved, work / "verilog", ii=ii)
        verdict = hwexport.verify(work / "verilog", folder / "test.npz", samples=4)
        assert verdict["passed"], verdict
        assert verdict["ii_cycles"] == design["ii_cycles"] <= (ii or np.inf)
        assert verdict["latency_cycles"] == design["latency_cycles"]
    ((name, found),) = hwexport.run(work / "spirv", folder / "test.npz").items()
    expected = np.load(folder / "expected.npz")[name]
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    return expected, found


@pytest.mark.parametrize("name", FLOAT)
def test_float_model(name, models, tmp_path):
    folder = models / name
    (ii, yardstick) = FLOAT[name]
    expected, found = on_both_targets(folder, tmp_path, ii, calib=folder / "calib.npz")
    assert sqnr(expected, found) > yardstick + 3
    if (folder / "labels.npy").exists():
        labels = np.load(folder / "labels.npy")
        assert np.mean(found.argmax(1) == labels) >= np.mean(expected.argmax(1) == labels) - 0.007


@pytest.mark.parametrize("name", QUANTIZED)
def test_quantized_model(name, models, tmp_path):
    options = {"input_format": "bipolar"} if name.startswith("unsw") else {}
    ii = 1 if name in UNROLLED else None
    expected, found = on_both_targets(models / name, tmp_path, ii, **options)
    if QUANTIZED[name] is None:
        np.testing.assert_array_equal(found, expected)
    else:
        assert np.mean(found.argmax(1) == expected.argmax(1)) >= QUANTIZED[name]


def test_model_with_quantized_layers_and_a_float_input(models, tmp_path):
    folder = models / "jet_tagger_qonnx"
    expected, found = on_both_targets(folder, tmp_path, calib=folder / "calib.npz")
    assert np.mean(found.argmax(1) == expected.argmax(1)) >= 0.98
