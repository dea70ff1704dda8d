"""The engine's pipeline, from the address generator to the scratchpad's write port.

Nothing in it ever stalls, so it has no handshakes. When a channel needs the scratchpad's read port,
the address generator leaves a bubble.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from amaranth import hdl

from hwexport.targets.hdl.devices.cost import Cost
from hwexport.targets.hdl.dram.engine import SharedEngine
from hwexport.targets.hdl.dram.gateware.loops import POINTER_STAGE, Loops, wrapped
from hwexport.targets.hdl.dram.gateware.multipliers import ColumnTile
from hwexport.targets.hdl.dram.gateware.results import OPERAND_STAGE, ResultLane
from hwexport.targets.hdl.dram.gateware.wires import SharedModule, Token, delayed, flag, picked
from hwexport.targets.hdl.rtl import arithmetic as arith
from hwexport.targets.hdl.rtl.datapath import FANOUT, Datapath
from hwexport.targets.hdl.rtl.logic import Logic, Wire, fit, split

ADDRESS_STAGE = 4
WORD_STAGE = 7
"""The stage in which the scratchpad's word arrives."""
_ARRAY_STAGE = WORD_STAGE + 1


class Write(NamedTuple):
    """`enables` has a bit for each slice of a word, or for each column of the weight buffer."""

    enables: Wire
    address: Wire
    data: Wire


@dataclass(frozen=True)
class EnginePipeline:
    """The engine as it is built: its timing, and the cost of its logic."""

    tile: ColumnTile
    lane: ResultLane

    @property
    def group_cycles(self) -> int:
        """From one group's constants until the lanes have taken them over."""
        return self.tile.sum_level + self.lane.total_stage + 1

    @cached_property
    def drain_cycles(self) -> int:
        """From the last step until its results are written."""
        stages = _ARRAY_STAGE + self.tile.sum_level + self.lane.result_stage
        return stages + self.tile.engine.result_planes - 3

    @property
    def cost(self) -> Cost:
        engine = self.tile.engine
        results = engine.columns * engine.bits * engine.result_planes
        constants = engine.constant_rows * engine.constant_columns * engine.word_bits
        scale = 1 if self.tile.fabric.family.lut_inputs == 6 else 1.6
        luts = 700 * scale + 5 * engine.word_bits + results
        own = Cost(luts, 1300 + 10 * engine.word_bits + results + constants)
        return self.tile.cost * self.tile.count + self.lane.cost * engine.columns + own


