"""The Amaranth module of one stage, with helpers for registers, counters, tables and memories."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
from amaranth import hdl
from amaranth.lib import memory, stream, wiring

from hwexport.ir.bounds import Bounds, width
from hwexport.ir.factors import ceil_div
from hwexport.ir.graph import Array
from hwexport.targets.hdl.devices.layouts import MemoryLayout
from hwexport.targets.hdl.rtl.loading import LoadBus, LoadedRom
from hwexport.targets.hdl.rtl.roms import Rom

Wire: TypeAlias = Any
"""An Amaranth value."""

MAX_RUNS = 6
"""A table with more runs of equal values than this becomes a ROM instead of comparisons."""
_MAX_GATE_COUNTER = 6


def shape_of(bounds: Bounds) -> Any:
    return hdl.Shape(bounds.bits, bounds.signed)


def span(lo: int, hi: int) -> Any:
    """The shape that holds `lo` to `hi`. It has at least one bit, as Verilog requires."""
    return hdl.Shape(width(int(lo), int(hi)), lo < 0)


def split(word: Wire, shape: Any) -> list[Wire]:
    fields = (word[at : at + shape.width] for at in range(0, len(word), shape.width))
    return [field.as_signed() if shape.signed else field for field in fields]


def fit(value: Wire, shape: Any) -> Wire:
    """`value`, truncated or extended to `shape`."""
    value = hdl.Value.cast(value)
    if value.shape() == shape:
        return value
    if len(value) < shape.width:
        sign = value[-1] if value.shape().signed else hdl.C(0, 1)
        value = hdl.Cat(value, sign.replicate(shape.width - len(value)))
    return value[: shape.width].as_signed() if shape.signed else value[: shape.width]


def at_least(x: Wire, limit: int) -> Wire:
    """`x >= limit` as gates. Synthesis would spend a carry chain on the comparison."""
    if x.shape().signed:
        x, limit = hdl.Cat(x[:-1], ~x[-1]), limit + (1 << len(x) - 1)
    if not 0 < limit < 1 << len(x):
        return hdl.C(limit <= 0, 1)
    result = None
    at = 0
    for one, run in itertools.groupby(limit >> bit & 1 for bit in range(len(x))):
        bits = x[at : at + len(list(run))]
        at += len(bits)
        if one:
            result = bits.all() if result is None else bits.all() & result
        elif result is not None:
            result = bits.any() | result
    return result


def in_luts(index: Wire, entries: Sequence[int], bits: int) -> Wire:
    """`entries[index]` as one truth table per result bit, which synthesis maps straight to LUTs."""
    columns = (sum((x >> bit & 1) << at for at, x in enumerate(entries)) for bit in range(bits))
    return hdl.Cat((hdl.C(column, 1 << len(index)) >> index)[0] for column in columns)


def add_with_carry(a: Wire, b: Wire, carry: Wire) -> Wire:
    """`a + b + carry` in one carry chain as wide as `a`. Written plainly, it would take two."""
    return (hdl.Cat(1, a) + hdl.Cat(carry, fit(b, a.shape())))[1 : len(a) + 1]


def incremented(x: Wire) -> Wire:
    """`x + 1`, wrapping. A short one is gates, which are quicker to reach than a carry chain."""
    if len(x) > _MAX_GATE_COUNTER:
        return fit(x + 1, x.shape())
    return x ^ hdl.Cat(1, *(x[:bit].all() for bit in range(1, len(x))))


@dataclass(frozen=True)
class LoopCounter:
    """The counter of one loop in a nest."""

    value: Wire
    last: Wire
    step: Wire
    """High in the cycles in which the counter advances."""


@dataclass(frozen=True)
class Naming:
    """The names that a stage's memory modules and ROM files are given."""

    top: str
    stage: str
    files: dict[str, bytes]
    """The ROM files of the whole design, by name. Each stage adds its own."""
    bus: LoadBus = field(default_factory=LoadBus)
    """The same for the memories that are loaded at run time."""


class _Submodule(hdl.Elaboratable):
    def __init__(self, header: list[str]) -> None:
        self.header = header
        self.m = hdl.Module()

    def elaborate(self, platform: Any) -> Any:
        return self.m


