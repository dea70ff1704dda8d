"""A simulator's process that serves many runs. Both benches speak the same protocol.

A bench prints "done" once its results are written. A number on its stdin then runs so many more
samples, with no reset.
"""

import re
import subprocess
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from hwexport.errors import ToolError
from hwexport.ir.graph import Array
from hwexport.progress import working
from hwexport.sim.job import Outcome, SimulatedCore, read_outcome, write_inputs, write_streams
from hwexport.sim.stalls import Stalls
from hwexport.tools.locate import INSTALL_HINT

Launch = tuple[Sequence[str | Path], Mapping[str, str]]
"""A command and its environment."""


class BenchProcess(ABC):
    """It starts with the first `run`. Each later one finds the core as the one before left it.

    With a nonzero seed, the ports stall at random and the core is reset once in mid-run.
    """

    is_detached = False
    """Whether to keep it from the terminal's Ctrl-C, which would end it between two runs too."""

    def __init__(self, core: SimulatedCore, seed: int) -> None:
        self._core = core
        self._seed = seed
        self._folder = tempfile.TemporaryDirectory(prefix="hwexport-")
        self._work = Path(self._folder.name)
        self._process: subprocess.Popen[str] | None = None

    @abstractmethod
    def _launch(self, samples: int, stalls: Stalls) -> Launch:
        """How to start it, for a first run of so many samples."""

    def _start(self, samples: int, stalls: Stalls) -> subprocess.Popen[str]:
        command, environment = self._launch(samples, stalls)
        try:
            return subprocess.Popen(
                command,
                cwd=self._core.folder,
                env=environment,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                encoding="utf-8",
                errors="replace",
                start_new_session=self.is_detached,
            )
        except OSError as error:
            raise ToolError(f"{command[0]} cannot run: {error.strerror}. {INSTALL_HINT}") from None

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
