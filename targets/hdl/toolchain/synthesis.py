"""Runs Yosys on an export's Verilog, and counts what it made."""

import json
import re
import shutil
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hwexport.errors import TargetError
from hwexport.targets.hdl.devices.cost import Cost
from hwexport.targets.hdl.devices.families import Family
from hwexport.tools.locate import follow

NETLIST = "netlist.json"
_COUNTS = "cells.json"

_COMMANDS = {
    "xc7": "synth_xilinx -family xc7 -flatten -noiopad",
    "xcup": "synth_xilinx -family xcup -flatten -noiopad",
    "ecp5": "synth_ecp5",
    "ice40": "synth_ice40 -dsp",
}
# What each kind of cell takes. LUTs that serve as memory, shift registers or carry logic count.
_CELLS = {
    r"LUT\d|INV|SRL.*|RAM(32|64)X1S|SB_LUT4": Cost(lut=1),
    r"RAM(32|64)X1D|RAM128X1S|CCU2C": Cost(lut=2),
    r"RAM(32|64)M|RAM128X1D|RAM256X1S": Cost(lut=4),
    r"TRELLIS_DPR16X4": Cost(lut=6),
    r"RAM32M16|RAM64M8|RAM32X16DR8|RAM64X8SW|RAM256X1D|RAM512X1S": Cost(lut=8),
    r"FD.E(_1)?|TRELLIS_FF|SB_DFF.*": Cost(ff=1),
    r"DSP48E\d|MULT18X18D|SB_MAC16": Cost(dsp=1),
    r"RAMB18E\d|DP16KD|PDPW16KD|SB_RAM40_4K.*": Cost(bram=1),
    r"RAMB36E\d": Cost(bram=2),
}
_PHASES = {
    "Verilog-2005 frontend": "reading the Verilog",
    "FLATTEN pass": "optimising",
    "MEMORY_LIBMAP pass": "mapping memories and arithmetic",
    r"ABC9? pass": "mapping to LUTs",
}


@dataclass(frozen=True)
class Mapped:
    cost: Cost
    cells: dict[str, int]
    logic_cells: int
    """LUTs, and where a flip-flop is reached through one, those that only pass a bit on."""


def yosys_commands(family: Family, top: str, has_dsps: bool = True) -> list[str]:
    command = _COMMANDS[family.name]
    # An export for another family can ask for LUT RAM that this one lacks.
    forget = [] if family.lut_rams else ["setattr -unset ram_style a:ram_style=distributed"]
    return [*forget, f"{command if has_dsps else command.removesuffix(' -dsp')} -top {top}"]


def _lone_flip_flops(module: Mapping[str, Any]) -> int:
    """In an iCE40, those that cannot share a cell with the LUT that feeds them."""
    cells = module["cells"].values()
    ends = Counter(bit for cell in cells for bits in cell["connections"].values() for bit in bits)
    luts = {cell["connections"]["O"][0] for cell in cells if cell["type"] == "SB_LUT4"}
    fed = (cell["connections"]["D"][0] for cell in cells if cell["type"].startswith("SB_DFF"))
    return sum(bit not in luts or ends[bit] > 2 for bit in fed)


def copy_sources(rtl: Path, sources: Sequence[Path], work: Path) -> None:
    """Tools get plain names in a folder of their own, and leave nothing in the export."""
    for path in (*sources, *rtl.glob("*.hex")):
        shutil.copy(path, work)


def _cells(modules: Mapping[str, Any], module: str) -> Counter[str]:
    """With those of the modules in it that were not flattened."""
    cells: Counter[str] = Counter()
    for kind, count in modules[module]["num_cells_by_type"].items():
        if inner := next((name for name in (kind, f"\\{kind}") if name in modules), None):
            cells.update({name: each * count for name, each in _cells(modules, inner).items()})
        elif not kind.startswith("$"):
            cells[kind] += count
    return cells


def _mapped(modules: Mapping[str, Any], module: str) -> Mapped:
    cells = dict(sorted(_cells(modules, f"\\{module}").items()))
    cost = Cost.total(
        each * count
        for name, count in cells.items()
        for pattern, each in _CELLS.items()
        if re.fullmatch(pattern, name)
    )
    return Mapped(cost, cells, int(cost.lut))


def synthesise(
    work: Path,
    top: str,
    family: Family,
    say: Callable[[str], None],
    has_dsps: bool = True,
    apart: Sequence[str] = (),
) -> dict[str, Mapped]:
    """Map the Verilog in `work`. The modules `apart` are counted, or else the whole of `top`."""
    *before, synth = yosys_commands(family, top, has_dsps)
    script = [
        "read_verilog -defer " + " ".join(sorted(path.name for path in work.glob("*.v"))),
        f"hierarchy -top {top}",
        *(f"setattr -mod -set keep_hierarchy 1 {module}" for module in apart),
        *before,
        f"{synth} -run :check",  # the last step renames cells, slowly, after their neighbours
        "blackbox =A:whitebox",
        f"tee -q -o {_COUNTS} stat -json",
        *([f"write_json {NETLIST}"] if family.lut_inputs == 4 else []),
    ]
    status, log = follow(["yosys", "-p", "; ".join(script)], work, _PHASES, say)
    if status:
        raise TargetError(f"Yosys rejects the Verilog of {top}:\n{log}")
    counts = json.loads((work / _COUNTS).read_text("utf-8"))["modules"]
    counted = {module: _mapped(counts, module) for module in apart or [top]}
    if family.cells_per_ff:
        modules = json.loads((work / NETLIST).read_text("utf-8"))["modules"]
        for name, mapped in counted.items():
            cells = mapped.logic_cells + _lone_flip_flops(modules[name])
            counted[name] = replace(mapped, logic_cells=cells)
    return counted
