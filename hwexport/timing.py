"""Times a SPIR-V export on a device, and makes it faster there."""

import time
from collections.abc import Mapping
from typing import Any

import numpy as np

from hwexport import engines
from hwexport.bundle.folder import MODEL, Export, write_folder
from hwexport.commands import exporting
from hwexport.errors import InputError
from hwexport.ir.graph import Array
from hwexport.ir.model import Model
from hwexport.progress import working
from hwexport.stored import read_plan
from hwexport.targets.spirv.plan import FOLDER
from hwexport.targets.spirv.vulkan.devices import choose_device
from hwexport.targets.spirv.vulkan.runtime import Runtime, check_device

_BENCH_SECONDS = 1.0


def infer(model: Model, runtime: Runtime, samples: Mapping[str, Array]) -> dict[str, Array]:
    """One batch from host arrays to host arrays, in real values."""
    inputs = zip(model.inputs, model.arrange(samples), model.graph.inputs)
    return model.decode(runtime.run([port.encode(real, x) for port, real, x in inputs]))


def bench(export: Export, device: str | None) -> dict[str, Any]:
    model = export.model
    generator = np.random.default_rng(0)
    times = list[float]()
    with engines.vulkan(export, device) as runtime, working("Timing"):
        batch = runtime.plan.batch
        timer = runtime.timer()
        samples = {
            p.name: p.decode(generator.integers(x.bounds.min, x.bounds.max + 1, (batch, *p.shape)))
            for p, x in zip(model.inputs, model.graph.inputs)
        }
        infer(model, runtime, samples)  # drivers compile at the first dispatch
        end = time.perf_counter() + _BENCH_SECONDS
        while (start := time.perf_counter()) < end or len(times) < 10:
            infer(model, runtime, samples)
            times.append(1e3 * (time.perf_counter() - start))
        each = np.median([timer() for _ in times[:100]], 0).tolist() if timer else None
    return {
        "device": runtime.device.name,
        "profile": runtime.plan.profile,
        "batch": batch,
        "runs": len(times),
        "latency_ms": float(np.median(times)),
        "min_ms": min(times),
        "kernels": [
            {"file": d.file, "layers": d.layers, "macs": d.macs, "ms": each and each[index]}
            for index, d in enumerate(runtime.plan.dispatches)
        ],
    }


def tune(export: Export, tries: int, wanted: str | None) -> dict[str, Any]:
    """Files that the user has edited stay as they are, so edited kernels cannot be tuned."""
    from hwexport.targets.spirv import tuning

    plan = read_plan(export)
    device = choose_device(wanted)
    edited = export.changed_files()
    check_device(plan, device)
    names = [name for name in export.manifest.files if name.startswith(f"{FOLDER}/")]
    for name in (name for name in edited if name in (*names, MODEL)):
        raise InputError(f"{export.path / name} is not the file that was exported. Export again.")
    present = plan, {name: export.read(name) for name in names}
    kernels, trials, (before, after) = tuning.tune(export.model.graph, present, device, tries)
    if kernels:
        configs = {
            name: export.read(name)
            for name in export.manifest.files
            if name.endswith(".toml") and name not in edited and (export.path / name).is_file()
        }
        _, files = exporting.spirv_files(export.model, kernels, export.manifest.options, configs)
        write_folder(export.path, files | {n: export.read(n) for n in edited if n in files})
    return {
        "output": str(export.path),
        "device": device.name,
        "changed": kernels is not None,
        "before_ms": before,
        "after_ms": after,
        "layers": [
            {
                "name": trial.layer,
                "tried": len(trial.ms) + len(trial.wrong),
                "wrong": list(map(str, trial.wrong)),
                "schedule": str(trial.best),
                "default_ms": next(iter(trial.ms.values())),
                "ms": trial.ms[trial.best],
            }
            for trial in trials
        ],
    }
