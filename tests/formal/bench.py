"""A formal bench for stream components, and its proof with SymbiYosys.

The bench's inputs are free, so the solver chooses all data, stalls and resets. Its sources keep the
handshake by construction, so there is no assumption that could make a proof empty.
"""

import re
from collections import defaultdict

from amaranth import hdl
from amaranth.lib import stream

from hwexport.targets.hdl.toolchain.verilog import write_verilog
from hwexport.tools import locate

PROPERTIES = {
    "order": "An output offers the oldest elements that are due: none is repeated or invented",
    "capacity": "No more elements are taken than it can hold: none is lost",
    "delivery": "Elements that are due are offered in time, whatever `ready` does: none is lost",
    "stability": "An output keeps its beat until that is taken",
    "progress": "With all inputs valid, one is taken or an output is valid in time: no deadlock",
}
_SCRIPT = """\
[options]
mode prove
aigsmt none

[engines]
abc pdr

[script]
read_verilog -formal {names}
prep -flatten -top proof
memory_map

[files]
{paths}
"""


class Queue:
    """The reference: a shift register of elements, the oldest lowest. `put` counts at once."""

    def __init__(self, bench, bits, capacity, put, count):
        self._bench = bench
        self._bits = bits
        self._capacity = capacity
        self._stored = hdl.Signal(bits * capacity, name="stored")
        self._level = hdl.Signal(range(capacity + 1), name="level")
        self.level = self._level + count
        self.elements = self._stored | self.first(put, count) << self._level * bits

    def first(self, elements, count):
        """With all but the first `count` elements cleared."""
        starts = range(0, len(elements), self._bits)
        return hdl.Cat(
            hdl.Mux(count > n, elements[at : at + self._bits], 0) for n, at in enumerate(starts)
        )

    def keep(self, start, end):
        """The elements from `start` to `end` stay for the next cycle."""
        stay = self.first(self.elements, end) >> hdl.Value.cast(start) * self._bits
        self._bench.m.d.sync += [self._stored.eq(stay), self._level.eq(end - start)]
        self._bench.forbid("capacity", end - start > self._capacity)


class Bench(hdl.Elaboratable):
    def __init__(self, patience):
        """A component may keep anything waiting for `patience` cycles."""
        self.m = m = hdl.Module()
        self.files = {}
        self.ports = [hdl.Signal(name="clock")]
        self.may_stall = hdl.C(0)
        """A further condition under which the inputs may wait."""
        self._patience = patience
        self._faults = defaultdict(list)
        self._sources = []
        self._sinks = []
        m.domains.sync = domain = hdl.ClockDomain()
        m.d.comb += [domain.clk.eq(self.ports[0]), domain.rst.eq(self.free(1))]

    def elaborate(self, platform):
        return self.m

    def free(self, bits):
        self.ports.append(hdl.Signal(bits, name=f"free{len(self.ports)}"))
        return self.ports[-1]

    def past(self, value):
        register = hdl.Signal(len(value), name="past")
        self.m.d.sync += register.eq(value)
        return register

    def forbid(self, name, condition):
        assert name in PROPERTIES
        self._faults[name].append(condition)

    def limit(self, name, waiting):
        """Forbid that `waiting` lasts longer than the bench's patience."""
        cycles = hdl.Signal(range(self._patience + 2), name="waited")
        self.m.d.sync += cycles.eq(hdl.Mux(waiting, cycles + 1, 0))
        self.forbid(name, cycles > self._patience)

    def source(self, bits):
        """A stream of free beats. Its `fresh` is high in the first cycle of each."""
        beats = stream.Signature(bits).create(path=("source",))
        waits = self.past(beats.valid & ~beats.ready)
        self.m.d.comb += [
            beats.valid.eq(waits | self.free(1)),
            beats.payload.eq(hdl.Mux(waits, self.past(beats.payload), self.free(bits))),
        ]
        beats.fresh = beats.valid & ~waits
        self._sources.append(beats)
        return beats

    def connect(self, source, sink, payload=None):
        self.m.d.comb += [
            sink.payload.eq(source.payload if payload is None else payload),
            sink.valid.eq(source.valid),
            source.ready.eq(sink.ready),
        ]

    def sink(self, beats, stalls=True, excused=0):
        """Read an output. It may take back its beat after a cycle in which it is `excused`."""
        self.m.d.comb += beats.ready.eq(self.free(1) if stalls else 1)
        waits = self.past(beats.valid & ~beats.ready & (excused == 0))
        changed = ~beats.valid | (beats.payload != self.past(beats.payload))
        self.forbid("stability", waits & changed)
        self._sinks.append(beats)

    def drain(self, sink, *parts):
        """Each part is a queue, the bits of the beat that come from it, and how many elements."""
        is_due = hdl.Cat(queue.level >= count for queue, _, count in parts).all()
        self.forbid("order", sink.valid & ~is_due)
        self.limit("delivery", is_due & ~sink.valid)
        for queue, bits, count in parts:
            expected = queue.first(queue.elements[: len(bits)], count)
            self.forbid("order", sink.valid & (queue.first(bits, count) != expected))
            queue.keep(hdl.Mux(sink.valid & sink.ready, count, 0), queue.level)

    def prove(self, folder, only=None):
        """Whether all properties, or the one named, hold in every reachable state."""
        if self._sources:
            stalled = hdl.Cat(x.valid & ~x.ready for x in self._sources).all()
            self.limit(
                "progress",
                stalled & ~hdl.Cat(self.may_stall, *(x.valid for x in self._sinks)).any(),
            )
        faults = [x for name, own in self._faults.items() if only in (None, name) for x in own]
        inputs = ", ".join(f"input [{len(x) - 1}:0] {x.name}" for x in self.ports)
        self.ports.append(fault := hdl.Signal(name="fault"))
        self.m.d.comb += fault.eq(hdl.Cat(faults).any())
        pins = ", ".join(f".{x.name}({x.name})" for x in self.ports)
        texts = {
            name.removeprefix("rtl/"): data.decode()
            for name, data in write_verilog(lambda: self, "bench", None).items()
        }
        texts["proof.v"] = (
            f"module proof({inputs});\n  wire fault;\n  bench bench({pins});\n"
            "  always @* assert (!fault);\nendmodule\n"
        )
        texts["proof.sby"] = _SCRIPT.format(names=" ".join(texts), paths="\n".join(texts))
        for name, text in texts.items():
            (folder / name).write_text(text)
        tools = "--yosys", locate.find("yosys")[0], "--abc", "yosys-abc"
        log = locate.run(["yowasp-sby", *tools, "-f", "proof.sby"], cwd=folder).stdout
        verdict = re.search(r"DONE \((PASS|FAIL),", log)
        assert verdict, log
        return verdict[1] == "PASS"
