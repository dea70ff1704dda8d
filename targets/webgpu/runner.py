"""Opens a WebGPU export on wgpu, and times it."""

from pydantic import ValidationError
from pydantic_core import from_json, to_json

from hwexport.bundle.folder import Export
from hwexport.bundle.manifest import digest
from hwexport.bundle.results import BenchResult, KernelTime
from hwexport.errors import InputError
from hwexport.kernels.plans import PLAN_FILE
from hwexport.progress import working
from hwexport.targets.batches import BatchRunner, time_runs
from hwexport.targets.webgpu.adapters import choose_adapter
from hwexport.targets.webgpu.figures import WebGpuFigures
from hwexport.targets.webgpu.plan import WgslPlan
from hwexport.targets.webgpu.runtime import WgpuRuntime

WebGpuExport = Export[WebGpuFigures]


def read_plan(export: WebGpuExport) -> WgslPlan:
    """Only its spacing may differ from what was exported, as after an editor has touched it."""
    path = export.path / PLAN_FILE
    stored = export.read(PLAN_FILE)
    try:
        plan = WgslPlan.model_validate_json(stored)
    except ValidationError:
        raise InputError(f"{path} is damaged. Export again.") from None
    graph = export.model.graph
    regions = *plan.inputs, *plan.outputs
    sizes = [region.packing.rows * region.packing.channels for region in regions]
    if (
        export.manifest.files.get(PLAN_FILE) != digest(to_json(from_json(stored), indent=1) + b"\n")
        or sizes != [plan.batch * x.size for x in export.model.port_values]
        or len(plan.inputs) + len(plan.states) != len(graph.inputs)
    ):
        raise InputError(f"{path} does not belong to this export. Export again.")
    return plan


class WgpuRunner(BatchRunner):
    runtime: WgpuRuntime

    def __init__(self, export: WebGpuExport, device: str | None) -> None:
        plan = read_plan(export)
        with working("Loading the kernels"):
            runtime = WgpuRuntime(export.read, plan, choose_adapter(device))
        super().__init__(export.model, runtime, plan.batch)


def bench(export: WebGpuExport, device: str | None) -> BenchResult:
    with WgpuRunner(export, device) as runner:
        runtime = runner.runtime
        plan = runtime.plan
        kernels = [KernelTime(file=x.file, layers=x.layers, macs=x.macs) for x in plan.dispatches]
        return time_runs(runner, runtime.timer(), kernels, runtime.adapter.name, plan.profile)
