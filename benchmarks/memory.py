"""Whether many inferences, or many rounds of create and destroy, make a host grow."""

import ctypes
import gc
import resource
from contextlib import contextmanager
from pathlib import Path

import numpy as np

import hwexport
from benchmarks.common import model_folder, table
from hwexport.targets.spirv.runner import VulkanRunner
from hwexport.targets.table import open_export
from tests.support.host import Host

INFERENCES = 10_000
ROUNDS = 200


def resident_kib():
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() // 1024


def growth(action, count):
    """Over `count` calls, after as many to fill caches and pools."""
    sizes = []
    for _ in range(2):
        for _ in range(count):
            action()
        sizes.append(resident_kib())
    return sizes[1] - sizes[0]


def main(work):
    folder = model_folder("mnist8_float")
    hwexport.spirv(folder / "model.onnx", work / "out", calib=folder / "calib.npz")
    _, export = open_export(work / "out")
    host = Host(work / "out", work)
    ((name, samples),) = np.load(folder / "test.npz").items()
    sample = samples[:1]
    result = np.empty(10, np.float32)

    @contextmanager
    def python():
        with VulkanRunner(export, None) as runner:
            yield lambda: runner.infer({name: sample})

    @contextmanager
    def c():
        status, model = host.create(work / "out")
        assert status == 0
        yield lambda: host.run(model, [sample], [result])
        host.c.hwexport_destroy(model)

    def row(label, opened):
        def one_round():
            with opened() as run:
                run()

        with opened() as run:
            running = growth(run, INFERENCES)
        return label, running, growth(one_round, ROUNDS)

    print("Growth of resident memory in KiB, on mnist8_float\n")
    header = "Host", f"{INFERENCES:,} inferences", f"{ROUNDS} rounds of create, run and destroy"
    table(header, (row(*host) for host in (("Python", python), ("C", c))))
