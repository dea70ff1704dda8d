"""Writes the memory image into the board's DRAM, and releases the core once it reads back right."""

from typing import Any

from amaranth import hdl
from amaranth.lib import stream, wiring
from amaranth.lib.crc.catalog import CRC32_ISO_HDLC

from hwexport.targets.hdl.boards.protocol import MEMORY_REQUEST, MemoryCommand

WORD_PORT = wiring.Signature(
    {
        "valid": wiring.Out(1),
        "ready": wiring.In(1),
        "writes": wiring.Out(1),
        "address": wiring.Out(24),
        "write_data": wiring.Out(16),
        "written": wiring.In(1),
        "read_data": wiring.In(16),
        "read": wiring.In(1),
    }
)
"""LiteDRAM's native port. `written` and `read` are high for a cycle when a word's data moves."""


class ImageLoader(wiring.Component):
    """Takes requests as bytes on `i`, and answers each check with one byte on `o`.

    A check reads a word in every cycle that the memory allows. Once `released` is high, no request
    is taken until the next reset, so the image cannot change under the core.
    """

    def __init__(self, image_words: int) -> None:
        streams = {"i": wiring.In(stream.Signature(8)), "o": wiring.Out(stream.Signature(8))}
        flags = {"memory_ready": wiring.In(1), "released": wiring.Out(1)}
        super().__init__({**streams, **flags, "word": wiring.Out(WORD_PORT)})
        self.header = [f"Loads and checks a memory image of {image_words} words."]
        self._image_words = image_words

    def elaborate(self, platform: Any) -> Any:
        m = hdl.Module()
        word = self.word
        m.submodules.crc = crc = CRC32_ISO_HDLC(data_width=len(word.read_data)).create()
        command = hdl.Signal(8, name="command")
        address, unasked, checksum = (
            hdl.Signal(32, name=name) for name in ("address", "words_left", "checksum")
        )
        fields = hdl.Cat(command, address, unasked, checksum)
        index = hdl.Signal(range(MEMORY_REQUEST.size), name="byte_index")
        unread = hdl.Signal(len(word.address) + 1, name="unread")
        advance = [address.eq(address + 1), unasked.eq(unasked - 1)]
        m.d.comb += word.address.eq(address)
        m.d.sync += [crc.data.eq(word.read_data), crc.valid.eq(word.read)]

        def take_byte(register: Any, count: int, following: str) -> None:
            m.d.comb += self.i.ready.eq(1)
            with m.If(self.i.valid):
                m.d.sync += [
                    register.eq(hdl.Cat(register[8:], self.i.payload)),
                    index.eq(index + 1),
                ]
                with m.If(index == count - 1):
                    m.d.sync += index.eq(0)
                    m.next = following

        with m.FSM(name="loader"):
            with m.State("WAKING"), m.If(self.memory_ready):
                m.next = "REQUEST"
            with m.State("REQUEST"):
                take_byte(fields, MEMORY_REQUEST.size, "DECODE")
            with m.State("DECODE"):
                m.d.comb += crc.start.eq(1)
                m.d.sync += unread.eq(unasked)
                with m.If(command == MemoryCommand.RELEASE):
                    m.d.sync += [address.eq(0), unasked.eq(self._image_words)]
                    m.d.sync += unread.eq(self._image_words)
                with m.If(command != MemoryCommand.STORE):
                    m.next = "CHECK"
                with m.Elif(unasked != 0):
                    m.next = "DATA"
                with m.Else():
                    m.next = "REQUEST"
            with m.State("DATA"):
                take_byte(word.write_data, len(word.write_data) // 8, "STORE")
            with m.State("STORE"):
                m.d.comb += [word.valid.eq(1), word.writes.eq(1)]
                with m.If(word.ready):
                    m.d.sync += advance
                    m.next = "STORING"
            with m.State("STORING"), m.If(word.written):
                m.next = "DECODE"
            with m.State("CHECK"):
                m.d.comb += word.valid.eq(unasked != 0)
                with m.If(word.valid & word.ready):
                    m.d.sync += advance
                with m.If(crc.valid):
                    m.d.sync += unread.eq(unread - 1)
                with m.If(unread == 0):
                    m.d.sync += self.o.payload.eq(crc.crc == checksum)
                    m.next = "ANSWER"
            with m.State("ANSWER"):
                m.d.comb += self.o.valid.eq(1)
                with m.If(self.o.ready & self.o.payload[0] & (command == MemoryCommand.RELEASE)):
                    m.next = "RELEASED"
                with m.Elif(self.o.ready):
                    m.next = "REQUEST"
            with m.State("RELEASED"):
                m.d.sync += self.released.eq(1)
        return m
