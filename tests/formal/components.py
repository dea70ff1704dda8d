"""Each stream component on a formal bench, with what it must do to its elements.

Components that never look at their data get elements of one bit, which is enough to tell any two
apart: the solver can set one element and clear all others.
"""

from functools import partial

import numpy as np
from amaranth import hdl
from amaranth.lib import stream

from hwexport.ir.bounds import Bounds
from hwexport.sim.ports import StreamPort
from hwexport.targets.hdl.boards.gateware.buffers import CommitFifo, ReplayFifo
from hwexport.targets.hdl.boards.gateware.stuffing import Stuffer, Unstuffer
from hwexport.targets.hdl.boards.protocol import FLAG
from hwexport.targets.hdl.dataflow.resync import FrameGuard
from hwexport.targets.hdl.dataflow.stage import StreamType
from hwexport.targets.hdl.dataflow.stages.adapters import Narrow, Skid, Widen
from hwexport.targets.hdl.dataflow.stages.movement import Fifo, Interleave, Register, Shuffle
from hwexport.targets.hdl.dataflow.top import Shell
from hwexport.targets.hdl.devices.families import XC7, Fabric
from hwexport.targets.hdl.devices.layouts import lay_out
from hwexport.targets.hdl.rtl.logic import Logic, Naming
from tests.formal.bench import Bench, Queue

FABRIC = Fabric(XC7, 100)
NAMING = Naming("bench", "component", {})


def _bits(channels, lanes):
    return StreamType(1, channels, lanes, Bounds.of(0, 1))


def _skid_stage():
    return Skid("", FABRIC, [_bits(3, 1)], _bits(3, 1))


def _counter(bench, advance, length):
    count = hdl.Signal(range(max(length, 2)), name="count")
    with bench.m.If(advance):
        bench.m.d.sync += count.eq(hdl.Mux(count == length - 1, 0, count + 1))
    return count


def _lanes_in_use(bench, advance, kind):
    """A row's last beat may be partly filled."""
    is_last = _counter(bench, advance, kind.row_beats) == kind.row_beats - 1
    return hdl.Mux(is_last, (kind.channels - 1) % kind.lanes + 1, kind.lanes)


def _mounted(stage, capacity, registers_ready=False):
    """The bench, the stage's output, and a queue for each input."""
    bench = Bench(patience=4)
    if registers_ready:
        stage.register_ready()
    stage.layouts = {memory.role: lay_out(memory, FABRIC, block=True) for memory in stage.memories}
    logic = Logic([x.width for x in stage.inputs], stage.output.width, NAMING, stage.layouts)
    stage.build(logic)
    bench.m.submodules.component = logic
    bench.sink(logic.o)
    queues = []
    for kind, i in zip(stage.inputs, logic.i):
        bench.connect(source := bench.source(kind.width), i)
        count = hdl.Mux(source.fresh, _lanes_in_use(bench, source.fresh, kind), 0)
        queues.append(Queue(bench, 1, capacity, source.payload, count))
    return bench, logic.o, queues


def _in_order(stage, capacity, registers_ready=False):
    bench, o, (queue,) = _mounted(stage, capacity, registers_ready)
    bench.drain(o, (queue, o.payload, _lanes_in_use(bench, o.valid & o.ready, stage.output)))
    return bench


def fifo(depth, registers_ready=False):
    stage = Fifo.before(_skid_stage(), _bits(3, 1))
    stage.depth = depth
    return _in_order(stage, depth + 3 + registers_ready, registers_ready)


def skid_buffer():
    return _in_order(_skid_stage(), 2)


def register():
    return _in_order(Register.before(_skid_stage(), _bits(3, 1)), 2)


def adapter(channels, before, after):
    kind = Narrow if after < before else Widen
    stage = kind("", FABRIC, [_bits(channels, before)], _bits(channels, after))
    return _in_order(stage, before + after)


def join(registers_ready=False):
    stage = Shuffle("", FABRIC, [_bits(1, 1), _bits(1, 1)], _bits(2, 2), np.arange(2))
    bench, o, queues = _mounted(stage, 2 + registers_ready, registers_ready)
    bench.drain(o, *((queue, o.payload[n], 1) for n, queue in enumerate(queues)))
    return bench


