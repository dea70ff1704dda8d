"""The cocotb bench. It runs in the simulator's process, on the job folder in HWEXPORT_JOB."""

import json
import logging
import os
import random
from asyncio import CancelledError
from pathlib import Path
from typing import Any, NoReturn

import cocotb
from cocotb.clock import Clock
from cocotb.triggers import RisingEdge
from cocotbext.axi import AxiStreamBus, AxiStreamSink, AxiStreamSource

_PERIOD = 2  # in the simulator's steps


class _BenchPort:
    """A source or a sink, and what the monitor has seen of its pins."""

    def __init__(self, kind: Any, dut: Any, prefix: str, beats: int, beat_bytes: int) -> None:
        logging.getLogger(f"cocotb.{dut._name}.{prefix}").setLevel(logging.ERROR)
        self.name = prefix
        self.beats = beats
        self.beat_bytes = beat_bytes
        self.bus = AxiStreamBus.from_prefix(dut, prefix, case_insensitive=False)
        self.end = kind(self.bus, dut.aclk, dut.aresetn, reset_active_level=False)
        self.handshake = hasattr(self.bus, "tready")
        self.restart()

    def restart(self) -> None:
        self.count = 0
        self.seen_valid = False
        self.offered = ""
        self.end.clear()


class _Bench:
    def __init__(self, dut: Any, work: Path) -> None:
        self.dut = dut
        self.work = work
        self.job = json.loads((work / "job.json").read_text("utf-8"))
        self.pauses = (work / "stalls.bin").read_bytes()
        self.samples = self.job["samples"]
        self.cycle = self.time = self.started = self.quiet = 0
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

    def send(self, first: int) -> None:
        """Queue all samples, starting with number `first`.

        Under stalls, frames end at random beats, since a core must ignore `tlast`.
        """
        for port in (*self.inputs, *self.outputs):
            port.restart()
        for port in self.inputs:
            data = (self.work / f"{port.name}.bin").read_bytes()
            size = port.beats * port.beat_bytes
            data = data[first * size :] + data[: first * size]
            generator = random.Random(port.name)
            start = 0
            while start < len(data):
                beats = generator.randint(1, 2 * port.beats) if self.job["reset_at"] else port.beats
                end = start + beats * port.beat_bytes
                port.end.send_nowait(data[start:end])
                start = end

    def watch_input(self, port: _BenchPort) -> tuple[bool, bool]:
        """Whether a beat was transferred, and whether the bench stalled the port."""
        valid = port.bus.tvalid.value == 1
        moved = (not port.handshake or self.read(port, "tready") == "1") and valid
        port.count += moved
        if moved and not self.started:
            self.started = self.cycle
        return moved, not valid and port.count < self.samples * port.beats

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
        if not beat or port.offered or port.count == self.samples * port.beats:
            return False, bool(port.offered)
        port.count += 1
        if int(last) != (port.count % port.beats == 0):
            self.fault(f"{port.name} has tlast wrong")
        self.finished[(port.count - 1) // port.beats] = self.cycle
        return True, False

    async def step(self) -> None:
        ports = [*self.inputs, *self.outputs]
        row = self.time * len(ports) % len(self.pauses)
        for port, pause in zip(ports, self.pauses[row : row + len(ports)]):
            port.end.pause = bool(pause)
        for port in self.outputs:  # a sink may wait for valid, so valid must not wait for ready
            port.end.pause |= bool(self.job["reset_at"]) and not port.seen_valid
        await RisingEdge(self.dut.aclk)
        self.cycle += 1
        self.time += 1
        moved, held = zip(
            *map(self.watch_input, self.inputs), *map(self.watch_output, self.outputs)
        )
        self.quiet = 0 if any(moved) else self.quiet + (not any(held))
        if self.quiet > self.job["timeout"]:
            self.fault(f"it stopped before all results of {self.unfinished()[0].name} were out")

    def unfinished(self) -> list[_BenchPort]:
        return [port for port in self.outputs if port.count < self.samples * port.beats]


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
    bench.inputs = [_BenchPort(AxiStreamSource, dut, *port) for port in bench.job["inputs"]]
    bench.outputs = [_BenchPort(AxiStreamSink, dut, *port) for port in bench.job["outputs"]]
    for port in bench.outputs:  # a constant, or a loop's first state, is offered with no input
        port.end.pause = True
    await bench.idle(2, reset=True)
    # Cycles are counted in a core that is up and idle. A source takes one more cycle to start.
    await bench.idle(7)
    if bench.job["reset_at"]:
        bench.send(first=bench.samples - 1)  # another order exposes data that survives the reset
        for _ in range(bench.job["reset_at"]):
            await bench.step()
        await bench.idle(bench.job["reset_for"], reset=True)
    bench.send(first=0)
    while bench.unfinished():
        await bench.step()
    for port in bench.outputs:
        frames = [await port.end.recv() for _ in range(bench.samples)]
        (bench.work / f"{port.name}.bin").write_bytes(b"".join(frame.tdata for frame in frames))
    (bench.work / "cycles.txt").write_text(
        " ".join(map(str, [bench.started, *bench.finished])), "utf-8"
    )
