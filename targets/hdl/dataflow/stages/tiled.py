"""Stages that compute a whole tile of pixels at once: pools, and convolutions as adder graphs."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace

import numpy as np

from hwexport.ir.ops.reductions import Combine
from hwexport.targets.hdl.adders.embedded import embed
from hwexport.targets.hdl.dataflow.stage import Steps, estimate_counters
from hwexport.targets.hdl.dataflow.stages.buffered import Buffered
from hwexport.targets.hdl.dataflow.stages.digits import ShiftAccumulator, digit_of
from hwexport.targets.hdl.dataflow.stages.reduction import combine_all
from hwexport.targets.hdl.dataflow.stages.ring import Ring, estimate_addressing
from hwexport.targets.hdl.dataflow.tiles import Tiling
from hwexport.targets.hdl.rtl.arithmetic import choose
from hwexport.targets.hdl.rtl.datapath import Datapath, Num
from hwexport.targets.hdl.rtl.logic import Wire
from hwexport.targets.hdl.unrolled.layer import UnrolledLayer


def _apart(dp: Datapath, lanes: list[Num]) -> list[Num]:
    """In a dry run one Num may stand for many, and each needs its own registers."""
    return lanes if dp.logic else list(map(replace, lanes))


@dataclass(eq=False)
class TileStage(Buffered):
    """Each step reads all pixels under a tile's windows, and a tile takes `repeats` steps.

    Under back-pressure the input runs on until the line buffer, if there is one, is full.
    """

    tiling: Tiling
    pad_value: int

    @property
    def repeats(self) -> int:
        return 1

    @property
    def step_count(self) -> int:
        return self.tiling.tiles * self.repeats

    def list_steps(self) -> Steps:
        firsts = np.arange(self.tiling.tiles) * self.repeats
        lasts = firsts + self.repeats - 1
        return self.steps_for(lasts) if self.addresses else Steps([firsts], [lasts], lasts)

    @property
    def remarks(self) -> list[str]:
        return [f"In parallel: {self.tiling.pixels} output pixel(s), in {self.repeats} cycle(s)."]

    def _can_leave_image(self, port: int) -> bool:
        for border in self.addresses.borders if self.addresses else ():
            first, last = (at + border.offsets[port] for at in border.position.extent)
            if first < 0 or last >= border.length:
                return True
        return False

    def read_patches(
        self, dp: Datapath, prepare: Callable[[Num, Num], Num]
    ) -> tuple[Wire, list[list[Num]]]:
        """The `valid`, and each output pixel's inputs by tap and channel.

        `prepare` gets each input that is used, and the number of the step within the tile.
        """
        (x,) = self.inputs
        logic = dp.logic
        addresses = self.addresses
        ring = None
        if addresses:
            estimate_addressing(dp, addresses, x)
            ring = logic and Ring(logic, addresses, x, self.depth, dp.moves[0])
            words = ring.words if ring else [None] * len(addresses.ports)
            ports = [dp.lanes(w, x.lanes, x.bounds, f"tap{n}", 1) for n, w in enumerate(words)]
        else:
            ports = self.operands(dp)
        valid = None
        count = None
        estimate_counters(dp, self.repeats)
        if logic:
            valid = (ring or logic.i[0]).valid
            (count,) = logic.loops(logic.wire(valid & dp.moves[0]), digit=self.repeats)
            if not ring:
                logic.m.d.comb += logic.i[0].ready.eq(dp.moves[0] & count.last)
        step = dp.number(0, self.repeats - 1, count and count.value, "digit")
        pad_value = dp.constant(self.pad_value)
        size = self.tiling.geometry.channels
        sources = [list(zip(*row)) for row in zip(*(a.tolist() for a in self.tiling.patches))]
        used = sorted({source for row in sources for source in row})
        pixels = {}
        for port, lanes in enumerate(ports):
            inside = dp.constant(1)
            if self._can_leave_image(port):
                inside = dp.number(0, 1, ring and ring.insides[port], f"tap{port}_inside")

            def read(lane: Num, inside: Num = inside) -> Num:
                return prepare(choose(dp, inside, lane, pad_value, name="padded"), step)

            for at in (at for own, at in used if own == port):
                own = lanes[at * size : (at + 1) * size] if at >= 0 else [pad_value] * size
                pixels[port, at] = dp.each(own, read if at >= 0 else lambda x: prepare(x, step))
        return valid, [[lane for source in row for lane in pixels[source]] for row in sources]


@dataclass(eq=False)
class TiledPooling(TileStage):
    """The latency is the buffer's read, and the trees as pipelined for the clock."""

    combine: Combine

    @property
    def kind(self) -> str:
        return "pool"

    def describe(self, dp: Datapath) -> int:
        valid, patches = self.read_patches(dp, lambda lane, _: lane)
        size = self.tiling.geometry.channels

        def pooled(lanes: list[Num]) -> Num:
            return combine_all(dp, self.combine, lanes)

        results = []
        for patch in patches:
            results += dp.each([patch[channel::size] for channel in range(size)], pooled)
        return self.finish(dp, valid, _apart(dp, results))


@dataclass(eq=False)
class AdderGraphStage(TileStage):
    """One copy of a layer's adder graph for each pixel of a tile.

    The latency is the buffer's read, a register, the graph's pipeline, and the output register.
    """

    layer: UnrolledLayer
    approximate: bool = field(default=False, kw_only=True)
    """The stage only prices a candidate, so it does not search for the graph."""

    @property
    def kind(self) -> str:
        return "conv"

    @property
    def repeats(self) -> int:
        return self.layer.digits

    @property
    def recovery(self) -> int:
        return int(self.layer.digits > 1)

    @property
    def remarks(self) -> list[str]:
        bits = self.layer.digit_bits
        return [*super().remarks, f"Its adder graph takes {bits} bit(s) of each input a cycle."]

    def _module(self, dp: Datapath) -> AbstractContextManager[None]:
        """Icarus's time to compile a module grows with the square of its signals."""
        if not dp.logic:
            return nullcontext()
        header = ["The adder graph for one output pixel."]
        return dp.logic.within(dp.logic.numbered("pixel"), header)

    def _pixel(self, dp: Datapath, xs: list[Num], level: int) -> list[Num]:
        if not self.approximate:
            xs = [dp.at(x, level) for x in xs]
            with self._module(dp):
                return embed(dp, xs, level, self.layer.circuit)
        cost = self.layer.likely_cost
        dp.resources.add(lut=cost.lut, ff=cost.ff)
        y = self.layer.graph.outputs[0].bounds
        return [Num(lo, hi, None, level, 1e3) for lo, hi in zip(y.lo.tolist(), y.hi.tolist())]

    def describe(self, dp: Datapath) -> int:
        layer = self.layer

        def prepare(x: Num, step: Num) -> Num:
            x = digit_of(dp, x, layer.operand, layer.digit_bits, step) if step.hi else x
            return dp.registered([x])[0]

        valid, patches = self.read_patches(dp, prepare)
        level = max(x.level for patch in patches for x in patch)
        copies = dp.each(patches, lambda xs: self._pixel(dp, xs, level))
        results = _apart(dp, [y for own in copies for y in own])
        if layer.digits == 1:
            return self.finish(dp, valid, results)
        adder = ShiftAccumulator(layer.digits, layer.digit_bits, layer.dropped_bits, self.output)
        return adder.describe(dp, valid, results, layer.starts * len(patches))
