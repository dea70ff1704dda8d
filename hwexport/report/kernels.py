"""The cards and the table that `report.html` has for any target that runs kernels."""

from collections.abc import Sequence
from pathlib import PurePosixPath

from hwexport.bundle.results import BenchResult, KernelTime
from hwexport.report.section import Card, Column, ReportTable
from hwexport.wording import counted


def speed_card(macs: int, kernels: int, timed: BenchResult | None) -> Card:
    work = f"{macs:,} MACs a sample, in {counted(kernels, 'kernel')}."
    if timed is None:
        return Card("Speed", "Not timed yet", [work, "Run hwexport bench on this folder."], "open")
    rate = f"{timed.samples_per_second:,.0f} samples a second on {timed.device}."
    return Card("Speed", f"{timed.latency_ms:,.3f} ms", [rate, work])


def memory_card(weights_bytes: int, arena_bytes: int, needs: str) -> Card:
    weights = weights_bytes / 1024
    arena = arena_bytes / 1024
    sizes = f"{weights:,.0f} KiB of constants and {arena:,.0f} KiB of activations."
    return Card("Fit", f"{weights + arena:,.0f} KiB", [sizes, f"The device needs {needs}."])


def kernel_table(kernels: Sequence[KernelTime], launch: str = "dispatch") -> ReportTable:
    work_chart = "" if any(k.ms for k in kernels) else "Where the work is"
    style = ".3f" if sum(k.ms or 0 for k in kernels) >= 0.1 else ".4f"
    columns = [
        Column("Kernel", [PurePosixPath(k.file).stem for k in kernels]),
        Column("Layers", [", ".join(k.layers) for k in kernels]),
        Column("MACs", [k.macs or None for k in kernels], ",", True, work_chart),
        Column("ms", [k.ms for k in kernels], style, True, "Where the time goes"),
        Column("GMAC/s", [k.gmacs_per_second for k in kernels], ".1f"),
    ]
    return ReportTable("Kernels", f"One {launch} each, in the order in which they run.", columns)
