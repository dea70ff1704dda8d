"""The WebGPU target. It imports its compiler late, so that running an export starts quickly."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import ClassVar

from hwexport.bundle.manifest import Manifest
from hwexport.bundle.results import BenchResult, KernelTime, Measurements, RecordedResults
from hwexport.ir.cost import macs
from hwexport.ir.graph import Array
from hwexport.ir.model import Model
from hwexport.kernels.plans import PLAN_FILE, WEIGHTS_FILE
from hwexport.report.kernels import kernel_table, memory_card, speed_card
from hwexport.report.section import TargetSection
from hwexport.targets.base import Engine, Exported, Observation, Target
from hwexport.targets.webgpu import integration
from hwexport.targets.webgpu.adapters import choose_adapter
from hwexport.targets.webgpu.figures import WebGpuFigures
from hwexport.targets.webgpu.options import WebGpuOptions
from hwexport.targets.webgpu.plan import WgslPlan
from hwexport.targets.webgpu.runner import WebGpuExport, WgpuRunner, bench
from hwexport.wording import counted


class WebGpuTarget(Target[WebGpuOptions, WebGpuFigures]):
    name = "webgpu"
    noun = "a WebGPU export"
    engines = (Engine("webgpu", default_samples=64, takes_device=True),)
    holds_state = True
    after_verify = "bench"
    alternatives: ClassVar[Mapping[str, str]] = {
        "synth": "Make a core with `hwexport verilog`.",
        "tune": "It runs on its visitors' GPUs, so it is not tuned to this one. Try --profile.",
    }
    options = WebGpuOptions
    figures = WebGpuFigures

    def resolve(self, options: WebGpuOptions, source: Path) -> WebGpuOptions:
        if options.device is not None:
            choose_adapter(options.device)  # refuses an adapter that is not there
        return options

    def export(self, model: Model, options: WebGpuOptions) -> Exported[WebGpuFigures]:
        from hwexport.targets.webgpu.compiler import compile_wgsl, web_profile

        profile = web_profile("mobile" if options.profile == "auto" else options.profile)
        plan, files = compile_wgsl(model, profile, options.batch)
        figures = WebGpuFigures(
            profile=plan.profile,
            batch=plan.batch,
            macs=sum(map(macs, model.graph.nodes)),
            kernels=len(plan.dispatches),
            weights_bytes=plan.weights_bytes,
            arena_bytes=plan.arena_bytes,
        )
        packings = [
            {"offset_words": region.offset_words, **asdict(region.packing)}
            for region in plan.inputs + plan.outputs
        ]
        files |= integration.web_files(model)
        return Exported(files, figures, packings, integration.guide(model))

    def is_data(self, name: str) -> bool:
        return name == WEIGHTS_FILE

    def is_code(self, name: str) -> bool:
        return name == PLAN_FILE or name.endswith(".wgsl")

    def open(self, export: WebGpuExport, engine: Engine, device: str | None) -> WgpuRunner:
        return WgpuRunner(export, device)

    def observe(
        self, export: WebGpuExport, engine: Engine, inputs: Sequence[Array], device: str | None
    ) -> Observation:
        with self.open(export, engine, device) as runner:
            outputs = runner.run(inputs)
        name = runner.runtime.adapter.name
        measurements = Measurements(device=name, checks=["wgpu at the default limits"])
        return Observation({engine.name: outputs}, measurements)

    def bench(self, export: WebGpuExport, device: str | None) -> BenchResult:
        return bench(export, device)

    def title(self, manifest: Manifest[WebGpuFigures]) -> str:
        return "WebGPU kernels"

    def summary(self, manifest: Manifest[WebGpuFigures], brief: bool) -> Iterator[str]:
        figures = manifest.design
        yield (
            f"Profile {figures.profile}: {counted(figures.kernels, 'kernel')}, "
            f"{figures.weights_bytes:,} bytes of constants, {figures.arena_bytes:,} of arena"
        )
        if figures.batch > 1:
            yield f"{figures.batch} samples a run"
        yield "Demo page: run `python -m http.server` in the folder, and open localhost:8000"

    def report(
        self,
        manifest: Manifest[WebGpuFigures],
        read: Callable[[str], bytes],
        results: RecordedResults,
    ) -> TargetSection:
        figures = manifest.design
        dispatches = WgslPlan.model_validate_json(read(PLAN_FILE)).dispatches
        planned = [KernelTime(file=x.file, layers=x.layers, macs=x.macs) for x in dispatches]
        cards = [
            speed_card(figures.macs, figures.kernels, results.bench),
            memory_card(figures.weights_bytes, figures.arena_bytes, "only WebGPU's default limits"),
        ]
        table = kernel_table(results.bench.kernels if results.bench else planned)
        return TargetSection(f"WebGPU kernels for the {figures.profile} profile", cards, [table])


WEBGPU = WebGpuTarget()
