"""Opens a WebGPU export on wgpu, and times it."""

from pydantic import ValidationError

from hwexport.bundle.folder import Export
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
    """A changed plan is refused, since it would give wrong results without an error."""
    path = export.path / PLAN_FILE
    try:
        plan = WgslPlan.model_validate_json(export.read(PLAN_FILE))
    except ValidationError:
        raise InputError(f"{path} is damaged. Export again.") from None
    sizes = [x.packing.rows * x.packing.channels for x in plan.inputs + plan.outputs]
    suits = sizes == [plan.batch * x.size for x in export.model.port_values]
    if not (suits and export.has_same_json(PLAN_FILE)):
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
