"""The two kinds of kernel: register-tiled windows, and everything else."""

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from hwexport.errors import InputError
from hwexport.ir.bounds import Bounds
from hwexport.ir.graph import Array, Graph, Node, Value
from hwexport.ir.sums import Conv, Pool
from hwexport.ir.window import Geometry
from hwexport.targets.spirv.elements import Elements
from hwexport.targets.spirv.fusion import is_row_reduction, underlying
from hwexport.targets.spirv.index import Index, repeat
from hwexport.targets.spirv.integers import Accumulator, Int, fits_word, select
from hwexport.targets.spirv.module import BuiltIn, Op
from hwexport.targets.spirv.profiles import Schedule, Work
from hwexport.targets.spirv.storage import Packing, element_bits

MAX_GROUPS = 65535


@dataclass(frozen=True)
class Launch:
    workgroup: int
    groups: tuple[int, int, int]

    @staticmethod
    def of(invocations: int, workgroup: int, height: int = 1) -> "Launch":
        workgroup = min(workgroup, 1 << (invocations - 1).bit_length())
        count = -(-invocations // workgroup)
        depth = -(-count // MAX_GROUPS)
        return Launch(workgroup, (-(-count // depth), height, depth))

    def _id(self, code: Elements, which: BuiltIn, axis: int, count: int) -> Index:
        return Index.of(Int(code.module, (code.module.built_in(which, axis),), 0, count - 1))

    def row(self, code: Elements) -> Index:
        return self._id(code, BuiltIn.WorkgroupId, 1, self.groups[1])

    def invocation(self, code: Elements) -> Index:
        x, z = (self._id(code, BuiltIn.WorkgroupId, axis, self.groups[axis]) for axis in (0, 2))
        local = self._id(code, BuiltIn.LocalInvocationId, 0, self.workgroup)
        return Index.of(((z * self.groups[0] + x) * self.workgroup + local).value())


@contextmanager
def _below(index: Index, count: int) -> Iterator[Index]:
    """Run the block where `index < count`."""
    if index.hi < count:
        yield index
    else:
        with index.module.when(index.value().less(count)):
            yield Index.of(index.value().within(0, count - 1))


def general_kernel(code: Elements) -> Launch:
    """An invocation computes one cell, or a whole row if the row is reduced on the way."""
    y, packing = code.step.result, Packing.of(code.step.result)
    reductions = [node.output for node in code.step.nodes if is_row_reduction(node)]
    planes = packing.planes if reductions else 1
    count = y.rows * packing.planes // planes
    launch = Launch.of(count, code.profile.workgroup)
    with _below(launch.invocation(code), count) as invocation:
        first, row = divmod(invocation, y.rows)
        for value in reductions:
            code.at(value, row, code.zero)  # once, ahead of the loops that use it
        with repeat(code.module, planes) as plane:
            code.store(row, first + plane, code.result_cell(row, first + plane))
    return launch


def work_of(node: Node, source: Value, result: Value) -> Work:
    op, packing, y = node.op, Packing.of(result), node.output
    assert isinstance(op, Conv | Pool)
    groups = op.groups if isinstance(op, Conv) else y.channels
    inputs, lanes = source.channels // groups, Packing.of(source).lanes
    together = min(lanes, inputs) if groups == 1 or inputs % lanes == 0 else 1
    return Work(
        Geometry.of(op.window, node.inputs[0].shape),
        packing.planes,
        packing.lanes,
        -(-inputs // together),
        together,
        y.channels // groups,
        2 - fits_word(y.bounds.min, y.bounds.max),
    )


class WindowKernel:
    """An invocation keeps a tile of pixels by channels in registers while it walks the window."""

    def __init__(
        self, code: Elements, graph: Graph, node: Node, work: Work, schedule: Schedule
    ) -> None:
        assert isinstance(node.op, Conv | Pool)
        self.code, self.node, self.op, self.work, self.schedule = (
            code,
            node,
            node.op,
            work,
            schedule,
        )
        self.source, self.geometry = underlying(graph, node.inputs[0]), work.geometry
        self.tiles = work.planes * work.lanes // schedule.channels
        self.width = min(schedule.channels, node.output.channels)
        extents = self.geometry.y.kernel, self.geometry.x.kernel, work.cells
        self.passes = [n // u for n, u in zip(extents, schedule.unroll)]
        self.block = 0
        if isinstance(self.op, Conv):
            self._store_weights(self.op.weights)

    def _store_weights(self, weights: Array) -> None:
        """Weights lie in the order in which they are used, and each pass starts on a word."""
        self.weight_bounds = Bounds.of(weights.min(), weights.max())
        if not fits_word(self.weight_bounds.min, self.weight_bounds.max):
            raise InputError(f"Node {self.node.label!r} has weights of more than 32 bits.")
        widen = self.code.profile.addresses and self.schedule.uniform
        self.weight_bits = 32 if widen else element_bits(self.weight_bounds)
        spare = self.work.cells * self.work.cell_inputs - weights.shape[2]
        outputs = np.minimum(np.arange(self.tiles * self.width), len(weights) - 1)
        padded = np.pad(weights.astype(np.int32)[outputs], ((0, 0), (0, 0), (0, spare)))
        split = [n for pair in zip(self.passes, self.schedule.unroll) for n in pair]
        ordered = padded.reshape(self.tiles, self.width, *split, -1).transpose(
            0, 2, 4, 6, 3, 5, 7, 8, 1
        )
        blocks = ordered.reshape(self.tiles * math.prod(self.passes), -1)
        blocks = np.pad(blocks, ((0, 0), (0, -blocks.shape[1] % (32 // self.weight_bits))))
        self.block, self.weight_start = (
            blocks.shape[1],
            self.code.pool.add(blocks, self.weight_bits),
        )

    def emit(self) -> Launch:
        code, pixels = self.code, self.geometry.pixels
        spread = -(-pixels // self.schedule.pixels)
        count = spread if self.schedule.uniform else spread * self.tiles
        launch = Launch.of(
            count, code.profile.workgroup, self.tiles if self.schedule.uniform else 1
        )
        # Spare invocations repeat the last one's work: a branch around it all costs more.
        invocation = launch.invocation(code)
        tile, first = divmod(invocation.clamped(0, count - 1), spread)
        tile = launch.row(code) if self.schedule.uniform else tile
        rows = [first + start for start in range(0, pixels, spread)]
        inside = [row.clamped(0, pixels - 1) for row in rows]
        last = self.node.output.channels - 1
        channels = [(tile * self.schedule.channels + t).clamped(0, last) for t in range(self.width)]
        for row, sums in zip(inside, self._accumulate(tile, inside, channels)):
            for channel, total in zip(channels, sums):
                code.provide(self.node.output, row, channel, total.result())
        share = self.schedule.channels // self.work.lanes
        planes = [tile * share + i for i in range(share)]
        cells = [[code.result_cell(row, plane) for plane in planes] for row in inside]
        with _below(invocation, count):
            for row, words in zip(rows, cells):
                with _below(row, pixels):
                    for plane, cell in zip(planes, words):
                        code.store(row, plane, cell)
        return launch

    def _accumulate(
        self, tile: Index, rows: Sequence[Index], channels: Sequence[Index]
    ) -> list[list[Accumulator]]:
        code, op, g, work = self.code, self.op, self.geometry, self.work
        bounds, kind = self.node.output.bounds, op.kind if isinstance(op, Pool) else "sum"
        sums = [
            [Accumulator(code.module, kind, bounds.min, bounds.max) for _ in channels] for _ in rows
        ]
        places = [row.unravel((g.images, g.out_height, g.out_width)) for row in rows]
        inputs = g.channels * work.sharing // self.node.output.channels
        starts = [divmod(channel, work.sharing)[0] * inputs for channel in channels]
        with repeat(code.module, math.prod(self.passes)) as turn:
            corner = [at * u for at, u in zip(turn.unravel(self.passes), self.schedule.unroll)]
            weight = (tile * math.prod(self.passes) + turn) * self.block
            for dy, dx, cell in itertools.product(*map(range, self.schedule.unroll)):
                taps = [self._tap(place, corner[0] + dy, corner[1] + dx) for place in places]
                for i in range(work.cell_inputs):
                    offset = (corner[2] + cell) * work.cell_inputs + i
                    if offset.lo < inputs:
                        seen = {
                            s: [self._read(*tap, s + offset) for tap in taps]
                            for s in dict.fromkeys(starts)
                        }
                        for t, start in enumerate(starts):
                            factor = self._weight(weight + t)
                            for pixel, x in zip(sums, seen[start]):
                                pixel[t].take(x, factor)
                    weight += self.width
            for total in itertools.chain(*sums):
                total.commit()
        return sums

    def _weight(self, index: Index) -> Int | None:
        if isinstance(self.op, Pool):
            return None
        return self.code.entry(self.weight_start, self.weight_bits, index, self.weight_bounds)

    def _tap(self, place: Sequence[Index], ky: Index, kx: Index) -> tuple[Index, int | None]:
        """The input row under a tap, and the test for being in the image, where it can fail."""
        g, m, inside, (row, y, x) = self.geometry, self.code.module, None, place
        for at, k, slide, length in (y, ky, g.y, g.height), (x, kx, g.x, g.width):
            position = at * slide.stride + k * slide.dilation + -slide.before
            if position.lo < 0 or position.hi >= length:
                test = m.test(Op.ULessThan, position.value().low, m.constant(length))
                inside = test if inside is None else m.test(Op.LogicalAnd, inside, test)
            row = row * length + position
        return row.clamped(0, self.source.rows - 1), inside

    def _read(self, row: Index, inside: int | None, channel: Index) -> Int:
        code, x, m = self.code, self.source, self.code.module
        packing, fill = Packing.of(x), Int.of(m, int(self.op.fill))
        plane, lane = divmod(channel, packing.lanes)
        words = code.cell(x, row, plane)
        if inside is None:
            return code.from_cell(x, words, lane)
        if not x.bounds.min <= fill.lo <= x.bounds.max:
            return select(inside, code.from_cell(x, words, lane), fill)
        mask = (1 << packing.bits) - 1
        border = sum((fill.lo & mask) << at for at in range(0, 64, packing.bits))
        chosen = [
            m.compute(Op.Select, inside, w, m.constant(border >> 32 * i))
            for i, w in enumerate(words)
        ]
        return code.from_cell(x, chosen, lane)
