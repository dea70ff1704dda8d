"""Finds the best design with an engine of a given size: its DSPs, its memories and its program."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

from hwexport.ir.graph import Graph
from hwexport.targets.hdl.devices.cost import Cost, Memory
from hwexport.targets.hdl.devices.layouts import lay_out
from hwexport.targets.hdl.dram.bands import Segmenter
from hwexport.targets.hdl.dram.design import SharedDesign, scratchpad, weight_buffer
from hwexport.targets.hdl.dram.engine import SharedEngine
from hwexport.targets.hdl.dram.gateware.multipliers import ColumnTile
from hwexport.targets.hdl.dram.gateware.pipeline import EnginePipeline
from hwexport.targets.hdl.dram.gateware.results import ResultLane
from hwexport.targets.hdl.dram.layers import Layer
from hwexport.targets.hdl.dram.overlap import LEAST_GAIN, overlapped_layouts
from hwexport.targets.hdl.dram.partition import lane_bits, partition
from hwexport.targets.hdl.dram.placement import Placer
from hwexport.targets.hdl.dram.program import CommandList
from hwexport.targets.hdl.dram.tasks import Task, Transfer
from hwexport.targets.hdl.dram.timing import word_cycles
from hwexport.targets.hdl.dram.units import Unit, UnitPlanner
from hwexport.targets.hdl.explore.budget import Budget
from hwexport.targets.hdl.explore.obstacles import RESOURCE_NAMES, quoted
from hwexport.targets.hdl.request import Request

_MAX_WEIGHT_ROWS = 1 << 13
"""The weight buffer is deeper only if one group needs it."""
_DEFAULT_BLOCKS = 280
"""With no part, a design keeps to so many block RAMs if it can."""
_WEIGHTS_SHARE = 0.4
_SIZES = [(lanes, lanes // n) for lanes in (4, 8, 16, 32, 64) for n in (2, 1)]
_RETRIES = 3


class Shortage(Exception):
    """An engine does not fit. The message says what runs out."""


def data_bits(request: Request, engine: SharedEngine, bytes_per_cycle: float) -> int:
    """The narrowest port that carries the bandwidth, but no wider than a word."""
    wanted = next(n for n in (16 << n for n in range(7)) if n >= 8 * bytes_per_cycle)
    return request.dram_bits or min(wanted, engine.word_bits)


class Sizer:
    def __init__(self, graph: Graph, request: Request) -> None:
        self.request = request
        self.budget = Budget(request.fabric.family, request.part)
        bits = lane_bits(graph)
        tasks = partition(graph, bits)
        self.layers = [task for task in tasks if isinstance(task, Layer)]
        self._segmenter = Segmenter(tasks)
        self._units = UnitPlanner(graph, tasks, request)
        self._bits = bits
        self._designs: dict[tuple[SharedEngine, float], SharedDesign | Shortage] = {}

    @cached_property
    def engines(self) -> list[SharedEngine]:
        """The smallest first."""
        pairable = Counter[int]()
        for layer in (x for x in self.layers if x.step_lines > 1):
            pairable[layer.sweep.geometry.x.kernel] += layer.outputs[0].pixels
        widths = [0, *(kernel for kernel, _ in pairable.most_common(1))]
        engines = (
            SharedEngine(lanes, columns, self._bits, self.layers, width)
            for lanes, columns in _SIZES
            for width in widths
            if 2 * width <= columns
        )
        return [x for x in engines if x.word_bits >= (self.request.dram_bits or 0)]

    def design(self, engine: SharedEngine, bytes_per_cycle: float) -> SharedDesign | Shortage:
        key = engine, bytes_per_cycle
        if key not in self._designs:
            try:
                self._designs[key] = self._design(engine, bytes_per_cycle)
            except Shortage as shortage:
                self._designs[key] = shortage
        return self._designs[key]

    def _check(self, cost: Cost, units: Mapping[Task, Unit]) -> None:
        used = self.budget.used(cost)
        if short := self.budget.exceeded(cost):
            needs = (
                f"{getattr(used, key):,.0f} {RESOURCE_NAMES[key]}, and may use "
                f"{getattr(self.budget.limits, key):,.0f}"
                for key in short
            )
            amounts = {task: getattr(unit.cost, short[0]) for task, unit in units.items()}
            most = sorted(amounts, key=amounts.__getitem__, reverse=True)[:3]
            users = ", ".join(f"{quoted(x.label)} {amounts[x]:,.0f}" for x in most if amounts[x])
            beside = f". Beside the engine, most go to {users}" if users else ""
            raise Shortage(f"it needs {'; '.join(needs)}{beside}")

    def _pipeline(self, engine: SharedEngine, dsps: float) -> EnginePipeline:
        """The rescales get their DSPs first, and the array's other multipliers are in LUTs."""
        fabric = self.request.fabric
        lane = ResultLane(engine, fabric, dsp=True)
        if lane.cost.dsp * engine.columns > dsps:
            lane = replace(lane, dsp=False)
        tile = ColumnTile(engine, fabric, engine.lanes)
        spare = max(dsps - lane.cost.dsp * engine.columns, 0)
        if tile.cost.dsp * tile.count > spare:
            tile = replace(tile, in_dsps=int(spare / tile.count / tile.cost.dsp * engine.lanes))
        return EnginePipeline(tile, lane)

    def _blocks(self, memory: Memory) -> float:
        return lay_out(memory, self.request.fabric, block=True).cost.bram

    def _weight_rows(self, engine: SharedEngine, blocks: float) -> list[int]:
        """A deep buffer prefetches more, and a shallow one leaves more for the scratchpad."""
        mappings = engine.mappings.values()
        least = 1 << (max(x.group_rows for x in mappings) - 1).bit_length()
        useful = min(sum(x.groups * x.group_rows for x in mappings), _MAX_WEIGHT_ROWS)
        depths = [max(least, 2)]
        while depths[-1] < useful:
            depths.append(2 * depths[-1])
        sizes = {self._blocks(weight_buffer(engine, rows)): rows for rows in depths}
        fitting = [rows for size, rows in sizes.items() if size <= _WEIGHTS_SHARE * blocks]
        return fitting[-2:] or [min(sizes.values())]

    def _words(self, engine: SharedEngine, blocks: float) -> int:
        """The deepest scratchpad that so many block RAMs hold."""
        family = self.request.fabric.family
        step = family.blocks[0][0]
        words = int(blocks * family.block_kbit * 1024 / engine.word_bits) // step * step
        while words > 0 and self._blocks(scratchpad(engine, words)) > blocks:
            words -= step
        return words

    def _within(
        self, pipeline: EnginePipeline, units: Mapping[Task, Unit], rate: float, blocks: float
    ) -> Iterator[SharedDesign]:
        """Designs whose scratchpad and weight buffer take at most so many block RAMs."""
        engine = pipeline.tile.engine
        bits = data_bits(self.request, engine, rate)
        word = word_cycles(engine.word_bits, bits, rate)
        ports: dict[Task, float] = {
            x: unit.cycles(x.steps) for x, unit in units.items() if isinstance(x, Transfer)
        }
        for rows in self._weight_rows(engine, blocks):
            words = self._words(engine, blocks - self._blocks(weight_buffer(engine, rows)))
            placer = Placer(self._segmenter, engine, rows, word, ports)
            layouts = list(placer.layouts(words))
            # A serial link sets the rate itself, and then only the latency counts.
            if layouts and self.request.latency is None and not self.request.baud:
                layouts += overlapped_layouts(placer, words)
            for layout in layouts:
                yield SharedDesign(pipeline, CommandList(placer, layout), units, bits, rate)

    def _rank(self, design: SharedDesign) -> tuple[int, float]:
        """Samples overlap only where that is needed, or clearly faster."""
        if design.interval <= (self.request.interval or 0):
            return int(design.overlaps), design.interval
        return 2, design.interval * (1 + LEAST_GAIN * design.overlaps)

    def _design(self, engine: SharedEngine, rate: float) -> SharedDesign:
        self._check(self._pipeline(engine, self.budget.limits.dsp).cost, {})  # a quick test
        *faster, slowest = self._units.paces(engine)
        for pace in faster:
            with suppress(Shortage):
                return self._with_units(engine, self._units.units(engine, pace), rate)
        return self._with_units(engine, self._units.units(engine, slowest), rate)

    def _with_units(
        self, engine: SharedEngine, units: Mapping[Task, Unit], rate: float
    ) -> SharedDesign:
        limits = self.budget.limits
        others = Cost.total(unit.cost for unit in units.values())
        pipeline = self._pipeline(engine, limits.dsp - others.dsp)
        self._check(pipeline.cost + others, units)
        blocks = limits.bram - others.bram if self.request.part else _DEFAULT_BLOCKS
        task, words = self._segmenter.hungriest(engine)
        rows = self._weight_rows(engine, 0)[0]
        least = self._blocks(scratchpad(engine, max(words, 2)))
        least += self._blocks(weight_buffer(engine, rows))
        if not self.request.part:
            blocks = max(blocks, 2 * least)
        designs: list[SharedDesign] = []
        for _ in range(_RETRIES):  # the programs' ROMs are known only afterwards
            found = list(self._within(pipeline, units, rate, blocks))
            designs += found
            best = min(found, key=self._rank, default=None)
            if not best or best.cost.bram <= limits.bram:
                break
            ram = sum(best.layouts[x.role].cost.bram for x in best.memories if x.writable)
            blocks = min(blocks - 1, ram - (best.cost.bram - limits.bram))
        if not designs:
            kilobytes = words * engine.word_bits / 8192
            raise Shortage(
                f"{quoted(task.label)} needs {kilobytes:,.1f} KiB of activations on chip at once, "
                f"which with a buffer of weights takes {least + others.bram:,.0f} block RAMs"
                + (f" of {limits.bram:,.0f}" if self.request.part else "")
            )
        best = min(designs, key=lambda x: (bool(self.budget.exceeded(x.cost)), self._rank(x)))
        self._check(best.cost, units)
        return best
