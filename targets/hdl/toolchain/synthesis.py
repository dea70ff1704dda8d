"""Synthesises an export's Verilog with Yosys, and counts the cells of the result."""

import json
import re
import shutil
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hwexport.errors import TargetError
from hwexport.targets.hdl.devices.cost import Cost
from hwexport.targets.hdl.devices.families import Family
from hwexport.tools.locate import follow

NETLIST = "netlist.json"
_COUNTS = "cells.json"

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
    """LUTs, including those that only feed a flip-flop in families that need that."""


def yosys_read(family: Family, paths: Iterable[str]) -> str:
    defines = [f"-DUSE_{family.dsp_cell.name}"] if family.dsp_cell else []
    return " ".join(["read_verilog", "-defer", *defines, *paths])


def yosys_commands(
    family: Family, top: str, has_dsps: bool = True, has_pins: bool = False
) -> list[str]:
    """With `has_pins`, `top` is a whole chip's design, and not a core."""
    commands = []
    if not family.lut_rams:  # an export for another family can ask for LUT RAM
        commands.append('setattr -set ram_style "auto" a:ram_style=distributed')
    flags = "" if has_pins else family.yosys_core_flag, family.yosys_dsp_flag if has_dsps else ""
    return [*commands, " ".join([family.yosys, *filter(None, flags), "-top", top])]


def _cell_cost(kind: str, family: Family) -> Cost:
    matching = (usage for usage in family.cells if re.fullmatch(usage.pattern, kind))
    return Cost.total(Cost(**{usage.resource: usage.amount}) for usage in matching)


def _lone_flip_flops(module: Mapping[str, Any], family: Family) -> int:
    """The number of flip-flops that cannot share a logic cell with the LUT that feeds them."""
    cells = module["cells"].values()
    costs = {kind: _cell_cost(kind, family) for kind in {cell["type"] for cell in cells}}
    lut_output, ff_input = family.lut_to_ff_pins
    pins = Counter(bit for cell in cells for bits in cell["connections"].values() for bit in bits)
    luts = {cell["connections"][lut_output][0] for cell in cells if costs[cell["type"]].lut}
    fed = (cell["connections"][ff_input][0] for cell in cells if costs[cell["type"]].ff)
    return sum(bit not in luts or pins[bit] > 2 for bit in fed)


def copy_sources(rtl: Path, sources: Sequence[Path], work: Path) -> None:
    """Tools run on copies, so that they see plain file names and write nothing into the export."""
    for path in (*sources, *rtl.glob("*.hex")):
        shutil.copy(path, work)


def _cells(modules: Mapping[str, Any], module: str) -> Counter[str]:
    """A module's cells by type, including those of its unflattened submodules."""
    cells: Counter[str] = Counter()
    for kind, count in modules[module]["num_cells_by_type"].items():
        if inner := next((name for name in (kind, f"\\{kind}") if name in modules), None):
            cells.update({name: each * count for name, each in _cells(modules, inner).items()})
        elif not kind.startswith("$"):
            cells[kind] += count
    return cells


def _mapped(modules: Mapping[str, Any], module: str, family: Family) -> Mapped:
    cells = dict(sorted(_cells(modules, f"\\{module}").items()))
    cost = Cost.total(_cell_cost(kind, family) * count for kind, count in cells.items())
    return Mapped(cost, cells, int(cost.lut))


def synthesise(
    work: Path,
    top: str,
    family: Family,
    on_phase: Callable[[str], None],
    has_dsps: bool = True,
    separate: Sequence[str] = (),
    has_pins: bool = False,
) -> dict[str, Mapped]:
    """Synthesise the Verilog in `work`, and return the cell counts by module.

    The modules in `separate` stay unflattened and are counted. If there are none, `top` is counted.
    """
    *before, synth = yosys_commands(family, top, has_dsps, has_pins)
    script = [
        yosys_read(family, sorted(path.name for path in work.glob("*.v"))),
        f"hierarchy -top {top}",
        *(f"setattr -mod -set keep_hierarchy 1 {module}" for module in separate),
        *before,
        f"{synth} -run :check",  # skip the last step, which is slow and only renames cells
        "blackbox =A:whitebox",
        f"tee -q -o {_COUNTS} stat -json",
    ]
    if family.routable or family.cells_per_ff:
        script.append(f"write_json {NETLIST}")
    status, log = follow(["yosys", "-p", "; ".join(script)], work, _PHASES, on_phase)
    if status:
        raise TargetError(f"Yosys rejects the Verilog of {top}:\n{log}")
    counts = json.loads((work / _COUNTS).read_text("utf-8"))["modules"]
    counted = {module: _mapped(counts, module, family) for module in separate or [top]}
    if family.cells_per_ff:
        modules = json.loads((work / NETLIST).read_text("utf-8"))["modules"]
        for name, mapped in counted.items():
            cells = mapped.logic_cells + _lone_flip_flops(modules[name], family)
            counted[name] = replace(mapped, logic_cells=cells)
    return counted