class Logic(wiring.Component):
    """The module of one stage, with input streams `i` and the output stream `o`."""

    def __init__(
        self,
        inputs: Sequence[int],
        output: int,
        naming: Naming,
        layouts: Mapping[str, MemoryLayout],
    ) -> None:
        members = {f"i{n}": wiring.In(stream.Signature(bits)) for n, bits in enumerate(inputs)}
        super().__init__({**members, "o": wiring.Out(stream.Signature(output))})
        self.i = [getattr(self, member) for member in members]
        self.o: Any
        self.m = hdl.Module()
        self._naming = naming
        self._layouts = layouts
        self.header: list[str] = []
        """The lines of the comment above the module."""
        self.ready_is_registered = False
        self._next: dict[int, Wire] = {}
        """By a register's `id`, its next value."""
        self._numbers = Counter[str]()
        self._submodules: dict[str, _Submodule] = {}

    def elaborate(self, platform: Any) -> Any:
        return self.m

    def numbered(self, name: str) -> str:
        """A name for the next of several things of one kind."""
        self._numbers[name] += 1
        return f"{name}{self._numbers[name] - 1}"

    @contextmanager
    def within(self, name: str, header: list[str]) -> Iterator[None]:
        """Put the logic that is built meanwhile into a submodule."""
        outer = self.m
        if name not in self._submodules:
            outer.submodules[name] = self._submodules[name] = _Submodule(header)
        self.m = self._submodules[name].m
        yield
        self.m = outer

    def wire(self, value: Wire, shape: Any = None, name: str = "") -> Wire:
        """Assign an expression to a signal, so that it is built once however often it is used."""
        signal = hdl.Signal(shape or hdl.Value.cast(value).shape(), name=name)
        self.m.d.comb += signal.eq(value)
        return signal

    def load(self, register: Wire, value: Wire, enable: Wire) -> None:
        following = hdl.Mux(enable, fit(value, register.shape()), register)
        self.m.d.sync += register.eq(following)
        if self.ready_is_registered:
            self._next[id(register)] = following

    def skid_before(self, sink: Any) -> Any:
        """A stream that reaches `sink` through a skid buffer, so that its `ready` is a register."""
        source = stream.Signature(len(sink.payload)).create(path=("result",))
        source.ready = empty = hdl.Signal(init=1, name="skid_empty")
        word = hdl.Mux(empty, source.payload, self.register(source.payload, empty, "skid_data"))
        self.m.d.comb += [sink.valid.eq(source.valid | ~empty), sink.payload.eq(word)]
        self.load(empty, sink.ready | ~sink.valid, 1)
        return source

    @contextmanager
    def registering_ready(self, wanted: bool, decoupled: bool = False) -> Iterator[None]:
        """If `wanted`, `o` is meanwhile the input of a skid buffer on the real output.

        Its `ready` is then known a cycle ahead, so a pipeline's enables can be registers. So can
        those of a `decoupled` pipeline, which do not read `ready`.
        """
        output = self.o
        self.ready_is_registered = wanted or decoupled
        self.o = self.skid_before(output) if wanted else output
        yield
        self.o = output

    def ahead(self, register: Wire) -> Wire:
        """What enables are worked out from: the next value if they are registers, else this one."""
        if isinstance(register, hdl.Const) or not self.ready_is_registered:
            return register
        return self._next[id(register)]

    def register(self, value: Wire, enable: Wire, name: str) -> Wire:
        """`value` through a data register. It has no reset, so synthesis can move it into a DSP."""
        if isinstance(value, hdl.Const):
            return value
        register = hdl.Signal(value.shape(), name=name, reset_less=True)
        self.load(register, value, enable)
        return register

    def loops(self, advance: Wire, **lengths: int) -> list[LoopCounter]:
        """Nested counters, the outermost first. Each is named for what it counts."""
        counts: list[LoopCounter] = []
        lasts: list[Wire] = []  # together: the inner loops are one step from their end
        step = advance
        for name, length in reversed(lengths.items()):
            if length == 1:
                counts.insert(0, LoopCounter(hdl.C(0, 1), hdl.C(1, 1), step))
                continue
            value = hdl.Signal(range(length), name=f"{name}_count")
            last = hdl.Signal(name=f"last_{name}")
            counts.insert(0, LoopCounter(value, last, step))
            self.load(last, value == length - 2, step)
            if lasts:  # a register keeps a deep nest from becoming a chain of LUTs
                ends = hdl.Signal(name=f"{name}_ends")
                self.load(ends, hdl.Cat(*lasts, last).all(), advance)
            else:
                ends = last
            lasts.append(last if lasts else value == length - 2)
            restart = self.wire(advance & ends, name=f"{name}_restarts")
            following = hdl.Mux(step, incremented(value), value)
            # Written as a reset, the restart needs no LUT between the carry chain and the register.
            is_short = length < 1 << len(value)
            self.m.d.sync += value.eq(hdl.Mux(restart, 0, following) if is_short else following)
            step = restart
        return counts

    def entry(self, table: Array, index: Wire) -> Wire:
        """`table[index]`, combinationally."""
        shape = span(table.min(), table.max())
        changes = np.flatnonzero(np.diff(table)) + 1
        if len(changes) < MAX_RUNS:
            value = hdl.C(int(table[0]), shape)
            for start in changes.tolist():
                value = hdl.Mux(at_least(index, start), hdl.C(int(table[start]), shape), value)
            return value
        whole = np.pad(table, (0, (1 << len(index)) - len(table)), "edge").tolist()
        rom = memory.Memory(shape=shape, depth=len(whole), init=whole)
        self.m.submodules[self.numbered("table")] = rom
        port = rom.read_port(domain="comb")
        self.m.d.comb += port.addr.eq(index)
        return port.data

    def instance(self, kind: str, name: str, **ports: Wire) -> None:
        """Add a clocked instance of one of the modules that `toolchain/` has as Verilog."""
        module = f"{self._naming.top}_{kind}"
        self.m.submodules[name] = hdl.Instance(module, i_clk=hdl.ClockSignal(), **ports)

    def _memory(self, kind: str, role: str, depth: int, bits: int, **ports: Wire) -> Wire:
        data = hdl.Signal(bits, name=role)
        address_bits = width(0, depth - 1)
        for name in (name for name in ports if name.endswith("address")):
            ports[name] = fit(ports[name], hdl.unsigned(address_bits))
        self.m.submodules[self.numbered(f"{role}_{kind}")] = hdl.Instance(
            f"{self._naming.top}_{self._layouts[role].style}_{kind}",
            p_DEPTH=depth,
            p_WIDTH=bits,
            p_ADDRESS=address_bits,
            i_clk=hdl.ClockSignal(),
            o_data=data,
            **ports,
        )
        return data

    def _selected(self, words: Sequence[Wire], index: Wire, enable: Wire, name: str) -> Wire:
        """Of the words that memories give a cycle after `enable`, the one at `index`."""
        for bit in self.register(index, enable, name):
            pairs = zip(words[::2], [*words[1::2], words[-1]])
            words = [a if a is b else self.wire(hdl.Mux(bit, b, a)) for a, b in pairs]
        return words[0]

    def _loaded(self, role: str, rom: LoadedRom, address: Wire, enable: Wire) -> Wire:
        port = self._naming.bus.port(f"{self._naming.stage}_{role}", rom)
        if rom.depth == 1:
            register = hdl.Signal(rom.width, name=role, reset_less=True)
            self.load(register, port.data, port.write)
            return register
        return self.ram(role, rom.depth, (port.write, port.address, port.data), address, enable)

    def rom(self, role: str, rom: Rom, address: Wire, enable: Wire) -> list[Wire]:
        """The fields of row `address`, a cycle after `enable`."""
        if isinstance(rom, LoadedRom):
            return rom.fields(self._loaded(role, rom, address, enable))
        tiled = rom.tiled(self._layouts[role].depth) if rom.width else rom
        word = None
        if tiled.width:
            file = f"{self._naming.top}_{self._naming.stage}_{role}.hex"
            if file not in self._naming.files:
                self._naming.files[file] = tiled.hex_lines()
            ports = {"p_FILE": file, "i_enable": enable, "i_address": address}
            word = self._memory("rom", role, tiled.depth, tiled.width, **ports)
        if tiled is rom:
            return rom.fields(word)
        shapes = list(map(span, rom.lo, rom.hi))
        fields = tiled.fields(word)
        tiles = [
            hdl.Cat(map(fit, fields[at : at + len(shapes)], shapes))
            for at in range(0, len(fields), len(shapes))
        ]
        row = self._selected(tiles, address[width(0, tiled.depth - 1) :], enable, f"{role}_tile")
        starts = itertools.accumulate((shape.width for shape in shapes), initial=0)
        return [fit(row[at : at + shape.width], shape) for at, shape in zip(starts, shapes)]

    def ram(
        self, role: str, depth: int, write: tuple[Wire, Wire, Wire], address: Wire, enable: Wire
    ) -> Wire:
        """A simple dual-port RAM. `write` is (enable, address, data). A read takes one cycle."""
        writes, place, data = write
        rows = min(self._layouts[role].depth, depth)
        low = width(0, rows - 1)
        bits = width(0, depth - 1)
        banks = []
        for bank in range(ceil_div(depth, rows)):
            ports = {
                "i_write": writes & (place[low:bits] == bank) if rows < depth else writes,
                "i_write_address": place,
                "i_write_data": data,
                "i_enable": enable,
                "i_address": address,
            }
            banks.append(self._memory("ram", role, rows, len(data), **ports))
        if rows == depth:
            return banks[0]
        return self._selected(banks, address[low:bits], enable, f"{role}_bank")
