"""The stage for pointwise primitives. Their arithmetic is in `elements.py`."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from amaranth import hdl

from hwexport.ir.arrays import aligned, compact
from hwexport.ir.bounds import Bounds
from hwexport.ir.graph import Array, Node, Value
from hwexport.targets.hdl.dataflow.stage import Stage, Steps, StreamType, estimate_counters
from hwexport.targets.hdl.dataflow.stages.elements import POINTWISE_RULES, LaneContext
from hwexport.targets.hdl.rtl import arithmetic as arith
from hwexport.targets.hdl.rtl.datapath import Datapath, Num
from hwexport.targets.hdl.rtl.loading import rom_of
from hwexport.targets.hdl.rtl.logic import Wire
from hwexport.targets.hdl.rtl.products import multiply


class _Constants:
    """A `ConstantSource` that reads ROMs at the position of the current beat."""

    def __init__(self, dp: Datapath, y: Value, stream: StreamType, taken: Wire) -> None:
        self._dp = dp
        self._y = y
        self._stream = stream
        self._in_lines = stream.channels != y.channels
        """Whether each row of the stream is several rows of the tensor."""
        self._shape = (*([stream.rows] if self._in_lines else y.shape[:-1]), stream.row_beats)
        self._lanes = stream.lanes
        self._taken = taken
        self._addresses: dict[tuple[int, ...], Num] = {}

    def _address(self, varying: tuple[int, ...]) -> Num:
        """The current row of a ROM of shape `varying`, broadcast along its axes of length one."""
        dp = self._dp
        lengths = self._shape[-len(varying) :]
        loops = [(n, own > 1) for n, own in zip(lengths, varying) if n > 1]
        alike = itertools.groupby(loops, lambda loop: loop[1])
        runs = [(math.prod(n for n, _ in run), varies) for varies, run in alike]
        estimate_counters(dp, *(n for n, _ in runs))
        axes = {f"axis{index}": length for index, (length, _) in enumerate(runs)}
        counts = dp.logic.loops(self._taken, **axes) if dp.logic else None
        address = dp.constant(0)
        for index, (length, varies) in enumerate(runs):
            if varies:
                own = dp.number(0, length - 1, counts and counts[index].value, "address")
                terms = multiply(dp, address, dp.constant(length), dsp=False)
                address = arith.materialize(dp, arith.total(dp, [*terms.plus, own], terms.minus))
        return address

    def _in_beats(self, array: Array) -> Array:
        """The array with its last axis cut into [beat, lane], either of which may broadcast."""
        array = aligned(array, max(array.ndim, 1))
        if self._in_lines and array.size > 1:
            if array.size == array.shape[-1] and self._lanes % array.size == 0:
                return np.resize(array, (1, self._lanes))
            array = np.broadcast_to(array, self._y.shape).reshape(-1, self._stream.channels)
        if array.shape[-1] == 1:
            return array.reshape(1, 1) if self._in_lines else array[..., None]
        unused = [(0, 0)] * (array.ndim - 1) + [(0, -array.shape[-1] % self._lanes)]
        return np.pad(array, unused, "edge").reshape(*array.shape[:-1], -1, self._lanes)

    def fetch(
        self, role: str, array: Array, beside: Sequence[Num], declared: Bounds | None = None
    ) -> list[Num]:
        dp = self._dp
        words = self._in_beats(array if declared else compact(array))
        varying = words.shape[:-1]
        if varying not in self._addresses:
            self._addresses[varying] = self._address(varying)
        address = dp.at(self._addresses[varying], max((x.level for x in beside), default=0) - 1)
        rom = rom_of(words.reshape(-1, words.shape[-1]), declared)
        (fields,) = dp.look_up(role, rom, [address])
        return fields * (self._lanes // len(fields))

    def row(self, rows: Array, indices: Sequence[Num], declared: Bounds | None) -> list[Num]:
        """The lanes of one row share an index, and so one read of the table."""
        dp = self._dp
        ends = dp.constant(0), dp.constant(len(rows) - 1)
        if self._in_lines:
            addresses = [arith.clamp(dp, x, *ends) for x in indices[:: self._y.channels]]
            return [x for row in dp.look_up("rows", rom_of(rows, declared), addresses) for x in row]
        rows = np.pad(rows, [(0, 0), (0, -rows.shape[1] % self._lanes)], "edge")
        row_beats = self._shape[-1]
        index = arith.clamp(dp, indices[0], *ends)
        terms = multiply(dp, index, dp.constant(row_beats), dsp=False)
        address = arith.total(dp, [*terms.plus, self._address((row_beats,))], terms.minus)
        address = arith.within(dp, arith.materialize(dp, address), 0, len(rows) * row_beats - 1)
        return dp.look_up("rows", rom_of(rows.reshape(-1, self._lanes), declared), [address])[0]


@dataclass(eq=False)
class PointwiseStage(Stage):
    """Computes one output beat a cycle. An operand of one channel is held for a whole row.

    The latency is as many registers as the arithmetic needs at the clock, and at least one. All
    inputs wait until all are valid and the pipeline has room.
    """

    node: Node
    dsp: bool = True

    @property
    def kind(self) -> str:
        return self.node.op.name

    def list_steps(self) -> Steps:
        each = np.arange(self.output.beats)
        repeats = [self.output.row_beats // x.row_beats for x in self.inputs]
        return Steps([each[::n] for n in repeats], [each[n - 1 :: n] for n in repeats], each)

    def describe(self, dp: Datapath) -> int:
        y = self.output
        valid = None
        taken = None
        holding = any(x.row_beats < y.row_beats for x in self.inputs)
        estimate_counters(dp, y.row_beats if holding else 1)
        if logic := dp.logic:
            valid = logic.wire(hdl.Cat(i.valid for i in logic.i).all() if logic.i else 1)
            taken = logic.wire(valid & dp.moves[0], name="taken")
            (row_beat,) = logic.loops(taken, beat=y.row_beats if holding else 1)
            for i, x in zip(logic.i, self.inputs):
                others = [other.valid for other in logic.i if other is not i]
                if x.row_beats < y.row_beats:
                    others.append(row_beat.last)
                logic.m.d.comb += i.ready.eq(hdl.Cat(dp.moves[0], *others).all())
        results = self.compute(dp, taken)
        return self.finish(
            dp, valid, [arith.within(dp, x, y.bounds.min, y.bounds.max) for x in results]
        )

    def compute(self, dp: Datapath, taken: Wire) -> list[Num]:
        """The output's lanes. `taken` is high in the cycles in which a beat goes in."""
        count = self.output.lanes
        constants = _Constants(dp, self.node.output, self.output, taken)
        operands = [[x for x in own for _ in range(count // len(own))] for own in self.operands(dp)]
        rule = POINTWISE_RULES[self.node.op]
        return rule(LaneContext(dp, constants, self.dsp), self.node, operands)
