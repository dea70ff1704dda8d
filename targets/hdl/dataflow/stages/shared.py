"""A convolution that shares a multiplier: one stage fetches operands, and one waits its turn."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import numpy as np
from amaranth import hdl

from hwexport.ir.bounds import Bounds
from hwexport.targets.hdl.dataflow.stage import Stage, Steps, StreamType
from hwexport.targets.hdl.dataflow.stages.accumulator import Accumulator
from hwexport.targets.hdl.dataflow.stages.window import Convolution
from hwexport.targets.hdl.dataflow.turns import Turn
from hwexport.targets.hdl.devices.families import Fabric
from hwexport.targets.hdl.rtl.datapath import Datapath
from hwexport.targets.hdl.rtl.logic import Wire, span
from hwexport.targets.hdl.rtl.products import Range, multiply, product_range


def shared_delay(fabric: Fabric) -> float:
    """From one stage's registers through a mux and a multiplier to its product register.

    The way to the multiplier and back can be long, and counts as two more LUTs.
    """
    return 4 * fabric.delays.lut + fabric.delays.multiplier


@dataclass(eq=False)
class OperandFetch(Convolution):
    """Gives a beat for each step of a convolution: each group's operand, then each lane's weight.

    The latency is the buffer's read and one register.
    """

    @staticmethod
    def stream(layer: Convolution) -> StreamType:
        lanes = layer.fold.groups + layer.fold.size
        ends = *layer.operand_range, *layer.weight_range, 0, 1
        return StreamType(layer.step_count, lanes, lanes, Bounds.of(min(ends), max(ends)))

    @property
    def kind(self) -> str:
        return "operands"

    @property
    def multipliers(self) -> int:
        return 0

    def list_steps(self) -> Steps:
        return self.steps_for(np.arange(self.step_count))

    def describe(self, dp: Datapath) -> int:
        valid, groups = self.read_groups(dp)
        weights = map(replace, self._read_weights(dp, valid))
        return self.finish(dp, valid, [*(x for (x,) in groups), *weights])


@dataclass(frozen=True)
class MultiplierPort:
    """A stage's wires to its shared multiplier. While `granted`, `product` is `x * weight`."""

    x: Wire
    weight: Wire
    granted: Wire
    product: Wire


@dataclass(eq=False)
class SharedProducts(Stage):
    """Multiplies and accumulates what an `OperandFetch` gives, but only in the slots of its `turn`.

    Its first lane has the shared multiplier, and any others have their own. The latency is the
    product's register and the `Accumulator`, which also sets the behaviour under back-pressure.
    """

    accumulator: Accumulator
    operand_range: Range
    weight_range: Range
    pool: int
    """The number of the multiplier that it shares."""
    pays: bool
    """Whether the shared multiplier counts as this stage's."""
    port: MultiplierPort | None = field(default=None, init=False)
    """It is set when the stage is built."""

    @property
    def kind(self) -> str:
        return "conv"

    @property
    def multipliers(self) -> int:
        return self.accumulator.count - 1 + self.pays

    @property
    def remarks(self) -> list[str]:
        turn = self.turn
        assert isinstance(turn, Turn)
        return [f"It has shared multiplier {self.pool} in {turn.length} of {turn.period} cycles."]

    def list_steps(self) -> Steps:
        each = [np.arange(self.step_count)]
        return Steps(each, each, self.accumulator.emits())

    def describe(self, dp: Datapath) -> int:
        (lanes,) = self.operands(dp)
        count = self.accumulator.count
        groups = len(lanes) - count
        weight_range = min(self.weight_range[0], 0), max(self.weight_range[1], 1)
        xs = [dp.number(*self.operand_range, x.wire, x.name) for x in lanes[:groups]]
        weights = [dp.number(*weight_range, x.wire, x.name) for x in lanes[groups:]]
        ends = product_range(self.operand_range, weight_range)
        valid = None
        product = None
        if logic := dp.logic:
            granted = hdl.Signal(name="granted")
            product = hdl.Signal(span(*ends), name="shared_product")
            self.port = MultiplierPort(xs[0].wire, weights[0].wire, granted, product)
            valid = logic.wire(logic.i[0].valid & granted, name="valid")
            logic.m.d.comb += logic.i[0].ready.eq(dp.moves[0] & granted)
        dp.slowest = shared_delay(dp.fabric)
        dp.resources.add(select=xs[0].bits + weights[0].bits, gate=3, ff=1, dsp=self.pays)
        terms = [dp.at(dp.number(*ends, product, "product"), 1)]
        for lane in range(1, count):
            dp.prefix = f"out{lane}_"
            terms.append(multiply(dp, xs[lane * groups // count], weights[lane], True).total(dp))
        return self.accumulator.describe(dp, valid, terms)
