"""Convolutions, dense layers and pools: a line buffer, a weight ROM and an array of MACs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np

from hwexport.ir.bounds import width
from hwexport.ir.graph import Array
from hwexport.ir.ops.reductions import Combine
from hwexport.targets.hdl.adders.inlay import rough_products, wired_products
from hwexport.targets.hdl.dataflow.folds import Fold
from hwexport.targets.hdl.dataflow.stage import Steps, count_loops
from hwexport.targets.hdl.dataflow.stages.accumulator import Accumulator
from hwexport.targets.hdl.dataflow.stages.buffered import Buffered
from hwexport.targets.hdl.dataflow.stages.reduction import combine_all
from hwexport.targets.hdl.devices.cost import Memory
from hwexport.targets.hdl.devices.layouts import may_use_blocks
from hwexport.targets.hdl.rtl.datapath import Datapath, Num, R, T
from hwexport.targets.hdl.rtl.logic import Wire
from hwexport.targets.hdl.rtl.products import (
    Range,
    SharedDsp,
    Terms,
    in_fabric,
    multiply,
    suits_dsp,
)
from hwexport.targets.hdl.rtl.roms import Rom

WEIGHTS = "weights"
_SPARSE_BITS = 3
_BUNDLE = 6
"""Products in LUTs are built so many at a time, since two or three may share one."""


@dataclass(eq=False)
class SlidingWindow(Buffered):
    """Each step reads a beat for each lane of taps, and combines them for some outputs."""

    whole: Fold
    fold: Fold

    @cached_property
    def turns(self) -> Fold:
        return self.whole.turns(self.fold)

    def accumulator(self, combine: Combine) -> Accumulator:
        length = self.turns.taps * self.turns.inputs
        count = self.fold.groups * self.fold.outputs
        return Accumulator(combine, length, count, self.output)

    def list_steps(self) -> Steps:
        return self.steps_for(self.accumulator("sum").emits())

    def read_groups(self, dp: Datapath) -> tuple[Wire, list[list[Num]]]:
        """For each lane of groups, its operands by tap and input."""
        (valid, ports) = self.read(dp)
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
    hard: int
    """How many of each output's multipliers are in DSPs. The others are in LUTs."""
    rough: bool = field(default=False, kw_only=True)
    """It is only a candidate, so the weights are not looked at."""

    @property
    def kind(self) -> str:
        return "conv"

    @property
    def multipliers(self) -> int:
        return self.fold.size

    @cached_property
    def _dsp(self) -> SharedDsp:
        x = self.inputs[0].bounds
        pad_value = self.walk.pad_value if self.walk and self.walk.borders else None
        ends = [x.min, x.max] if pad_value is None else [x.min, x.max, pad_value]
        return SharedDsp((min(ends), max(ends)), self.weight_range)

    @cached_property
    def _shares(self) -> list[range]:
        """The lanes of outputs that share each DSP."""
        dsp = self._dsp
        outputs = self.fold.outputs
        most = min(dsp.most(self.fabric.family), outputs)
        worthwhile = suits_dsp(dsp.x, dsp.packed(most), narrowest=2)
        most = most if worthwhile and self.hard and self.turns.size > 1 else 1
        return [range(at, min(at + most, outputs)) for at in range(0, outputs, most)]

    def _words(self) -> Array:
        """A row for each step of a pixel, with zeros for the lanes that have no work."""
        pairs = list(zip(self.turns, self.fold))
        padding = [(0, a * b - n) for (a, b), n in zip(pairs, self.whole)]
        padded = np.pad(self.weights.reshape(self.whole), padding).reshape(np.ravel(pairs))
        ordered = padded.transpose(0, 2, 4, 6, 1, 5, 7, 3).astype(np.int64)
        words = ordered.reshape(self.turns.size, self.fold.groups, -1, self.fold.outputs)
        for share in self._shares:
            shared = words[:, :, : self.hard, share.start : share.stop]
            shared[...] = SharedDsp.stored(shared)
        return words.reshape(self.turns.size, -1)

    @cached_property
    def _alike(self) -> bool:
        """Its lanes all count as equally wide, so that the planner need look at only one. That
        would miss much where weights are constants, or so narrow that many lanes hold zeros."""
        narrow = not (self.rough or self.hard) and width(*self.weight_range) <= _SPARSE_BITS
        return self.turns.size > 1 and not narrow

    def _read_weights(self, dp: Datapath, valid: Wire) -> list[Num]:
        """By group, operand and output."""
        depth = self.turns.size
        logic = dp.logic
        count = self.fold.size
        lo = min(self.weight_range[0], 0)
        hi = max(self.weight_range[1], 1)
        rom = None if self.rough and self._alike else Rom(self._words())
        memory = Memory(WEIGHTS, depth, rom.width if rom else count * width(lo, hi), contents=rom)
        if memory.width:
            dp.bill.memories.append(memory)
        count_loops(dp, depth)
        time = dp.fabric.delays.block * may_use_blocks(memory, dp.fabric.family)
        wires = [None]
        if logic and rom:
            (turn,) = logic.loops(logic.wire(valid & dp.moves[0], name="taken"), depth)
            wires = logic.rom(WEIGHTS, rom, turn.value, dp.moves[0])
        repeats = count // len(wires)
        if rom and not self._alike:
            fields = zip(rom.lo.tolist(), rom.hi.tolist(), wires * repeats)
            return [dp.number(*field, 1, time) for field in fields]
        return [Num(lo, hi, wire, 1, time) for wire in wires] * repeats

    def _sums(self, dp: Datapath, xs: Sequence[Num], weights: Sequence[Sequence[Num]]) -> list[Num]:
        """The sums for outputs that share their DSPs, from the weights of each operand."""
        sums = [Terms() for _ in weights[0]]

        def own(weight: Num) -> Num:  # a copy with registers of its own, and its declared shape
            return dp.number(weight.lo, weight.hi, weight.wire, weight.level, weight.time)

        def products(index: int) -> list[Terms]:
            if len(sums) == 1:
                return [multiply(dp, xs[index], own(weights[index][0]), dsp=True)]
            return [Terms([p]) for p in self._dsp.multiply(dp, xs[index], weights[index])]

        def soft_products(lane: int, start: int) -> Terms:
            indices = range(start, min(start + _BUNDLE, len(xs)))
            return in_fabric(dp, [(xs[n], own(weights[n][lane])) for n in indices])

        for parts in self._each(dp, range(self.hard), products):
            for terms, part in zip(sums, parts):
                terms.extend(part)
        whole = range(self.hard, len(xs) - _BUNDLE + 1, _BUNDLE)
        for lane, terms in enumerate(sums):
            bundle = partial(soft_products, lane)
            for part in (*self._each(dp, whole, bundle), bundle(self.hard + len(whole) * _BUNDLE)):
                terms.extend(part)
        return [terms.total(dp) for terms in sums]

    def _each(self, dp: Datapath, items: Sequence[T], make: Callable[[T], R]) -> list[R]:
        return dp.each(items, make) if self._alike else list(map(make, items))

    def _describe_wired(self, dp: Datapath) -> int:
        valid, groups = self.read_groups(dp)
        matrices = self._words().reshape(len(groups), -1, self.fold.outputs)
        products = rough_products if self.rough else wired_products
        terms = [y for xs, matrix in zip(groups, matrices) for y in products(dp, xs, matrix)]
        return self.accumulator("sum").describe(dp, valid, terms)

    def describe(self, dp: Datapath) -> int:
        if self.turns.size == 1 and not self.hard:  # each lane has one weight for good
            return self._describe_wired(dp)
        (valid, groups) = self.read_groups(dp)
        outputs = self.fold.outputs
        weights = self._read_weights(dp, valid)
        size = len(groups[0])
        full = [share for share in self._shares if len(share) == len(self._shares[0])]

        def group_sums(group: int) -> list[Num]:
            level = max(dp.level_for(groups[group], dp.fabric.adder_delay(8)), 1)
            xs = [dp.at(x, level) for x in groups[group]]
            starts = range(group * size * outputs, (group + 1) * size * outputs, outputs)

            def sums(share: range) -> list[Num]:
                own = [weights[at + share.start : at + share.stop] for at in starts]
                return self._sums(dp, xs, own)

            parts = [*self._each(dp, full, sums), *map(sums, self._shares[len(full) :])]
            return [x for part in parts for x in part]

        terms = [x for sums in self._each(dp, range(len(groups)), group_sums) for x in sums]
        accumulator = self.accumulator("sum")
        lifted = self._dsp.products[0] * self.hard * accumulator.length
        starts = [lifted * (lane != share[-1]) for share in self._shares for lane in share]
        return accumulator.describe(dp, valid, terms, starts * len(groups))
