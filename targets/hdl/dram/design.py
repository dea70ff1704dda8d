"""A planned design with external memory: its engine, its program, its memories and their cost."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from hwexport.targets.hdl.dataflow.stage import StreamType
from hwexport.targets.hdl.dataflow.top import last_words
from hwexport.targets.hdl.devices.cost import Cost, Memory, base_prices
from hwexport.targets.hdl.devices.families import Fabric
from hwexport.targets.hdl.devices.layouts import MemoryLayout, lay_out, may_use_blocks
from hwexport.targets.hdl.dram.engine import SharedEngine
from hwexport.targets.hdl.dram.gateware.pipeline import EnginePipeline
from hwexport.targets.hdl.dram.gateware.sequencer import FieldTable
from hwexport.targets.hdl.dram.program import CommandList, Queue
from hwexport.targets.hdl.dram.tasks import Task, Transfer
from hwexport.targets.hdl.dram.timing import Timing, predict, word_cycles
from hwexport.targets.hdl.dram.units import Unit


def weight_buffer(engine: SharedEngine, rows: int) -> Memory:
    return Memory("weights", rows, engine.word_bits, writable=True, copies=engine.columns)


def scratchpad(engine: SharedEngine, words: int) -> Memory:
    bits = engine.columns * engine.bits
    return Memory("scratchpad", words, bits, writable=True, copies=engine.slices)


@dataclass(frozen=True, eq=False)
class SharedDesign:
    pipeline: EnginePipeline
    program: CommandList
    units: Mapping[Task, Unit]
    data_bits: int
    bytes_per_cycle: float

    @property
    def engine(self) -> SharedEngine:
        return self.program.engine

    @property
    def fabric(self) -> Fabric:
        return self.pipeline.tile.fabric

    @property
    def description(self) -> str:
        engine = self.engine
        return f"{engine.columns} outputs by {engine.lanes} inputs of {engine.bits} bits"

    @property
    def scratchpad_words(self) -> int:
        return max(self.program.layout.words, 2)

    def _ports(self, receives: bool) -> list[Unit]:
        own = (x for x in self.units if isinstance(x, Transfer) and bool(x.outputs) == receives)
        return [self.units[x] for x in sorted(own, key=lambda x: x.port)]

    @property
    def inputs(self) -> list[StreamType]:
        return [unit.networks[0].inputs[0] for unit in self._ports(receives=True)]

    @property
    def outputs(self) -> list[StreamType]:
        return [unit.networks[-1].outputs[0] for unit in self._ports(receives=False)]

    def name_of(self, task: Task) -> str:
        """An identifier that no other task has."""
        if isinstance(task, Transfer):
            return f"{task.label}{task.port}"
        kind = "function" if task in self.units else "layer"
        return f"{kind}{self.program.units[task]}_{last_words(task.label)}"

    @cached_property
    def tables(self) -> dict[Queue, FieldTable]:
        def row(fields: dict[str, int], waits: list[int], own: Queue) -> dict[str, int]:
            return fields | {f"after_{x.name.lower()}": waits[x] for x in Queue if x != own}

        return {
            queue: FieldTable(
                f"{queue.name.lower()}_program",
                [row(x.fields, x.waits, queue) for x in self.program.queue(queue)],
            )
            for queue in Queue
        }

    @cached_property
    def layer_table(self) -> FieldTable:
        return FieldTable("layers", self.program.layer_table())

    @cached_property
    def memories(self) -> list[Memory]:
        tables = (x.memory for x in (*self.tables.values(), self.layer_table))
        return [
            weight_buffer(self.engine, self.program.weight_rows),
            scratchpad(self.engine, self.scratchpad_words),
            *(memory for memory in tables if memory.width),
        ]

    @cached_property
    def layouts(self) -> dict[str, MemoryLayout]:
        family = self.fabric.family

        def cheapest(memory: Memory) -> MemoryLayout:
            places = [True] if memory.writable else [False, may_use_blocks(memory, family)]
            layouts = (lay_out(memory, self.fabric, block) for block in places)
            return min(layouts, key=lambda x: x.cost.price(base_prices(family)))

        return {memory.role: cheapest(memory) for memory in self.memories}

    @cached_property
    def shared_cost(self) -> Cost:
        """Everything but the functions and the ports."""
        scale = 1 if self.fabric.family.lut_inputs == 6 else 1.6
        word = self.engine.word_bits
        fields = sum(memory.width for memory in self.memories if not memory.writable)
        control = Cost(400 * scale + word, 300 + fields + 4 * word)
        if self.program.layout.spilled:
            control += Cost((200 + 1.5 * word) * scale, 130)
        return sum((x.cost for x in self.layouts.values()), self.pipeline.cost + control)

    @cached_property
    def cost(self) -> Cost:
        return sum((unit.cost for unit in self.units.values()), self.shared_cost)

    def _predicted(self, is_first: bool) -> Timing:
        word = word_cycles(self.engine.word_bits, self.data_bits, self.bytes_per_cycle)
        return predict(self.program, self.pipeline, self.units, word, is_first)

    @cached_property
    def timing(self) -> Timing:
        return self._predicted(is_first=False)

    @property
    def overlaps(self) -> bool:
        return self.program.layout.overlap is not None

    @property
    def latency(self) -> int:
        """Of the first of a run of samples."""
        return self.timing.sent + (self._predicted(is_first=True).cycles if self.overlaps else 0)

    @property
    def interval(self) -> int:
        return self.timing.cycles

    @property
    def size_bytes(self) -> int:
        """The external memory that the weights and the spilled tensors take."""
        return self.program.memory_words * self.engine.word_bits // 8

    def image(self) -> bytes:
        return b"".join(mapping.image() for mapping in self.engine.mappings.values())
