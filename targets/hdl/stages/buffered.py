"""The ring buffer behind windows and reorderings."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from amaranth import hdl

from hwexport.targets.hdl.logic import Logic, Pipe, Wire
from hwexport.targets.hdl.stage import Cost, Stage

WRITE_DELAY = 1
"""The cycles from a beat's arrival until it can be read."""
RELEASE_DELAY = 2
"""The cycles from a job's last read until its room can be written."""


@dataclass(eq=False)
class Buffered(Stage):
    """Its input is written round a buffer, and read in any order."""

    depth: int = field(default=2, kw_only=True)
    """A power of two, which the timing model sets."""

    paced: ClassVar[bool] = True

    def buffer_cost(self, ports: int) -> Cost:
        pointer = (self.inputs[0].beats + self.depth).bit_length() + 2
        control = Cost(lut=(9 + 2 * ports) * pointer, ff=(7 + ports) * pointer)
        return Cost.of_memory(self.depth, self.inputs[0].width, True) * ports + control

    def read(
        self,
        logic: Logic,
        pipe: Pipe,
        done: Wire,
        addresses: Sequence[Wire],
        need: Wire,
        keep: Wire,
    ) -> tuple[Pipe, list[Wire]]:
        """Serve the requests that `pipe` offers, and give a pipe that holds the words read.

        Addresses count beats from the start of the sample, which ends when `done` is high.
        A request waits until `need` beats are there, and frees those before `keep`.
        """
        m, (i,), beats = logic.m, logic.i, self.inputs[0].beats
        # Pointers wrap, with enough bits to tell which of two is ahead.
        pointer = hdl.unsigned((beats + self.depth).bit_length() + 2)
        base, written, oldest = (hdl.Signal(pointer, name=n) for n in ("base", "written", "oldest"))
        with m.If(done):
            m.d.sync += base.eq(base + beats)
        offsets = need, keep, *addresses
        need, keep, *addresses = pipe.register([logic.wire(base + x, pointer) for x in offsets])
        with m.If(pipe.valid):
            m.d.sync += oldest.eq(keep)

        push = logic.wire(i.valid & i.ready, name="push")
        m.d.comb += i.ready.eq(logic.wire(written - oldest - self.depth, pointer)[-1])
        m.d.sync += written.eq(written + push)
        arrived = ~logic.wire(written - need, pointer)[-1]
        reads = Pipe(logic, pipe.valid & arrived)
        reads.carried = pipe.carried
        m.d.comb += pipe.enable.eq(reads.ready & arrived)
        write = push, written, i.payload
        return reads, [logic.ram(self.depth, write, at, reads.enable) for at in addresses]
