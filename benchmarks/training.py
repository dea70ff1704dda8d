"""Training: a step beside PyTorch's on one thread, accuracy, equal bits, and a microcontroller."""

import ctypes
import sys
from functools import partial

import numpy as np

import hwexport
from benchmarks import pytorch_twin
from benchmarks.common import model_folder, table
from benchmarks.native import race
from hwexport.commands.learning import StepFeeder
from hwexport.io.feeding import Feeder
from hwexport.targets.c.arm.cores import M4
from hwexport.targets.c.arm.runner import emulated_runner
from hwexport.targets.c.builds import shared_library
from hwexport.targets.c.cpus import native_cpu
from hwexport.targets.c.figures import source_files
from hwexport.targets.table import open_export

CASES = {
    "MNIST": ("mnist8_float", "*"),
    "DS-CNN": ("dscnn_float", "*"),
    "DS-CNN, last layer": ("dscnn_float", "*/dense/*"),
}
BATCH = 16
TRAINED = 800
EPOCHS = 10
LEAST_ACCURACY = 0.85
STEPS = 100
MOST_RAM = 128 * 1024


def quantize(case, work):
    name, pattern = CASES[case]
    folder = model_folder(name)
    path = work / f"{list(CASES).index(case)}.hwx"
    options = {"calib": folder / "calib.npz", "train": pattern, "loss": "cross-entropy"}
    hwexport.quantize(folder / "model.onnx", path, **options)
    return path


def data(case):
    folder = model_folder(CASES[case][0])
    (samples,) = np.load(folder / "test.npz").values()
    labels = np.load(folder / "labels.npy").astype(np.int64)
    return np.ascontiguousarray(samples.swapaxes(-1, -2) if case == "MNIST" else samples), labels


def twin(case):
    name, pattern = CASES[case]
    return pytorch_twin.twin(model_folder(name) / "model.onnx", pattern)


def from_c(folder):
    """The export's own `model_train`, on an arena of its own."""
    _, export = open_export(folder)
    files = {x: export.read(x) for x in export.manifest.files if x.startswith("src/")}
    cpu = native_cpu()
    flags = cpu.optimisation, *cpu.flags
    library = ctypes.CDLL(shared_library(files, source_files("model", False), flags, folder))
    library.model_train.restype = ctypes.c_float
    memory = np.empty(export.manifest.design.arena_bytes + 64, np.uint8)
    arena = memory[-memory.ctypes.data % 64 :].ctypes
    library.model_init(arena)

    def step(samples, labels):
        arrays = samples.ctypes, labels.astype(np.int32).ctypes
        return library.model_train(arena, ctypes.c_size_t(len(labels)), *arrays, ctypes.c_float(0))

    return step


def speed(case, path):
    """A rate of zero does the same work, and leaves both with the weights that they start from."""
    samples, labels = (x[:BATCH] for x in data(case))
    folder = path.with_suffix("")
    hwexport.c(path, folder, name="model")
    with hwexport.load(folder) as session:
        steps = {
            "C": from_c(folder),
            "session": partial(session.step, rate=0),
            "planar": pytorch_twin.stepper(twin(case), 0),
            "channels last": pytorch_twin.stepper(twin(case), 0, channels_last=True),
        }
        calls = {name: partial(step, samples, labels) for name, step in steps.items()}
        losses = [call() for call in calls.values()]
        if not np.allclose(losses, losses[0], rtol=0.1, atol=0.02):
            sys.exit(f"The losses of {case} differ: {losses}.")
        c, python, *layouts = race(calls).values()
    theirs = min(layouts)
    times = (f"{x:,.0f}" for x in (c, python, theirs))
    return case, *times, f"{theirs / c:.2f}", f"{theirs / python:.2f}"


def accuracy(path, work):
    samples, labels = data("MNIST")
    held = {"held_out_input": samples[TRAINED:], "held_out_labels": labels[TRAINED:]}
    for target in "c", "spirv":
        getattr(hwexport, target)(path, work / target)
        given = samples[:TRAINED], labels[:TRAINED], work / "trained" / target
        epochs = hwexport.train(work / target, *given, epochs=EPOCHS, **held)["epochs"]
        before, after = (epochs[n]["held_out_accuracy"] for n in (0, -1))
        yield f"hwexport {target}", f"{before:.1%}", f"{after:.1%}"
        if after < LEAST_ACCURACY:
            sys.exit(f"Training on {target} got only {after:.1%} right.")
    model = twin("MNIST")
    before = pytorch_twin.accuracy(model, *held.values())
    step = pytorch_twin.stepper(model, 0.01)
    random = np.random.default_rng(0)
    for _ in range(EPOCHS):
        for batch in random.permutation(TRAINED).reshape(-1, BATCH):
            step(samples[batch], labels[batch])
    yield "PyTorch, float", f"{before:.1%}", f"{pytorch_twin.accuracy(model, *held.values()):.1%}"


def checkpoint_after(folder, on, samples, labels, steps):
    with hwexport.load(folder, on=on) as session:
        for batch in np.arange(steps * BATCH).reshape(steps, BATCH) % len(samples):
            session.step(samples[batch], labels[batch])
        session.save(folder.with_suffix(".ckpt"))
    return folder.with_suffix(".ckpt").read_bytes()


def same_bits(work):
    engines = (work / "c", "reference"), (work / "c", "c"), (work / "spirv", "vulkan")
    found = {checkpoint_after(*engine, *data("MNIST"), STEPS) for engine in engines}
    if len(found) > 1 or checkpoint_after(*engines[1], *data("MNIST"), 0) in found:
        sys.exit("The engines' weights differ, or did not move.")
    print(f"After {STEPS} steps the reference, C and Vulkan have the same checkpoint.\n")


def microcontroller(path, work):
    folder = work / "m4"
    ram = hwexport.c(path, folder, cpu="cortex-m4")["arena_bytes"]
    samples, labels = data("DS-CNN")
    engines = "c", "reference"
    if len({checkpoint_after(folder, on, samples, labels, 2) for on in engines}) > 1:
        sys.exit("The Cortex-M4 trains otherwise than the reference.")
    _, export = open_export(folder)
    runner = emulated_runner(export, M4)
    emulator = runner.runtime.emulator
    feeder = StepFeeder(export.model.training, Feeder(export.model))
    with emulator.counting() as sample:
        runner.trainer.accumulate(feeder.batch(samples[:1], labels[:1]))
    with emulator.counting() as update:
        runner.trainer.update(feeder.rate(export.model.training.rate))
    figures = ram, emulator.stack_bytes, emulator.flash_bytes, sample.total(), update.total()
    table(
        ("On a Cortex-M4", "Arena", "Stack", "Flash", "Instructions a sample", "An update"),
        [("DS-CNN, last layer", *(f"{n:,}" for n in figures))],
    )
    if ram + emulator.stack_bytes > MOST_RAM:
        sys.exit("That is more than 128 KiB of RAM.")


def main(work):
    paths = {case: quantize(case, work) for case in CASES}
    print(f"Microseconds for a step on {BATCH} samples\n")
    header = "Model", "From C", "`Session.step`", "PyTorch", "Lead from C", "Lead in Python"
    table(header, (speed(*item) for item in paths.items()))
    table(("Transposed digits", "Before", "After"), accuracy(paths["MNIST"], work))
    same_bits(work)
    microcontroller(paths["DS-CNN, last layer"], work)
