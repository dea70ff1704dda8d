"""Leaves out the last rows and columns of a trained convolution, where no window of a pool fits.

In training, each such pixel would cost its products three times.
"""

import math
from dataclasses import replace

import numpy as np

from hwexport.ir.graph import Builder, Graph, Node, Value, rewrite
from hwexport.ir.ops.floating import Arithmetic, Elementwise
from hwexport.ir.ops.movement import Reshape, Take, reshape
from hwexport.ir.ops.reductions import MatMul, Pool
from hwexport.ir.ops.window import is_padded


class _Cropper:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.new: dict[Value, Value] = {}

    def _private(self, x: Value) -> Node | None:
        """The node that makes `x`, before any reshapes, if nothing else reads what it makes."""
        node = self.graph.producers.get(x) if self.graph.uses(x) == 1 else None
        return self._private(node.inputs[0]) if node and isinstance(node.op, Reshape) else node

    def _product(self, builder: Builder, x: Value, node: Node, size: list[int]) -> Value | None:
        *batch, height, width, channels = x.shape
        patches, weights = node.inputs
        gather = self._private(patches)
        if not (gather and isinstance(op := gather.op, Take)):
            return None
        images = math.prod(gather.output.shape[: op.axis])
        fits = node.output.shape == (x.rows, channels) and images == math.prod(batch)
        if not fits or len(op.indices) % (height * width):
            return None
        indices = op.indices.reshape(height, width, -1)[: size[0], : size[1]].ravel()
        builder.origin = node.origin
        kept = builder.add(replace(op, indices=indices), self.new[gather.inputs[0]])
        rows = reshape(builder, kept, (images * math.prod(size), patches.channels))
        sums = builder.add(node.op, rows, self.new[weights])
        return reshape(builder, sums, (*batch, *size, channels))

    def _cropped(self, builder: Builder, x: Value, size: list[int]) -> Value | None:
        """The top left of an image, or None if that would save no products."""
        if not (node := self._private(x)):
            return None
        op = node.op
        if isinstance(op, MatMul):
            return self._product(builder, x, node, size)
        is_per_channel = isinstance(op, Elementwise) and all(a.ndim < 2 for a in op.arrays.values())
        if node.outputs[0] is not x or not (is_per_channel or isinstance(op, Arithmetic)):
            return None
        operands = []
        for y in node.inputs:
            found = self._cropped(builder, y, size) if y.shape == x.shape else None
            if not (found or y.shape[-3:-1] == (1, 1)):
                return None
            operands.append(found or self.new[y])
        return builder.add(op, *operands, origin=node.origin)

    def rule(self, builder: Builder, node: Node, operands: tuple[Value, ...]) -> Value | None:
        op = node.op
        if not (isinstance(op, Pool) and len(op.window) == 2) or is_padded(op.window):
            return None
        (x,) = node.inputs
        size = [int(np.max(axis.taps(n))) + 1 for axis, n in zip(op.window, x.shape[-3:])]
        cropped = None if tuple(size) == x.shape[-3:-1] else self._cropped(builder, x, size)
        builder.origin = node.origin
        return cropped and builder.add(op, cropped)


def crop_before_pools(graph: Graph) -> Graph:
    cropper = _Cropper(graph)
    return rewrite(graph, cropper.rule, cropper.new)
