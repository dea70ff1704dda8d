"""The SPIR-V target. It imports its compiler late, so that running an export starts quickly."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import ClassVar

from hwexport.bundle.folder import Files
from hwexport.bundle.manifest import Manifest
from hwexport.bundle.results import BenchResult, RecordedResults, TuneResult
from hwexport.errors import InputError, ToolError
from hwexport.ir.batching import batched
from hwexport.ir.cost import macs
from hwexport.ir.graph import Array
from hwexport.ir.model import Model
from hwexport.kernels.plans import PLAN_FILE, WEIGHTS_FILE
from hwexport.kernels.profiles import Profile
from hwexport.kernels.states import check_batch, kernel_graph
from hwexport.report.section import TargetSection
from hwexport.targets.base import DeviceEntry, Engine, Exported, Observation, Target, TuneRequest
from hwexport.targets.spirv import integration, report
from hwexport.targets.spirv.figures import SpirvFigures
from hwexport.targets.spirv.options import SpirvOptions
from hwexport.targets.spirv.plan import VARIABLES_FILE, Plan
from hwexport.targets.spirv.runner import VulkanRunner, run_validated
from hwexport.targets.spirv.stored import SpirvExport, read_plan
from hwexport.targets.spirv.vulkan.devices import choose_profile, devices


def _untuned_layers(model: Model, plan: Plan) -> int | None:
    if plan.tuning is None:
        return None
    from hwexport.kernels.fusion import partition
    from hwexport.targets.spirv.tuning_file import tunable

    layers = tunable(partition(batched(kernel_graph(model), plan.batch)))
    return len(layers.keys() - {*plan.tuning.schedules, *plan.tuning.scans})


def _exported(model: Model, plan: Plan, files: Files) -> Exported[SpirvFigures]:
    if model.states:
        plan = plan.model_copy(update={"states": [state.initial for state in model.states]})
    files = files | {PLAN_FILE: plan.dumps()}
    figures = SpirvFigures(
        profile=plan.profile,
        features=sorted(plan.needs),
        batch=plan.batch,
        macs=sum(map(macs, model.graph.nodes)),
        kernels=len(plan.dispatches),
        weights_bytes=plan.weights_bytes,
        arena_bytes=plan.arena_bytes,
        tuned_on=plan.tuning.device if plan.tuning else None,
        untuned_layers=_untuned_layers(model, plan),
    )
    packings = [
        {"offset_words": region.offset_words, **asdict(region.packing)}
        for region in plan.inputs[: len(model.inputs)] + plan.outputs[: len(model.outputs)]
    ]
    return Exported(files | integration.host_files(), figures, packings, integration.guide(plan))


def _trainable(model: Model, profile: Profile) -> Exported[SpirvFigures]:
    from hwexport.targets.spirv.training import compile_trainable

    return _exported(model, *compile_trainable(model, profile))


class SpirvTarget(Target[SpirvOptions, SpirvFigures]):
    name = "spirv"
    noun = "a SPIR-V export"
    engines = (Engine("vulkan", default_samples=64, takes_device=True),)
    holds_state = True
    trains = True
    after_verify = "bench"
    after_bench = "tune"
    alternatives: ClassVar[Mapping[str, str]] = {"synth": "Make a core with `hwexport verilog`."}
    options = SpirvOptions
    figures = SpirvFigures

    def resolve(self, options: SpirvOptions, source: Path) -> SpirvOptions:
        choose_profile(options.profile, options.device)  # refuses a device that is not there
        if options.tuning:
            from hwexport.targets.spirv.tuning_file import TuningFile

            profile = TuningFile.read(options.tuning).profile
            if options.profile not in ("auto", profile):
                raise InputError(
                    f"{options.tuning} holds results for the {profile} profile, and not for "
                    f"{options.profile}. Leave --profile out."
                )
        return options

    def export(self, model: Model, options: SpirvOptions) -> Exported[SpirvFigures]:
        from hwexport.targets.spirv.compiler import compile_kernels

        check_batch(model, options.batch)
        if model.training:
            if options.batch > 1 or options.tuning:
                raise InputError(
                    "--train cannot go with --batch or --tuning. Leave them out: a step takes any "
                    "number of samples, and trained.onnx can be exported with them later."
                )
            return _trainable(model, choose_profile(options.profile, options.device))
        if options.tuning is None:
            profile = choose_profile(options.profile, options.device)
            return _exported(model, *compile_kernels(kernel_graph(model), profile, options.batch))
        from hwexport.kernels.fusion import partition
        from hwexport.targets.spirv.tuning_file import TuningFile

        kept = TuningFile.read(options.tuning)
        tuning = kept.tuning(partition(batched(kernel_graph(model), options.batch)))
        return _exported(
            model, *compile_kernels(kernel_graph(model), kept.made_for, options.batch, tuning)
        )

    def is_data(self, name: str) -> bool:
        return name in (WEIGHTS_FILE, VARIABLES_FILE)

    def is_code(self, name: str) -> bool:
        return name == PLAN_FILE or name.endswith(".spv")

    def reload(self, export: SpirvExport, model: Model) -> Exported[SpirvFigures]:
        """The plan records the device's traits and the tuning, which the options do not."""
        from hwexport.targets.spirv.compiler import compile_kernels

        plan = read_plan(export)
        if model.training:
            return _trainable(model, plan.made_for)
        compiled = compile_kernels(kernel_graph(model), plan.made_for, plan.batch, plan.tuning)
        return _exported(model, *compiled)

    def open(self, export: SpirvExport, engine: Engine, device: str | None) -> VulkanRunner:
        return VulkanRunner(export, device)

    def observe(
        self, export: SpirvExport, engine: Engine, inputs: Sequence[Array], device: str | None
    ) -> Observation:
        return run_validated(export, inputs, device)

    def devices(self) -> list[DeviceEntry]:
        try:
            return [DeviceEntry(device.index, device.kind, device.name) for device in devices()]
        except ToolError:
            return []

    def bench(self, export: SpirvExport, device: str | None) -> BenchResult:
        from hwexport.targets.spirv import timing

        return timing.bench(export, device)

    def tune(
        self, export: SpirvExport, request: TuneRequest
    ) -> tuple[TuneResult, Exported[SpirvFigures] | None]:
        from hwexport.targets.spirv import timing

        if export.model.training:
            raise InputError(
                f"{export.path} was exported with --train, and cannot be tuned. Export the trained "
                "ONNX file without it, and tune that."
            )
        result, faster = timing.tune(export, request)
        return result, _exported(export.model, *faster) if faster else None

    def title(self, manifest: Manifest[SpirvFigures]) -> str:
        return "SPIR-V kernels"

    def summary(self, manifest: Manifest[SpirvFigures], brief: bool) -> Iterator[str]:
        return report.summary(manifest.design)

    def report(
        self,
        manifest: Manifest[SpirvFigures],
        read: Callable[[str], bytes],
        results: RecordedResults,
    ) -> TargetSection:
        plan = Plan.model_validate_json(read(PLAN_FILE))
        return report.section(manifest.design, plan, results.bench)


SPIRV = SpirvTarget()
