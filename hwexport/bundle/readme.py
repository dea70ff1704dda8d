"""The README of an export folder."""

import re
from collections.abc import Sequence

from hwexport.bundle.manifest import F, Manifest, PortEntry
from hwexport.wording import format_scale, format_shape

_CODES = """\
## Codes

Ports carry integer codes: `real = scale * (code - zero_point)`. To make an input's codes, round
`real / scale` to the nearest integer (a tie to the even one), add the zero point, and clamp to the
range. If the zero point has a fraction, add that before rounding. A port marked `sticky` in
`manifest.json` is rounded otherwise: with `y = real / scale + zero_point`, its code is
`floor(y / 2) + ceil(y / 2)`.

A port's elements come in row-major order, after its ONNX axes are put in the order `layout`.
Where `manifest.json` gives a list of scales, they repeat in that order.
"""
_NOISE = """\
## Noise

The model draws random numbers, and the export has no generator. These inputs hold the numbers
instead. Give each element a new, independent one for every sample: equal noise gives equal draws.
`hwexport run` fills them from `--seed`, unless the data has arrays of their names.
"""


def _code(text: str) -> str:
    """A span of Markdown that shows any text as it is, on one line."""
    shown = "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
    fence = "`" * (max(map(len, re.findall("`+", shown)), default=0) + 1)
    return f"{fence} {shown} {fence}" if "`" in shown else f"`{shown}`"


def _prose(warning: str) -> str:
    """Escape Markdown, since a warning may quote a name from the model."""
    return re.sub(r"[\\`*\[\]<>&]", r"\\\g<0>", " ".join(warning.split()))


def _noise(ports: Sequence[PortEntry]) -> list[str]:
    lines = []
    for p in (p for p in ports if p.noise):
        if p.noise == "uniform":
            what = f"uniform between 0 and 1. A code is {p.max.bit_length()} random bits."
        else:
            what = "normal, with mean 0 and standard deviation 1. Zeros give the mean."
        lines.append(f"- {_code(p.name)} is {what}")
    return [_NOISE, *lines, ""] if lines else []


def readme(manifest: Manifest[F], title: str, warnings: Sequence[str], usage: str) -> str:
    """The target gives `title` and `usage`."""
    lines = [f"# {title}", "", "Made by hwexport. In this folder:", "", "```sh"]
    lines += ["hwexport verify .", "hwexport run . --input samples.npz -o results.npz", "```", ""]
    lines += [line for warning in warnings for line in (f"**Warning:** {_prose(warning)}", "")]
    lines += [
        "| Port | Name | Shape | `layout` | Scale | Zero point | Range | Packing |",
        "|---" * 8 + "|",
    ]
    for side, ports in ("in", manifest.inputs), ("out", manifest.outputs):
        for p in ports:
            name = _code(p.name).replace("|", "\\|")
            packing = ", ".join(f"`{k}` {v}" for k, v in p.packing.items())
            scale = format_scale(p.scale) if isinstance(p.scale, list) else p.scale
            cells = side, name, format_shape(p.shape), p.layout, scale, p.zero_point
            lines.append(f"| {' | '.join(map(str, cells))} | {p.min}..{p.max} | {packing} |")
    return "\n".join([*lines, "", _CODES, *_noise(manifest.inputs), usage])
