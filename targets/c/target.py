"""The C target. It imports its compiler and its runner late, so that commands start quickly."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import ClassVar

from hwexport.bundle.folder import Export
from hwexport.bundle.manifest import Manifest
from hwexport.bundle.results import BenchResult, Measurements, RecordedResults
from hwexport.errors import InputError, ToolError
from hwexport.ir.graph import Array
from hwexport.ir.model import Model
from hwexport.ir.names import identifier
from hwexport.report.kernels import kernel_table, speed_card
from hwexport.report.section import Card, TargetSection
from hwexport.targets.base import Engine, Exported, Observation, Runner, Target
from hwexport.targets.c.arm.cores import emulated_cores
from hwexport.targets.c.cpus import CPUS, native_cpu
from hwexport.targets.c.figures import WEIGHTS_FILE, CFigures, stem, step_table
from hwexport.targets.c.options import TAKEN_NAMES, COptions
from hwexport.wording import counted

_EMULATED_MACS = 100_000_000
"""`verify` runs about so many in an emulator, which takes a few seconds."""


def _title(figures: CFigures) -> str:
    return CPUS[figures.cpu].title if figures.cpu in CPUS else figures.cpu


def _flash(figures: CFigures) -> str:
    constants = f"{figures.weights_bytes:,} bytes of constants"
    if figures.code_bytes is None:
        return f"Flash: {constants}, and the code"
    total = (figures.weights_bytes + figures.code_bytes) / 1024
    return f"Flash: about {total:,.0f} KiB, for {constants} and an estimate of the code"


class CTarget(Target[COptions, CFigures]):
    name = "c"
    noun = "a C export"
    engines = (Engine("c", default_samples=64),)
    holds_state = True
    trains = True
    after_verify = "bench"
    alternatives: ClassVar[Mapping[str, str]] = {
        "synth": "Make a core with `hwexport verilog`.",
        "tune": "Its tiles follow from --cpu, and need no tuning.",
    }
    options = COptions
    figures = CFigures

    def resolve(self, options: COptions, source: Path) -> COptions:
        name = identifier(source.stem)
        if name[0].isdigit() or name in TAKEN_NAMES:
            name = f"model_{name[-34:].lstrip('_')}"
        name = options.name or name
        cpu = native_cpu().name if options.cpu == "native" else options.cpu
        return options.model_copy(update={"name": name, "cpu": cpu})

    def export(self, model: Model, options: COptions) -> Exported[CFigures]:
        from hwexport.targets.c.export import export_c

        assert options.name
        return export_c(model, CPUS[options.cpu], options.name)

    def reload(self, export: Export[CFigures], model: Model) -> Exported[CFigures]:
        """The name came from a file's, and the processor may have been that of another machine."""
        from hwexport.targets.c.export import export_c
        from hwexport.targets.c.runner import cpu_of

        return export_c(model, cpu_of(export), export.manifest.design.name)

    def is_data(self, name: str) -> bool:
        return name == WEIGHTS_FILE or name.endswith("_weights.c")

    def is_code(self, name: str) -> bool:
        return name.startswith("src/")

    def open(self, export: Export[CFigures], engine: Engine, device: str | None) -> Runner:
        from hwexport.targets.c.runner import NativeRunner

        if cores := emulated_cores(export.manifest.design.cpu):
            from hwexport.targets.c.arm.runner import emulated_runner

            return emulated_runner(export, cores[0])
        return NativeRunner(export)

    def default_samples(self, export: Export[CFigures], engine: Engine) -> int:
        figures = export.manifest.design
        if not emulated_cores(figures.cpu):
            return engine.default_samples
        return min(max(_EMULATED_MACS // (figures.macs + 1), 2), engine.default_samples)

    def command_after_verify(self, export: Export[CFigures], engine: Engine) -> str:
        return "" if emulated_cores(export.manifest.design.cpu) else self.after_verify

    def observe(
        self, export: Export[CFigures], engine: Engine, inputs: Sequence[Array], device: str | None
    ) -> Observation:
        from hwexport.targets.c.builds import compiler, version

        if cores := emulated_cores(export.manifest.design.cpu):
            from hwexport.targets.c.arm.runner import observe

            return observe(export, cores, inputs)
        with self.open(export, engine, device) as runner:
            outputs = runner.run(inputs)
        built = f"{_title(export.manifest.design)}, by {version(compiler())}"
        return Observation({engine.name: outputs}, Measurements(device=built))

    def bench(self, export: Export[CFigures], device: str | None) -> BenchResult:
        from hwexport.targets.c.runner import bench

        if device is not None:
            raise InputError("This runs on c, which has no --device to choose. Leave it out.")
        if emulated_cores(export.manifest.design.cpu):
            raise ToolError(
                f"{export.path} is for {_title(export.manifest.design)}, and an emulator's time "
                "would say nothing about that. `hwexport verify` counts its instructions."
            )
        return bench(export)

    def title(self, manifest: Manifest[CFigures]) -> str:
        return f"C for {_title(manifest.design)}"

    def summary(self, manifest: Manifest[CFigures], brief: bool) -> Iterator[str]:
        figures = manifest.design
        steps = counted(len(figures.steps), "step")
        yield f"C for {_title(figures)} (--cpu {figures.cpu}): {steps}"
        yield _flash(figures)
        yield f"RAM: an arena of {figures.arena_bytes:,} bytes, with the ports. The stack is extra"
        if figures.checkpoint_bytes:
            yield f"The arena serves training too. Checkpoint: {figures.checkpoint_bytes:,} bytes"
        yield f"Header: src/{stem(figures.name)}.h"

    def report(
        self, manifest: Manifest[CFigures], read: Callable[[str], bytes], results: RecordedResults
    ) -> TargetSection:
        figures = manifest.design
        notes = ["That is the arena, which also holds the ports.", f"{_flash(figures)}."]
        if (found := results.verify) and found.flash_bytes and found.stack_bytes is not None:
            notes[1] = (
                f"In the emulator's build: {found.flash_bytes / 1024:,.1f} KiB of flash, "
                f"{found.stack_bytes:,} bytes of stack, "
                f"{found.instructions:,} instructions a sample."
            )
        cards = [
            speed_card(figures.macs, len(figures.steps), results.bench),
            Card("Fit", f"{figures.arena_bytes / 1024:,.1f} KiB of RAM", notes),
        ]
        kernels = results.bench.kernels if results.bench else step_table(figures)
        return TargetSection(self.title(manifest), cards, [kernel_table(kernels, "call")])


C = CTarget()
