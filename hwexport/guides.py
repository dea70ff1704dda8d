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

_SPIRV = """\
## Running the kernels

`kernels/plan.json` has the sizes and the dispatches. Profile `{profile}` needs {needs}.

1. Make a storage buffer of `arena_bytes`, at set 0, binding 0.
2. Load `kernels/weights.bin` into a second buffer. {weights}
3. Make a compute pipeline from each `.spv` file. The entry point is `main`.
4. Record the dispatches in order with their `groups`, and a memory barrier after each.
5. For a sample, write the inputs into the arena, submit, wait, and read the outputs.

A port is a matrix of `rows` by `channels` codes of `bits` each, little-endian. With
`lanes = max(32 / bits, 1)`, the code at (row, channel) is element
`((channel / lanes) * rows + row) * lanes + channel % lanes` of the array that starts at the 32-bit
word `offset_words`. Input codes must lie in their range.
"""


def readme(manifest: Manifest, warnings: Sequence[str], usage: str) -> str:
    """`usage` is the section on a Verilog core."""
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
    if manifest.target == "verilog":
        return "\n".join([*lines, "", _CODES, usage])
    if manifest.design["profile"] == "cpu":
        usage = _SPIRV.format(
            profile="cpu",
            needs="Vulkan 1.2, `shaderInt64` and `bufferDeviceAddress`",
            weights="Push its device address as 8 bytes of constants.",
        )
    else:
        usage = _SPIRV.format(
            profile=manifest.design["profile"],
            needs="Vulkan 1.1 and no optional feature",
            weights="Bind it as a storage buffer at binding 1.",
        )
    return "\n".join([*lines, "", _CODES, usage])
