"""Our kernels beside ncnn, wonnx and onnxruntime's WebGPU provider, taking turns on one device."""

import os
import subprocess
import sys
import threading
import time
from contextlib import ExitStack
from functools import partial

import numpy as np

import hwexport
from benchmarks import networks, peers
from benchmarks.common import model_folder, table
from hwexport.targets.spirv.vulkan.devices import choose_device
from hwexport.tools.locate import tool_folder
from tests.support.builder import Net, sqnr

MODELS = "mnist8_float", "dscnn_float", "resnet8_float", "mobilenetv2", "resnet18"
OURS = "hwexport auto", "hwexport portable"
PEERS = {
    "ncnn": ("fp32", "winograd23", "gemm", "direct", "int8"),
    "wonnx": ("fp32",),
    "onnxruntime": ("NHWC", "NCHW"),
}
HEATS = 2
ROUNDS = 9
SECONDS = 0.2
PATIENCE = 45
"""The seconds that a contestant has for its first result."""
LEAST_SQNR = {"hwexport": 15, "int8": 10, "float": 50}


class Contestant:
    """`failure` says why it cannot take part. Shader caches are in `cache`."""

    def __init__(self, name, folder, device, cache):
        self.name = name
        self.folder = folder
        self.times = []
        self.failure = None
        paths = {"PYTHONPATH": str(peers.PACKAGES), "XDG_CACHE_HOME": str(cache)}
        if name.startswith("hwexport"):
            del paths["PYTHONPATH"]
        command = sys.executable, "-m", "benchmarks.runners", name, folder, device.name
        start = time.perf_counter()
        with (folder / f"{name}.log").open("w") as log:
            self.process = subprocess.Popen(
                command, -1, None, -1, -1, log, env=os.environ | paths, text=True
            )
        (timer := threading.Timer(PATIENCE, self.process.kill)).start()
        ready = "ready\n" in self.process.stdout
        timer.cancel()
        if not ready and time.perf_counter() - start > PATIENCE:
            self.failure = f"no result in {PATIENCE} s"
        elif not ready:
            lines = (folder / f"{name}.log").read_text().strip().splitlines() or ["it crashed"]
            self.failure = lines[-1][:160]
        self.start_seconds = time.perf_counter() - start

    def check(self, expected):
        if not self.failure:
            level = sqnr(expected, np.load(self.folder / "result.npy"))
            kind = next((k for k in LEAST_SQNR if k in self.name), "float")
            self.failure = None if level >= LEAST_SQNR[kind] else f"wrong output ({level:.0f} dB)"

    def take_turn(self):
        print(SECONDS, file=self.process.stdin, flush=True)
        self.times += map(float, self.process.stdout.readline().split())

    @property
    def ms(self):
        return np.median(self.times)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.process.communicate()


def write_models(name, folder):
    """A sample, `model.hwx` and the peers' ONNX file. Returns the float model's output."""
    folder.mkdir()
    if hasattr(networks, name):
        g = Net(name)
        source = g.save(getattr(networks, name)(g), folder)
        calib = g.draw(16)
        sample = g.draw(1)["x"][0]
    else:
        source = model_folder(name) / "model.onnx"
        calib = model_folder(name) / "calib.npz"
        (samples,) = np.load(model_folder(name) / "test.npz").values()
        sample = samples[:1]
    np.savez(folder / "sample.npz", sample)
    expected = peers.write_onnx(source, sample, folder)
    hwexport.quantize(source, folder / "model.hwx", calib=calib)
    return expected


def prepare(name, folder):
    """Returns the folder, the float model's output, and the seconds that our export took."""
    expected = write_models(name, folder)
    peers.write_ncnn(folder)
    return folder, expected, export(folder)


def export(folder):
    """Both profiles from `model.hwx`. Returns the seconds that the command took for `auto`."""
    hwexport.spirv(folder / "model.hwx", folder / "portable", profile="portable")
    start = time.perf_counter()
    command = sys.executable, "-m", "hwexport", "spirv", "model.hwx", "-o", "auto"
    subprocess.run(command, cwd=folder, check=True, capture_output=True)
    return time.perf_counter() - start


def empty_cache(path):
    """A cache folder with the tools in it and no compiled shader."""
    (path / "hwexport").mkdir(parents=True)
    if tool_folder().exists():
        (path / "hwexport" / tool_folder().name).symlink_to(tool_folder())
    return path


def take_turns(field, rounds):
    for one in field:
        one.times.clear()
    for one in field * rounds:
        one.take_turn()


def race(name, prepared, rivals, device, notes):
    (folder, expected, export_seconds) = prepared
    field = {}
    with ExitStack() as stack:
        for who in (*OURS, *(f"{peer} {s}" for peer, settings in rivals.items() for s in settings)):
            one = stack.enter_context(Contestant(who, folder, device, empty_cache(folder / who)))
            one.check(expected)
            assert not (one.failure and who in OURS), f"{who} on {name}: {one.failure}"
            if one.failure:
                notes.append(f"{who} on {name}: {one.failure}")
            else:
                field[who] = one
        take_turns(list(field.values()), HEATS)
        ranked = sorted(field.values(), key=lambda one: one.ms)
        best = {peer: next((c for c in ranked if c.name.startswith(peer)), None) for peer in PEERS}
        take_turns([*(field[who] for who in OURS), *filter(None, best.values())], ROUNDS)
    starts = []
    for one in field[OURS[0]], best["ncnn"]:
        if not one:
            starts.append("fails")
            continue
        with Contestant(one.name, folder, device, folder / one.name) as again:
            starts.append(f"{one.start_seconds:.1f} ({again.start_seconds:.1f})")
    return [field[who] for who in OURS], best, (name, f"{export_seconds:.1f}", *starts)


def compare(models, rivals=PEERS):
    """`models` has a function for each name, which prepares it."""
    device = choose_device(None)
    notes = []
    speed_ups = []
    starts = []

    def row(name):
        (ours, portable), best, start = race(name, models[name](), rivals, device, notes)
        rival = min(one.ms for one in best.values() if one)
        speed_ups.append(rival / ours.ms)
        starts.append(start)
        cells = (f"{c.ms:.2f} ({c.name.split()[1]})" if c else "fails" for c in best.values())
        own = (f"{one.ms:.2f} ({rival / one.ms:.1f}x)" for one in (ours, portable))
        return name, *cells, *own

    registers = {None: "", 512: ", without AVX-512", 2048: ", with AVX-512"}
    where = device.name + registers[device.traits.register_bytes]
    print(f"Median ms, host array to host array, on {where}\n")
    table(("Model", *PEERS, "hwexport", "`portable`"), map(row, models))
    print(f"Geometric mean: {np.exp(np.log(speed_ups).mean()):.1f}x the best peer\n")
    print("Seconds to the first result, with empty (and with filled) shader caches\n")
    table(("Model", "Export from `.hwx`", "hwexport", "ncnn"), starts)
    print("".join(f"- {note}\n" for note in notes))


def main(work):
    compare({name: partial(prepare, name, work / name) for name in MODELS})
