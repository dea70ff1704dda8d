"""The scratchpad, and the channels that stream words into it and out of it.

The engine owns the write port whenever it has a result. A channel's read pauses the engine.
"""

from typing import Any, NamedTuple

from amaranth import hdl
from amaranth.lib import fifo, stream

from hwexport.targets.hdl.dram.engine import SharedEngine
from hwexport.targets.hdl.dram.gateware.pipeline import ADDRESS_STAGE, WORD_STAGE, Write
from hwexport.targets.hdl.dram.gateware.wires import Token, delayed, flag, one_hot
from hwexport.targets.hdl.dram.placement import RingPlace
from hwexport.targets.hdl.rtl.logic import Logic, Wire, fit, split

FIFO_WORDS = 16
READ_CYCLES = WORD_STAGE + 2
"""From a channel's request until the word leaves its FIFO."""


class Order(NamedTuple):
    """Starts a channel on `count` words. With a `ring`, the address wraps around it."""

    start: Wire
    address: Wire
    words: Wire
    ring: RingPlace | None = None


class WordChannel(NamedTuple):
    words: Any
    busy: Wire


class _Cursor:
    def __init__(self, logic: Logic, name: str, order: Order, bits: int) -> None:
        self.step = hdl.Signal(name=f"{name}_granted")
        self.active = hdl.Signal(name=f"{name}_active")
        self.address = address = hdl.Signal(bits, name=f"{name}_address", reset_less=True)
        left = hdl.Signal(len(order.words), name=f"{name}_left", reset_less=True)
        following = address + 1
        if order.ring:
            following = hdl.Mux(address == order.ring.end - 1, order.ring.base, following)
        moves = order.start | self.step
        logic.load(address, hdl.Mux(order.start, order.address, following), moves)
        logic.load(left, hdl.Mux(order.start, order.words, left - 1), moves)
        logic.load(self.active, order.start | (left != 1), moves)


class Scratchpad:
    """Add the channels, and then `connect` the engine."""

    def __init__(self, logic: Logic, engine: SharedEngine, words: int) -> None:
        self._logic = logic
        self._engine = engine
        self._words = words
        self.address_bits = max(words - 1, 1).bit_length()
        self.word = hdl.Signal(engine.word_bits, name="word", reset_less=True)
        self.pauses_engine = hdl.Signal(name="pauses_engine")
        self._readers: list[tuple[Wire, _Cursor]] = []
        self._writers: list[tuple[Any, _Cursor]] = []

    def reader(self, name: str, order: Order) -> WordChannel:
        """It asks for no more words than its FIFO has room for, and is busy until it is empty."""
        logic = self._logic
        cursor = _Cursor(logic, name, order, self.address_bits)
        queue = fifo.SyncFIFO(width=len(self.word), depth=FIFO_WORDS)
        logic.m.submodules[f"{name}_fifo"] = queue
        owed = hdl.Signal(range(FIFO_WORDS + 1), name=f"{name}_owed")
        leaves = queue.r_rdy & queue.r_en
        logic.load(owed, owed + hdl.Mux(leaves, -1, 1), cursor.step ^ leaves)
        arrives = Token(logic, f"{name}_reads", cursor.step)[WORD_STAGE + 1]
        logic.m.d.comb += [queue.w_en.eq(arrives), queue.w_data.eq(self.word)]
        self._readers.append((cursor.active & ~owed[-1], cursor))
        return WordChannel(queue.r_stream, cursor.active | owed.any())

    def writer(self, name: str, order: Order) -> WordChannel:
        cursor = _Cursor(self._logic, name, order, self.address_bits)
        words = stream.Signature(len(self.word)).create(path=(name,))
        self._logic.m.d.comb += words.ready.eq(cursor.step)
        self._writers.append((words, cursor))
        return WordChannel(words, cursor.active)

    def _grant(self, requests: list[tuple[Wire, _Cursor]], taken: Wire) -> tuple[Wire, Wire]:
        """Serve the first request. Returns whether there is one, and its address."""
        logic = self._logic
        wishes = [taken, *(wish for wish, _ in requests)]
        for n, (wish, cursor) in enumerate(requests, 1):
            logic.m.d.comb += cursor.step.eq(wish & ~hdl.Cat(wishes[:n]).any())
        address = one_hot([(x.step, x.address) for _, x in requests], self.address_bits)
        return hdl.Cat(wishes[1:]).any(), address

    def connect(self, engine_address: Wire, result: Write) -> None:
        logic = self._logic
        asks, address = self._grant(self._readers, hdl.C(0))
        asked = Token(logic, "channel_reads", asks)
        logic.m.d.comb += self.pauses_engine.eq(asked[1])
        address = delayed(logic, address, ADDRESS_STAGE + 1, "channel_address")
        address = hdl.Mux(asked[ADDRESS_STAGE + 1], address, engine_address)
        read_address = logic.register(address, 1, "read_address")

        is_result = result.enables[-1]
        offers, address = self._grant(
            [(s.valid & x.active, x) for s, x in self._writers], is_result
        )
        choices = [(x.step, words.payload) for words, x in self._writers]
        data = one_hot([(is_result, result.data), *choices], len(self.word))
        everywhere = offers.replicate(len(result.enables))
        enables = flag(logic, hdl.Mux(is_result, result.enables, everywhere), "write_enables")
        address = logic.register(hdl.Mux(is_result, result.address, address), 1, "write_address")
        data = logic.register(fit(data, self.word.shape()), 1, "write_data")
        slices = split(data, hdl.unsigned(self._engine.columns * self._engine.bits))
        parts = [
            logic.ram("scratchpad", self._words, (enable, address, part), read_address, hdl.C(1))
            for enable, part in zip(enables, slices)
        ]
        logic.load(self.word, hdl.Cat(parts), 1)
