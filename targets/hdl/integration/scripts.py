"""Synthesis scripts for Yosys, Vivado and Quartus, with the clock's constraint."""

from hwexport.targets.hdl.devices.families import XC7
from hwexport.targets.hdl.devices.parts import Part
from hwexport.targets.hdl.integration.core import ExportedCore, filled
from hwexport.targets.hdl.toolchain.synthesis import yosys_commands, yosys_read

_VIVADO_DEFAULT = "xc7z020clg400-1"


def _vivado_part(part: Part | None) -> str:
    return (part.vivado_name if part else None) or _VIVADO_DEFAULT


def script_files(core: ExportedCore) -> dict[str, str]:
    part = core.part
    mhz = core.figures.clock_mhz
    family = part.family if part else XC7
    commands = yosys_commands(family, core.top, not part or part.dsp > 0)
    values = {
        "top": core.top,
        "sources": " ".join(core.sources),
        "read": yosys_read(family, (f"rtl/{name}" for name in core.sources)),
        "commands": "\n".join(commands),
        "part": _vivado_part(part),
        "mhz": f"{mhz:g}",
    }
    clock = f"create_clock -name aclk -period {1000 / mhz:.3f} [get_ports aclk]\n"
    files = {
        f"syn/{name}": filled(name, **values) for name in ("yosys.ys", "vivado.tcl", "quartus.tcl")
    }
    return files | {f"syn/{core.top}.{kind}": clock for kind in ("xdc", "sdc")}
