"""Writes a stream of weights into the memories of a reloadable core, between samples."""

from collections.abc import Mapping, Sequence
from typing import Any

from amaranth import hdl
from amaranth.lib.crc.catalog import CRC32_ETHERNET

from hwexport.ir.bounds import width
from hwexport.ir.factors import ceil_div
from hwexport.sim.ports import StreamPort
from hwexport.targets.hdl.dataflow.network import Network
from hwexport.targets.hdl.devices.cost import Cost
from hwexport.targets.hdl.rtl.loading import LoadBus
from hwexport.targets.hdl.rtl.logic import Wire, in_luts

_SAMPLE_BITS = 16
"""Samples are counted modulo 2^16, which is more than can be under way."""


def loader_cost(network: Network) -> Cost:
    """The loader and the idle detector, if the network has memories to load."""
    rows = [x for stage in network.stages for x in stage.resources.loaded_widths]
    if not rows:
        return Cost()
    ports = len(network.inputs) + len(network.outputs)
    return Cost(150 + 3 * len(rows) + 30 * ports, 80 + len(rows) + 25 * ports + max(rows))


class IdleDetector(hdl.Elaboratable):
    """`idle` is high if every sample that was begun has left, and no input offers another."""

    def __init__(
        self, inputs: Sequence[tuple[Any, StreamPort]], outputs: Sequence[tuple[Any, StreamPort]]
    ) -> None:
        self.header = ["Counts the samples on each port, to tell when the core is empty."]
        self.m = m = hdl.Module()
        settled: list[Wire] = []
        counts = []
        for stream, port in (*inputs, *outputs):
            beat = hdl.Signal(width(0, port.beats - 1), name=f"{port.prefix}_beats")
            count = hdl.Signal(_SAMPLE_BITS, name=f"{port.prefix}_samples")
            last = beat == port.beats - 1
            with m.If(stream.valid & stream.ready):
                m.d.sync += [beat.eq(hdl.Mux(last, 0, beat + 1)), count.eq(count + last)]
            counts.append(count)
            settled += beat == 0, count == counts[0]
        offered = hdl.Cat(stream.valid for stream, _ in inputs).any()
        was_idle = hdl.Signal(name="was_idle")
        self.idle = hdl.Signal(name="idle")
        m.d.sync += was_idle.eq(hdl.Cat(settled).all() & ~offered)
        m.d.comb += self.idle.eq(was_idle & ~offered)

    def elaborate(self, platform: Any) -> Any:
        return self.m


class Loader(hdl.Elaboratable):
    """Takes a byte a cycle, and pauses for one cycle between memories.

    `loading` is high from a reset until an image is in, and during each later load. The stages
    are held in reset meanwhile, so no register keeps a value that came from the old weights.
    """

    def __init__(self, bus: LoadBus, loading: Wire, idle: Wire, alive: Wire) -> None:
        self.header = ["Writes the image on s_weights into the memories, and gives its CRC-32."]
        self.m = hdl.Module()
        self._bus = bus
        self._loading = loading
        self._idle = idle
        self._alive = alive
        self._fetch = hdl.Signal(init=1, name="between_memories")
        self._take = hdl.Signal(name="byte_taken")
        self._byte = hdl.Signal(8, name="load_byte")
        self._answers = hdl.Signal(name="checksum_due")

    def elaborate(self, platform: Any) -> Any:
        return self.m

    def _counted(self, name: str, length: int, step: Wire) -> tuple[Wire, Wire]:
        """A counter that wraps at `length`, and whether it is at its last value."""
        if length == 1:
            return hdl.C(0, 1), hdl.C(1, 1)
        count = hdl.Signal(range(length), name=name)
        with self.m.If(step):
            self.m.d.sync += count.eq(hdl.Mux(count == length - 1, 0, count + 1))
        return count, count == length - 1

    def take_from(self, port: StreamPort, pins: Mapping[str, Wire]) -> None:
        m = self.m
        wanted = self._loading & ~self._fetch
        lane, last = self._counted("weights_lane", port.beat_bytes, self._take)
        m.d.comb += [
            self._take.eq(wanted & pins["tvalid"]),
            self._byte.eq(pins["tdata"].word_select(lane, 8)),
            pins["tready"].eq(wanted & last & self._alive),
        ]
        with m.If(pins["tvalid"] & self._idle & ~self._answers):
            m.d.sync += self._loading.eq(1)
        self._write_rows(port.beat_bytes)

    def _write_rows(self, beat_bytes: int) -> None:
        m = self.m
        ports = list(self._bus.ports.values())
        shapes = [(port.rom.depth, ceil_div(port.rom.width, 8)) for port in ports]
        if padding := -sum(rows * size for rows, size in shapes) % beat_bytes:
            shapes.append((1, padding))
        advance = self._loading & self._fetch
        memory, done = self._counted("memory", len(shapes) + 1, advance)
        last_row, last_byte = (
            in_luts(memory, [n - 1 for n in column], width(0, max(column) - 1))
            for column in zip(*shapes)
        )
        rows_left = hdl.Signal(len(last_row), name="rows_left", reset_less=True)
        address = hdl.Signal(len(last_row), name="row", reset_less=True)
        row_bytes = hdl.Signal(len(last_byte), name="last_byte", reset_less=True)
        bytes_left = hdl.Signal(len(last_byte), name="bytes_left", reset_less=True)
        word = hdl.Signal(max(port.rom.width for port in ports), name="row_data", reset_less=True)
        chosen = hdl.Signal(len(ports), name="chosen_memory")
        write = hdl.Signal(name="row_complete")

        m.d.sync += write.eq(self._take & (bytes_left == 0))
        with m.If(write):
            m.d.sync += address.eq(address + 1)
        with m.If(self._take):
            m.d.sync += [word.eq(hdl.Cat(self._byte, word)), bytes_left.eq(bytes_left - 1)]
            with m.If(bytes_left == 0):
                m.d.sync += [bytes_left.eq(row_bytes), rows_left.eq(rows_left - 1)]
                m.d.sync += self._fetch.eq(rows_left == 0)
        with m.If(advance):
            m.d.sync += [rows_left.eq(last_row), row_bytes.eq(last_byte), bytes_left.eq(last_byte)]
            m.d.sync += [address.eq(0), chosen.eq(hdl.Cat(memory == 0, chosen))]
            m.d.sync += [self._fetch.eq(done), self._loading.eq(~done), self._answers.eq(done)]
        for port, own in zip(ports, chosen):
            m.d.comb += [port.write.eq(write & own), port.address.eq(address), port.data.eq(word)]

    def answer_on(self, port: StreamPort, pins: Mapping[str, Wire]) -> None:
        m = self.m
        m.submodules.crc = crc = CRC32_ETHERNET(8).create()
        m.d.comb += [
            crc.start.eq(~self._loading & ~self._answers),
            crc.valid.eq(self._take),
            crc.data.eq(self._byte),
        ]
        moved = self._answers & pins["tready"]
        beat, last = self._counted("checksum_beat", port.beats, moved)
        m.d.comb += [
            pins["tdata"].eq(crc.crc.word_select(beat, min(len(pins["tdata"]), len(crc.crc)))),
            pins["tvalid"].eq(self._answers & self._alive),
            pins["tlast"].eq(last),
        ]
        if "tkeep" in pins:
            m.d.comb += pins["tkeep"].eq(port.last_keep)
        with m.If(moved & last):
            m.d.sync += self._answers.eq(0)
