"""Runs an export's files, as they are on disk, on Vulkan or in a simulator."""

import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any

import numpy as np
from pydantic import ValidationError

from hwexport.errors import InputError, TargetError
from hwexport.folder import Export
from hwexport.ir.graph import Array
from hwexport.ir.interpreter import run
from hwexport.progress import working
from hwexport.sim import cosim, verilator
from hwexport.sim.job import Core, Outcome, tail
from hwexport.targets.hdl.ports import StreamPort
from hwexport.targets.spirv.devices import choose_device
from hwexport.targets.spirv.plan import FOLDER, PLAN_FILE, Plan
from hwexport.targets.spirv.runtime import Runtime
from hwexport.tools import locate

ENGINES = {
    "spirv": ("vulkan", "reference"),
    "verilog": ("verilator", "cocotb", "icarus", "reference"),
    "hwx": ("reference",),
}
_BENCH_SECONDS = 1.0


def choose_engine(target: str, wanted: str | None, device: str | None) -> str:
    allowed = ENGINES[target]
    engine = allowed[0] if wanted is None else wanted
    if engine not in allowed:
        what = "An .hwx file" if target == "hwx" else f"A {target} export"
        raise InputError(f"{what} cannot run on {wanted!r}. Give --on {' or '.join(allowed)}.")
    if device is not None and engine != "vulkan":
        raise InputError(
            f"--device chooses a Vulkan device, and this runs on {engine}. Leave it out."
        )
    return engine


def read_plan(export: Export) -> Plan:
    try:
        plan = Plan.model_validate_json((export.path / PLAN_FILE).read_bytes())
    except ValidationError:
        raise InputError(f"{export.path / PLAN_FILE} is damaged. Export again.") from None
    graph, regions = export.model.graph, plan.inputs + plan.outputs
    sizes = [region.packing.rows * region.packing.channels for region in regions]
    if (
        sizes != [x.size for x in (*graph.inputs, *graph.outputs)]
        or any(4 * (r.offset_words + r.packing.words) > plan.arena_bytes for r in regions)
        or any(f"{FOLDER}/{d.file}" not in export.manifest.files for d in plan.dispatches)
    ):
        raise InputError(f"{export.path / PLAN_FILE} does not belong to this export. Export again.")
    return plan


def validate_kernels(export: Export, names: Sequence[str]) -> None:
    environment = "vulkan1.2" if read_plan(export).device_addresses else "vulkan1.1"
    for name in (name for name in names if name.endswith(".spv")):
        done = locate.run(["spirv-val", "--target-env", environment, export.path.resolve() / name])
        if done.returncode:
            raise TargetError(f"{export.path / name} is not valid SPIR-V:\n{tail(done.stdout)}")


@contextmanager
def vulkan(export: Export, device: str | None, validate: bool = False) -> Iterator[Runtime]:
    validate_kernels(export, export.changed_files())  # a driver may crash on a broken module
    with closing(
        Runtime(export.path, read_plan(export), choose_device(device, validate))
    ) as runtime:
        yield runtime


def run_vulkan(runtime: Runtime, inputs: Sequence[Array]) -> list[Array]:
    results = []
    with working("Running", len(inputs[0])) as advance:
        for sample in zip(*inputs):
            results.append(runtime.run(sample))
            advance(1)
    return [np.stack(column) for column in zip(*results)]


def core_of(export: Export) -> Core:
    manifest = export.manifest
    try:
        ports = (
            [StreamPort(**p.packing) for p in side] for side in (manifest.inputs, manifest.outputs)
        )
        patience = 4 * (manifest.design["ii_cycles"] + manifest.design["latency_cycles"]) + 1000
        return Core(export.path / "rtl", str(manifest.top), next(ports), next(ports), patience)
    except (KeyError, TypeError):
        raise InputError(f"The manifest of {export.path} is damaged. Export again.") from None


def simulate(export: Export, engine: str, inputs: Sequence[Array], seed: int = 0) -> Outcome:
    core = core_of(export)
    with working("Simulating with stalls" if seed else "Simulating"):
        if engine == "verilator":
            return verilator.simulate(core, inputs, seed)
        return cosim.simulate(core, inputs, seed, icarus=engine == "icarus")


def run_export(
    export: Export, engine: str, inputs: Sequence[Array], device: str | None
) -> list[Array]:
    if engine == "reference":
        return run(export.model.graph, inputs)
    if engine == "vulkan":
        with vulkan(export, device) as runtime:
            return run_vulkan(runtime, inputs)
    return simulate(export, engine, inputs).outputs


def infer(export: Export, runtime: Runtime, sample: dict[str, Array]) -> dict[str, Array]:
    """One sample from host arrays to host arrays, in real values."""
    model = export.model
    inputs = zip(model.inputs, model.arrange(sample), model.graph.inputs)
    return model.decode(runtime.run([port.encode(real, x) for port, real, x in inputs]))


def bench(export: Export, device: str | None) -> dict[str, Any]:
    model, generator, times = export.model, np.random.default_rng(0), list[float]()
    sample = {
        port.name: port.decode(generator.integers(x.bounds.min, x.bounds.max + 1, port.shape))
        for port, x in zip(model.inputs, model.graph.inputs)
    }
    with vulkan(export, device) as runtime, working("Timing"):
        infer(export, runtime, sample)  # drivers compile at the first dispatch
        end = time.perf_counter() + _BENCH_SECONDS
        while (start := time.perf_counter()) < end or len(times) < 10:
            infer(export, runtime, sample)
            times.append(1e3 * (time.perf_counter() - start))
        each = runtime.kernel_times(min(len(times), 100))
    return {
        "device": runtime.device.name,
        "profile": runtime.plan.profile,
        "runs": len(times),
        "latency_ms": float(np.median(times)),
        "min_ms": min(times),
        "kernels": [
            {
                "file": d.file,
                "layers": d.layers,
                "macs": d.macs,
                "ms": each[index] if each else None,
            }
            for index, d in enumerate(runtime.plan.dispatches)
        ],
    }
