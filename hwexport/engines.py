"""Runs an export's files, as they are on disk, on Vulkan or in a simulator."""

import re
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from itertools import starmap

import numpy as np
from pydantic import TypeAdapter, ValidationError

from hwexport.errors import InputError, TargetError
from hwexport.folder import Export, digest
from hwexport.ir.graph import Array, Value
from hwexport.ir.interpreter import run
from hwexport.ir.model import Model
from hwexport.progress import working
from hwexport.sim import cosim, verilator
from hwexport.sim.job import Core, Outcome, Stuck, tail
from hwexport.sim.stuck import explain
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
        plan = Plan.model_validate_json(export.read(PLAN_FILE))
    except ValidationError:
        raise InputError(f"{export.path / PLAN_FILE} is damaged. Export again.") from None
    # Kernels trust their buffers and their workgroups. Only a plan's spacing may have changed.
    tidy = plan.model_dump_json(indent=1, exclude_unset=True, exclude_none=True).encode() + b"\n"
    stored = export.read(PLAN_FILE).replace(b"\r\n", b"\n")
    if export.manifest.files.get(PLAN_FILE) not in (digest(stored), digest(tidy)):
        raise InputError(f"{export.path / PLAN_FILE} does not belong to this export. Export again.")
    graph, regions = export.model.graph, plan.inputs + plan.outputs
    sizes = [region.packing.rows * region.packing.channels for region in regions]
    if (
        sizes != [plan.batch * x.size for x in (*graph.inputs, *graph.outputs)]
        or any(4 * (r.offset_words + r.packing.words) > plan.arena_bytes for r in regions)
        or any(f"{FOLDER}/{d.file}" not in export.manifest.files for d in plan.dispatches)
        or any(
            b.offset % 256 or b.offset + b.bytes > plan.size(b.buffer)
            for d in plan.dispatches
            for b in plan.bindings(d)
        )
    ):
        raise InputError(f"{export.path / PLAN_FILE} does not belong to this export. Export again.")
    return plan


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
    results, count, batch = [], len(inputs[0]), runtime.plan.batch
    with working("Running", count) as advance:
        for start in range(0, count, batch):
            chosen = np.arange(start, start + batch).clip(max=count - 1)
            results.append([y.reshape(batch, -1) for y in runtime.run([x[chosen] for x in inputs])])
            advance(batch)
    return [np.concatenate(column)[:count] for column in zip(*results)]


def _is_stream_of(x: Value, port: StreamPort) -> bool:
    named = re.fullmatch(r"[sm]_axis_\w+", port.prefix, re.ASCII)
    wide = port.element_bits in (1, 2, 4, 8, 16, 32, 64)
    return bool(named and wide and port.beats > 0 and port.beats * port.lanes == x.size)


def core_of(export: Export) -> Core:
    """Its names go into paths and into the harness's source, so they are checked first."""
    manifest, graph, design = export.manifest, export.model.graph, export.manifest.design
    with suppress(ValueError):
        inputs, outputs = (
            TypeAdapter(list[StreamPort]).validate_python([port.packing for port in side])
            for side in (manifest.inputs, manifest.outputs)
        )
        pairs = [*zip(graph.inputs, inputs, strict=True), *zip(graph.outputs, outputs, strict=True)]
        if (
            all(starmap(_is_stream_of, pairs))
            and re.fullmatch(r"\w+", top := str(manifest.top), re.ASCII)
            and f"rtl/{top}.v" in manifest.files
        ):
            cycles = design["ii_cycles"], design["latency_cycles"]
            layers = {x["name"]: x["layer"] for x in design["stages"] if "layer" in x}
            return Core(export.path / "rtl", top, inputs, outputs, *cycles, layers)
    raise InputError(f"The manifest of {export.path} is damaged. Export again.")


def simulate(export: Export, engine: str, inputs: Sequence[Array], seed: int = 0) -> Outcome:
    def start(core: Core) -> Outcome:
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
