"""Makes a scan from a function that computes one step."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from hwexport.frontend.tensor import Tensor, Unsupported
from hwexport.ir.graph import Builder, Value
from hwexport.ir.ops.scan import Scan


def _on_integers(x: Tensor) -> Tensor:
    """A rounding that changes nothing tells the quantizer to keep a state exact."""
    if x.dtype.kind == "b":
        return x.round(lo=0, hi=1)
    limits = np.iinfo(x.dtype.name.replace("64", "32"))
    return x.round(lo=limits.min, hi=limits.max)


def scan(
    states: Sequence[Tensor],
    sequences: Sequence[Tensor],
    step: Callable[..., Sequence[Tensor]],
    steps: int | None = None,
) -> list[Tensor]:
    """`step` gets the states and an entry of each sequence, and gives the next states and any more.

    The results are the final states, and the others of all steps along a new first axis.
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
        if math.prod(before.shape) != math.prod(after.shape) or before.shape not in (
            after.shape,
            (),
        ):
            raise Unsupported(
                f"a state changes its shape from {list(before.shape)} to {list(after.shape)}; "
                "give values that pile up as a scan output"
            )
    carried = [_on_integers(y) if y.is_integer else y for y in found[:count]]
    outputs = [y.reshape(y.shape or (1,)).value for y in (*carried, *found[count:])]
    given = [_on_integers(x) if x.is_integer else x for x in states] + list(sequences)
    values = [
        x.reshape((steps,) * (index >= count) + inputs[index].shape).value
        for index, x in enumerate(given)
    ]
    results = outer.add_all(Scan(inner.finish(inputs, outputs), steps, count), *values)
    return [
        Tensor(outer, result, y.dtype).reshape((steps,) * (index >= count) + y.shape)
        for index, (result, y) in enumerate(zip(results, found))
    ]


def turned(x: Tensor, backwards: int) -> Tensor:
    """A sequence in the order of its steps."""
    return x.take(0, np.arange(x.shape[0])[::-1]) if backwards else x
