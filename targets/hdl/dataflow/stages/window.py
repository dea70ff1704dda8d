"""Convolutions, dense layers and pools: a line buffer, a weight ROM and multiply-accumulators."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from hwexport.ir.bounds import Bounds, width
from hwexport.ir.graph import Array
from hwexport.ir.ops.reductions import Combine
from hwexport.targets.hdl.adders.embedded import adder_graph_products, approximate_products
from hwexport.targets.hdl.dataflow.folds import Fold
from hwexport.targets.hdl.dataflow.stage import Steps, estimate_counters
from hwexport.targets.hdl.dataflow.stages.accumulator import Accumulator
from hwexport.targets.hdl.dataflow.stages.buffered import Buffered
from hwexport.targets.hdl.dataflow.stages.dot_products import SPARSE_BITS, LaneProducts
from hwexport.targets.hdl.dataflow.stages.reduction import combine_all
from hwexport.targets.hdl.devices.cost import Memory
from hwexport.targets.hdl.devices.layouts import may_use_blocks
from hwexport.targets.hdl.rtl.datapath import Datapath, Num
from hwexport.targets.hdl.rtl.loading import LoadedRom
from hwexport.targets.hdl.rtl.logic import Wire
from hwexport.targets.hdl.rtl.products import Range, SharedDsp, suits_dsp
from hwexport.targets.hdl.rtl.roms import Rom

WEIGHTS = "weights"


@dataclass(eq=False)
class SlidingWindow(Buffered):
    """Each step reads one beat per tap lane, and accumulates them into the output lanes.

    The latency is the buffer's read, the multipliers and adder tree as pipelined for the clock, and
    the `Accumulator`. Under back-pressure the input runs on until the line buffer is full.
    """

    extents: Fold
    fold: Fold

    @cached_property
    def trips(self) -> Fold:
        return self.extents.trips(self.fold)

    @property
    def remarks(self) -> list[str]:
        loops = zip(Fold._fields, self.fold, self.extents)
        return ["In parallel: " + ", ".join(f"{a} of {b} {loop}" for loop, a, b in loops) + "."]

    def accumulator(self, combine: Combine) -> Accumulator:
        length = self.trips.taps * self.trips.inputs
        count = self.fold.groups * self.fold.outputs
        return Accumulator(combine, length, count, self.output)

    def list_steps(self) -> Steps:
        return self.steps_for(self.accumulator("sum").emits())

    def read_groups(self, dp: Datapath) -> tuple[Wire, list[list[Num]]]:
        """The `valid`, and for each group lane its operands, ordered by tap and then input."""
        valid, ports = self.read(dp)
        size = self.fold.inputs
        starts = range(0, self.fold.groups * size, size)
        return valid, [[x for port in ports for x in port[at : at + size]] for at in starts]


@dataclass(eq=False)
class Pooling(SlidingWindow):
    combine: Combine

    @property
    def kind(self) -> str:
        return "pool"

    def describe(self, dp: Datapath) -> int:
        valid, groups = self.read_groups(dp)
        terms = dp.each(groups, lambda lanes: combine_all(dp, self.combine, lanes))
        return self.accumulator(self.combine).describe(dp, valid, terms)


@dataclass(eq=False)
class Convolution(SlidingWindow):
    weights: Array
    weight_range: Range
    in_dsps: int
    """How many of each output's multipliers are in DSPs. The rest are in LUTs."""
    approximate: bool = field(default=False, kw_only=True)
    """The stage only prices a candidate, so it skips the work that depends on weight values."""
    loaded: bool = field(default=False, kw_only=True)
    """The weights are loaded at run time, and may be anything in `weight_range`."""

    @property
    def kind(self) -> str:
        return "conv"

    @property
    def multipliers(self) -> int:
        return self.fold.size

    @property
    def dsps(self) -> int:
        return int(self.estimate.resources.amounts["dsp"])

    @cached_property
    def operand_range(self) -> Range:
        x = self.inputs[0].bounds
        pad_value = self.addresses.pad_value if self.addresses and self.addresses.borders else None
        ends = [x.min, x.max] if pad_value is None else [x.min, x.max, pad_value]
        return min(ends), max(ends)

    @cached_property
    def _dsp(self) -> SharedDsp:
        return SharedDsp(self.operand_range, self.weight_range)

    @cached_property
    def _dsp_groups(self) -> list[range]:
        """For each DSP, the output lanes that are packed into it."""
        dsp = self._dsp
        outputs = self.fold.outputs
        most = min(dsp.capacity(self.fabric.family), outputs)
        worthwhile = suits_dsp(dsp.x, dsp.packed(most), self.fabric.family.dsp_narrowest)
        most = most if worthwhile and self.in_dsps and self.trips.size > 1 else 1
        return [range(at, min(at + most, outputs)) for at in range(0, outputs, most)]

    def _words(self, weights: Array) -> Array:
        """The weight ROM: one row for each step of a pixel, with zeros for idle lanes."""
        pairs = list(zip(self.trips, self.fold))
        padding = [(0, a * b - n) for (a, b), n in zip(pairs, self.extents)]
        padded = np.pad(weights.reshape(self.extents), padding).reshape(np.ravel(pairs))
        ordered = padded.transpose(0, 2, 4, 6, 1, 5, 7, 3).astype(np.int64)
        words = ordered.reshape(self.trips.size, self.fold.groups, -1, self.fold.outputs)
        for packed in self._dsp_groups:
            shared = words[:, :, : self.in_dsps, packed.start : packed.stop]
            shared[...] = SharedDsp.stored(shared)
        return words.reshape(self.trips.size, -1)

    def _rom(self) -> Rom:
        if not self.loaded:
            return Rom(self._words(self.weights))
        lo, hi = (self._words(np.full(self.weights.shape, end)) for end in self.weight_range)
        return LoadedRom(self._words(self.weights), Bounds.around(lo.min(0), hi.max(0), 0))

    @cached_property
    def _uniform_lanes(self) -> bool:
        """Whether all lanes count as equally wide, so that a dry run needs to price only one.

        That would overestimate if each lane has one fixed weight, or if weights are so narrow that
        many lanes hold only zeros.
        """
        narrow = not (self.approximate or self.in_dsps) and width(*self.weight_range) <= SPARSE_BITS
        return self.trips.size > 1 and not narrow

    def _read_weights(self, dp: Datapath, valid: Wire) -> list[Num]:
        """The weights of the current step, ordered by group, operand and output."""
        depth = self.trips.size
        logic = dp.logic
        count = self.fold.size
        lo = min(self.weight_range[0], 0)
        hi = max(self.weight_range[1], 1)
        rom = None if self.approximate and self._uniform_lanes else self._rom()
        memory = Memory(WEIGHTS, depth, rom.width if rom else count * width(lo, hi), contents=rom)
        memory = dp.resources.add_rom(memory, self.loaded)
        estimate_counters(dp, depth)
        time = dp.fabric.delays.block * may_use_blocks(memory, dp.fabric.family)
        wires = [None]
        if logic and rom:
            (row,) = logic.loops(
                logic.wire(valid & dp.moves[0], name="weights_taken"), weights_row=depth
            )
            wires = logic.rom(WEIGHTS, rom, row.value, dp.moves[0])
        repeats = count // len(wires)
        if rom and not self._uniform_lanes:
            fields = enumerate(zip(rom.lo.tolist(), rom.hi.tolist(), wires * repeats))
            return [dp.number(*field, f"weight{n}", 1, time) for n, field in fields]
        return [Num(lo, hi, x, 1, time, name=f"weight{n}") for n, x in enumerate(wires)] * repeats

    def _describe_adder_graph(self, dp: Datapath) -> int:
        valid, groups = self.read_groups(dp)
        matrices = self._words(self.weights).reshape(len(groups), -1, self.fold.outputs)
        products = approximate_products if self.approximate else adder_graph_products
        terms = [y for xs, matrix in zip(groups, matrices) for y in products(dp, xs, matrix)]
        return self.accumulator("sum").describe(dp, valid, terms)

    def describe(self, dp: Datapath) -> int:
        if self.trips.size == 1 and not (
            self.in_dsps or self.loaded
        ):  # fixed weights become an adder graph
            return self._describe_adder_graph(dp)
        valid, groups = self.read_groups(dp)
        outputs = self.fold.outputs
        weights = self._read_weights(dp, valid)
        size = len(groups[0])
        products = LaneProducts(self._dsp, self._dsp_groups, self.in_dsps, self._uniform_lanes)

        def group_sums(group: int) -> list[Num]:
            starts = range(group * size * outputs, (group + 1) * size * outputs, outputs)
            own = [weights[at : at + outputs] for at in starts]
            return products.sums(dp, groups[group], own, group * outputs)

        terms = [x for sums in products.each(dp, range(len(groups)), group_sums) for x in sums]
        accumulator = self.accumulator("sum")
        offset = self._dsp.products[0] * self.in_dsps * accumulator.length
        starts = [offset * (lane != packed[-1]) for packed in self._dsp_groups for lane in packed]
        return accumulator.describe(dp, valid, terms, starts * len(groups))
