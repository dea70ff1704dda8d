"""What a call of `Session.run` costs beside `hwexport bench`, and whether memory stays flat."""

import sys
import time

import numpy as np

import hwexport
from benchmarks.common import model_folder, table
from benchmarks.memory import INFERENCES, growth
from hwexport.ir.bounds import Bounds
from hwexport.ir.codecs import PortEncoder
from hwexport.ir.graph import Value
from hwexport.ir.model import Port
from hwexport.kernels.host_copies import write_codes
from hwexport.kernels.storage import Packing

MODELS = "resnet8_float", "mnist8_float", "autoencoder_float"
MOST_RATIO = 1.25
MOST_GROWTH_KIB = 1024
"""Both hold for the first model. The allocators alone move memory by up to so much."""
ROUNDS = 5


def median_ms(action, seconds=1.0):
    action()
    times = []
    end = time.perf_counter() + seconds
    while (start := time.perf_counter()) < end:
        action()
        times.append(1e3 * (time.perf_counter() - start))
    return np.median(times)


def measured(name, work):
    """The two take turns, so that a change in the machine's load hits both."""
    folder = model_folder(name)
    hwexport.spirv(folder / "model.onnx", work / name, calib=folder / "calib.npz")
    sample = {key: x[:1].copy() for key, x in np.load(folder / "test.npz").items()}
    once = median_ms(lambda: hwexport.run(work / name, sample), 0.3)
    with hwexport.load(work / name) as session:
        rounds = [
            (hwexport.bench(work / name)["latency_ms"], median_ms(lambda: session.run(sample)))
            for _ in range(ROUNDS)
        ]
        grown = growth(lambda: session.run(sample), INFERENCES)
    return once, *np.median(rounds, 0), grown


def image_row(batch, side):
    """The host's work on float images, channels first, up to bytes in the kernels' layout."""
    port = Port("x", "float32", (1, 3, side, side), (0, 2, 3, 1), 0.02, -3)
    x = Value((1, side, side, 3), Bounds.of(-128, 127))
    images = np.random.default_rng(0).uniform(-2, 2, (batch, *port.shape)).astype(np.float32)
    packing = Packing(batch * side * side, 3, 8, True)
    cells = packing.view(np.zeros(4 * packing.words, np.uint8), 0)
    encoder = PortEncoder(port, x)
    plain = median_ms(lambda: write_codes(cells, port.encode(port.arrange(images, x), x)), 0.3)
    fast = median_ms(lambda: write_codes(cells, encoder.encode(images).codes), 0.3)
    return f"{batch} x 3 x {side} x {side}", f"{plain:.3f}", f"{fast:.3f}"


def main(work):
    found = {name: measured(name, work) for name in MODELS}
    header = "Model", "hwexport.run", "hwexport bench", "Session.run", "Ratio"
    print("Milliseconds for one sample\n")
    table(
        (*header, f"Growth over {INFERENCES:,} calls, KiB"),
        (
            (name, f"{once:.0f}", f"{bench:.3f}", f"{call:.3f}", f"{call / bench:.2f}", grown)
            for name, (once, bench, call, grown) in found.items()
        ),
    )
    print("Milliseconds to check, quantize, transpose and pack float images on the host\n")
    sizes = (1, 32), (1, 224), (32, 32), (32, 224)
    table(("Input", "Plain NumPy", "A session"), (image_row(*size) for size in sizes))
    _, bench, call, grown = found[MODELS[0]]
    if call > MOST_RATIO * bench or grown > MOST_GROWTH_KIB:
        sys.exit(f"A session of {MODELS[0]} is too slow, or it grows.")
