"""Predicts a program's cycles, by following its commands through their queues."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from hwexport.sim.memory_port import READ_LATENCY, REFRESH_CYCLES, REFRESH_PERIOD, WRITE_LATENCY
from hwexport.targets.hdl.dram.gateware.pipeline import EnginePipeline
from hwexport.targets.hdl.dram.gateware.scratchpad import READ_CYCLES
from hwexport.targets.hdl.dram.gateware.sequencer import GAP_CYCLES, WAIT_CYCLES
from hwexport.targets.hdl.dram.layers import Layer
from hwexport.targets.hdl.dram.program import Command, CommandList, Move, Queue
from hwexport.targets.hdl.dram.tasks import Task
from hwexport.targets.hdl.dram.units import Unit

_REWIND_CYCLES = 7
_BURST_CYCLES = 3
"""From a command's start to its first address, and from its last beat to its end."""


def word_cycles(word_bits: int, data_bits: int, bytes_per_cycle: float) -> float:
    """The time that external memory takes for a word of the scratchpad."""
    sustained = min(bytes_per_cycle, data_bits / 8) * (1 - REFRESH_CYCLES / REFRESH_PERIOD)
    return word_bits / 8 / sustained


@dataclass(frozen=True)
class Timing:
    cycles: int
    sent: int
    """When the last output has left."""
    busy: Mapping[Queue, float]
    """The cycles for which each queue works."""
    tasks: Mapping[Task, int]
    """The cycles of each task, with those for which it waits for memory."""


def _duration(
    command: Command, pipeline: EnginePipeline, units: Mapping[Task, Unit], word: float
) -> float:
    fields = command.fields
    if command.queue == Queue.DMA:
        stores = fields["move"] == Move.STORE
        latency = READ_CYCLES + WRITE_LATENCY if stores else READ_LATENCY + _BURST_CYCLES
        return latency + fields["count0"] * word
    if not isinstance(command.task, Layer):
        return units[command.task].cycles(command.steps)
    engine = pipeline.tile.engine
    steps = command.steps * engine.mappings[command.task].step_cycles
    group = engine.constant_rows + max(steps, pipeline.group_cycles - 1)
    return fields["count1"] * group + engine.constant_rows + steps + pipeline.drain_cycles


def predict(
    program: CommandList,
    pipeline: EnginePipeline,
    units: Mapping[Task, Unit],
    word: float,
    is_first: bool = False,
) -> Timing:
    """`word` is the time of a word of external memory. The first pass has no sample behind."""
    ends: dict[Queue, list[float]] = {queue: [-GAP_CYCLES] for queue in Queue}
    busy = dict.fromkeys(Queue, 0.0)
    tasks = Counter[Task]()
    sent = 0.0
    reading: list[tuple[float, float, int]] = []
    """When other queues read the scratchpad, and how many words. Each pauses the engine."""
    for command in program.commands:
        own = ends[command.queue]
        waits = (ends[queue][count] for queue, count in zip(Queue, command.waits))
        start = max(own[-1] + GAP_CYCLES, max(waits) + WAIT_CYCLES)
        if is_first and command.fields.get("behind"):
            own.append(start)
            continue
        end = start + _duration(command, pipeline, units, word)
        if command.queue != Queue.COMPUTE and command.reads:
            reading.append((start, end, command.fields["count0"]))
        elif command.queue == Queue.COMPUTE and isinstance(command.task, Layer):
            reading = [x for x in reading if x[1] > start]
            for first, last, words in sorted(reading):
                density = min(words / (last - first), 0.99)
                begins = max(first, start)
                end += density * max(min(last - begins, (end - begins) / (1 - density)), 0)
        busy[command.queue] += end - start
        if command.queue != Queue.DMA:
            tasks[command.task] += round(
                end - (own[-1] if command.queue == Queue.COMPUTE else start)
            )
        if command.queue == Queue.PORTS and command.reads:
            sent = end
        own.append(end)
    cycles = round(max(own[-1] for own in ends.values())) + GAP_CYCLES + _REWIND_CYCLES
    return Timing(cycles, round(sent) + GAP_CYCLES + _REWIND_CYCLES, busy, tasks)
