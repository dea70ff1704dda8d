"""The commands' reports, as text for people."""

from collections.abc import Iterator, Sequence
from typing import Any

Report = dict[str, Any]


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


def _shape(dims: Sequence[int]) -> str:
    return "x".join(map(str, dims)) or "scalar"


def _ports(report: Report) -> Iterator[str]:
    rows = [
        [
            side,
            p["name"],
            f"{p['dtype']}[{_shape(p['shape'])}]",
            p["format"],
            f"{p['scale']:.6g}",
            f"{p['zero_point']:g}",
        ]
        for side in ("input", "output")
        for p in report[side + "s"]
    ]
    yield from _table(["port", "name", "type", "codes", "scale", "zero point"], rows, 4)


def _accuracy(report: Report) -> Iterator[str]:
    rows = [
        [
            x["name"] if len(x["name"]) <= 48 else "..." + x["name"][-45:],
            x["format"],
            _shown(x["weight_bits"], "d"),
            _shown(x["macs"] or None, ","),
            _shown(x["sqnr_db"], ".1f"),
            _shown(x["clipped"], ".3%"),
            _shown(x["error_share"], ".0%"),
        ]
        for x in report["layers"]
    ]
    yield from _table(
        ["layer", "format", "weight bits", "MACs", "SQNR dB", "clipped", "of error"], rows, 2
    )
    count = report["accuracy"]["held_out_samples"]
    for x in report["accuracy"]["outputs"]:
        top = "" if x["top1_agreement"] is None else f", top-1 agreement {x['top1_agreement']:.1%}"
        yield f"{x['name']}: {x['sqnr_db']:.1f} dB SQNR{top}, on {count} held-out samples"
    if "cross_validated_sqnr_db" in report:
        level = report["cross_validated_sqnr_db"]
        yield f"The chosen widths reach {level:.1f} dB, cross-validated on all samples"
    yield f"{report['macs']:,} MACs a sample, {report['weights']:,} weights"


def _design(report: Report) -> Iterator[str]:
    if report.get("target") == "spirv":
        yield (
            f"Profile {report['profile']}: {report['kernels']} kernels, "
            f"{report['weights_bytes']:,} bytes of constants, {report['arena_bytes']:,} of arena"
        )
    if report.get("target") == "verilog":
        slowest, size = (
            max(report["stages"], key=lambda s: s["cycles"], default=None),
            report["estimate"],
        )
        pace = f" (set by {slowest['name']})" if slowest else ""
        yield f"Module {report['top']}: a sample every {report['ii_cycles']:,} cycles{pace}"
        yield "Latency about {latency_cycles:,} cycles, {multipliers:,} multipliers".format(
            **report
        )
        yield (
            f"Roughly {size['lut']:,} LUT, {size['ff']:,} FF, {size['dsp']:,} DSP and "
            f"{size['bram_kbit']:,} kbit of block RAM"
        )


def model(report: Report) -> Iterator[str]:
    yield from _ports(report)
    rows = [
        [
            n["primitive"],
            _shape(n["shape"]),
            n["format"],
            _shown(n["weight_bits"], "d"),
            _shown(n["macs"] or None, ","),
            ", ".join(n["names"]),
        ]
        for n in report.get("nodes", ())
    ]
    yield from _table(["primitive", "shape", "codes", "weight bits", "MACs", "from"], rows, 6)
    yield from [report["ir"], ""] if "ir" in report else []
    yield from _accuracy(report)
    yield from _design(report)
    yield from (f"Wrote {report[key]}" for key in ("config", "output") if key in report)
    yield from verdict(report["verify"]) if "verify" in report else ()


def verdict(report: Report) -> Iterator[str]:
    count, where = report["samples"], report.get("device", report["engine"])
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
        f"{name}: {x['dtype']}[{_shape(x['shape'])}]" for name, x in report["outputs"].items()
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
