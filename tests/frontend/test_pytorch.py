import shutil
from pathlib import Path

import numpy as np
import pytest

import hwexport
from tests.support.builder import oracle, quantized, sqnr
from tests.support.targets import check_spirv


@pytest.mark.parametrize("exporter", ["torchscript", "dynamo"])
@pytest.mark.parametrize("name", ["mobile_block", "unet"])
def test_model_from_pytorch(name, exporter, tmp_path):
    path = Path(
        shutil.copy(Path(__file__).parent / "pytorch" / f"{name}_{exporter}.onnx", tmp_path)
    )
    calib, test = np.split(
        np.random.default_rng(0).uniform(-1, 1, (80, 1, 3, 12, 16)).astype("f"), [64]
    )
    (expected,) = oracle(path, {"x": test}).values()
    for bits, decibels in (16, 60), (8, 30):
        (found,) = hwexport.run(saved := quantized(path, calib=calib, bits=bits), test).values()
        assert sqnr(expected, found) > decibels
    if (name == "unet") != (exporter == "dynamo"):  # the targets get each model once
        return
    check_spirv(saved, ["cpu"])
    report = hwexport.verilog(saved, tmp_path / "verilog", verify=True)
    assert report["verify"]["passed"]
    assert report["verify"]["ii_cycles"] == report["ii_cycles"]
