"""The README of an export folder."""

from collections.abc import Sequence

from hwexport.folder import Manifest
from hwexport.ir.text import format_shape

_CODES = """\
## Codes

Ports carry integer codes: `real = scale * (code - zero_point)`. To make an input's codes, round
`real / scale` to the nearest integer (a tie to the even one), add the zero point, and clamp to the
range. If the zero point has a fraction, add that before rounding. A port marked `sticky` in
`manifest.json` is rounded otherwise: with `y = real / scale + zero_point`, its code is
`floor(y / 2) + ceil(y / 2)`.

A port's elements come in row-major order, after its ONNX axes are put in the order `layout`.
"""


def readme(manifest: Manifest, warnings: Sequence[str], usage: str) -> str:
    """`usage` is the part that is the target's own."""
    title = "SPIR-V kernels" if manifest.target == "spirv" else f"Verilog core `{manifest.top}`"
    lines = [f"# {title}", "", "Made by hwexport. In this folder:", "", "```sh"]
    lines += ["hwexport verify .", "hwexport run . --input samples.npz -o results.npz", "```", ""]
    lines += [line for warning in warnings for line in (f"**Warning:** {warning}", "")]
    lines += [
        "| Port | Name | Shape | `layout` | Scale | Zero point | Range | Packing |",
        "|---" * 8 + "|",
    ]
    for side, ports in ("in", manifest.inputs), ("out", manifest.outputs):
        for p in ports:
            name, packing = (
                p.name.replace("|", "\\|"),
                ", ".join(f"`{k}` {v}" for k, v in p.packing.items()),
            )
            cells = side, f"`{name}`", format_shape(tuple(p.shape)), p.layout, p.scale, p.zero_point
            lines.append(f"| {' | '.join(map(str, cells))} | {p.min}..{p.max} | {packing} |")
    return "\n".join([*lines, "", _CODES, usage])
