"""What a call of `Session.run` costs beside `hwexport bench`, and whether memory stays flat."""

import ctypes
import gc
import sys
import time

import numpy as np

import hwexport
from benchmarks.common import model_folder, table
from benchmarks.memory import INFERENCES, resident_kib
from hwexport.ir.bounds import Bounds
from hwexport.ir.codecs import PortEncoder
from hwexport.ir.graph import Value
from hwexport.ir.model import Port
from hwexport.kernels.host_copies import write_codes
from hwexport.kernels.storage import Packing

MODELS = "resnet8_float", "mnist8_float", "autoencoder_float"
MOST_RATIO = 1.25
MOST_GROWTH_KIB = 1024
"""Of resident memory, which the allocators alone move by up to so much."""
MOST_LEAKED = 1 << 16
"""In bytes that are in use. One allocation lost in each call would come to 160,000 or more."""
ROUNDS = 5
_SMALLEST_OBJECT = 16


class _Mallinfo(ctypes.Structure):
    _fields_ = (("counts", ctypes.c_size_t * 10),)


def bytes_in_use():
    """What glibc's malloc has given out, and at least what Python's own allocator has."""
    gc.collect()
    mallinfo2 = ctypes.CDLL(None).mallinfo2
    mallinfo2.restype = _Mallinfo
    _, _, _, _, mapped, _, _, in_arenas, _, _ = mallinfo2().counts
    return mapped + in_arenas + _SMALLEST_OBJECT * sys.getallocatedblocks()


def leaked_bytes(action, count):
    before = bytes_in_use()
    for _ in range(count):
        action()
    return bytes_in_use() - before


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
        resident = resident_kib()
        leaked = leaked_bytes(lambda: session.run(sample), INFERENCES)
        grown = resident_kib() - resident
    return once, *np.median(rounds, 0), grown, leaked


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
    print(f"Milliseconds for one sample, and the growth of memory over {INFERENCES:,} calls\n")
    table(
        (*header, "Resident, KiB", "In use, bytes"),
        (
            (name, f"{once:.0f}", f"{bench:.3f}", f"{call:.3f}", f"{call / bench:.2f}", *grown)
            for name, (once, bench, call, *grown) in found.items()
        ),
    )
    print("Milliseconds to check, quantize, transpose and pack float images on the host\n")
    sizes = (1, 32), (1, 224), (32, 32), (32, 224)
    table(("Input", "Plain NumPy", "A session"), (image_row(*size) for size in sizes))
    _, bench, call, grown, _ = found[MODELS[0]]
    if call > MOST_RATIO * bench or grown > MOST_GROWTH_KIB:
        sys.exit(f"A session of {MODELS[0]} is too slow, or it grows.")
    if leaking := [name for name, (*_, leaked) in found.items() if leaked > MOST_LEAKED]:
        sys.exit(f"A session of {leaking[0]} leaks memory.")
