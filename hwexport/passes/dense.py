"""Removes the flatten before a dense layer, by permuting the layer's weights instead."""

from dataclasses import replace

import numpy as np

from hwexport.ir.graph import Builder, Graph, Node, Value, rewrite
from hwexport.ir.ops.floating import Affine, Clip, Round
from hwexport.ir.ops.movement import Reshape, Transpose, reshape
from hwexport.ir.ops.reductions import Conv
from hwexport.ir.ops.window import WindowAxis

_MIN_CHANNELS = 4


def absorb_flatten(graph: Graph) -> Graph:
    """A dense layer on a flattened feature map becomes a convolution over the whole map."""

    def rule(builder: Builder, node: Node, operands: tuple[Value, ...]) -> Value | None:
        op = node.op
        if not isinstance(op, Conv) or op.window or op.groups > 1:
            return None
        (flat,) = operands
        moves = []
        elementwise = []
        x = flat
        while source := builder.producers.get(x):
            if isinstance(source.op, Reshape | Transpose):
                moves.append(source.op)
            elif isinstance(source.op, Affine | Clip | Round) and _has_scalar_constants(source.op):
                elementwise.append(source)
            else:
                break
            x = source.inputs[0]
        if not moves:
            return None
        # For each input of the dense layer, find the element of `x` that it reads.
        indices = np.arange(x.size).reshape(1, *x.shape)
        for move in reversed(moves):
            indices = move.evaluate(indices)
        indices = indices.reshape(flat.rows, -1) - np.arange(flat.rows)[:, None] * flat.channels
        if np.any(indices != indices[0]) or indices.max() >= flat.channels:
            return None  # the rows are permuted differently, or mixed
        for source in reversed(elementwise):
            x = builder.add(source.op, x, origin=source.origin)
        weights = op.weights[:, :, np.argsort(indices[0])]
        taps, rest = divmod(flat.channels, x.channels)
        if rest or taps == 1 or x.channels < _MIN_CHANNELS:
            return builder.add(replace(op, weights=weights), reshape(builder, x, flat.shape))
        conv = replace(
            op, weights=weights.reshape(-1, taps, x.channels), window=(WindowAxis(taps),)
        )
        y = builder.add(conv, reshape(builder, x, (flat.rows, taps, x.channels)))
        return reshape(builder, y, node.output.shape)

    return rewrite(graph, rule)


def _has_scalar_constants(op: Affine | Clip | Round) -> bool:
    return not any(array.ndim for array in op.arrays.values())
