"""The Scatter operators, with indices that are constant or computed at run time.

Each is brought to one form: data [batch, place, column], updates [batch, update, column], and the
place of each update as [batch, update].
"""

import math

import numpy as np

from hwexport.frontend.call import Call, lowers
from hwexport.frontend.operators.arithmetic import floor_divide, wrapped
from hwexport.frontend.operators.gathers import index_order, unexpanded
from hwexport.frontend.operators.reductions import reduced
from hwexport.frontend.tensor import Tensor, Unsupported, concat
from hwexport.ir.factors import ceil_div
from hwexport.ir.graph import MAX_ELEMENTS, Array
from hwexport.ir.ops.reductions import MatMul

_REDUCTIONS = {"add": "ReduceSum", "mul": "ReduceProd", "max": "ReduceMax", "min": "ReduceMin"}
_MAX_FILL = 4
"""A table of the updates for each place may be this many times as large as their number."""


def _reduction(call: Call) -> str:
    kind: str = call.choice("reduction", "none", ("none", "mean", *_REDUCTIONS))
    return {"add": "max", "mul": "min"}.get(kind, kind) if call[0].dtype.kind == "b" else kind


def _combined(kind: str, a: Tensor, b: Tensor) -> Tensor:
    if kind in ("add", "mul"):
        return wrapped(a + b if kind == "add" else a * b)
    return a.maximum(b) if kind == "max" else a.minimum(b)


def _place(indices: Tensor, length: int) -> Tensor:
    """A negative index counts from the end. One out of range gives -1 or `length`."""
    if indices.is_constant and np.any((indices.array < -length) | (indices.array >= length)):
        raise Unsupported(f"an index is outside an axis of length {length}")
    near = indices.clip(-length - 1, length)
    return (near + (-near).positive() * length).clip(-1, length)


def _assigned(data: Tensor, places: Array, rows: Tensor) -> Tensor:
    """`data` with `rows` at `places` of its first axis. Of two for one place, the later wins."""
    length = data.shape[0]
    sources = np.arange(length)
    np.maximum.at(sources, places, length + np.arange(len(places)))
    used, order = np.unique(sources, return_inverse=True)
    # What is overwritten is left out, so that it cannot widen the result's range.
    picks = (data, used[used < length]), (rows, used[used >= length] - length)
    return concat([x.take(0, own) for x, own in picks if own.size], 0).take(0, order)


def _merged(kind: str, places: Array, rows: Tensor) -> tuple[Array, Tensor]:
    """Reduce the rows that have the same place, in a tree."""
    while (counts := np.unique(places, return_counts=True)[1]).max() > 1:
        order = np.argsort(places, kind="stable")
        width = min(counts.max(), ceil_div(_MAX_FILL * len(places), len(counts)))
        within = np.arange(len(places)) - np.repeat(np.cumsum(counts) - counts, counts)
        starts = within % width == 0
        table = np.repeat(order[starts], width).reshape(-1, width)  # a maximum ignores repeats
        if kind in ("add", "mul") and table.size > len(places):
            table[:] = len(places)
            rows = concat([rows, rows.like(np.full((1, *rows.shape[1:]), kind == "mul"))], 0)
        table[np.cumsum(starts) - 1, within % width] = order
        groups = rows.take(0, table.ravel()).reshape((*table.shape, *rows.shape[1:]))
        rows = reduced(_REDUCTIONS[kind], groups, [1]).merged(0, 2)
        places = places[order[starts]]
    return places, rows


def _at_constant_places(kind: str, data: Tensor, places: Array, rows: Tensor) -> Tensor:
    if kind == "mean":
        counts = np.bincount(places) + 1
        places, rows = _merged("add", places, rows)
        sums = data.take(0, places) + rows
        terms = counts[places].reshape(-1, *(1,) * (data.rank - 1))
        rows = floor_divide(sums, terms) if data.is_integer else sums / terms
    elif kind != "none":
        places, rows = _merged(kind, places, rows)
        rows = _combined(kind, data.take(0, places), rows)
    return _assigned(data, places, rows)


