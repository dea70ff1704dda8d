"""The engine's address generator: it turns a command into one step a cycle.

A step reads a row of constants, or a word of the input with its weights, or, in a position's tail,
a plane of the addend. Stage 0 holds the counters, stage 1 picks what each pointer moves by,
stage 2 holds the pointers, and stages 3 and 4 wrap the address around its ring buffer.
"""

from collections.abc import Mapping

from amaranth import hdl

from hwexport.targets.hdl.dram.engine import SharedEngine
from hwexport.targets.hdl.dram.gateware.wires import Token, flag, one_hot
from hwexport.targets.hdl.rtl.logic import Logic, Wire, fit

POINTER_STAGE = 2
_LOOPS = "word", "kernel_x", "kernel_y", "position", "line", "group"
_POSITION = 3
_LINE = 4
_GROUP = 5


def wrapped(logic: Logic, pointer: Wire, end: Wire, size: Wire, name: str) -> Wire:
    """A cycle later, the address in a ring buffer of a pointer that may have passed its end."""
    beyond = logic.register(pointer >= end, 1, f"{name}_wraps")
    back = logic.register((pointer - size)[: len(pointer)], 1, f"{name}_wrapped")
    return hdl.Mux(beyond, back, logic.register(pointer, 1, f"{name}_straight"))


class GroupBase:
    """Where each group's channels begin in a pixel: a word, and a slice of it.

    Both hold for the group that `begins` next.
    """

    def __init__(
        self,
        logic: Logic,
        name: str,
        slices: int,
        start: Wire,
        begins: Wire,
        first: tuple[Wire, Wire],
        step: Wire,
    ) -> None:
        self.word = hdl.Signal(len(first[0]), name=f"{name}_base", reset_less=True)
        self.slice = hdl.C(0, 1)
        if slices > 1:
            self.slice = hdl.Signal(range(slices), name=f"{name}_slice", reset_less=True)
            logic.load(self.slice, hdl.Mux(start, first[1], self.slice + 1), start | begins)
        moves = begins & (self.slice == slices - 1)
        logic.load(self.word, hdl.Mux(start, first[0], self.word + step), start | moves)


