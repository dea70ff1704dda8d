"""What the terminal and `report.html` say about a SPIR-V export."""

from collections.abc import Iterator

from hwexport.bundle.results import BenchResult, KernelTime
from hwexport.report.kernels import kernel_table, memory_card, speed_card
from hwexport.report.section import TargetSection
from hwexport.targets.spirv.figures import SpirvFigures
from hwexport.targets.spirv.plan import Plan
from hwexport.wording import counted


def summary(figures: SpirvFigures) -> Iterator[str]:
    yield (
        f"Profile {figures.profile}: {counted(figures.kernels, 'kernel')}, "
        f"{figures.weights_bytes:,} bytes of constants, {figures.arena_bytes:,} of arena"
    )
    if figures.features:
        yield f"Needs {', '.join(figures.features)}"
    if figures.batch > 1:
        yield f"{figures.batch} samples a run"
    if figures.tuned_on is not None:
        rest = figures.untuned_layers
        yield f"Tuned on {figures.tuned_on}" + (
            f", but for {counted(rest, 'layer')}" if rest else ""
        )


def section(figures: SpirvFigures, plan: Plan, timed: BenchResult | None) -> TargetSection:
    planned = [KernelTime(file=d.file, layers=d.layers, macs=d.macs) for d in plan.dispatches]
    needs = ", ".join(figures.features) or "nothing beyond Vulkan 1.1"
    cards = [
        speed_card(figures.macs, figures.kernels, timed),
        memory_card(figures.weights_bytes, figures.arena_bytes, needs),
    ]
    return TargetSection(
        f"SPIR-V kernels for the {figures.profile} profile",
        cards,
        [kernel_table(timed.kernels if timed else planned)],
    )
