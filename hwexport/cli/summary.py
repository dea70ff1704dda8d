"""The commands' reports, as text for people."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from hwexport.wording import (
    RESOURCES,
    against,
    counted,
    format_scale,
    format_shape,
    layer_totals,
    shortened,
)

Report = dict[str, Any]

_BRIEF_ROWS = 8


def _table(header: Sequence[str], rows: Sequence[Sequence[str]], words: int) -> Iterator[str]:
    """The first `words` columns are set left and the others right. Empty columns are dropped."""
    columns = [(i, column) for i, column in enumerate(zip(header, *rows)) if any(column[1:])]
    padded = [
        [(cell.ljust if i < words else cell.rjust)(max(map(len, column))) for cell in column]
        for i, column in columns
    ]
    yield from ("  ".join(line).rstrip() for line in zip(*padded))
    yield from [""] if rows else []


def _shown(number: float | None, style: str) -> str:
    return "" if number is None else format(number, style)


def _layers(
    header: Sequence[str], rows: Sequence[Sequence[str]], ranks: Sequence[Any], brief: bool
) -> Iterator[str]:
    """If it is to be `brief`, a long table keeps the rows of the highest ranks."""
    if brief and len(rows) > _BRIEF_ROWS + 2:
        kept = sorted(sorted(range(len(rows)), key=ranks.__getitem__, reverse=True)[:_BRIEF_ROWS])
        rest = [f"and {len(rows) - len(kept)} more layers", *[""] * (len(header) - 1)]
        rows = [*(rows[index] for index in kept), rest]
    return _table(header, rows, 2)


def _ports(report: Report) -> Iterator[str]:
    rows = [
        [
            side,
            p["name"],
            f"{p['dtype']}[{format_shape(p['shape'])}]",
            p["format"],
            format_scale(p["scale"]),
            f"{p['zero_point']:g}",
        ]
        for side in ("input", "output")
        for p in report[side + "s"]
    ]
    yield from _table(["port", "name", "type", "codes", "scale", "zero point"], rows, 4)


def _accuracy(report: Report, brief: bool) -> Iterator[str]:
    rows = [
        [
            shortened(x["name"]),
            x["format"],
            _shown(x["weight_bits"], "d"),
            _shown(x["macs"] or None, ","),
            _shown(x["sqnr_db"], ".1f"),
            _shown(x["clipped"], ".3%"),
            _shown(x["error_share"], ".0%"),
        ]
        for x in report["layers"]
    ]
    header = ["layer", "format", "weight bits", "MACs", "SQNR dB", "clipped", "of error"]
    ranks = [(x["error_share"] or 0, x["macs"]) for x in report["layers"]]
    yield from _layers(header, rows, ranks, brief)
    count = report["accuracy"]["held_out_samples"]
    reference = against(report["accuracy"]["reference"])
    for x in report["accuracy"]["outputs"]:
        top = "" if x["top1_agreement"] is None else f", top-1 agreement {x['top1_agreement']:.1%}"
        worst = x["worst_channel_db"]
        channel = "" if worst is None else f", worst channel {worst:.1f} dB"
        yield f"{x['name']}: {x['sqnr_db']:.1f} dB SQNR{channel}{top}"
    if report["accuracy"]["outputs"]:
        yield f"Measured {reference}, on {count} held-out samples"
    elif report["accuracy"]["reference"] == "onnxruntime":
        yield f"The float graph was checked {reference}"
    if "cross_validated_sqnr_db" in report:
        level = report["cross_validated_sqnr_db"]
        yield f"The chosen widths reach {level:.1f} dB, cross-validated on all samples"
    macs = report.get("unrolled_macs", report["macs"])
    yield f"{macs:,} MACs a sample, {report['weights']:,} weights"


def _design(report: Report, brief: bool) -> Iterator[str]:
    if report.get("target") == "spirv":
        yield (
            f"Profile {report['profile']}: {counted(report['kernels'], 'kernel')}, "
            f"{report['weights_bytes']:,} bytes of constants, {report['arena_bytes']:,} of arena"
        )
        yield from [f"Needs {', '.join(report['features'])}"] if report.get("features") else []
        yield from [f"{report['batch']} samples a submission"] if report.get("batch", 1) > 1 else []
        yield from [f"Tuned on {report['tuned_on']}"] if "tuned_on" in report else []
    if report.get("target") == "verilog":
        yield from _pipeline(report, brief)


def _pipeline(report: Report, brief: bool) -> Iterator[str]:
    """An export of an early version has fewer figures."""
    totals = layer_totals(report["stages"])
    rows = [
        [
            shortened(name),
            "bottleneck" * (name == report.get("bottleneck")),
            *(_shown(own[key] or None, ",") for key in ("cycles", "multipliers", *RESOURCES)),
        ]
        for name, own in totals.items()
    ]
    ranks = [(bool(row[1]), own["lut"]) for row, own in zip(rows, totals.values())]
    yield ""
    yield from _layers(
        ["layer", "", "cycles", "multipliers", *RESOURCES.values()], rows, ranks, brief
    )
    rate = ", {fps:,.1f} a second at {clock_mhz:g} MHz".format(**report) if "fps" in report else ""
    yield f"Module {report['top']}: a sample every {report['ii_cycles']:,} cycles{rate}"
    work = report["multipliers"] * report["ii_cycles"]
    busy = f", {report['macs'] / work:.0%} busy" if work else ""
    units = "{adders:,} adders" if "adders" in report else "{multipliers:,} multipliers"
    yield ("Latency {latency_cycles:,} cycles, " + units).format(**report) + busy
    room = {key: f" of {amount:,}" for key, amount in report.get("capacity", {}).items()}
    sizes = (
        f"{report['estimate'][key]:,}{room.get(key, '')} {name}" for key, name in RESOURCES.items()
    )
    yield f"Estimate for {report.get('part', 'the Xilinx 7 series')}: {', '.join(sizes)}"


def synthesis(report: Report) -> Iterator[str]:
    columns = report, report.get("estimate", {}), report.get("capacity", {})
    rows = [[name, *(_shown(x.get(key), ",") for x in columns)] for key, name in RESOURCES.items()]
    if report["logic_cells"] != report["lut"]:
        rows.append(["logic cells", f"{report['logic_cells']:,}", "", rows[0][3]])
    yield from _table(["resource", "used", "estimate", "available"], rows, 1)
    if report["part"] is None:
        yield "Mapped to the Xilinx 7 series. Give --part to see whether it fits."
    elif report["fits"]:
        yield f"It fits {report['part']}"
    else:
        yield f"It DOES NOT FIT {report['part']}, for want of: {', '.join(report['short'])}"
        yield f"Export again with --part {report['part']}, or with a lower speed."
    if report.get("fmax_mhz"):
        verdict = "meets" if report["fmax_mhz"] >= report["clock_mhz"] else "MISSES"
        yield f"Routed at {report['fmax_mhz']:.1f} MHz, which {verdict} {report['clock_mhz']:g} MHz"
        hops = (f"{x['layer']} ({x['stage']}, {x['ns']:.1f} ns)" for x in report["critical_path"])
        yield f"Critical path: {' -> '.join(hops)}"


def model(report: Report) -> Iterator[str]:
    """`inspect` gives every layer, and an export those that matter most."""
    brief = "nodes" not in report
    yield from _ports(report)
    rows = [
        [
            n["primitive"],
            format_shape(n["shape"]),
            n["format"],
            _shown(n["weight_bits"], "d"),
            _shown(n["macs"] or None, ","),
            ", ".join(n["names"]),
        ]
        for n in report.get("nodes", ())
    ]
    yield from _table(["primitive", "shape", "codes", "weight bits", "MACs", "from"], rows, 6)
    yield from [report["ir"], ""] if "ir" in report else []
    yield from _accuracy(report, brief)
    yield from _design(report, brief)
    yield from (f"Wrote {report[key]}" for key in ("config", "output") if key in report)
    yield from report.get("notes", ())
    if "output" in report and "target" in report:
        yield f"Report: {Path(report['output'], 'report.html')}"
    yield from verdict(report["verify"]) if "verify" in report else ()


def verdict(report: Report) -> Iterator[str]:
    count = report["samples"]
    where = report.get("device", report["engine"])
    if first := report["first_difference"]:
        yield f"MISMATCH: {report['mismatches']} of {count} samples are wrong on {where}"
        yield (
            "First difference: sample {sample}, output {output!r} at {index}: "
            "expected code {expected}, found {found} ({run})"
        ).format(**first)
    elif report["altered"]:
        yield f"MISMATCH: the data files were changed, though {count} samples did not show it"
    else:
        stalls = ", at full rate and under stalls" if "ii_cycles" in report else ""
        yield f"Bit-exact: {count} samples equal the reference on {where}{stalls}"
    yield from (f"First difference in {note}" for note in report["altered"])
    if "ii_cycles" in report:
        yield "Measured: interval {ii_cycles:,} cycles, latency {latency_cycles:,}".format(**report)
    if report.get("checks"):
        yield f"No complaint from: {', '.join(report['checks'])}"


def results(report: Report) -> Iterator[str]:
    yield from (
        f"{name}: {x['dtype']}[{format_shape(x['shape'])}]" for name, x in report["outputs"].items()
    )
    yield f"Wrote {report['output']}"


def timing(report: Report) -> Iterator[str]:
    rows = [
        [
            k["file"],
            _shown(k["ms"], ".3f"),
            _shown(k["macs"] / k["ms"] / 1e6 if k["macs"] and k["ms"] else None, ".1f"),
        ]
        for k in report["kernels"]
    ]
    yield from _table(["kernel", "ms", "GMAC/s"], rows, 1)
    yield f"{report['device']}, profile {report['profile']}"
    yield "Median {latency_ms:.3f} ms, minimum {min_ms:.3f} ms over {runs} runs".format(**report)
    if (batch := report["batch"]) > 1:
        yield f"That is for {batch} samples: {batch / report['latency_ms'] * 1e3:,.0f} a second"


def tuning(report: Report) -> Iterator[str]:
    layers = report["layers"]
    rows = [
        [
            shortened(x["name"]),
            x["schedule"],
            str(x["tried"]),
            f"{x['default_ms']:.3f}",
            f"{x['ms']:.3f}",
        ]
        for x in layers
    ]
    yield from _table(["layer", "fastest schedule", "tried", "default ms", "ms"], rows, 2)
    yield from (
        f"Left out, since the device got it wrong: {schedule} for {x['name']}"
        for x in layers
        for schedule in x["wrong"]
    )
    if report["changed"]:
        yield "From {before_ms:.3f} to {after_ms:.3f} ms a submission on {device}".format(**report)
        yield f"Wrote {report['output']}"
    else:
        yield "Nothing beat {before_ms:.3f} ms on {device}, so the export stays".format(**report)


def tools(report: Report) -> Iterator[str]:
    rows = [
        [name, x["version"], x["path"]] if x else [name, "", "missing"]
        for name, x in report["tools"].items()
    ]
    yield from _table(["tool", "version", "path"], rows, 3)
    rows = [[str(d["index"]), d["kind"], d["name"]] for d in report["devices"]]
    yield from _table(["device", "kind", "name"], rows, 3) if rows else ["No Vulkan device"]
    if not rows or not all(report["tools"].values()):
        yield "Run `hwexport tools install` to get what is missing."
