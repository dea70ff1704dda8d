"""The inputs and results of a simulation, which pass to and from the bench as files in a folder."""

import re
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from hwexport.errors import TargetError
from hwexport.ir.graph import Array
from hwexport.sim.loading import CoreStreams, Loads, check_load
from hwexport.sim.memory_port import ERROR_PIN, MemoryPort
from hwexport.sim.ports import StreamPort
from hwexport.sim.stalls import Stalls, paced, plan_stalls
from hwexport.sim.traffic import input_traffic, sample_marks
from hwexport.tools.locate import tail


@dataclass(frozen=True)
class SimulatedCore(CoreStreams):
    """An exported design."""

    folder: Path
    top: str
    inputs: Sequence[StreamPort]
    outputs: Sequence[StreamPort]
    interval: int
    latency: int
    layers: Mapping[str, str]
    """The ONNX node of each stage."""
    loads: Loads | None = None
    models: Mapping[str, str] = field(default_factory=dict, kw_only=True)
    """Verilog that stands in for the FPGA's own blocks and for other chips, by file name."""
    memory: MemoryPort | None = field(default=None, kw_only=True)

    @property
    def timeout(self) -> int:
        """The cycles with no beat on any port after which the design counts as deadlocked."""
        return (
            4 * (self.interval + self.latency)
            + 1000
            + (self.loads.weights.beat_bytes if self.loads else 0)
        )

    @property
    def sources(self) -> list[Path]:
        """The export's own Verilog files, without any that a user has put beside them."""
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
    flagged: dict[str, list[int]]
    """For each input that resynchronises, how many frames it flagged as short, and as long."""
    traffic: Array | None = None
    """External memory's bytes read and written up to each sample's end, as [sample, 2]."""


class MemoryFailed(TargetError):
    """The core has flagged an error response from its external memory."""


class Stuck(TargetError):
    """The design made no more progress."""

    def __init__(self, message: str, cycle: int, log: str) -> None:
        super().__init__(message)
        self.cycle = cycle
        self.log = log


def write_streams(
    work: Path, ports: Sequence[StreamPort], inputs: Sequence[Array], seed: int
) -> None:
    for port, codes in zip(ports, inputs):
        traffic = input_traffic(port, codes, seed)
        traffic.data.tofile(work / f"{port.prefix}.bin")
        traffic.marks.tofile(work / f"{port.prefix}.marks")


def write_inputs(work: Path, core: SimulatedCore, inputs: Sequence[Array], seed: int) -> Stalls:
    images = [np.frombuffer(x, np.uint8) for x in core.loads.images] if core.loads else []
    write_streams(work, core.all_inputs, [*inputs, np.array(images)], seed)
    for port in core.all_outputs:
        sample_marks(port).tofile(work / f"{port.prefix}.marks")
    if core.memory:
        shutil.copyfile(core.memory.image, work / "image.bin")
    count = len(core.all_inputs) + len(core.all_outputs)
    handshake = core.outputs[0].handshake
    # With no handshake, only the inputs can pause, and only together.
    stalls = plan_stalls(
        seed, count if handshake else 1, len(inputs[0]), core.interval, core.latency
    )
    if any(port.waking_cycles for port in core.inputs):
        stalls = paced(stalls, core.interval)
    np.broadcast_to(stalls.pauses, (len(stalls.pauses), count)).tofile(work / "stalls.bin")
    if images and stalls.reset_at:  # or the reset would nearly always come during the load
        return replace(stalls, reset_at=stalls.reset_at + len(images[0]))
    return stalls


def read_outcome(work: Path, core: SimulatedCore, log: str) -> Outcome:
    """A bench writes `cycles.txt` if all went well, and `fault.txt` if the design misbehaved."""
    if (work / "fault.txt").exists():
        message = (
            f"The Verilog in {core.folder} is faulty: {(work / 'fault.txt').read_text('utf-8')}"
        )
        stopped = re.search(r"were out \(cycle (\d+)\)\.$", message)
        raise Stuck(message, int(stopped[1]), log) if stopped else TargetError(message)
    if (work / "memory_error.txt").exists():
        raise MemoryFailed(
            f"The external memory answered the core in {core.folder} with an error, and the core "
            f"raised {ERROR_PIN}. Its results are discarded."
        )
    if not (work / "cycles.txt").exists():
        raise TargetError(f"The simulation of {core.folder} failed:\n{tail(log)}")
    if loads := core.loads:
        answers = np.fromfile(work / f"{loads.checksum.prefix}.bin", np.uint8)
        for image, answer in zip(loads.images, answers.reshape(len(loads.images), -1)):
            check_load(image, answer.tobytes())
    started, *finished = map(int, (work / "cycles.txt").read_text("utf-8").split())
    outputs = [
        port.unpack(np.fromfile(work / f"{port.prefix}.bin", np.uint8)) for port in core.outputs
    ]
    flagged = {
        port.prefix: list(map(int, (work / f"{port.prefix}.flags").read_text("utf-8").split()))
        for port in core.inputs
        if port.resync
    }
    moved = work / "traffic.txt"
    traffic = np.loadtxt(moved, np.int64, ndmin=2) if moved.exists() else None
    return Outcome(outputs, started, np.array(finished), flagged, traffic)
