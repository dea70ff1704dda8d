"""Finds the stage at which a simulation deadlocked, by running it again with probes on each stage.

The first run has no probes, since they slow it down.
"""

import re
import shutil
import tempfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from hwexport.errors import Error
from hwexport.sim.job import SimulatedCore, Stuck


@dataclass(frozen=True)
class _StreamEnd:
    """One side of a stream, at a stage."""

    valid: bool
    ready: bool
    beats: int


def _probes(text: str, top: str, cycle: int) -> str:
    lines: list[str] = []
    modules = dict(re.findall(r"^module (\w+)\((.*?)^endmodule", text, re.M | re.S))
    for stage in re.findall(rf"^ *{top}_(\w+) \1 \(", modules[top], re.M):
        for side in sorted(set(re.findall(r"wire (i\d+|o)__valid\b", modules[f"{top}_{stage}"]))):
            valid, ready = (f"{stage}.{side}__{pin}" for pin in ("valid", "ready"))
            count = f"probe_{len(lines)}"
            lines.append(
                f"integer {count} = 0; always @(posedge aclk) begin\n"
                f"  if (!aresetn) {count} <= 0;\n"
                f"  else if ({valid} && {ready}) {count} <= {count} + 1;\n"
                f'  if (probe_cycle == 64\'d{cycle}) $display("probe {stage} {side} %b %b %0d", '
                f"{valid}, {ready}, {count});\nend"
            )
    clock = "reg [63:0] probe_cycle = 0; always @(posedge aclk) probe_cycle <= probe_cycle + 1;"
    return text.replace(modules[top], "\n".join([modules[top], clock, *lines, ""]))


def _verdict(stages: Mapping[str, Mapping[str, _StreamEnd]], layers: Mapping[str, str]) -> str:
    """A stage that only passes on the back-pressure of the next is not to blame."""
    blocked = []
    silent = []
    counts = []
    for name, ends in stages.items():
        title = f"{name}, of {layers[name]!r}," if name in layers else name
        inputs = {side[1:]: end for side, end in ends.items() if side != "o"}
        taken = max((end.beats for end in inputs.values()), default=0)
        counts.append(f"{name} took {taken} and gave {ends['o'].beats}")
        if ends["o"].valid:
            continue
        if refused := [n for n, end in inputs.items() if end.valid and not end.ready]:
            absent = [n for n, end in inputs.items() if not end.valid]
            cause = f"waits for its input {absent[0]}, and " if absent else ""
            blocked.append(f"Stage {title} is stuck: it {cause}holds up its input {refused[0]}.")
        elif taken and not ends["o"].beats:
            silent.append(f"Stage {title} is stuck: it took {taken} beat(s), and gave none.")
    if blocked or silent:
        return "\n".join(blocked or silent)
    return f"No stage holds up a beat, so some were lost: {', '.join(counts)}." if counts else ""


def explain(core: SimulatedCore, stuck: Stuck, again: Callable[[SimulatedCore], object]) -> str:
    """Name the stuck stage, or return "" if edited Verilog cannot be probed.

    `again` repeats the simulation on a copy of the core that has probes.
    """
    with tempfile.TemporaryDirectory(prefix="hwexport-") as scratch, suppress(KeyError, OSError):
        copy = replace(core, folder=shutil.copytree(core.folder, Path(scratch) / "rtl"))
        source = copy.sources[0]
        source.write_text(
            _probes(source.read_text("utf-8", errors="replace"), core.top, stuck.cycle - 16),
            "utf-8",
        )
        try:
            again(copy)
        except Stuck as probed:
            stages: dict[str, dict[str, _StreamEnd]] = {}
            for stage, side, *flags, beats in re.findall(
                r"probe (\w+) (\w+) (.) (.) (\d+)", probed.log
            ):
                end = _StreamEnd(flags[0] == "1", flags[1] == "1", int(beats))
                stages.setdefault(stage, {})[side] = end
            return _verdict(stages, core.layers)
        except Error:
            pass
    return ""
