"""Runs a core under the C++ harness, which is much faster than the cocotb bench."""

import re
import subprocess
import tempfile
from collections.abc import Sequence
from importlib import resources
from pathlib import Path

from hwexport.errors import ToolError
from hwexport.ir.graph import Array
from hwexport.progress import working
from hwexport.sim.builds import verilate
from hwexport.sim.job import Outcome, SimulatedCore, read_outcome, write_inputs
from hwexport.tools.locate import INSTALL_HINT

_OPTIONS = "--prefix", "Vcore", "--x-initial", "unique"


def _run(command: Sequence[str | Path], folder: Path, label: str, cycles: int) -> str:
    """Run the harness, which should take about `cycles`. Gives its output, without the progress."""
    try:
        process = subprocess.Popen(
            command,
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
        )
    except OSError as error:
        raise ToolError(f"{command[0]} cannot run: {error.strerror}. {INSTALL_HINT}") from None
    log = []
    done = 0
    with process, working(label, cycles) as advance:
        try:
            for line in process.stdout or ():
                if found := re.fullmatch(r"progress (\d+)\n", line):
                    reached = min(int(found[1]), cycles * 99 // 100)
                    advance(reached - done)
                    done = reached
                else:
                    log.append(line)
        except BaseException:
            process.kill()  # or leaving the block would wait for it
            raise
    return "".join(log)


def build(core: SimulatedCore, samples: int) -> Path:
    """The harness for `core`, optimised as suits a run of so many samples."""

    def sources(work: Path) -> list[Path]:
        lists = (
            f"#define {name} "
            + " ".join(f"PORT({p.prefix}, {p.beats}, {p.beat_bytes})" for p in ports)
            for name, ports in (("INPUTS", core.all_inputs), ("OUTPUTS", core.all_outputs))
        )
        handshake = f"#define HANDSHAKE {int(core.outputs[0].handshake)}"
        (work / "ports.h").write_text("\n".join([*lists, handshake, ""]), "utf-8")
        (work / "harness.cpp").write_bytes(
            (resources.files(__package__) / "harness.cpp").read_bytes()
        )
        return [work / "harness.cpp"]

    return verilate(core, samples, _OPTIONS, sources)


def simulate(core: SimulatedCore, inputs: Sequence[Array], seed: int) -> Outcome:
    """With a nonzero seed, the ports stall at random and the core is reset once in mid-run."""
    program = build(core, len(inputs[0]))
    with tempfile.TemporaryDirectory(prefix="hwexport-") as work:
        stalls = write_inputs(Path(work), core, inputs, seed)
        settings = len(inputs[0]), core.timeout, stalls.reset_at, stalls.reset_for
        # A stalled port holds up the core about half of the time, as buffers fill or drain first.
        pace = 1 - stalls.pauses.any(1).mean() / 2
        cycles = stalls.reset_at + int((len(inputs[0]) * core.interval + core.latency) / pace)
        label = "Running with stalls" if seed else "Running at full rate"
        log = _run([program, work, *map(str, settings)], core.folder, label, cycles)
        return read_outcome(Path(work), core, log)
