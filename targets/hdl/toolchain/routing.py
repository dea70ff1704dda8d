"""Places and routes a synthesised netlist with nextpnr, and reports Fmax and the critical path."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hwexport.bundle.results import PathSegment
from hwexport.errors import InputError, TargetError
from hwexport.sim.memory_port import MemoryPort, memory_pins
from hwexport.sim.ports import StreamPort
from hwexport.targets.hdl.devices.families import FAMILIES, Nextpnr
from hwexport.targets.hdl.devices.parts import Part
from hwexport.targets.hdl.toolchain.synthesis import NETLIST
from hwexport.tools.locate import find, follow, run

_NEAR_MISS = 0.85
"""Below this share of the clock, another placer may help. Above it, another seed may."""
_SEEDS = 1, 2, 3

_PHASES = {
    "Packing ": "packing",
    "Creating initial analytic placement|Running Static placer": "placing",
    "Running simulated annealing placer": "refining the placement",
    r"Routing \d+ arcs": "routing",
}
_NO_ROOM = r"Unable to (place|find (a |legal )?placement)|no BELs remaining|Failed to expand region"
_PORTS = "the ports"
_NO_PINS = """;
  wire clock, last;
  (* keep *) reg first;
  always @(posedge clock) first <= last;
  (* keep *) BUFG buffer(.I(first), .O(clock));"""


@dataclass(frozen=True)
class Routed:
    fmax_mhz: float
    critical_path: list[PathSegment]
    """The stages on the path, each with its layer and its delay in nanoseconds."""


def router(part: Part | None) -> Nextpnr:
    """How to run nextpnr for `part`. Raises if it cannot route the part, or is not installed."""
    if part is None or part.family.nextpnr is None:
        routable = ", ".join(family.title for family in FAMILIES.values() if family.routable)
        what = f"nextpnr cannot route {part.name}" if part else "the export names none"
        raise InputError(
            f"--route needs a --part of one of these families, and {what}: {routable}. For other "
            "Xilinx parts, run the export's syn/vivado.tcl."
        )
    if not part.device:
        raise InputError(
            f"nextpnr does not know {part.name}. In the config, set its `like` to a known part."
        )
    find(part.family.nextpnr.program)
    return part.family.nextpnr


def check_device(part: Part) -> None:
    """Raises if this build of nextpnr lacks the part or its package. That takes only a second."""
    nextpnr = router(part)
    done = run([nextpnr.program, *nextpnr.part_options(part)])
    if refusal := re.search(r"ERROR: (.*)", done.stdout):
        raise InputError(
            f"{nextpnr.program} cannot route {part.name}: {refusal[1].rstrip('.')}. Give another "
            "--part, or leave out --route."
        )


def harness(
    top: str,
    inputs: Sequence[StreamPort],
    outputs: Sequence[StreamPort],
    has_pins: bool = True,
    memory: MemoryPort | None = None,
) -> tuple[str, str]:
    """The name and Verilog of a three-pin wrapper that registers every port bit of the core.

    With it, a core with more ports than the part has pins can be placed, and its ports are timed.
    Without `has_pins`, the last register drives the first and the clock buffer. That circuit could
    never run, but it has the same paths, and needs no pin constraints for any package.
    """
    pins = [".aclk(clock)", ".aresetn(driven[0])"]
    widths = {"driven": 1, "seen": 0}
    for ports, (forward, backward) in (inputs, ("driven", "seen")), (outputs, ("seen", "driven")):
        for port in ports:
            for pin, bits in port.pins.items():
                bus = backward if pin == "tready" else forward
                pins.append(f".{port.prefix}_{pin}({bus}[{widths[bus]} +: {bits}])")
                widths[bus] += bits
    for pin, (bits, is_output) in memory_pins(memory.data_bits).items() if memory else ():
        bus = "seen" if is_output else "driven"
        pins.append(f".{pin}({bus}[{widths[bus]} +: {bits}])")
        widths[bus] += bits
    name = f"{top}_routing_harness"
    driven = widths["driven"]
    seen = widths["seen"]
    opening = "(input clock, input first, output last);" if has_pins else _NO_PINS
    text = f"""\
module {name}{opening}
  reg [{driven - 1}:0] driven;
  wire [{seen - 1}:0] seen;
  reg [{seen - 1}:0] folded;
  always @(posedge clock) begin
    driven <= {{driven, first}};
    folded <= (folded << 1) ^ seen;
  end
  assign last = folded[{seen - 1}];
  {top} core({", ".join(pins)});
endmodule
"""
    return name, text


def _by_stage(path: Sequence[Mapping[str, Any]], layers: Mapping[str, str]) -> list[PathSegment]:
    """Sum a path's delays by stage.

    Synthesis renames most logic, so a hop with no known name counts for the stage before it.
    """

    def stage_of(hop: Mapping[str, Any]) -> str | None:
        for name in hop.get("net", ""), hop["to"]["cell"]:
            if known := [word for word in re.split(r"[.\\$]", name) if word in layers]:
                return known[0]
        return None

    owners = [stage_of(hop) for hop in path]
    stage = next(filter(None, owners), _PORTS)
    stages = list[PathSegment]()
    for hop, owner in zip(path, owners):
        stage = owner or stage
        if not stages or stages[-1].stage != stage:
            stages.append(PathSegment(stage=stage, layer=layers.get(stage, stage), ns=0))
        stages[-1].ns = round(stages[-1].ns + hop["delay"], 3)
    return stages


def _timing(path: Path, layers: Mapping[str, str]) -> Routed:
    report = json.loads(path.read_text("utf-8"))
    clocked = (p["path"] for p in report["critical_paths"] if "async" not in p["from"] + p["to"])
    fmax = min(clock["achieved"] for clock in report["fmax"].values())
    return Routed(round(fmax, 2), _by_stage(next(clocked), layers))


def route(
    work: Path,
    part: Part,
    mhz: float,
    layers: Mapping[str, str],
    on_phase: Callable[[str], None],
    options: Sequence[str] = (),
    seed: int = 1,
) -> Routed | None:
    """Route the netlist in `work`, or return None if it does not fit.

    `layers` maps stage names to layer names, and `on_phase` is told of progress. nextpnr gets
    `options` besides its usual ones. If the result meets the clock, its files are those in `work`.
    """
    nextpnr = router(part)
    options = [*nextpnr.part_options(part), *nextpnr.options, *options, "--json", NETLIST]
    options += ["--freq", f"{mhz:g}", "--seed", str(seed), "--timing-allow-fail"]
    options += ["--report", "report.json"]
    results = []
    for placer in nextpnr.placers:
        status, log = follow(
            [nextpnr.program, *options, "--placer", placer], work, _PHASES, on_phase
        )
        if not status:
            results.append(_timing(work / "report.json", layers))
            if results[-1].fmax_mhz >= _NEAR_MISS * mhz:
                break
    if not results and not re.search(_NO_ROOM, log):
        raise TargetError(f"nextpnr could not route the design on {part.name}:\n{log}")
    return max(results, key=lambda routed: routed.fmax_mhz, default=None)


def best_of_seeds(attempt: Callable[[int], Routed | None], mhz: float) -> Routed | None:
    """A near miss is often one long wire, so `attempt` gets other seeds until the clock is met."""
    results = []
    for seed in _SEEDS:
        if routed := attempt(seed):
            results.append(routed)
        if not routed or not _NEAR_MISS <= routed.fmax_mhz / mhz < 1:
            break
    return max(results, key=lambda routed: routed.fmax_mhz, default=None)
