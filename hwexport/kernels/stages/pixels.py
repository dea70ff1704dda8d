"""The output pixels of an invocation, and the inputs under their windows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from hwexport.ir.graph import Value
from hwexport.ir.ops.window import Geometry
from hwexport.kernels.codegen.elements import ElementEmitter
from hwexport.kernels.codegen.index import Index, ravel
from hwexport.kernels.codegen.integers import Int, select
from hwexport.kernels.codegen.ir import Opcode, Ref
from hwexport.kernels.problem import ProblemShape


@dataclass(frozen=True)
class OutputPixel:
    """One output pixel. A pixel past the edge is computed like any other, but not stored."""

    row: Index
    """The pixel's row in the result, as a matrix of rows by channels."""
    in_range: Ref | None
    """The condition that the pixel exists, or None if it always does."""
    y: Index
    x: Index
    corner: Index
    """The input row under the window's first tap, if there were no padding."""
    pitch: int | None = None
    """The input rows from one line to the next, if the input is only a region of the image."""

    @staticmethod
    def of_row(problem: ProblemShape, row: Index) -> "OutputPixel":
        geometry = problem.geometry
        in_range = row.inside(geometry.pixels)
        shape = (geometry.images, geometry.out_height, geometry.out_width)
        if problem.keeps_pixels:
            _, y, x = row.unravel(shape)
            return OutputPixel(row, in_range, y, x, row)
        inside = row.clamped(0, geometry.pixels - 1)
        image, y, x = inside.unravel(shape)
        corner = _corner(geometry, image, y, x)
        last_y = (geometry.out_height - 1) * geometry.y.stride
        last_x = (geometry.out_width - 1) * geometry.x.stride
        if last_y < geometry.height and last_x < geometry.width:
            # The corner then grows with the row, so the first and last rows give a tighter range.
            ends = (Index(row.builder, offset=end).unravel(shape) for end in (inside.lo, inside.hi))
            lo, hi = (_corner(geometry, *end).offset for end in ends)
            corner = Index.of(corner.value().within(lo, hi))
        return OutputPixel(row, in_range, y, x, corner)

    @staticmethod
    def at(problem: ProblemShape, image: Index, y: Index, x: Index) -> "OutputPixel":
        geometry = problem.geometry
        builder = y.builder
        row = ravel(
            builder, (image, y, x), (geometry.images, geometry.out_height, geometry.out_width)
        )
        in_range = builder.both(y.inside(geometry.out_height), x.inside(geometry.out_width))
        return OutputPixel(row, in_range, y, x, _corner(geometry, image, y, x))

    def only_if(self, condition: Ref | None) -> "OutputPixel":
        return replace(self, in_range=self.row.builder.both(self.in_range, condition))


def _corner(geometry: Geometry, image: Index, y: Index, x: Index) -> Index:
    shape = geometry.images, geometry.height, geometry.width
    return ravel(y.builder, (image, y * geometry.y.stride, x * geometry.x.stride), shape)


class Tap:
    """The input under one tap of a pixel's window. `offsets` is the tap's y and x in the window."""

    def __init__(
        self,
        emitter: ElementEmitter,
        problem: ProblemShape,
        source: Value,
        pixel: OutputPixel,
        offsets: Sequence[Index],
    ) -> None:
        geometry = problem.geometry
        self.emitter = emitter
        self.source = source
        self.pad_value = problem.pad_value
        self.row = pixel.corner
        self._inside = None
        axes = (
            (pixel.y, offsets[0], geometry.y, geometry.height, pixel.pitch or geometry.width),
            (pixel.x, offsets[1], geometry.x, geometry.width, 1),
        )
        for at, tap, axis, length, pitch in axes:
            distance = tap * axis.dilation + -axis.before
            self.row += distance * pitch
            if axis.before or axis.after:
                inside = (at * axis.stride + distance).inside(length)
                self._inside = emitter.builder.both(self._inside, inside)

    def cell(self, plane: Index, flip: int = 0) -> list[Ref]:
        """One cell of the input, XORed with `flip`.

        Padding is applied if the input's type can hold the pad value.
        """
        builder = self.emitter.builder
        words = self.emitter.cell(self.source, self.row, plane, flip)
        packing = self.emitter.layout(self.source)
        if self._inside is None or not packing.holds(self.pad_value):
            return words
        padding = packing.repeated(self.pad_value) ^ flip
        return [
            builder.compute(Opcode.SELECT, self._inside, word, builder.constant(padding >> 32 * i))
            for i, word in enumerate(words)
        ]

    def element(self, channel: Index) -> Int:
        """One channel of the input, or the pad value."""
        emitter = self.emitter
        packing = self.emitter.layout(self.source)
        plane, lane = divmod(channel, packing.lanes)
        x = emitter.from_cell(self.source, self.cell(plane), lane)
        if self._inside is None or packing.holds(self.pad_value):
            return x
        return select(self._inside, x, x.coerce(self.pad_value))
