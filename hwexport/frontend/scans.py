"""Builds a `Scan` node from a Python function that computes one step on `Tensor`s."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from hwexport.frontend.tensor import Tensor, Unsupported
from hwexport.ir.graph import Builder, Shape, Value
from hwexport.ir.ops.floating import StraightThrough
from hwexport.ir.ops.scan import Scan


def _marked_integer(x: Tensor) -> Tensor:
    """Add a no-op rounding, which tells the quantizer to keep an integer state exact."""
    if x.dtype.kind == "b":
        return x.round(lo=0, hi=1, through=StraightThrough(slope=0))
    limits = np.iinfo(x.dtype.name.replace("64", "32"))
    return x.round(lo=limits.min, hi=limits.max, through=StraightThrough())


def scan(
    states: Sequence[Tensor],
    sequences: Sequence[Tensor],
    step: Callable[..., Sequence[Tensor]],
    steps: int | None = None,
) -> list[Tensor]:
    """Trace `step` once, and add the scan to the graph.

    `step` gets the states and one entry of each sequence. It returns the next states, followed by
    any other outputs. The results are the final states, and each other output stacked over the
    steps.
    """
    operands = [*states, *sequences]
    inner = Builder()
    count = len(states)
    outer = operands[0].builder
    steps = steps or sequences[0].shape[0]
    inner.origin = outer.origin
    if any(x.shape[:1] != (steps,) for x in sequences):
        raise Unsupported("its sequences differ in length")
    shapes = [x.shape for x in states] + [x.shape[1:] for x in sequences]
    inputs = [Value(shape or (1,)) for shape in shapes]
    entries = (Tensor(inner, x, like.dtype) for x, like in zip(inputs, operands))
    found = [replace(y, builder=inner) for y in step(*map(Tensor.reshape, entries, shapes))]
    for before, after in zip(states, found):
        stays_scalar = before.shape == () and math.prod(after.shape) == 1
        if before.shape != after.shape and not stays_scalar:
            raise Unsupported(
                f"a state changes its shape from {list(before.shape)} to {list(after.shape)}; "
                "return values that accumulate as a scan output"
            )
    carried = [_marked_integer(y) if y.is_integer else y for y in found[:count]]
    outputs = [y.reshape(y.shape or (1,)).value for y in (*carried, *found[count:])]
    given = [_marked_integer(x) if x.is_integer else x for x in states] + list(sequences)

    def outer_shape(index: int, shape: Shape) -> Shape:
        return shape if index < count else (steps, *shape)

    values = [x.reshape(outer_shape(i, inputs[i].shape)).value for i, x in enumerate(given)]
    results = outer.add_all(Scan(inner.finish(inputs, outputs), steps, count), *values)
    return [
        Tensor(outer, result, y.dtype).reshape(outer_shape(i, y.shape))
        for i, (result, y) in enumerate(zip(results, found))
    ]


def in_step_order(x: Tensor, backwards: int) -> Tensor:
    """The sequence `x`, reversed along its first axis if the scan runs backwards."""
    return x.take(0, np.arange(x.shape[0])[::-1]) if backwards else x
