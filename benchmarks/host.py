"""The C host's own share of a frame, on MobileNetV2 with a camera's bytes."""

import subprocess
from pathlib import Path

import numpy as np
import onnx

import hwexport
from benchmarks import networks
from benchmarks.common import table
from tests.support.builder import Net
from tests.support.host import build

RUNS = 25
MEAN = 127.5
DEVIATION = 64
WAYS = {
    "floats": "`hwexport_run`, on floats that are ready",
    "bytes": "RGB bytes, one frame at a time",
    "overlapped": "RGB bytes, two frames in flight",
}


class _PixelNet(Net):
    """Its input is a `uint8` image, which the model itself normalises."""

    def input(self, *shape):
        pixels = super().input(*shape, low=0, high=255, dtype=np.uint8)
        real = self.op("Cast", pixels, to=onnx.TensorProto.FLOAT)
        return self.op("Div", self.op("Sub", real, MEAN), DEVIATION)


def quantized(work):
    g = _PixelNet("mobilenetv2")
    onnx.save(g.model(networks.mobilenetv2(g)), work / "model.onnx")
    hwexport.spirv(work / "model.onnx", work / "out", calib={"x": g.draw(4)["x"][:, 0]})
    return work / "out"


def measure(export, work, runs=RUNS, normalised=False):
    """With `normalised`, the model takes floats, and the port's kernel normalises the bytes."""
    manifest = hwexport.inspect(export)
    *_, height, width = manifest["inputs"][0]["shape"]
    pixels = np.random.default_rng(0).integers(0, 256, (1, height, width, 3), np.uint8)
    values = pixels.transpose(0, 3, 1, 2).astype(np.float32)
    if normalised:
        values = (values - np.float32(MEAN)) / np.float32(DEVIATION)
    (scores,) = hwexport.run(export, values, on="reference").values()
    files = [work / name for name in ("image.u8", "image.f32", "scores.f32")]
    for path, array in zip(files, (pixels, values, scores)):
        path.write_bytes(array.tobytes())
    sources = Path(__file__).with_suffix(".c"), export / "host" / "hwexport.c"
    program = build(work / "host", "-O2", "-I", export / "host", *sources, "-ldl")
    numbers = (runs, MEAN, DEVIATION) if normalised else (runs,)
    command = program, export, *files, *map(str, numbers)
    *lines, device = subprocess.check_output(command, text=True).splitlines()

    def row(line):
        way, *times = line.split()
        frame, own, processor = map(float, times)
        return WAYS[way], f"{frame:.3f}", f"{own:.3f}", f"{own / frame:.1%}", f"{processor:.3f}"

    print(f"Median milliseconds a frame on {device}. Every result has the reference's bits.\n")
    table(("Way", "Frame", "Host's own work", "Share", "Thread's processor time"), map(row, lines))


def main(work):
    measure(quantized(work), work)