def _at_run_time(kind: str, data: Tensor, places: Tensor, updates: Tensor) -> Tensor:
    batch, length, columns = data.shape
    count = places.shape[1]
    pairs = batch * length * count * (1 if kind in ("none", "add", "mean") else columns)
    if pairs > MAX_ELEMENTS:
        raise Unsupported(
            f"it compares {pairs:,} pairs of an update and a place, past the limit of 2^28; make "
            "its indices constant, or scatter fewer updates"
        )
    hits = places.reshape((batch, 1, count)).expand((batch, length, count)).one_hot(length, 1)
    if kind == "add":
        return _combined(kind, data, hits.apply(MatMul(), updates).typed(data.dtype))
    if kind == "mean":
        if data.is_integer:
            raise Unsupported("a mean of integers needs constant indices; cast the data to float")
        shares = hits.reduce("sum", [2]).map("Reciprocal", lambda n: 1 / (n + 1))
        return (data + hits.apply(MatMul(), updates)) * shares
    if kind == "none":
        last = (hits * np.arange(1, count + 1)).reduce("max", [2])
        chosen = (last - 1).one_hot(count).apply(MatMul(), updates).typed(data.dtype)
        return last.clip(0, 1).select(chosen, data)
    rows = updates.reshape((batch, 1, count, columns))
    opposite = "ReduceMin" if kind == "max" else "ReduceMax"
    neutral = rows.like(1) if kind == "mul" else reduced(opposite, rows, [2])
    spread = hits.reshape((batch, length, count, 1)).select(rows, neutral)
    found = _combined(kind, data, reduced(_REDUCTIONS[kind], spread, [2]).reshape(data.shape))
    return found if kind == "mul" else hits.reduce("max", [2]).select(found, data)


def _scattered(kind: str, data: Tensor, places: Tensor, updates: Tensor) -> Tensor:
    if not places.is_constant:
        return _at_run_time(kind, data, places, updates)
    batch, length, columns = data.shape
    flat = places.array.astype(np.int64) + length * np.arange(batch)[:, None]
    row = (columns,) if columns > 1 else ()
    rows = updates.reshape((flat.size, *row))
    return _at_constant_places(kind, data.reshape((batch * length, *row)), flat.ravel(), rows)


def _misfit(call: Call) -> Unsupported:
    data, indices, updates = (list(x.shape) for x in call.inputs)
    return Unsupported(f"indices {indices} and updates {updates} do not suit data of shape {data}")


@lowers("ScatterND")
def scatter_nd(call: Call) -> Tensor:
    """A run-time index that is out of range is ignored. Of two updates, the later wins."""
    data, indices, updates = call.inputs
    kind = _reduction(call)
    depth = indices.shape[-1]
    if depth > data.rank or updates.shape != (*indices.shape[:-1], *data.shape[depth:]):
        raise _misfit(call)
    if not all(updates.shape):
        return data
    count = math.prod(indices.shape[:-1])
    places = indices.like(np.zeros((count, 1)))
    outside = indices.like(0)
    for column, length in enumerate(data.shape[:depth]):
        place = _place(indices.reshape((count, depth)).take(1, [column]), length)
        places = places * length + place
        outside = outside + (-place).clip(lo=0) + (place - (length - 1)).clip(lo=0)
    target = data.merged(0, depth)
    if places.is_constant:
        rows = updates.merged(0, indices.rank - 1)
        flat = places.array.astype(np.int64).ravel()
        return _at_constant_places(kind, target, flat, rows).reshape(data.shape).typed(data.dtype)
    places = outside.clip(0, 1).select(places.like(-1), places) if depth > 1 else places
    target = target.merged(1, target.rank).ranked(3)
    rows = updates.reshape((1, count, target.shape[2]))
    found = _at_run_time(kind, target, places.reshape((1, count)), rows)
    return found.reshape(data.shape).typed(data.dtype)


def _scatter_each(kind: str, data: Tensor, indices: Tensor, updates: Tensor, axis: int) -> Tensor:
    for other, (reached, length) in enumerate(zip(indices.shape, data.shape)):
        if other != axis and reached < length:
            first = _scatter_each(kind, data.take(other, range(reached)), indices, updates, axis)
            return concat([first, data.take(other, range(reached, length))], other)
    # Elements that share an index form the columns, as the features of a graph's edge do.
    places = _place(unexpanded(indices), data.shape[axis])
    batch, columns = index_order(places, axis)
    order = [*batch, axis, *columns]

    def arranged(x: Tensor) -> Tensor:
        return x.transpose(order).merged(len(batch) + 1, x.rank).merged(0, len(batch))

    places = arranged(places).merged(1, 3).expand((1, updates.shape[axis]))
    found = _scattered(kind, arranged(data), places, arranged(updates))
    return found.reshape(data.shape[a] for a in order).transpose(np.argsort(order))


@lowers("Scatter", "ScatterElements")
def scatter_elements(call: Call) -> Tensor:
    """A run-time index that is out of range is ignored. Of two updates, the later wins."""
    data, indices, updates = call.inputs
    kind = _reduction(call)
    axis = data.axis(call.attribute("axis", 0))
    if indices.shape != updates.shape or indices.rank != data.rank:
        raise _misfit(call)
    if any(indices.shape[a] > data.shape[a] for a in range(data.rank) if a != axis):
        raise _misfit(call)
    if not all(updates.shape):
        return data
    return _scatter_each(kind, data, indices, updates, axis).typed(data.dtype)
