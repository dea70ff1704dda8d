"""`bench` and `tune`: times an export on a Vulkan device, and makes it faster there."""

import math
import time

from hwexport.bundle.folder import MODEL, Files
from hwexport.bundle.results import BenchResult, KernelTime, TunedLayer, TuneResult
from hwexport.errors import InputError
from hwexport.kernels.plans import FOLDER
from hwexport.kernels.states import kernel_graph
from hwexport.targets.base import TuneRequest
from hwexport.targets.batches import time_runs
from hwexport.targets.spirv.plan import Plan
from hwexport.targets.spirv.runner import VulkanRunner
from hwexport.targets.spirv.stored import SpirvExport, read_plan
from hwexport.targets.spirv.vulkan.devices import choose_device
from hwexport.targets.spirv.vulkan.runtime import check_device


def bench(export: SpirvExport, device: str | None) -> BenchResult:
    with VulkanRunner(export, device) as runner:
        runtime = runner.runtime
        plan = runtime.plan
        kernels = [KernelTime(file=d.file, layers=d.layers, macs=d.macs) for d in plan.dispatches]
        return time_runs(runner, runtime.timer(), kernels, runtime.device.name, plan.profile)


def tune(export: SpirvExport, request: TuneRequest) -> tuple[TuneResult, tuple[Plan, Files] | None]:
    """Edited kernels are refused, since new ones would replace the user's edits."""
    from hwexport.targets.spirv import tuning  # `bench` does without the compiler
    from hwexport.targets.spirv.tuning_file import TuningFile

    deadline = time.monotonic() + (request.seconds or math.inf)
    plan = read_plan(export)
    device = choose_device(request.device)
    check_device(plan, device)
    names = [name for name in export.manifest.files if name.startswith(f"{FOLDER}/")]
    for name in (name for name in export.changed_files() if name in (*names, MODEL)):
        raise InputError(f"{export.path / name} is not the file that was exported. Export again.")
    stateless = plan.model_copy(update={"states": None})  # trials feed the states like inputs
    present = stateless, {name: export.read(name) for name in names}
    known = TuningFile.empty(device.name, plan.made_for)
    if request.keep:
        known = TuningFile.to_extend(request.keep, device.name, plan.made_for)
        known.add_to(request.keep)  # refuses a path that cannot be written, before the slow work
    search = tuning.Search(device, plan.made_for, request.tries, deadline)
    outcome = tuning.tune(kernel_graph(export.model), present, search, known)
    layers = [
        TunedLayer(
            name=name,
            tried=trial.tried,
            wrong=list(map(str, trial.wrong)),
            schedule=str(trial.ranking[0]),
            default_ms=trial.default_ms,
            ms=trial.ms,
        )
        for name, trial in outcome.trials
    ]
    result = TuneResult(
        output=str(export.path),
        device=device.name,
        changed=outcome.faster is not None,
        before_ms=outcome.before_ms,
        after_ms=outcome.after_ms,
        layers=layers,
        complete=outcome.is_complete,
    )
    if request.keep:
        known.add_to(request.keep)
        result.kept = str(request.keep)
    return result, outcome.faster
