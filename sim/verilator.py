"""Runs a core under the C++ harness, which is much faster than the cocotb bench."""

import os
import re
import subprocess
import tempfile
from collections.abc import Sequence
from contextlib import closing, suppress
from importlib import resources
from pathlib import Path

from hwexport.errors import ToolError
from hwexport.ir.graph import Array
from hwexport.progress import working
from hwexport.sim.builds import verilate
from hwexport.sim.job import Outcome, SimulatedCore, read_outcome, write_inputs, write_streams
from hwexport.sim.memory_port import SIMULATED_BASE, failure_setting, memory_header
from hwexport.sim.stalls import Stalls
from hwexport.tools.locate import INSTALL_HINT

_OPTIONS = "--prefix", "Vcore", "--x-initial", "unique"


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
        (work / "memory_settings.h").write_text(memory_header(core.memory), "utf-8")
        for name in "harness.cpp", "axi_memory.h":
            (work / name).write_bytes((resources.files(__package__) / name).read_bytes())
        for name, text in core.models.items():
            (work / name).write_text(text, "utf-8")
        return [work / name for name in (*core.models, "harness.cpp")]

    return verilate(core, samples, _OPTIONS, sources)


class Harness:
    """One process of the harness. Each `run` finds the core as the one before left it.

    With a nonzero seed, the ports stall at random and the core is reset once in mid-run.
    """

    def __init__(self, core: SimulatedCore, samples: int, seed: int = 0) -> None:
        """It is optimised as suits so many samples, and starts with the first run."""
        self._core = core
        self._seed = seed
        self._program = build(core, samples)
        self._folder = tempfile.TemporaryDirectory(prefix="hwexport-")
        self._work = Path(self._folder.name)
        self._process: subprocess.Popen[str] | None = None

    def _start(self, samples: int, stalls: Stalls) -> subprocess.Popen[str]:
        core = self._core
        settings = [samples, core.timeout, stalls.reset_at, stalls.reset_for]
        if core.memory:
            settings.append(SIMULATED_BASE)
        if not self._program.exists():  # other builds have pushed it out of the cache
            self._program = build(core, samples)
        try:
            return subprocess.Popen(
                [self._program, self._work, *map(str, settings)],
                cwd=core.folder,
                env=os.environ | failure_setting(core.memory),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                encoding="utf-8",
                errors="replace",
            )
        except OSError as error:
            raise ToolError(
                f"{self._program} cannot run: {error.strerror}. {INSTALL_HINT}"
            ) from None

    def _wait(self, process: subprocess.Popen[str], cycles: int) -> str:
        """The run should take about `cycles`. Gives its output, without the progress."""
        log = []
        done = 0
        label = "Running with stalls" if self._seed else "Running at full rate"
        with working(label, cycles) as advance:
            for line in process.stdout or ():
                if line == "done\n":
                    break
                if found := re.fullmatch(r"progress (\d+)\n", line):
                    reached = min(int(found[1]), cycles * 99 // 100)
                    advance(reached - done)
                    done = reached
                else:
                    log.append(line)
        return "".join(log)

    def run(self, inputs: Sequence[Array]) -> Outcome:
        core = self._core
        samples = len(inputs[0])
        cycles = samples * core.interval + core.latency
        for verdict in "cycles.txt", "fault.txt", "memory_error.txt":
            (self._work / verdict).unlink(missing_ok=True)
        if self._process is None:
            stalls = write_inputs(self._work, core, inputs, self._seed)
            # A stalled port holds up the core about half of the time, as buffers fill or drain.
            cycles = stalls.reset_at + int(cycles / (1 - stalls.pauses.any(1).mean() / 2))
            self._process = self._start(samples, stalls)
        else:
            write_streams(self._work, core.inputs, inputs, self._seed)
            with suppress(OSError):  # if it has died, the missing results say so
                print(samples, file=self._process.stdin, flush=True)
        return read_outcome(self._work, core, self._wait(self._process, cycles))

    def stop(self) -> None:
        """End the process, so that the next run starts from a reset."""
        if process := self._process:
            self._process = None
            process.kill()
            with suppress(OSError), process:  # closes the pipes, and waits
                pass

    def close(self) -> None:
        self.stop()
        self._folder.cleanup()


def simulate(core: SimulatedCore, inputs: Sequence[Array], seed: int) -> Outcome:
    with closing(Harness(core, len(inputs[0]), seed)) as harness:
        return harness.run(inputs)
