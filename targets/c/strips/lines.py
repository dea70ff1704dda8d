"""A fusion group as a layer that computes its result line by line, and what each line reads.

A *line* is one row of an image, with all its channels. The lines of a batch of images follow each
other, and a tensor with no image has a line along its last axis but one.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from hwexport.ir.graph import Node, Value
from hwexport.ir.ops.movement import Concat, Take
from hwexport.ir.ops.reductions import Conv, Pool
from hwexport.ir.ops.window import Geometry, Window, WindowAxis
from hwexport.ir.traits import Trait
from hwexport.kernels.groups import FusionGroup, is_row_reduction, is_view

MOST_PIXELS = 3
"""A kernel takes a line from left to right, in tiles of at most this many pixels."""


def pixel_bytes(x: Value) -> int:
    return x.channels * x.bounds.dtype.itemsize


def _geometry(window: Window, x: Value) -> Geometry:
    return Geometry.of(window or (WindowAxis(),), x.shape if len(x.shape) > 1 else (1, x.channels))


def _keeps_pixels(node: Node) -> bool:
    """Whether each pixel of the result needs only the same pixel of the operands."""
    if isinstance(node.op, Concat | Take):
        return node.op.axis == len(node.output.shape) - 1
    return node.op.has(Trait.POINTWISE) or is_view(node) or is_row_reduction(node)


class LineSpan(NamedTuple):
    first: int
    last: int


def lines_read(geometry: Geometry, line: int) -> LineSpan:
    """The operand's lines under the window, for one line of the result."""
    image, y = divmod(line, geometry.out_height)
    top = y * geometry.y.stride - geometry.y.before
    first, last = (min(max(n, 0), geometry.height - 1) for n in (top, top + geometry.y.span - 1))
    return LineSpan(image * geometry.height + first, image * geometry.height + last)


@dataclass(frozen=True, eq=False)
class LineLayer:
    group: FusionGroup
    geometry: Geometry
    """The group's window, or else a window of one pixel."""
    windows: Mapping[Value, tuple[Geometry, ...]]
    """Each stored operand that is read only through windows, and those windows."""

    @staticmethod
    def of(group: FusionGroup) -> LineLayer | None:
        node = group.window
        if node:
            assert isinstance(node.op, Conv | Pool)
            geometry = _geometry(node.op.window, node.inputs[0])
        elif all(map(_keeps_pixels, group.nodes)):
            geometry = _geometry((), group.result)
        else:
            return None
        lines = geometry.images * geometry.out_height
        in_place = Geometry(lines, 1, geometry.out_width, 1, WindowAxis(), WindowAxis())
        # How each value is read, from the result backwards. None stands for any other way.
        ways: dict[Value, dict[Geometry | None, None]] = {group.result: {in_place: None}}
        for user in reversed(group.nodes):
            passed: dict[Geometry | None, None] = {geometry if user is node else None: None}
            if _keeps_pixels(user):
                passed = ways[user.output]
            for x in user.inputs:
                ways.setdefault(x, {}).update(passed)
        windows = {x: tuple(filter(None, ways[x])) for x in group.reads if None not in ways[x]}
        return LineLayer(group, geometry, windows)

    @property
    def lines(self) -> int:
        return self.geometry.images * self.geometry.out_height

    @property
    def width(self) -> int:
        return self.geometry.out_width

    @property
    def line_bytes(self) -> int:
        return self.width * pixel_bytes(self.group.result)

    def can_follow(self, producer: LineLayer) -> bool:
        """Whether it can read the other's result from a ring of lines."""
        windows = self.windows.get(producer.group.result)
        return windows is not None and all(x.width == producer.width for x in windows)
