"""The cocotb bench. It runs in the simulator's process, on the job folder in HWEXPORT_JOB.

`sim/bench_process.py` describes how it is given more samples.
"""

import json
import logging
import os
import random
import sys
from asyncio import CancelledError
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import cocotb
from cocotb.clock import Clock
from cocotb.triggers import RisingEdge
from cocotbext.axi import (
    AxiBus,
    AxiRam,
    AxiStreamBus,
    AxiStreamFrame,
    AxiStreamSink,
    AxiStreamSource,
)

_PERIOD = 2  # in the simulator's steps


class _Marks(NamedTuple):
    last: int
    user: int
    keep: int


class _BenchPort:
    """A source or a sink, and what the monitor has seen of its pins."""

    def __init__(
        self, kind: Any, dut: Any, work: Path, prefix: str, beats: int, beat_bytes: int
    ) -> None:
        logging.getLogger(f"cocotb.{dut._name}.{prefix}").setLevel(logging.ERROR)
        self.name = prefix
        self.carries_samples = "_axis_" in prefix  # the others load the weights, once
        self.beats = beats
        self.beat_bytes = beat_bytes
        self.read_marks(work)
        names = f"{prefix}_short", f"{prefix}_long"
        self.flags = [getattr(dut, name) for name in names if hasattr(dut, name)]
        self.bus = AxiStreamBus.from_prefix(dut, prefix, case_insensitive=False)
        self.end = kind(self.bus, dut.aclk, dut.aresetn, reset_active_level=False)
        self.handshake = hasattr(self.bus, "tready")
        self.restart()

    def read_marks(self, work: Path) -> None:
        marks = (work / f"{self.name}.marks").read_bytes()
        size = 2 + (self.beat_bytes + 7) // 8
        self.marks = [
            _Marks(marks[at], marks[at + 1], int.from_bytes(marks[at + 2 : at + size], "little"))
            for at in range(0, len(marks), size)
        ]

    def restart(self) -> None:
        self.count = 0  # of this run's beats. A result can come before its run, and an input after
        self.flagged = [0] * len(self.flags)
        self.seen_valid = False
        self.offered = ""
        self.end.clear()


def _pauses(seed: int) -> Iterator[bool]:
    noise = random.Random(seed)
    while True:
        odds = noise.choice([0, 0, 0.1, 0.5, 0.9])
        yield from (noise.random() < odds for _ in range(noise.randint(1, 64)))


def _attach_memory(dut: Any, job: dict[str, Any], image: bytes) -> None:
    """AxiRam checks the bursts. It has no latency to speak of, and no cap on its bandwidth."""
    logging.getLogger(f"cocotb.{dut._name}.m_axi").setLevel(logging.ERROR)
    bus = AxiBus.from_prefix(dut, "m_axi", case_insensitive=False)
    ram = AxiRam(bus, dut.aclk, dut.aresetn, reset_active_level=False, size=1 << 32)
    garbage = random.Random(0).randbytes(job["memory_bytes"] - len(image))
    ram.write(job["memory_base"], image + garbage)
    dut.dram_base.value = job["memory_base"]
    channels = [ram.read_if.ar_channel, ram.read_if.r_channel]
    channels += [ram.write_if.aw_channel, ram.write_if.w_channel, ram.write_if.b_channel]
    for seed, channel in enumerate(channels if job["reset_at"] else ()):
        channel.set_pause_generator(_pauses(seed))


