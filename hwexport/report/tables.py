"""The page's tables, and the charts of their largest entries."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from hwexport.bundle.manifest import Manifest
from hwexport.bundle.results import KernelTime, Synthesised
from hwexport.ir.bounds import Bounds
from hwexport.ir.error_report import ErrorReport
from hwexport.wording import RESOURCES, format_scale, format_shape, layer_totals

_CHARTED = 8


@dataclass(frozen=True)
class Column:
    title: str
    cells: Sequence[Any]
    style: str = ""
    """The format of its numbers. A column of text has none."""
    bars: bool = False
    chart: str = ""
    """The title of its chart, if it has one."""

    @cached_property
    def peak(self) -> float:
        return float(max(filter(None, self.cells), default=1))

    @property
    def largest(self) -> list[int]:
        rows = (row for row, cell in enumerate(self.cells) if cell)
        return sorted(rows, key=lambda row: -self.cells[row])[:_CHARTED]


@dataclass(frozen=True)
class ReportTable:
    title: str
    note: str
    columns: Sequence[Column]

    @property
    def filled(self) -> list[Column]:
        return [c for c in self.columns if any(cell not in (None, "") for cell in c.cells)]


def ports(manifest: Manifest) -> ReportTable:
    every = [*manifest.inputs, *manifest.outputs]
    count = len(manifest.inputs)
    columns = [
        Column("Name", [port.name for port in every]),
        Column("Side", ["input" if n < count else "output" for n in range(len(every))]),
        Column("Type", [f"{port.dtype} {format_shape(port.shape)}" for port in every]),
        Column("Codes", [str(Bounds.of(port.min, port.max)) for port in every]),
        Column("Scale", [format_scale(port.scale) for port in every], "s"),
        Column("Zero point", [port.zero_point for port in every], "g"),
    ]
    return ReportTable("Ports", "real = scale * (code - zero point)", columns)


def errors(error_report: ErrorReport) -> ReportTable:
    layers = error_report.layers
    columns = [
        Column("Layer", [x.name for x in layers]),
        Column("Format", [x.format for x in layers]),
        Column("Weight bits", [x.weight_bits for x in layers], "d"),
        Column("SQNR, dB", [x.sqnr_db for x in layers], ".1f"),
        Column("Clipped", [x.clipped for x in layers], ".3%", bars=True),
        Column(
            "Of the error", [x.error_share for x in layers], ".1%", True, "Where the error arises"
        ),
    ]
    note = "Each place where a value is rounded. More bits help most where the share is largest."
    return ReportTable("Formats and error", note, columns)


def kernels(found: Sequence[KernelTime]) -> ReportTable:
    timed = any(k.ms for k in found)
    columns = [
        Column("Kernel", [k.file.removesuffix(".spv") for k in found]),
        Column("Layers", [", ".join(k.layers) for k in found]),
        Column(
            "MACs", [k.macs or None for k in found], ",", True, "Where the work is" * (not timed)
        ),
        Column("ms", [k.ms for k in found], ".3f", True, "Where the time goes"),
        Column("GMAC/s", [k.macs / k.ms / 1e6 if k.macs and k.ms else None for k in found], ".1f"),
    ]
    return ReportTable("Kernels", "One dispatch each, in the order in which they run.", columns)


def hardware(design: dict[str, Any]) -> ReportTable:
    totals = layer_totals(design["stages"])
    charts = {"cycles": "Cycles a sample" * (design["ii_cycles"] > 1), "lut": "Where the LUTs go"}
    columns = [Column("Layer", list(totals))]
    for key, title in {"cycles": "Cycles", "multipliers": "Multipliers", **RESOURCES}.items():
        cells = [layer[key] or None for layer in totals.values()]
        columns.append(Column(title, cells, ",", True, charts.get(key, "")))
    note = "The planner's estimates. All layers run at once, so the slowest sets the interval."
    return ReportTable("Cycles and resources", note, columns)


def resources(design: dict[str, Any], synth: Synthesised | None) -> ReportTable:
    """Synthesis for another part has another estimate, which we do not know."""
    same = not synth or synth.part == design.get("part")
    estimate = design["estimate"] if same else {}
    used = synth.model_dump() if synth else {}
    room = synth.capacity if synth else design.get("capacity", {})
    shares = [(used or estimate)[key] / room[key] if room.get(key) else None for key in RESOURCES]
    columns = [
        Column("Resource", list(RESOURCES.values())),
        Column("Estimated", list(map(estimate.get, RESOURCES)), ","),
        Column("Synthesised", list(map(used.get, RESOURCES)), ","),
        Column("Available", list(map(room.get, RESOURCES)), ","),
        Column("In use", shares, ".0%"),
    ]
    path = " → ".join(f"{x.layer} ({x.ns:.1f} ns)" for x in synth.critical_path) if synth else ""
    return ReportTable("The whole core", path and f"Critical path: {path}", columns)
