"""Runs a Verilated design beside the host's driver, which advances it with requests on a pipe."""

import struct
import subprocess
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from importlib import resources
from pathlib import Path

from hwexport.errors import TargetError
from hwexport.sim.builds import verilate
from hwexport.sim.job import SimulatedCore
from hwexport.sim.memory_port import failure_setting
from hwexport.tools.locate import environment, tail

_OPTIONS = "--prefix", "Vcore", "--x-initial", "unique"
_REPLY = struct.Struct("=3Q")
_LIKELY_SAMPLES = 8


class LiveSimulation:
    """Simulated time passes only during a request. `sim/pipes.h` is the other end."""

    def __init__(self, design: SimulatedCore, harness: str, generated: Mapping[str, str]) -> None:
        """`generated` has further headers and Verilog files, by name."""

        def sources(work: Path) -> list[Path]:
            for name in harness, "pipes.h", "axi_memory.h":
                (work / name).write_bytes((resources.files(__package__) / name).read_bytes())
            for name, text in generated.items():
                (work / name).write_text(text, "utf-8")
            return [work / name for name in (*generated, harness) if not name.endswith(".h")]

        self._folder = design.folder
        self.cycle = 0
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (`close` closes it)
        self._process = subprocess.Popen(
            [verilate(design, _LIKELY_SAMPLES, _OPTIONS, sources)],
            cwd=design.folder,
            env=environment() | failure_setting(design.memory),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            start_new_session=True,  # Ctrl-C between two requests must not end it
        )

    def ask(self, numbers: tuple[int, ...], data: bytes) -> tuple[int, bytes]:
        """Returns the reply's status and its bytes."""
        requests = self._process.stdin
        replies = self._process.stdout
        assert requests and replies
        try:
            requests.write(struct.pack(f"={len(numbers) + 1}Q", *numbers, len(data)) + data)
            requests.flush()
            self.cycle, status, size = _REPLY.unpack(replies.read(_REPLY.size))
        except (OSError, struct.error):
            self._process.wait()
            self._log.seek(0)
            said = tail(self._log.read().decode(errors="replace"))
            message = f"The simulation of {self._folder} ended too early.\n{said}"
            raise TargetError(message.strip()) from None
        return status, replies.read(size)

    def close(self) -> None:
        self._process.kill()
        with suppress(OSError), self._log, self._process:  # closes the pipes, and waits
            pass
