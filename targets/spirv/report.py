"""What the terminal and `report.html` say about a SPIR-V export."""

from collections.abc import Iterator, Sequence

from hwexport.bundle.results import BenchResult, KernelTime
from hwexport.report.section import Card, Column, ReportTable, TargetSection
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


def _speed_card(figures: SpirvFigures, timed: BenchResult | None) -> Card:
    work = f"{figures.macs:,} MACs a sample, in {counted(figures.kernels, 'kernel')}."
    if timed is None:
        return Card("Speed", "Not timed yet", [work, "Run hwexport bench on this folder."], "open")
    rate = f"{timed.samples_per_second:,.0f} samples a second on {timed.device}."
    return Card("Speed", f"{timed.latency_ms:,.3f} ms", [rate, work])


def _memory_card(figures: SpirvFigures) -> Card:
    weights = figures.weights_bytes / 1024
    arena = figures.arena_bytes / 1024
    needs = ", ".join(figures.features) or "nothing beyond Vulkan 1.1"
    sizes = f"{weights:,.0f} KiB of constants and {arena:,.0f} KiB of activations."
    return Card("Fit", f"{weights + arena:,.0f} KiB", [sizes, f"The device needs {needs}."])


def _kernel_table(kernels: Sequence[KernelTime]) -> ReportTable:
    work_chart = "" if any(k.ms for k in kernels) else "Where the work is"
    columns = [
        Column("Kernel", [k.file.removesuffix(".spv") for k in kernels]),
        Column("Layers", [", ".join(k.layers) for k in kernels]),
        Column("MACs", [k.macs or None for k in kernels], ",", True, work_chart),
        Column("ms", [k.ms for k in kernels], ".3f", True, "Where the time goes"),
        Column("GMAC/s", [k.gmacs_per_second for k in kernels], ".1f"),
    ]
    return ReportTable("Kernels", "One dispatch each, in the order in which they run.", columns)


def section(figures: SpirvFigures, plan: Plan, timed: BenchResult | None) -> TargetSection:
    planned = [KernelTime(file=d.file, layers=d.layers, macs=d.macs) for d in plan.dispatches]
    return TargetSection(
        f"SPIR-V kernels for the {figures.profile} profile",
        [_speed_card(figures, timed), _memory_card(figures)],
        [_kernel_table(timed.kernels if timed else planned)],
    )
