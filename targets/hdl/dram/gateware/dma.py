"""The AXI4 master. It runs one command at a time, and asks for its bursts as early as it may."""

from collections.abc import Mapping
from typing import Any

from amaranth import hdl
from amaranth.lib import stream

from hwexport.sim.memory_port import ALIGNMENT
from hwexport.targets.hdl.dram.engine import SharedEngine
from hwexport.targets.hdl.dram.gateware.pipeline import Write
from hwexport.targets.hdl.dram.gateware.scratchpad import Order, Scratchpad
from hwexport.targets.hdl.dram.gateware.wires import flag, picked
from hwexport.targets.hdl.dram.program import Move
from hwexport.targets.hdl.rtl.logic import Logic, Wire, fit, split

_INCR = 1
_MAX_BURST_BEATS = 256
_MAX_BURST_BYTES = ALIGNMENT // 2


class Dma:
    """`axi` has the pins by their names in the specification. The results are `busy`, `error`,
    and the `weights` for the buffer. With no `spills`, it only reads weights."""

    def __init__(
        self,
        logic: Logic,
        engine: SharedEngine,
        axi: Mapping[str, Wire],
        base: Wire,
        fields: Mapping[str, Wire],
        start: Wire,
        weight_rows: int,
        spills: Scratchpad | None,
    ) -> None:
        self._logic = logic
        self._engine = engine
        self._axi = axi
        self._fields = fields
        self._start = start
        beat_bytes = len(axi["rdata"]) // 8
        self._size = beat_bytes.bit_length() - 1
        self._beats = engine.word_bits // len(axi["rdata"])
        self._burst = min(_MAX_BURST_BEATS, _MAX_BURST_BYTES // beat_bytes)
        shift = self._beats.bit_length() - 1
        self._first = fields["offset"].shift_left(shift)
        self._count = fields["count0"].shift_left(shift)
        is_weights, is_load, is_store = (fields["move"] == move for move in Move)
        busy = [self._bursts(base, is_store)]
        words = self._read_words()
        self.weights, filling = self._fill(words, is_weights, weight_rows)
        busy.append(filling)
        logic.m.d.comb += [words.ready.eq(1), axi["bready"].eq(1), axi["wstrb"].eq(-1)]
        if spills:
            place = fields["address0"], fields["count0"]
            load = spills.writer("load", Order(start & is_load, *place))
            store = spills.reader("store", Order(start & is_store, *place))
            logic.m.d.comb += [
                load.words.payload.eq(words.payload),
                load.words.valid.eq(words.valid),
                words.ready.eq(load.words.ready | filling),
            ]
            busy += load.busy, store.busy, self._write(store.words)
        else:
            logic.m.d.comb += [axi[pin].eq(0) for pin in ("wdata", "wlast", "wvalid")]
        self.busy = hdl.Cat(busy).any()
        self.error = hdl.Signal(name="failed")
        faults = (axi[f"{x}valid"] & axi[f"{x}ready"] & axi[f"{x}resp"].any() for x in "rb")
        logic.load(self.error, 1, hdl.Cat(faults).any())

    def _bursts(self, base: Wire, is_store: Wire) -> Wire:
        """Bursts end at multiples of their greatest length, so none crosses a 4 KiB boundary."""
        logic = self._logic
        axi = self._axi
        low = self._burst.bit_length() - 1
        beat = hdl.Signal(32 - self._size, name="burst_beat", reset_less=True)
        left = hdl.Signal(max(len(self._count), low + 1), name="beats_left")
        length = hdl.Signal(low, name="burst_length", reset_less=True)
        valid = hdl.Signal(name="burst_valid")
        taken = valid & hdl.Mux(is_store, axi["awready"], axi["arready"])
        first = base[self._size :] + self._first
        aligned = hdl.Cat(hdl.C(0, low), beat[low:] + 1)
        rest = left + ~fit(length, left.shape())  # AXI's length is one less than the beats
        logic.load(beat, hdl.Mux(self._start, first, aligned), self._start | taken)
        logic.load(left, hdl.Mux(self._start, self._count, rest), self._start | taken)
        room = ~beat[:low]
        logic.load(length, hdl.Mux(left > room, room, left - 1), ~valid)
        logic.load(valid, ~valid & left.any(), ~valid | taken)
        for side, writes in ("ar", 0), ("aw", 1):
            logic.m.d.comb += [
                axi[f"{side}id"].eq(0),
                axi[f"{side}addr"].eq(beat.shift_left(self._size)),
                axi[f"{side}len"].eq(length),
                axi[f"{side}size"].eq(self._size),
                axi[f"{side}burst"].eq(_INCR),
                axi[f"{side}valid"].eq(valid & (is_store == writes)),
            ]
        return left.any()

    def _read_words(self) -> Any:
        logic = self._logic
        axi = self._axi
        words = stream.Signature(self._engine.word_bits).create(path=("read",))
        word = hdl.Signal(len(words.payload), name="read_word", reset_less=True)
        full = hdl.Signal(name="read_full")
        arrives = logic.wire(axi["rvalid"] & axi["rready"], name="beat_arrives")
        (part,) = logic.loops(arrives, read_beat=self._beats)
        logic.load(word, hdl.Cat(word[len(axi["rdata"]) :], axi["rdata"]), arrives)
        logic.load(full, arrives & part.last, axi["rready"])
        logic.m.d.comb += [
            axi["rready"].eq(~full | words.ready),
            words.valid.eq(full),
            words.payload.eq(word),
        ]
        return words

    def _fill(self, words: Any, is_weights: Wire, rows: int) -> tuple[Write, Wire]:
        """A group's rows of constants, and a depthwise layer's rows, leave columns out."""
        logic = self._logic
        engine = self._engine
        fields = self._fields
        start = self._start & is_weights
        filling = hdl.Signal(name="filling")
        left = hdl.Signal(len(fields["count0"]), name="weights_left", reset_less=True)
        address = hdl.Signal(range(rows), name="fill_address", reset_less=True)
        row = hdl.Signal(len(fields["last_row"]), name="fill_row")
        column = hdl.Signal(range(engine.columns), name="fill_column")
        step = logic.wire(words.valid & filling, name="fills")
        last = hdl.Mux(
            row < engine.constant_rows, engine.constant_columns - 1, fields["last_column"]
        )
        row_ends = step & (column == last)
        logic.load(left, hdl.Mux(start, fields["count0"], left - 1), start | step)
        logic.load(filling, start | (left != 1), start | step)
        logic.load(column, hdl.Mux(row_ends, 0, column + 1), step)
        logic.load(row, hdl.Mux(row == fields["last_row"], 0, row + 1), row_ends)
        logic.load(address, hdl.Mux(start, fields["address0"], address + 1), start | row_ends)
        # A word also goes to the later columns, so that no half of a DSP's operand is undefined.
        enables = hdl.Cat(step & (column <= n) for n in range(engine.columns))
        write = Write(
            flag(logic, enables, "weight_enables"),
            logic.register(address, 1, "weight_address"),
            logic.register(words.payload, 1, "weight_data"),
        )
        return write, filling

    def _write(self, words: Any) -> Wire:
        """Returns whether a burst still waits for its response."""
        logic = self._logic
        axi = self._axi
        leaves = logic.wire(axi["wvalid"] & axi["wready"], name="beat_leaves")
        (part,) = logic.loops(leaves, write_beat=self._beats)
        place = hdl.Signal(range(self._burst), name="place_in_burst", reset_less=True)
        left = hdl.Signal(len(self._count), name="write_left", reset_less=True)
        logic.load(place, hdl.Mux(self._start, self._first, place + 1), self._start | leaves)
        logic.load(left, hdl.Mux(self._start, self._count, left - 1), self._start | leaves)
        beats = split(words.payload, axi["wdata"].shape())
        logic.m.d.comb += [
            axi["wdata"].eq(picked(part.value, beats)),
            axi["wvalid"].eq(words.valid),
            axi["wlast"].eq(place.all() | (left == 1)),
            words.ready.eq(axi["wready"] & part.last),
        ]
        bits = max(len(left) - len(place), 0) + 2
        unanswered = hdl.Signal(bits, name="unanswered")
        opens = axi["awvalid"] & axi["awready"]
        change = fit(hdl.Mux(opens, 1, -1), unanswered.shape())
        logic.load(unanswered, unanswered + change, opens ^ axi["bvalid"])
        return unanswered.any()
