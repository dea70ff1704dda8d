"""What a simulator is asked to do, and what it answers. Both go through files in one folder."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from hwexport.errors import TargetError
from hwexport.ir.graph import Array
from hwexport.targets.hdl.ports import StreamPort


@dataclass(frozen=True)
class Core:
    """An exported design."""

    folder: Path
    top: str
    inputs: Sequence[StreamPort]
    outputs: Sequence[StreamPort]
    patience: int
    """The cycles without a beat on any port after which it counts as stuck."""

    @property
    def sources(self) -> list[Path]:
        """The export's own files. A user's may lie beside them."""
        paths = (self.folder.resolve() / f"{self.top}{suffix}.v" for suffix in ("", "_memories"))
        return [path for path in paths if path.exists()]


@dataclass(frozen=True)
class Outcome:
    outputs: list[Array]
    """Codes as [sample, element]."""
    started: int
    """The cycle of the first input beat."""
    finished: Array
    """For each sample, the cycle of its last output beat."""


def write_inputs(work: Path, core: Core, inputs: Sequence[Array]) -> None:
    for port, codes in zip(core.inputs, inputs):
        port.pack(codes).tofile(work / f"{port.prefix}.bin")


def read_outcome(work: Path, core: Core, log: str) -> Outcome:
    """A bench writes `cycles.txt` if all went well, and `fault.txt` if the design misbehaved."""
    if (work / "fault.txt").exists():
        raise TargetError(
            f"The Verilog in {core.folder} is faulty: {(work / 'fault.txt').read_text()}"
        )
    if not (work / "cycles.txt").exists():
        raise TargetError(f"The simulation of {core.folder} failed:\n{tail(log)}")
    started, *finished = map(int, (work / "cycles.txt").read_text().split())
    outputs = [
        port.unpack(np.fromfile(work / f"{port.prefix}.bin", np.uint8)) for port in core.outputs
    ]
    return Outcome(outputs, started, np.array(finished))


def tail(log: str) -> str:
    return "\n".join(log.strip().splitlines()[-15:])
