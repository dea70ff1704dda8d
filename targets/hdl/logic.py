"""The pieces that stages are built from: elastic registers, counters and memories."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from amaranth import hdl
from amaranth.lib import memory, stream, wiring

from hwexport.ir.bounds import Bounds, width
from hwexport.ir.graph import Array

Wire: TypeAlias = Any
"""An Amaranth value."""

_TREE_FAN_IN = 4


def shape_of(bounds: Bounds) -> Any:
    return hdl.Shape(bounds.bits, bounds.signed)


def span(lo: int, hi: int) -> Any:
    """The shape for a range. It is never empty, since Verilog has no such wire."""
    return hdl.Shape(width(int(lo), int(hi)), lo < 0)


def split(word: Wire, shape: Any) -> list[Wire]:
    fields = (word[at : at + shape.width] for at in range(0, len(word), shape.width))
    return [field.as_signed() if shape.signed else field for field in fields]


def fit(value: Wire, shape: Any) -> Wire:
    """`value` in a shape that is known to hold it."""
    value = hdl.Value.cast(value)
    if len(value) < shape.width:
        sign = value[-1] if value.shape().signed else hdl.C(0, 1)
        value = hdl.Cat(value, sign.replicate(shape.width - len(value)))
    return value[: shape.width].as_signed() if shape.signed else value[: shape.width]


def greater(a: Wire, b: Wire) -> Wire:
    return hdl.Mux(a < b, b, a)


def lesser(a: Wire, b: Wire) -> Wire:
    return hdl.Mux(a < b, a, b)


def hex_lines(words: Array, bits: int) -> bytes:
    """Rows of fields, the first one lowest, in the form that `$readmemh` reads."""
    digits = []
    for part in np.array_split(words, -(-words.size // (1 << 18)) if len(words) > 1 else 1):
        flat = (
            (part[:, :, None] >> np.arange(bits) & 1)
            .astype(np.uint8)
            .reshape(len(part), words.shape[1] * bits)
        )
        nibbles = np.pad(flat, ((0, 0), (0, -flat.shape[1] % 4))).reshape(
            len(part), -(-flat.shape[1] // 4), 4
        )
        text = np.frombuffer(b"0123456789abcdef", np.uint8)[
            nibbles @ np.array([1, 2, 4, 8], np.uint8)
        ]
        digits.append(np.pad(text[:, ::-1], ((0, 0), (0, 1)), constant_values=ord("\n")).tobytes())
    return b"".join(digits)


@dataclass(frozen=True)
class Count:
    """One loop of a nest."""

    value: Wire
    length: int
    step: Wire
    """High when the loop moves on."""

    @property
    def first(self) -> Wire:
        return self.value == 0 if self.length > 1 else hdl.C(1)

    @property
    def last(self) -> Wire:
        return self.value == self.length - 1 if self.length > 1 else hdl.C(1)

    @property
    def wraps(self) -> Wire:
        return self.step & self.last


class Logic(wiring.Component):
    """The module of one stage, with input streams `i` and the output stream `o`."""

    def __init__(
        self, inputs: Sequence[int], output: int, top: str, name: str, files: dict[str, bytes]
    ) -> None:
        members = {f"i{n}": wiring.In(stream.Signature(bits)) for n, bits in enumerate(inputs)}
        super().__init__({**members, "o": wiring.Out(stream.Signature(output))})
        self.i = [getattr(self, member) for member in members]
        self.m = hdl.Module()
        self._top, self._name, self._files, self._memories = top, name, files, 0

    def elaborate(self, platform: Any) -> Any:
        return self.m

    def wire(self, value: Wire, shape: Any = None, name: str = "w") -> Wire:
        """A name for an expression, so that it is built once however often it is used."""
        signal = hdl.Signal(shape or hdl.Value.cast(value).shape(), name=name)
        self.m.d.comb += signal.eq(value)
        return signal

    def loops(self, advance: Wire, *lengths: int) -> list[Count]:
        """Nested counters, the outermost first."""
        counts: list[Count] = []
        for length in reversed(lengths):
            value = hdl.Signal(range(length), name="count") if length > 1 else hdl.C(0, 1)
            counts.insert(0, count := Count(value, length, self.wire(advance, name="step")))
            if length > 1:
                with self.m.If(count.step):
                    self.m.d.sync += value.eq(hdl.Mux(count.last, 0, value + 1))
            advance = count.wraps
        return counts

    def follow(self, count: Count, table: Array) -> Wire:
        """`table[count]`, from a register and an adder if its steps are even."""
        steps, shape = np.unique(np.diff(table)), span(table.min(), table.max())
        if not steps.any():
            return hdl.C(int(table[0]), shape)
        if len(steps) > 1:
            self.m.submodules += (
                rom := memory.Memory(shape=shape, depth=len(table), init=table.tolist())
            )
            port = rom.read_port(domain="comb")
            self.m.d.comb += port.addr.eq(count.value)
            return port.data
        value = hdl.Signal(shape, init=int(table[0]), name="offset")
        with self.m.If(count.step):
            self.m.d.sync += value.eq(hdl.Mux(count.last, int(table[0]), value + int(steps[0])))
        return value

    def _memory(self, kind: str, role: str, depth: int, bits: int, **ports: Wire) -> Wire:
        data, address_bits = hdl.Signal(bits, name=role), width(0, depth - 1)
        for name in (name for name in ports if name.endswith("address")):
            ports[name] = fit(ports[name], hdl.unsigned(address_bits))
        self._memories += 1
        self.m.submodules[f"{kind}{self._memories}"] = hdl.Instance(
            f"{self._top}_{kind}",
            p_DEPTH=depth,
            p_WIDTH=bits,
            p_ADDRESS=address_bits,
            i_clk=hdl.ClockSignal(),
            o_data=data,
            **ports,
        )
        return data

    def rom(self, role: str, words: Array, address: Wire, enable: Wire) -> list[Wire]:
        """The fields of row `address` of `words`, a cycle after `enable`."""
        shape = span(words.min(), words.max())
        if np.all(words == words[0]):
            return [hdl.C(int(field)) for field in words[0]]
        file = f"{self._top}_{self._name}_{role}.hex"
        self._files.setdefault(file, hex_lines(words, shape.width))
        bits = words.shape[1] * shape.width
        data = self._memory(
            "rom", role, len(words), bits, p_FILE=file, i_enable=enable, i_address=address
        )
        return split(data, shape)

    def ram(self, depth: int, write: tuple[Wire, Wire, Wire], address: Wire, enable: Wire) -> Wire:
        """`write` is an enable, an address and a word. The word at `address` comes a cycle late."""
        return self._memory(
            "ram",
            "word",
            depth,
            len(write[2]),
            i_write=write[0],
            i_write_address=write[1],
            i_write_data=write[2],
            i_enable=enable,
            i_address=address,
        )


def tree_levels(count: int) -> int:
    """The registers that `Pipe.reduce` puts in the way of so many operands."""
    return 0 if count == 1 else 1 + tree_levels(-(-count // _TREE_FAN_IN))


class Pipe:
    """A chain of registers, each of which moves whenever the next is free. Gaps close up."""

    def __init__(self, logic: Logic, valid: Wire) -> None:
        self.logic, self.valid, self.depth = logic, logic.wire(valid, name="valid"), 0
        self.ready = self._free = hdl.Signal(name="ready")
        self.taken = logic.wire(self.valid & self.ready, name="taken")
        self.carried: dict[str, Wire] = {}
        """Values that travel along, delayed as the data is."""

    @property
    def enable(self) -> Wire:
        """High when the next register loads."""
        return self._free

    def register(self, values: Sequence[Wire] = (), passes: Wire = 1) -> list[Wire]:
        """Add a register. The beat goes no further unless `passes` is high."""
        m, enable = self.logic.m, self._free
        valid, self._free = hdl.Signal(name="valid"), hdl.Signal(name="ready")
        m.d.comb += enable.eq(~valid | self._free)

        def delayed(value: Wire, name: str = "r") -> Wire:
            if isinstance(value, hdl.Const):
                return value
            held = hdl.Signal(value.shape(), name=name, reset_less=True)
            m.d.sync += held.eq(value)
            return held

        with m.If(enable):
            m.d.sync += valid.eq(self.valid & passes)
            results = [delayed(value) for value in values]
            self.carried = {name: delayed(value, name) for name, value in self.carried.items()}
        self.valid, self.depth = valid, self.depth + 1
        return results

    def reduce(
        self, groups: list[list[Wire]], combine: Callable[[Wire, Wire], Wire], shape: Any
    ) -> list[Wire]:
        """Combine each group in a tree. Partial results may wrap at the width of `shape`."""

        def node(operands: Sequence[Wire]) -> Wire:
            if len(operands) == 1:
                return operands[0]
            half = len(operands) // 2
            result = combine(node(operands[:half]), node(operands[half:]))
            return self.logic.wire(result, shape if len(result) > shape.width else None)

        while (count := len(groups[0])) > 1:
            starts = range(0, count, _TREE_FAN_IN)
            held = self.register([node(g[at : at + _TREE_FAN_IN]) for g in groups for at in starts])
            groups = [held[at : at + len(starts)] for at in range(0, len(held), len(starts))]
        return [group[0] for group in groups]

    def accumulate(
        self, values: Sequence[Wire], combine: Callable[[Wire, Wire], Wire], shape: Any
    ) -> list[Wire]:
        """Combine the beats from the carried flag `first` to the flag `last` into one."""
        first, last = self.carried.pop("first"), self.carried.pop("last")
        totals = [hdl.Signal(shape, name="total", reset_less=True) for _ in values]
        with self.logic.m.If(self.valid & self.enable):
            for total, value in zip(totals, values):
                if combine is greater:
                    self.logic.m.d.sync += total.eq(hdl.Mux(first | (total < value), value, total))
                else:
                    self.logic.m.d.sync += total.eq(combine(hdl.Mux(first, 0, total), value))
        self.register(passes=last)
        return totals

    def finish(self, lanes: Sequence[Wire], shape: Any, latency: int) -> None:
        """Drive the stage's output. The timing model counts on `latency`."""
        assert self.depth == latency, f"{self.depth} registers, but a latency of {latency}"
        o = self.logic.o
        word = hdl.Cat(fit(lane, shape) for lane in lanes)
        self.logic.m.d.comb += [o.payload.eq(word), o.valid.eq(self.valid), self._free.eq(o.ready)]
