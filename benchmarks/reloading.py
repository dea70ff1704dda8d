"""What `--reloadable` costs in accuracy and in logic, and a bitstream with weights in SPRAM."""

import numpy as np

import hwexport
from benchmarks.common import model_folder, table
from tests.support.builder import oracle, sqnr
from tests.support.retraining import Training, trained, trigger_cnn

PUBLISHED = "mnist8_float", "dscnn_float", "resnet8_float", "resnet8_int8_qdq"
SAMPLES = 128


def _first(path):
    return {name: x[:SAMPLES] for name, x in np.load(path).items()}


def accuracy(name, work):
    source = model_folder(name)
    levels = []
    for reloadable in False, True:
        calib = _first(source / "calib.npz")
        path = work / "model.hwx"
        hwexport.quantize(source / "model.onnx", path, calib=calib, reloadable=reloadable)
        ((output, found),) = hwexport.run(path, _first(source / "test.npz")).items()
        levels.append(f"{sqnr(_first(source / 'expected.npz')[output], found):.1f}")
    return name, *levels


def retrained(work, reloadable):
    """`trigger_cnn` with half of its channels dead, and then drawn anew at 100 times the scale."""
    first, calib, _ = trained(trigger_cnn, work / "first", gain=0.1, dead=0.5)
    second, new_calib, test = trained(trigger_cnn, work / "second", gain=10.0)
    core = work / f"core{reloadable}"
    request = {"part": "xc7z020", "ii": 150}
    if reloadable:
        old = work / "old"
        hwexport.verilog(first, old, calib=calib, reloadable=True, **request)
        design = hwexport.weights(old, second, core, calib=new_calib)
        assert all(
            x.read_bytes() == (old / "rtl" / x.name).read_bytes() for x in core.glob("rtl/*")
        )
    else:
        design = hwexport.verilog(second, core, calib=new_calib, **request)
    assert hwexport.verify(core)["passed"]
    level = sqnr(oracle(second, test)["y"], hwexport.run(core, test)["y"])
    assert level >= 28
    found = hwexport.synth(core)
    amounts = design["estimate"]["lut"], found["lut"], found["ff"], found["dsp"]
    return "reloadable" if reloadable else "built in", f"{level:.1f}", *(f"{n:,}" for n in amounts)


def in_spram(work):
    """A perceptron with 51 KB of weights, for a chip with 15 KB of block RAM."""
    g = Training("perceptron")
    path = g.save(g.dense(g.relu(g.dense(g.input(784), 784, 64)), 64, 10), work)
    core = work / "board"
    hwexport.verilog(path, core, calib=g.draw(128), board="icebreaker", reloadable=True)
    assert hwexport.verify(core, on="board-sim", samples=2)["passed"]
    built = hwexport.bitstream(core)
    assert built["passed"] and built["used"]["huge_ram_kbit"], built
    hwexport.weights(core, path, core, calib=g.draw(128))
    assert (core / built["file"]).is_file()
    print(
        f"On the iCEBreaker: {built['used']}, {built['fmax_mhz']} of {built['clock_mhz']:g} MHz.\n"
    )


def main(work):
    header = "Weights", "SQNR, dB", "LUT, estimated", "LUT", "FF", "DSP"
    table(header, [retrained(work, reloadable) for reloadable in (False, True)])
    in_spram(work)
    table(("Model", "Built in, dB", "Reloadable, dB"), [accuracy(x, work) for x in PUBLISHED])
