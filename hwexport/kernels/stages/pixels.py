"""The output pixels of an invocation, and the input that lies under their windows."""

from collections.abc import Sequence
from dataclasses import dataclass

from hwexport.ir.graph import Value
from hwexport.ir.ops.window import Geometry
from hwexport.kernels.codegen.elements import Elements
from hwexport.kernels.codegen.index import Index, ravel
from hwexport.kernels.codegen.integers import Int, select
from hwexport.kernels.codegen.ir import Id, Opcode
from hwexport.kernels.problem import ProblemShape


@dataclass(frozen=True)
class OutputPixel:
    """A pixel. One past the edge is computed like any other, and then not stored."""

    row: Index
    wanted: Id | None
    y: Index
    x: Index
    corner: Index
    """The input row under the first tap, if there were no padding."""

    @staticmethod
    def of_row(work: ProblemShape, row: Index) -> "OutputPixel":
        g = work.geometry
        wanted = row.inside(g.pixels)
        shape = (g.images, g.out_height, g.out_width)
        if work.keeps_pixels:
            _, y, x = row.unravel(shape)
            return OutputPixel(row, wanted, y, x, row)
        inside = row.clamped(0, g.pixels - 1)
        image, y, x = inside.unravel(shape)
        corner = _corner(g, image, y, x)
        if (g.out_height - 1) * g.y.stride < g.height and (g.out_width - 1) * g.x.stride < g.width:
            # Then it grows with the row, which bounds it more tightly than its parts do.
            ends = (Index(row.builder, offset=end).unravel(shape) for end in (inside.lo, inside.hi))
            corner = Index.of(corner.value().within(*(_corner(g, *end).offset for end in ends)))
        return OutputPixel(row, wanted, y, x, corner)

    @staticmethod
    def at(work: ProblemShape, image: Index, y: Index, x: Index) -> "OutputPixel":
        g = work.geometry
        m = y.builder
        row = ravel(m, (image, y, x), (g.images, g.out_height, g.out_width))
        wanted = m.both(y.inside(g.out_height), x.inside(g.out_width))
        return OutputPixel(row, wanted, y, x, _corner(g, image, y, x))


def _corner(g: Geometry, image: Index, y: Index, x: Index) -> Index:
    return ravel(y.builder, (image, y * g.y.stride, x * g.x.stride), (g.images, g.height, g.width))


class Tap:
    """The input under one tap of a pixel's window."""

    def __init__(
        self,
        code: Elements,
        work: ProblemShape,
        source: Value,
        place: OutputPixel,
        k: Sequence[Index],
    ) -> None:
        g = work.geometry
        self.code = code
        self.source = source
        self.pad_value = work.pad_value
        self.row = place.corner
        self._inside = None
        axes = (place.y, k[0], g.y, g.height, g.width), (place.x, k[1], g.x, g.width, 1)
        for at, tap, slide, length, pitch in axes:
            distance = tap * slide.dilation + -slide.before
            self.row += distance * pitch
            if slide.before or slide.after:
                test = (at * slide.stride + distance).inside(length)
                self._inside = code.builder.both(self._inside, test)

    def cell(self, plane: Index) -> list[int]:
        """With padding in place, if the source's type can hold it."""
        code = self.code
        m = self.code.builder
        words = code.cell(self.source, self.row, plane)
        packing = code.packing(self.source)
        if self._inside is None or not packing.holds(self.pad_value):
            return words
        mask = (1 << packing.bits) - 1
        border = sum((self.pad_value & mask) << at for at in range(0, 64, packing.bits))
        return [
            m.compute(Opcode.SELECT, self._inside, word, m.constant(border >> 32 * i))
            for i, word in enumerate(words)
        ]

    def element(self, channel: Index) -> Int:
        code = self.code
        packing = self.code.packing(self.source)
        plane, lane = divmod(channel, packing.lanes)
        x = code.from_cell(self.source, self.cell(plane), lane)
        if self._inside is None or packing.holds(self.pad_value):
            return x
        return select(self._inside, x, x.like(self.pad_value))