def concatenation():
    stage = Interleave("", FABRIC, [_bits(1, 1), _bits(2, 1)], _bits(3, 1), [1, 2])
    bench, o, (first, second) = _mounted(stage, 2)
    place = _counter(bench, o.valid & o.ready, 3)
    bench.drain(o, (first, o.payload, place == 0), (second, o.payload, place != 0))
    return bench


def fork():
    bench = Bench(patience=0)
    source = bench.source(1)
    sinks = [stream.Signature(1).create(path=(f"sink{n}",)) for n in range(3)]
    Shell.fork(bench, source, sinks)
    for sink in sinks:
        bench.sink(sink)
        bench.drain(sink, (Queue(bench, 1, 1, source.payload, source.fresh), sink.payload, 1))
    return bench


def _flagged(bench, flag, is_owed):
    """`flag` must pulse once for each frame that calls for it."""
    owed = Queue(bench, 1, 2, hdl.C(1), is_owed)
    bench.forbid("order", flag & (owed.level == 0))
    owed.keep(flag, owed.level)


def frame_guard(signal, beats=3):
    """A beat's second bit is its `tlast` or its `tuser`."""
    bench = Bench(patience=0)
    m = bench.m
    port = StreamPort("s_axis_x", beats, 1, 8, False, resync=signal)
    m.submodules.component = guard = FrameGuard(port)
    source = bench.source(2)
    data, mark = source.payload
    bench.connect(source, guard.i, data)
    m.d.comb += getattr(guard, signal).eq(mark)
    bench.sink(guard.o)
    # The beats of the frame before this one. It stops one past a whole frame's.
    seen = hdl.Signal(range(beats + 2), init=beats * (signal == "tuser"), name="seen")
    onward = hdl.Mux(seen > beats, seen, seen + 1)
    room = hdl.Mux(seen < beats, (beats - seen).as_unsigned()[:2], 0)
    if signal == "tlast":
        following = hdl.Mux(mark, 0, onward)
        elements = hdl.Cat(data, hdl.C(0, beats))
        count = hdl.Mux(mark, room, room != 0)
        is_short = mark & (room > 1)
        is_long = ~mark & (room == 1)
    else:
        following = hdl.Mux(mark, 1, onward)
        elements = data << hdl.Mux(mark, room, 0)
        count = hdl.Mux(mark, room + 1, room != 0)
        is_short = mark & (room != 0)
        is_long = ~mark & (seen == beats)
    with m.If(source.fresh):
        m.d.sync += seen.eq(following)
    queue = Queue(bench, 1, 2 * beats - 1, elements, hdl.Mux(source.fresh, count, 0))
    bench.drain(guard.o, (queue, guard.o.payload[0], 1))
    _flagged(bench, guard.short, source.fresh & is_short)
    _flagged(bench, guard.long, source.fresh & is_long)
    return bench


def _symbol(payload):
    """A flag has no data."""
    return hdl.Mux(payload[8], 256, payload)


def stuffing():
    """Symbols pass a stuffer and an unstuffer, and only flags look like flags in between."""
    bench = Bench(patience=1)
    bench.m.submodules.stuffer = stuffer = Stuffer()
    bench.m.submodules.unstuffer = unstuffer = Unstuffer()
    bench.connect(source := bench.source(9), stuffer.i)
    bench.connect(stuffer.o, unstuffer.i)
    bench.sink(unstuffer.o)
    bench.forbid("order", stuffer.o.valid & ((stuffer.o.payload == FLAG) != source.payload[8]))
    queue = Queue(bench, 9, 1, _symbol(source.payload), source.fresh)
    bench.drain(unstuffer.o, (queue, _symbol(unstuffer.o.payload), 1))
    return bench


