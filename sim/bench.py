"""The cocotb bench. It runs inside the simulator, on the job that HWEXPORT_JOB names."""

import json
import logging
import os
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cocotb
from cocotb.clock import Clock
from cocotb.simtime import get_sim_time
from cocotb.triggers import ClockCycles, RisingEdge, SimTimeoutError, with_timeout
from cocotbext.axi import AxiStreamBus, AxiStreamSink, AxiStreamSource

_PERIOD = 2  # in the simulator's steps


def _pauses(seed: str) -> Iterator[bool]:
    generator = random.Random(seed)
    while True:
        odds = generator.choice((0, 0.1, 0.5, 0.9))
        yield from (generator.random() < odds for _ in range(generator.randint(1, 64)))


def _attach(kind: Any, dut: Any, port: dict[str, Any], seed: int) -> Any:
    logging.getLogger(f"cocotb.{dut._name}.{port['prefix']}").setLevel(logging.WARNING)
    bus = AxiStreamBus.from_prefix(dut, port["prefix"], case_insensitive=False)
    end = kind(bus, dut.aclk, dut.aresetn, reset_active_level=False)
    if seed:  # with no handshake, the inputs keep in step
        end.set_pause_generator(
            _pauses(f"{seed} {port['prefix'] if hasattr(bus, 'tready') else ''}")
        )
    return end


async def _first_beat(dut: Any, sources: list[Any]) -> int:
    while True:
        await RisingEdge(dut.aclk)
        flags = ((s.bus.tvalid, getattr(s.bus, "tready", s.bus.tvalid)) for s in sources)
        if any(valid.value == 1 and ready.value == 1 for valid, ready in flags):
            return int(get_sim_time("step")) // _PERIOD


@cocotb.test()
async def stream_samples(dut: Any) -> None:
    work = Path(os.environ["HWEXPORT_JOB"])
    job = json.loads((work / "job.json").read_text())
    dut.aresetn.value = 0
    Clock(dut.aclk, _PERIOD, "step").start(start_high=False)
    await ClockCycles(dut.aclk, 2)
    sources = [_attach(AxiStreamSource, dut, port, job["seed"]) for port in job["inputs"]]
    sinks = [_attach(AxiStreamSink, dut, port, job["seed"]) for port in job["outputs"]]
    await ClockCycles(dut.aclk, 2)
    dut.aresetn.value = 1
    await ClockCycles(dut.aclk, 8)

    for source, port in zip(sources, job["inputs"]):
        data = (work / f"{port['prefix']}.bin").read_bytes()
        for start in range(0, len(data), port["bytes"]):
            source.send_nowait(data[start : start + port["bytes"]])
    started = cocotb.start_soon(_first_beat(dut, sources))
    finished = [0] * job["samples"]
    for sink, port in zip(sinks, job["outputs"]):
        received = bytearray()
        for sample in range(job["samples"]):
            try:
                frame = await with_timeout(sink.recv(), 8 * _PERIOD * job["patience"], "step")
            except SimTimeoutError:
                (work / "fault.txt").write_text("it stopped before all results were out.")
                raise
            if len(frame.tdata) != port["bytes"]:
                (work / "fault.txt").write_text(f"{port['prefix']} has tlast wrong.")
                raise AssertionError("a frame has the wrong length")
            received += frame.tdata
            finished[sample] = max(finished[sample], int(frame.sim_time_end) // _PERIOD)
        (work / f"{port['prefix']}.bin").write_bytes(received)
    first = started.result() if started.done() else 0
    (work / "cycles.txt").write_text(" ".join(map(str, [first, *finished])))
