"""The element-by-element primitives, a few lanes at a time."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from amaranth import hdl

from hwexport.ir.arrays import aligned, compact
from hwexport.ir.graph import Array, Node
from hwexport.targets.hdl.dataflow.stage import Stage, Steps, count_loops
from hwexport.targets.hdl.dataflow.stages.elements import POINTWISE_RULES, LaneContext
from hwexport.targets.hdl.rtl import arithmetic as do
from hwexport.targets.hdl.rtl.datapath import Datapath, Num
from hwexport.targets.hdl.rtl.logic import Wire
from hwexport.targets.hdl.rtl.products import multiply
from hwexport.targets.hdl.rtl.roms import Rom


class _Constants:
    """Reads a node's constants from ROMs, at the position of the beat that is passing."""

    def __init__(self, dp: Datapath, shape: Sequence[int], lanes: int, taken: Wire) -> None:
        self._dp = dp
        self._shape = shape
        self._lanes = lanes
        self._taken = taken
        self._addresses: dict[tuple[int, ...], Num] = {}

    def _address(self, varying: tuple[int, ...]) -> Num:
        """The row of a table that has these lengths along the last axes, or a length of one."""
        dp = self._dp
        lengths = self._shape[-len(varying) :]
        loops = [(n, own > 1) for n, own in zip(lengths, varying) if n > 1]
        alike = itertools.groupby(loops, lambda loop: loop[1])
        runs = [(math.prod(n for n, _ in run), varies) for varies, run in alike]
        count_loops(dp, *(n for n, _ in runs))
        counts = dp.logic.loops(self._taken, *(n for n, _ in runs)) if dp.logic else None
        address = dp.constant(0)
        for index, (length, varies) in enumerate(runs):
            if varies:
                own = dp.number(0, length - 1, counts and counts[index].value)
                terms = multiply(dp, address, dp.constant(length), dsp=False)
                address = do.plain(dp, do.total(dp, [*terms.plus, own], terms.minus))
        return address

    def fetch(self, role: str, array: Array, beside: Sequence[Num]) -> list[Num]:
        """A value for each lane, read in time to meet `beside`."""
        dp = self._dp
        array = compact(array)
        array = aligned(array, max(array.ndim, 1))
        words = array.reshape(*array.shape[:-1], -1, self._lanes if array.shape[-1] > 1 else 1)
        varying = words.shape[:-1]
        if varying not in self._addresses:
            self._addresses[varying] = self._address(varying)
        address = dp.at(self._addresses[varying], max((x.level for x in beside), default=0) - 1)
        (fields,) = dp.look_up(role, Rom(words.reshape(-1, words.shape[-1])), [address])
        return fields * (self._lanes // len(fields))

    def row(self, rows: Array, indices: Sequence[Num]) -> list[Num]:
        """The passing beat's part of a row."""
        dp = self._dp
        planes = self._shape[-1]
        index = do.clamp(dp, indices[0], dp.constant(0), dp.constant(len(rows) - 1))
        terms = multiply(dp, index, dp.constant(planes), dsp=False)
        address = do.total(dp, [*terms.plus, self._address((planes,))], terms.minus)
        address = do.within(dp, do.plain(dp, address), 0, len(rows) * planes - 1)
        return dp.look_up("rows", Rom(rows.reshape(-1, self._lanes)), [address])[0]


@dataclass(eq=False)
class PointwiseStage(Stage):
    """An operand of one channel is held for all the beats of a row."""

    node: Node
    dsp: bool = True

    @property
    def kind(self) -> str:
        return self.node.op.name

    def list_steps(self) -> Steps:
        each = np.arange(self.output.beats)
        repeats = [self.output.planes // x.planes for x in self.inputs]
        return Steps([each[::n] for n in repeats], [each[n - 1 :: n] for n in repeats], each)

    def describe(self, dp: Datapath) -> int:
        y = self.output
        valid = None
        taken = None
        holding = any(x.planes < y.planes for x in self.inputs)
        count_loops(dp, y.planes if holding else 1)
        if logic := dp.logic:
            valid = logic.wire(hdl.Cat(i.valid for i in logic.i).all() if logic.i else 1)
            taken = logic.wire(valid & dp.moves[0], name="taken")
            (plane,) = logic.loops(taken, y.planes if holding else 1)
            for i, x in zip(logic.i, self.inputs):
                others = [other.valid for other in logic.i if other is not i]
                if x.planes < y.planes:
                    others.append(plane.last)
                logic.m.d.comb += i.ready.eq(hdl.Cat(dp.moves[0], *others).all())
        constants = _Constants(dp, (*self.node.output.shape[:-1], y.planes), y.lanes, taken)
        operands = [lanes * (y.lanes // len(lanes)) for lanes in self.operands(dp)]
        rule = POINTWISE_RULES[self.node.op]
        results = rule(LaneContext(dp, constants, self.dsp), self.node, operands)
        return self.finish(
            dp, valid, [do.within(dp, x, y.bounds.min, y.bounds.max) for x in results]
        )
