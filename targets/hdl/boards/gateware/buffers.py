"""The FIFOs between the link and the core, which make it safe to repeat any request.

Their positions count bytes modulo twice the depth, which is a power of two.
"""

from amaranth import hdl

from hwexport.targets.hdl.devices.cost import Memory
from hwexport.targets.hdl.devices.families import Fabric
from hwexport.targets.hdl.devices.layouts import lay_out
from hwexport.targets.hdl.rtl.logic import Logic, Naming, Wire

_ROLE = "buffer"


class _ByteFifo(Logic):
    """One block RAM. The output is registered, and the input stalls only while it is full."""

    def __init__(self, depth: int, fabric: Fabric, naming: Naming) -> None:
        layout = lay_out(Memory(_ROLE, depth, 8, writable=True), fabric, block=True)
        super().__init__([8], 8, naming, {_ROLE: layout})
        self._depth = depth
        self._tail = self._position("tail")
        self._head = self._position("head")

    def _position(self, name: str) -> Wire:
        return hdl.Signal(range(2 * self._depth), name=name)

    def _connect(self, oldest: Wire, end: Wire) -> None:
        """Bytes are kept from `oldest` on, and can be read up to `end`."""
        m = self.m
        (i,) = self.i
        push = self.wire(i.valid & i.ready, name="push")
        fetch = self.wire(~self.o.valid | self.o.ready, name="fetch")
        write = push, self._tail[:-1], i.payload
        m.d.comb += [
            i.ready.eq((self._tail ^ oldest) != self._depth),
            self.o.payload.eq(self.ram(_ROLE, self._depth, write, self._head[:-1], fetch)),
        ]
        with m.If(push):
            m.d.sync += self._tail.eq(self._tail + 1)
        with m.If(fetch):
            m.d.sync += self.o.valid.eq(self._head != end)
            with m.If(self._head != end):
                m.d.sync += self._head.eq(self._head + 1)


class CommitFifo(_ByteFifo):
    """Bytes reach the output two cycles after `commit`. `discard` drops those that still wait.

    Neither may come in the same cycle as a byte, or as the other.
    """

    def __init__(self, depth: int, fabric: Fabric, naming: Naming) -> None:
        super().__init__(depth, fabric, naming)
        self.header = [f"Holds {depth} bytes of an input, each until its frame has been checked."]
        self.commit = hdl.Signal(name="commit")
        self.discard = hdl.Signal(name="discard")
        self.committed = self._position("committed")
        self.free = self._position("free")
        self._connect(self._head, self.committed)
        self.m.d.sync += self.free.eq((self._head ^ depth) - self.committed)
        with self.m.If(self.commit):
            self.m.d.sync += self.committed.eq(self._tail)
        with self.m.If(self.discard):
            self.m.d.sync += self._tail.eq(self.committed)


class ReplayFifo(_ByteFifo):
    """Keeps the bytes that were read. `seek` frees those before `position`, and reads on there."""

    def __init__(self, depth: int, fabric: Fabric, naming: Naming) -> None:
        super().__init__(depth, fabric, naming)
        self.header = [f"Holds {depth} bytes of an output, each until the host has received it."]
        self.seek = hdl.Signal(name="seek")
        self.position = self._position("position")
        self.held = self._position("held")
        oldest = self._position("oldest")
        self._connect(oldest, self._tail)
        self.m.d.sync += self.held.eq(self._tail - oldest)
        with self.m.If(self.seek):
            self.m.d.sync += [oldest.eq(self.position), self._head.eq(self.position)]
            self.m.d.sync += self.o.valid.eq(0)
