"""Runs an export's files, as they are on disk, on Vulkan or in a simulator."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager

import numpy as np

from hwexport.bundle.folder import Export
from hwexport.errors import InputError, TargetError
from hwexport.ir.graph import Array
from hwexport.ir.interpreter import run
from hwexport.ir.model import Model
from hwexport.progress import working
from hwexport.sim import cosim, verilator
from hwexport.sim.job import Outcome, SimulatedCore, Stuck, tail
from hwexport.sim.stuck import explain
from hwexport.stored import core_of, read_plan
from hwexport.targets.spirv.vulkan.devices import choose_device
from hwexport.targets.spirv.vulkan.runtime import Runtime
from hwexport.tools import locate

ENGINES = {
    "spirv": ("vulkan", "reference"),
    "verilog": ("verilator", "cocotb", "icarus", "reference"),
    "hwx": ("reference",),
}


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


def validate_kernels(export: Export, names: Sequence[str]) -> None:
    environment = read_plan(export).environment
    kernels = [export.path / name for name in names if name.endswith(".spv")]
    with working("Validating the kernels", len(kernels)) as advance:
        for path in kernels:
            done = locate.run(["spirv-val", "--target-env", environment, path.resolve()])
            if done.returncode:
                raise TargetError(f"{path} is not valid SPIR-V:\n{tail(done.stdout)}")
            advance(1)


@contextmanager
def vulkan(export: Export, device: str | None, validate: bool = False) -> Iterator[Runtime]:
    validate_kernels(export, export.changed_files(".spv"))  # a driver may crash on a broken module
    with working("Loading the kernels"):
        runtime = Runtime(export.read, read_plan(export), choose_device(device, validate))
    with closing(runtime):
        yield runtime


def run_vulkan(runtime: Runtime, inputs: Sequence[Array]) -> list[Array]:
    """The last batch is filled up with copies of the last sample."""
    results = []
    count = len(inputs[0])
    batch = runtime.plan.batch
    with working("Running", count) as advance:
        for start in range(0, count, batch):
            chosen = np.arange(start, start + batch).clip(max=count - 1)
            results.append([y.reshape(batch, -1) for y in runtime.run([x[chosen] for x in inputs])])
            advance(batch)
    return [np.concatenate(column)[:count] for column in zip(*results)]


def simulate(export: Export, engine: str, inputs: Sequence[Array], seed: int = 0) -> Outcome:
    def start(core: SimulatedCore) -> Outcome:
        if engine == "verilator":
            return verilator.simulate(core, inputs, seed)
        return cosim.simulate(core, inputs, seed, icarus=engine == "icarus")

    core = core_of(export)
    with working("Simulating with stalls" if seed else "Simulating"):
        try:
            return start(core)
        except Stuck as stuck:
            raise TargetError(f"{stuck}\n{explain(core, stuck, start)}".strip()) from None


def run_reference(model: Model, inputs: Sequence[Array]) -> list[Array]:
    with working("Running the reference"):
        return run(model.graph, inputs)


def run_export(
    export: Export, engine: str, inputs: Sequence[Array], device: str | None
) -> list[Array]:
    if engine == "reference":
        return run_reference(export.model, inputs)
    if engine == "vulkan":
        with vulkan(export, device) as runtime:
            return run_vulkan(runtime, inputs)
    return simulate(export, engine, inputs).outputs