class _Bench:
    def __init__(self, dut: Any, work: Path) -> None:
        self.dut = dut
        self.work = work
        self.job = json.loads((work / "job.json").read_text("utf-8"))
        self.pauses = (work / "stalls.bin").read_bytes()
        self.samples = self.job["samples"]
        self.cycle = self.time = self.started = self.quiet = self.first_turn = 0
        self.finished = [0] * self.samples
        self.inputs: list[_BenchPort] = []
        self.outputs: list[_BenchPort] = []

    def fault(self, what: str) -> NoReturn:
        (self.work / "fault.txt").write_text(f"{what} (cycle {self.cycle}).", "utf-8")
        raise AssertionError(what)

    def read(self, port: _BenchPort, pin: str) -> str:
        if set(bits := str(getattr(port.bus, pin).value)) - {"0", "1"}:
            self.fault(f"{port.name}_{pin} is unknown: {bits}")
        return bits

    async def idle(self, cycles: int, reset: bool = False) -> None:
        self.dut.aresetn.value = int(not reset)
        for _ in range(cycles):
            await RisingEdge(self.dut.aclk)
            self.cycle += 1
            for port in self.outputs if reset else ():
                if self.read(port, "tvalid") == "1":
                    self.fault(f"{port.name} is valid during a reset")
        self.dut.aresetn.value = 1

    def send(self, last_first: bool) -> None:
        for port in (*self.inputs, *self.outputs):
            port.restart()
        self.queue(self.inputs, last_first)

    def send_more(self, samples: int) -> None:
        inputs = [port for port in self.inputs if port.carries_samples]
        for port in inputs:
            port.count -= len(port.marks)
            port.read_marks(self.work)
        for port in (port for port in self.outputs if port.carries_samples):
            port.count -= self.samples * port.beats
        self.samples = samples
        self.finished = [self.cycle] * samples
        self.queue(inputs, last_first=False)

    def queue(self, ports: list[_BenchPort], last_first: bool) -> None:
        """Queue all samples. A packet ends wherever the marks have `tlast`."""
        for port in ports:
            data = (self.work / f"{port.name}.bin").read_bytes()
            size = port.beat_bytes
            total = len(port.marks)
            frame = AxiStreamFrame(b"", tkeep=[], tuser=[])
            for count in range(total):
                beat = (count - last_first * port.beats) % total
                marks = port.marks[beat]
                frame.tdata += data[beat * size : (beat + 1) * size]
                frame.tkeep += [marks.keep >> lane & 1 for lane in range(size)]
                frame.tuser += [marks.user] * size
                if marks.last or count == total - 1:
                    port.end.send_nowait(frame)
                    frame = AxiStreamFrame(b"", tkeep=[], tuser=[])

    def watch_input(self, port: _BenchPort) -> tuple[bool, bool]:
        """Whether a beat was transferred, and whether the bench stalled the port."""
        valid = port.bus.tvalid.value == 1
        moved = (not port.handshake or self.read(port, "tready") == "1") and valid
        port.count += moved
        if moved and port.carries_samples and not self.started:
            self.started = self.cycle
        port.flagged = [n + (flag.value != 0) for n, flag in zip(port.flagged, port.flags)]
        return moved, not valid and port.count < len(port.marks)

    def watch_output(self, port: _BenchPort) -> tuple[bool, bool]:
        beat = ""
        last = "1"
        if self.read(port, "tvalid") == "1":
            last = self.read(port, "tlast") if port.handshake else last
            beat = self.read(port, "tdata") + last
            port.seen_valid = True
        if port.offered and beat != port.offered:
            self.fault(f"{port.name} changed a beat before it was taken")
        port.offered = beat if port.handshake and port.bus.tready.value != 1 else ""
        is_due = self.is_due(port)
        if not beat or port.offered:
            return False, is_due and bool(port.offered)
        marks = port.marks[port.count % port.beats]
        port.count += 1
        if not is_due:
            return False, False
        if int(last) != marks.last:
            self.fault(f"{port.name} has tlast wrong")
        if hasattr(port.bus, "tkeep") and int(self.read(port, "tkeep"), 2) != marks.keep:
            self.fault(f"{port.name} has tkeep wrong")
        if port.carries_samples:
            self.finished[(port.count - 1) // port.beats] = self.cycle
        return True, False

    async def step(self) -> None:
        ports = [*self.inputs, *self.outputs]
        row = self.time * len(ports) % len(self.pauses)
        for port, pause in zip(ports, self.pauses[row : row + len(ports)]):
            port.end.pause = bool(pause)
        for port in self.outputs:  # a sink may wait for valid, so valid must not wait for ready
            port.end.pause |= bool(self.job["reset_at"]) and not port.seen_valid
            port.end.pause |= not self.is_due(port)
        if not self.job["reset_at"] and any(not x.carries_samples for x in self.unfinished()):
            self.first_turn = self.cycle + 8  # cycles are counted in a core that is loaded and idle
        for port in self.inputs:
            port.end.pause |= port.carries_samples and self.cycle < self.first_turn
        await RisingEdge(self.dut.aclk)
        self.cycle += 1
        self.time += 1
        moved, held = zip(
            *map(self.watch_input, self.inputs), *map(self.watch_output, self.outputs)
        )
        self.quiet = 0 if any(moved) else self.quiet + (not any(held))
        if "memory_base" in self.job and self.dut.dram_error.value != 0:
            self.fault("dram_error is high with no error response")
        if self.quiet > self.job["timeout"] and self.unfinished():
            self.fault(f"it stopped before all results of {self.unfinished()[0].name} were out")

    def is_due(self, port: _BenchPort) -> bool:
        return port.count < self.frames(port) * port.beats

    def unfinished(self) -> list[_BenchPort]:
        return list(filter(self.is_due, self.outputs))

    def frames(self, port: _BenchPort) -> int:
        return int(self.samples) if port.carries_samples else 1


@cocotb.test()
async def stream_samples(dut: Any) -> None:
    bench = _Bench(dut, Path(os.environ["HWEXPORT_JOB"]))
    try:
        await _stream(dut, bench)
    except CancelledError:  # a source or sink may fail on an X before the monitor does
        for port in bench.inputs:
            bench.watch_input(port)
        for port in bench.outputs:
            bench.watch_output(port)
        raise


async def _stream(dut: Any, bench: _Bench) -> None:
    Clock(dut.aclk, _PERIOD, "step").start(start_high=False)
    await bench.idle(2, reset=True)
    bench.inputs = [
        _BenchPort(AxiStreamSource, dut, bench.work, *port) for port in bench.job["inputs"]
    ]
    bench.outputs = [
        _BenchPort(AxiStreamSink, dut, bench.work, *port) for port in bench.job["outputs"]
    ]
    if "memory_base" in bench.job:
        _attach_memory(dut, bench.job, (bench.work / "image.bin").read_bytes())
    for port in bench.outputs:  # a constant, or a loop's first state, is offered with no input
        port.end.pause = True
    await bench.idle(2, reset=True)
    # Cycles are counted in a core that is up and idle. A source takes one more cycle to start.
    await bench.idle(7)
    if bench.job["reset_at"]:
        bench.send(last_first=True)  # another order exposes data that survives the reset
        for _ in range(bench.job["reset_at"]):
            await bench.step()
        await bench.idle(bench.job["reset_for"], reset=True)
    bench.send(last_first=False)
    await _finish(bench, bench.outputs)
    while line := sys.stdin.readline():  # simulated time stands still meanwhile
        bench.send_more(int(line))
        await _finish(bench, [port for port in bench.outputs if port.carries_samples])


async def _finish(bench: _Bench, outputs: list[_BenchPort]) -> None:
    while bench.unfinished():
        await bench.step()
    for port in outputs:
        frames = [await port.end.recv(compact=False) for _ in range(bench.frames(port))]
        (bench.work / f"{port.name}.bin").write_bytes(b"".join(frame.tdata for frame in frames))
    for port in bench.inputs:
        (bench.work / f"{port.name}.flags").write_text(" ".join(map(str, port.flagged)), "utf-8")
    (bench.work / "cycles.txt").write_text(
        " ".join(map(str, [bench.started, *bench.finished])), "utf-8"
    )
    print("\ndone", flush=True)
