"""Lets a dense layer read a feature map as it is held, by reordering the weights instead."""

from dataclasses import replace

import numpy as np

from hwexport.ir.graph import Builder, Graph, Node, Value, rewrite
from hwexport.ir.ops.floating import Affine, Clip, Round
from hwexport.ir.ops.movement import Reshape, Transpose, reshape
from hwexport.ir.ops.reductions import Conv
from hwexport.ir.ops.window import WindowAxis

_MIN_CHANNELS = 4


def absorb_flatten(graph: Graph) -> Graph:
    """A dense layer on a flattened map becomes a convolution whose window is the whole map."""

    def rule(builder: Builder, node: Node, operands: tuple[Value, ...]) -> Value | None:
        op = node.op
        if not isinstance(op, Conv) or op.window or op.groups > 1:
            return None
        (flat,) = operands
        moves = []
        uniform = []
        x = flat
        while source := builder.producers.get(x):
            if isinstance(source.op, Reshape | Transpose):
                moves.append(source.op)
            elif isinstance(source.op, Affine | Clip | Round) and _same_everywhere(source.op):
                uniform.append(source)
            else:
                break
            x = source.inputs[0]
        if not moves:
            return None
        places = np.arange(x.size).reshape(1, *x.shape)
        for move in reversed(moves):
            places = move.evaluate(places)
        places = places.reshape(flat.rows, -1) - np.arange(flat.rows)[:, None] * flat.channels
        if np.any(places != places[0]) or places.max() >= flat.channels:
            return None
        for source in reversed(uniform):
            x = builder.add(source.op, x, origin=source.origin)
        weights = op.weights[:, :, np.argsort(places[0])]
        taps, rest = divmod(flat.channels, x.channels)
        if rest or taps == 1 or x.channels < _MIN_CHANNELS:
            return builder.add(replace(op, weights=weights), reshape(builder, x, flat.shape))
        whole = replace(
            op, weights=weights.reshape(-1, taps, x.channels), window=(WindowAxis(taps),)
        )
        y = builder.add(whole, reshape(builder, x, (flat.rows, taps, x.channels)))
        return reshape(builder, y, node.output.shape)

    return rewrite(graph, rule)


def _same_everywhere(op: Affine | Clip | Round) -> bool:
    return not any(array.ndim for array in op.arrays.values())