def recovery():
    """After any bytes at all, a flag leaves an unstuffer as it is after a reset."""
    bench = Bench(patience=0)
    m = bench.m
    source = bench.source(8)
    is_flag = source.valid & (source.payload == FLAG)
    m.submodules.component = tried = Unstuffer()
    fresh = Unstuffer()
    m.submodules.fresh = hdl.ResetInserter(is_flag)(fresh)
    bench.connect(source, tried.i)
    bench.sink(tried.o, stalls=False)
    m.d.comb += [fresh.i.payload.eq(source.payload), fresh.i.valid.eq(source.valid)]
    m.d.comb += fresh.o.ready.eq(1)
    bench.forbid("order", is_flag & ~(tried.o.valid & tried.o.payload[8]))
    bench.forbid("order", tried.o.valid & (tried.o.payload != fresh.o.payload))
    return bench


def commit_fifo(depth=2):
    """Exactly the committed bytes come out, and `free` never promises too much."""
    bench = Bench(patience=2)
    m = bench.m
    m.submodules.component = buffer = CommitFifo(depth, FABRIC, NAMING)
    (i,) = buffer.i
    o = buffer.o
    action = bench.free(2)
    m.d.comb += [i.valid.eq(action == 1), i.payload.eq(bench.free(1))]
    m.d.comb += [buffer.commit.eq(action == 2), buffer.discard.eq(action == 3)]
    bench.sink(o)
    queue = Queue(bench, 1, depth + 1, i.payload[0], i.valid & i.ready)
    due = hdl.Signal(range(depth + 2), name="due")
    taken = o.valid & o.ready
    m.d.sync += due.eq(hdl.Mux(buffer.commit, queue.level, due) - taken)
    queue.keep(taken, hdl.Mux(buffer.discard, due, queue.level))
    bench.forbid("order", o.valid & ((due == 0) | (o.payload[0] != queue.elements[0])))
    bench.limit("delivery", (due != 0) & ~o.valid)
    is_refused = i.valid & ~i.ready
    bench.forbid("progress", is_refused & (queue.level < depth))
    is_settled = ~bench.past(buffer.commit)
    bench.forbid("capacity", is_refused & is_settled & (queue.level - due < buffer.free))
    return bench


def replay_fifo(depth=2):
    """After a seek to any byte that it holds, the bytes from there on come out."""
    bench = Bench(patience=2)
    m = bench.m
    m.submodules.component = buffer = ReplayFifo(depth, FABRIC, NAMING)
    o = buffer.o
    bench.connect(source := bench.source(1), buffer.i[0])
    arrives = source.valid & source.ready
    queue = Queue(bench, 1, depth, source.payload, arrives)
    held = queue.level - arrives
    oldest = hdl.Signal.like(buffer.position, name="oldest")
    cursor = hdl.Signal(range(depth + 1), name="cursor")
    wish = bench.free(len(cursor))
    m.d.comb += [buffer.seek.eq(bench.free(1) & (wish <= held)), buffer.position.eq(oldest + wish)]
    freed = hdl.Mux(buffer.seek, wish, 0)
    m.d.sync += oldest.eq(oldest + freed)
    m.d.sync += cursor.eq(hdl.Mux(buffer.seek, 0, cursor + (o.valid & o.ready)))
    queue.keep(freed, queue.level)
    bench.sink(o, excused=buffer.seek)
    is_due = cursor < held
    bench.forbid("order", o.valid & (~is_due | (o.payload[0] != (queue.elements >> cursor)[0])))
    bench.limit("delivery", is_due & ~o.valid & ~buffer.seek)
    bench.may_stall = held == depth
    return bench


COMPONENTS = {
    "fifo": partial(fifo, 2),
    "fifo of odd depth": partial(fifo, 3),
    "fifo with registered ready": partial(fifo, 2, registers_ready=True),
    "skid buffer": skid_buffer,
    "register": register,
    "narrow": partial(adapter, 4, 2, 1),
    "narrow with a partial beat": partial(adapter, 5, 3, 1),
    "widen": partial(adapter, 4, 1, 2),
    "widen with a partial beat": partial(adapter, 5, 1, 3),
    "fork": fork,
    "join": join,
    "join with registered ready": partial(join, registers_ready=True),
    "concatenation": concatenation,
    "resync on tlast": partial(frame_guard, "tlast"),
    "resync on tuser": partial(frame_guard, "tuser"),
    "byte stuffing": stuffing,
    "recovery at a flag": recovery,
    "commit fifo": commit_fifo,
    "replay fifo": replay_fifo,
}