class Loops:
    """`fields` has the command and its layer's settings, which are steady until the engine is idle.

    While `paused`, no step is taken. Groups are at least `group_cycles` apart.
    """

    def __init__(
        self,
        logic: Logic,
        engine: SharedEngine,
        fields: Mapping[str, Wire],
        start: Wire,
        paused: Wire,
        group_cycles: int,
    ) -> None:
        self._logic = logic
        self._engine = engine
        self._fields = fields
        self._start = start
        self._lefts: dict[str, Wire] = {}
        running = hdl.Signal(name="running")
        in_constants = hdl.Signal(name="in_constants")
        in_tail = hdl.Signal(name="in_tail")
        cooling = hdl.Signal(name="cooling")
        self.busy = running | in_tail
        self.constant = Token(logic, "constant", ~paused & ~in_tail & in_constants & ~cooling)
        self.body = Token(logic, "body", ~paused & ~in_tail & ~in_constants & running)
        (row,) = logic.loops(self.constant[0], constant_row=engine.constant_rows)
        self.begins = Token(logic, "begins", self.constant[0] & row.last)
        carries = self._counters(self.body[0])
        logic.load(running, start, start | carries[-1])
        enters = start | carries[_GROUP] & ~carries[-1]
        logic.load(in_constants, enters, enters | self.begins[0])
        logic.load(cooling, self.begins[0], self.begins[0] | self.begins[group_cycles - 1])
        self._levels = [
            flag(logic, carry & ~outer, f"next_{name}")
            for name, carry, outer in zip(_LOOPS, carries, [*carries[1:-1], hdl.C(0)])
        ]
        """At stage 1, which loop advances after this step."""
        fresh = hdl.Signal(init=1, name="fresh")
        logic.load(fresh, carries[_POSITION], self.body[0])
        self.first = Token(logic, "first", fresh)
        self._tail(in_tail, ~paused & in_tail, carries[_POSITION])
        is_upper = fields["paired"] & self.body[0] & (self._lefts["kernel_y"] == 1)
        self.upper = Token(logic, "upper", is_upper)
        """The upper of two lines is complete, and leaves one step before the lower."""
        self.returns = Token(logic, "returns", fields["paired"] & self._levels[_POSITION], 1)
        self.emits = Token(logic, "emits", self._emits(), 1)

    def _counters(self, step: Wire) -> list[Wire]:
        """For each loop, whether it advances. The last entry is whether they all end."""
        logic = self._logic
        keys = "last0", "last1", "last2", "last3", "count0", "count1"
        carries = [step]
        lasts: list[Wire] = []
        for name, key in zip(_LOOPS, keys):
            most = self._fields[key]
            left = hdl.Signal(len(most), name=f"{name}_left", reset_less=True)
            last = hdl.Signal(name=f"last_{name}", reset_less=True)
            single = logic.register(most == 0, 1, f"single_{name}")
            restarts = self._start | last
            logic.load(left, hdl.Mux(restarts, most, left - 1), self._start | carries[-1])
            logic.load(last, hdl.Mux(restarts, single, left == 1), self._start | carries[-1])
            self._lefts[name] = left
            lasts.append(last)
            carries.append(logic.wire(step & hdl.Cat(lasts).all(), name=f"{name}_ends"))
        return carries

    def _tail(self, in_tail: Wire, step: Wire, position_ends: Wire) -> None:
        logic = self._logic
        length = self._fields["tail"]
        planes = self._fields["addend_planes"]
        count = hdl.Signal(len(length), init=1, name="tail_count")
        ends = step & (count == length)
        logic.load(in_tail, position_ends & length.any(), position_ends | ends)
        logic.load(count, hdl.Mux(ends, 1, count + 1), step)
        own = range(1, self._engine.addend_planes + 1)
        loads = hdl.Cat(step & (count == n) & (planes >= n) for n in own or [1])
        self.plane = Token(logic, "plane", loads)
        self.addend = Token(logic, "addend", step & (count == planes))

    def _emits(self) -> Wire:
        """A sliding window gives a result once it is full, and then at its stride."""
        logic = self._logic
        lead = self._fields["lead"]
        skip = self._fields["skip"]
        wait = hdl.Signal(max(len(lead), len(skip)), name="until_result", reset_less=True)
        restarts = self._start | self._levels[_LINE] | self._levels[_GROUP]
        following = hdl.Mux(restarts, lead, hdl.Mux(wait == 0, skip, wait - 1))
        logic.load(wait, following, restarts | self._levels[_POSITION])
        return hdl.Cat(self._levels[_POSITION:], self.upper[1]).any() & (wait == 0)

    def _step(self, name: str, bits: int, levels: int = _GROUP) -> Wire:
        steps = [(self._levels[n], self._fields[f"{name}_step{n}"]) for n in range(levels)]
        return self._logic.register(one_hot(steps, bits), 1, f"{name}_step")

    def _pointer(self, name: str, first: Wire, step: Wire, moves: Wire) -> Wire:
        """It starts again with each group."""
        pointer = hdl.Signal(len(step), name=name, reset_less=True)
        begins = self.begins[POINTER_STAGE]
        following = hdl.Mux(begins, fit(first, pointer.shape()), pointer + step)
        self._logic.load(pointer, following, begins | moves)
        return pointer

    def weight_row(self, bits: int) -> Wire:
        """At stage 2."""
        row = hdl.Signal(bits, name="weight_row", reset_less=True)
        constant = self.constant[POINTER_STAGE]
        following = row + hdl.Mux(constant, 1, self._step("row", bits, len(_LOOPS)))
        moves = self._start | constant | self.body[POINTER_STAGE]
        self._logic.load(row, hdl.Mux(self._start, self._fields["row"], following), moves)
        return row

    def padding(self) -> Wire:
        """At stage 3, whether the step reads padding."""
        sweeps = [layer.sweep.geometry for layer in self._engine.layers]
        outside = []
        for name, first, limit, reach in (
            ("y", "top", "height", max(g.height + g.y.before + g.y.after for g in sweeps)),
            ("x", "left", "width", max(g.width + g.x.before + g.x.after for g in sweeps)),
        ):
            step = self._step(name, reach.bit_length())  # a negative place wraps to a large one
            place = self._pointer(name, self._fields[first], step, self.body[POINTER_STAGE])
            outside.append(place >= self._fields[limit])
        pads = self.body[POINTER_STAGE] & hdl.Cat(outside).any()
        return self._logic.register(pads, 1, "pads")

    def group_base(self, name: str, slot: int, bits: int, begins: Wire, step: Wire) -> GroupBase:
        first = fit(self._fields[f"address{slot}"], hdl.unsigned(bits)), self._fields["slice"]
        return GroupBase(self._logic, name, self._engine.slices, self._start, begins, first, step)

    def address(self, bits: int) -> tuple[Wire, Wire]:
        """At stage 4 the scratchpad's address, and at stage 3 the slice of the word to use."""
        logic = self._logic
        fields = self._fields
        begins = self.begins[POINTER_STAGE]
        shape = hdl.unsigned(bits + 1)
        base = self.group_base("input", 0, bits + 1, begins, ~fields["dense"])
        step = self._step("address", bits + 1)
        pointer = self._pointer("input", base.word, step, self.body[POINTER_STAGE])
        chosen = {"pointer": pointer, "end": fields["end0"], "size": fields["size0"]}
        is_addend = self.plane[POINTER_STAGE].any()
        if self._engine.addend_planes:
            planes = fields["addend_planes"]
            first = self.group_base("addend", 2, bits + 1, begins, planes).word
            jump = logic.register(fit(fields["addend_pitch"] - planes + 1, shape), 1, "addend_jump")
            step = logic.register(hdl.Mux(self.addend[1], jump, 1), 1, "addend_step")
            own = self._pointer("addend", first, step, is_addend), fields["end2"], fields["size2"]
            chosen = {k: hdl.Mux(is_addend, x, chosen[k]) for k, x in zip(chosen, own)}
        pointer, end, size = (logic.register(x, 1, f"read_{k}") for k, x in chosen.items())
        current = logic.register(base.slice, begins, "group_slice")
        part = logic.register(hdl.Mux(is_addend | ~fields["dense"], current, 0), 1, "read_slice")
        return wrapped(logic, pointer, end, size, "read")[:bits], part
