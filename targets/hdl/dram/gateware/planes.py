"""Converts between the scratchpad's words and a dataflow stream of as many lanes."""

from typing import Any

from amaranth import hdl

from hwexport.targets.hdl.dataflow.stage import StreamType
from hwexport.targets.hdl.dram.engine import SharedEngine
from hwexport.targets.hdl.dram.gateware.wires import picked
from hwexport.targets.hdl.dram.tasks import StoredTensor
from hwexport.targets.hdl.rtl.logic import Logic, Wire, fit, shape_of, split


def _flipped(code: Wire, x: StoredTensor) -> Wire:
    """Adding a signed tensor's offset, or taking it away, inverts the top bit."""
    return hdl.Cat(code[:-1], ~code[-1]) if x.lo < 0 else code


def unpack(
    logic: Logic, engine: SharedEngine, x: StoredTensor, kind: StreamType, words: Any, beats: Any
) -> None:
    count = x.planes(engine.bits)
    taken = words.valid & words.ready
    (plane,) = logic.loops(taken, plane=count)
    planes = [words.payload[: kind.lanes * engine.bits]]
    for n in reversed(range(count - 1)):
        planes.insert(0, logic.register(planes[0], taken, f"plane{n}"))
    lanes = zip(*(split(word, hdl.unsigned(engine.bits)) for word in planes))
    codes = (fit(_flipped(hdl.Cat(parts), x), shape_of(kind.bounds)) for parts in lanes)
    logic.m.d.comb += [
        beats.payload.eq(hdl.Cat(codes)),
        beats.valid.eq(words.valid & plane.last),
        words.ready.eq(beats.ready | ~plane.last),
    ]


def pack(
    logic: Logic, engine: SharedEngine, x: StoredTensor, kind: StreamType, beats: Any, words: Any
) -> None:
    count = x.planes(engine.bits)
    unused = -kind.channels % kind.lanes
    beat, plane = logic.loops(words.ready, beat=kind.row_beats if unused else 1, plane=count)
    lanes = split(beats.payload, shape_of(kind.bounds))
    if unused:  # they are undefined
        lanes[-unused:] = [hdl.Mux(beat.last, 0, lane) for lane in lanes[-unused:]]
    codes = (_flipped(fit(lane, hdl.unsigned(count * engine.bits)), x) for lane in lanes)
    planes = zip(*(split(code, hdl.unsigned(engine.bits)) for code in codes))
    logic.m.d.comb += [
        words.payload.eq(picked(plane.value, [hdl.Cat(parts) for parts in planes])),
        words.valid.eq(beats.valid),
        beats.ready.eq(words.ready & plane.last),
    ]