class EngineBuilder:
    """Builds the engine in `logic`. `word` comes from the scratchpad, and `weights` by DMA.

    The results are `busy`, the read `address` at `ADDRESS_STAGE`, and `write`.
    """

    def __init__(
        self,
        logic: Logic,
        pipeline: EnginePipeline,
        top: str,
        fields: Mapping[str, Wire],
        start: Wire,
        paused: Wire,
        word: Wire,
        weights: Write,
        address_bits: int,
    ) -> None:
        self._logic = logic
        self._pipeline = pipeline
        self._fields = fields
        self._engine: SharedEngine = pipeline.tile.engine
        self.modules: dict[str, SharedModule] = {}
        self._loops = loops = Loops(
            logic, self._engine, fields, start, paused, pipeline.group_cycles
        )
        self.address, part = loops.address(address_bits)
        x = self._inputs(word, part)
        rows = self._weight_rows(weights)
        has_addend = fields["addend_planes"].any()
        self._begins = self._at_lanes(loops.begins)
        self._emits = self._at_lanes(loops.emits)
        self._upper = self._at_lanes(loops.upper)
        self._addend = self._at_lanes(loops.addend)
        results = self._lanes(top, self._array(top, x, rows), self._constants(rows))
        stage = pipeline.lane.result_stage - 3
        ends = hdl.Mux(has_addend, self._addend[stage], self._emits[stage])
        self.write = self._write(results, Token(logic, "result", ends, stage), address_bits)
        draining = hdl.Signal(range(pipeline.drain_cycles + 1), name="draining")
        left = hdl.Mux(loops.busy, pipeline.drain_cycles, draining - 1)
        logic.load(draining, left, loops.busy | draining.any())
        self.busy = loops.busy | draining.any()

    def _inputs(self, word: Wire, part: Wire) -> Wire:
        """The word with its padding. A depthwise group, or an addend, moves to the first lanes."""
        logic = self._logic
        engine = self._engine
        slices = split(word, hdl.unsigned(engine.columns * engine.bits))
        part = delayed(logic, part, WORD_STAGE - 3, "slice")
        pads = delayed(logic, self._loops.padding(), WORD_STAGE - 3, "pads")
        padding = fit(self._fields["pad"], hdl.unsigned(engine.bits)).replicate(engine.lanes)
        chosen = hdl.Cat(picked(part, slices), *slices[1:])
        return logic.register(hdl.Mux(pads, padding, chosen), 1, "inputs")

    def _weight_rows(self, write: Write) -> list[Wire]:
        logic = self._logic
        bits = len(write.address)
        row = delayed(logic, self._loops.weight_row(bits), WORD_STAGE - POINTER_STAGE, "weight_row")
        return [
            logic.ram("weights", 1 << bits, (enable, write.address, write.data), row, hdl.C(1))
            for enable in write.enables
        ]

    def _constants(self, rows: Sequence[Wire]) -> list[dict[str, Wire]]:
        """For each lane, the constants of the next group."""
        engine = self._engine
        parts = [hdl.Cat(rows[: engine.constant_columns])]
        for n in range(engine.constant_rows):
            loads = self._loops.constant[_ARRAY_STAGE]
            parts.insert(0, self._logic.register(parts[0], loads, f"constants{n}"))
        word = hdl.Cat(parts[:-1])
        lanes = []
        at = 0
        for _ in range(engine.columns):
            own = {key: self._fields.get(key) for key in engine.layers[0].constants}
            for key, bits in engine.streamed.items():
                own[key] = word[at : at + bits]
                at += bits
            lanes.append({f"next_{key}": x for key, x in own.items()})
        return lanes

    def _array(self, top: str, word: Wire, rows: Sequence[Wire]) -> list[dict[str, Wire]]:
        """For each lane, its inputs at its stage 0. Only dense layers wait for the adder trees."""
        logic = self._logic
        engine = self._engine
        tile = self._pipeline.tile
        shape = hdl.unsigned(engine.bits)
        x = logic.register(word, 1, "x")
        x.attrs.update(FANOUT)
        triples = (
            fit(own + own.shift_left(1), hdl.unsigned(engine.bits + 2))
            for own in split(word, shape)
        )
        triple = logic.register(hdl.Cat(triples), 1, "triple")
        columns = []
        for number in range(tile.count):
            own = rows[number * tile.columns :][: tile.columns]
            is_tapped = number * tile.columns < engine.slide
            name = f"{top}_tapped_tile" if is_tapped else f"{top}_tile"
            if name not in self.modules:
                self.modules[name] = tile.module(name, is_tapped)
            inputs = {"x": x, "triple": triple} | {f"weights{n}": row for n, row in enumerate(own)}
            outputs = self.modules[name].place(logic, f"tile{number}", inputs)
            columns += [(outputs, n) for n in range(tile.columns)]
        dp = Datapath(tile.fabric, logic)
        hi = (1 << engine.bits) - 1
        codes = [dp.number(0, hi, own, f"x{n}", 1) for n, own in enumerate(split(x, shape))]
        x_sum = dp.at(arith.total(dp, codes), tile.sum_level)
        assert x_sum.level == tile.sum_level
        early = delayed(logic, x[: engine.columns * engine.bits], tile.product_level - 1, "early_x")
        late = delayed(logic, early, tile.sum_level - tile.product_level, "late_x")
        own_codes = split(logic.wire(hdl.Mux(self._fields["dense"], late, early)), shape)
        return [
            {"sum": outputs[f"sum{n}"], "x_sum": x_sum.wire, "x": own_codes[lane]}
            | {
                f"product{tap}": tapped[f"product{k}_{lane}"]
                for tap, (tapped, k) in enumerate(columns[: engine.slide])
            }
            for lane, (outputs, n) in enumerate(columns)
        ]

    def _at_lanes(self, token: Token) -> Token:
        """The same token, with the stages numbered as the lanes do."""
        tile = self._pipeline.tile
        dense = self._fields["dense"]
        early = token[_ARRAY_STAGE + tile.product_level]
        late = Token(self._logic, f"{token.name}_in_tree", hdl.Mux(dense, early, 0))
        chosen = hdl.Mux(dense, late[tile.sum_level - tile.product_level], early)
        return Token(self._logic, f"{token.name}_in_lane", chosen)

    def _lanes(
        self, top: str, operands: Sequence[dict[str, Wire]], constants: Sequence[dict[str, Wire]]
    ) -> list[Wire]:
        lane = self._pipeline.lane
        loops = self._loops
        stage = lane.total_stage
        self.modules[f"{top}_lane"] = module = lane.module(f"{top}_lane")
        shared = {key: self._fields[key] for key in ("dense", "maximum", "chain")} | {
            "adds": self._at_lanes(loops.body)[1],
            "first": self._at_lanes(loops.first)[1],
            "plane": self._at_lanes(loops.plane)[1],
            "is_addend": self._addend[OPERAND_STAGE],
            "is_lower": flag(self._logic, self._fields["paired"] & ~self._upper[1], "is_lower"),
            "restarts": self._emits[stage],
            "totals": flag(self._logic, self._emits[stage - 1] | self._addend[stage - 1], "totals"),
            "takes_factor": self._begins[OPERAND_STAGE],
            "takes_bias": self._begins[stage],
            "takes_shift": self._begins[stage + 1],
        }
        return [
            module.place(self._logic, f"lane{n}", shared | own | numbers)["result"]
            for n, (own, numbers) in enumerate(zip(operands, constants))
        ]

    def _write(self, results: Sequence[Wire], ends: Token, bits: int) -> Write:
        """A group also fills the later slices of its word, so that no lane is left undefined."""
        logic = self._logic
        engine = self._engine
        fields = self._fields
        stage = self._pipeline.lane.result_stage
        begins = self._begins[stage - 1]
        base = self._loops.group_base("result", 1, bits + 1, begins, fields["result_planes"])
        pointer = hdl.Signal(bits + 1, name="result_pointer", reset_less=True)
        step = pitch = fields["result_pitch"]
        if engine.pair_width:
            line = fields["result_line"]
            back = logic.register(fit(pitch - line, pointer.shape()), 1, "result_back")
            step = hdl.Mux(self._at_lanes(self._loops.returns)[stage - 2], back, pitch)
            step = logic.register(hdl.Mux(self._upper[stage - 2], line, step), 1, "result_step")
        following = hdl.Mux(begins, base.word, pointer + step)
        logic.load(pointer, following, begins | ends[stage - 1])
        first = wrapped(logic, pointer, fields["end1"], fields["size1"], "result")
        mask = hdl.Cat(base.slice <= n for n in range(engine.slices))
        mask = logic.register(mask, begins, "result_slices")
        arrives = ends[stage]
        left = hdl.Signal(range(engine.result_planes + 1), name="planes_left")
        enables = hdl.Signal(engine.slices, name="result_enables")
        address = hdl.Signal(bits, name="result_address", reset_less=True)
        logic.load(left, hdl.Mux(arrives, fields["result_planes"], left - 1), arrives | left.any())
        logic.load(enables, hdl.Mux(arrives, mask, 0), arrives | (left <= 1))
        logic.load(address, hdl.Mux(arrives, first, address + 1), 1)
        planes = [hdl.Cat(x) for x in zip(*(split(x, hdl.unsigned(engine.bits)) for x in results))]
        data = logic.register(planes.pop(), 1, "result_plane")
        while planes:
            data = logic.register(hdl.Mux(arrives, planes.pop(), data), 1, f"result{len(planes)}")
        return Write(enables, address, data.replicate(engine.slices))
