"""The tables that every target's page has."""

from hwexport.bundle.manifest import F, Manifest
from hwexport.ir.bounds import Bounds
from hwexport.ir.error_report import ErrorReport
from hwexport.report.section import Column, ReportTable
from hwexport.wording import format_scale, format_shape


def ports(manifest: Manifest[F]) -> ReportTable:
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
