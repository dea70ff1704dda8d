"""Functions of one number, as tables that are no larger than their error allows."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from hwexport.ir.arrays import is_uniform
from hwexport.ir.graph import Array, Builder, Node, Value
from hwexport.ir.pointwise import Table
from hwexport.ir.real import Lookup, Map, Round
from hwexport.quantizer.context import Context
from hwexport.quantizer.grids import common_grid
from hwexport.quantizer.linear import Format, Linear, Term, reals
from hwexport.quantizer.rescale import combine, rescale

_DIRECT_BITS = 10
_MAX_INDEX_BITS = 13
_MAX_INPUT_BITS = 22
_PROBES = 1 << 15


def tabulate(
    builder: Builder,
    x: Value,
    function: Callable[[Array], Array],
    lo: int,
    hi: int,
    judged: tuple[float, float] = (-np.inf, np.inf),
) -> Value:
    """Look `x` up. `function` maps codes from `lo` to `hi` to results, not yet rounded.

    Entries are added until interpolation is within a step, for the codes in `judged`.
    """

    def table(shift: int) -> Table:
        start = lo >> shift << shift  # then the index is a slice of the operand's bits
        knots = np.arange(start, hi + (1 << shift), 1 << shift)
        return Table(np.floor(function(knots) + 0.5).astype(np.int64), start, shift)

    probes = np.unique(
        np.linspace(max(lo, judged[0]), min(hi, judged[1]), _PROBES).astype(np.int64)
    )
    probes = np.clip(probes, lo, hi)
    span, truth = (hi - lo).bit_length(), function(probes)
    coarsest = span - 4 if span > _DIRECT_BITS else 0
    for shift in range(coarsest, max(span - _MAX_INDEX_BITS, 0) - 1, -1):
        if np.abs((found := table(shift)).evaluate(probes) - truth).max() <= 1:
            break
    # The ends of a function that levels off need no entries.
    changes = np.flatnonzero(np.diff(found.entries))
    first, last = (changes[0], changes[-1] + 1) if changes.size else (0, 0)
    start = found.start + (int(first) << found.shift)
    return builder.add(Table(found.entries[first : last + 1], start, found.shift), x)


def _defined(values: Array) -> Array:
    """Outside its domain, a function takes the value at the nearest point inside."""
    known = np.flatnonzero(~np.isnan(values))
    if not known.size:
        return np.zeros_like(values)
    return np.asarray(
        values[known[np.minimum(np.searchsorted(known, range(len(values))), len(known) - 1)]]
    )


def _seen(context: Context, x: Value) -> tuple[float, float]:
    stats = context.calibration[x]
    return float(stats.lo.min()), float(stats.hi.max())


def _table_input(context: Context, node: Node, step: float) -> tuple[Term, bool]:
    """The operand, fine enough for the function's slope, and whether each code gets an entry."""
    x, op = node.inputs[0], node.op
    need, form = context.demands.of(node, x), context.forms[x]
    term = form.as_term()
    if term and is_uniform(term.scale, term.zero) and term.value.bounds.bits <= _DIRECT_BITS:
        return term, True
    if form.exact and (grid := common_grid([form])) and grid.bits <= _DIRECT_BITS:
        return context.operand(node), True
    points = np.linspace(*_seen(context, x), 1025)
    with np.errstate(all="ignore"):
        rises = np.abs(np.diff(op.evaluate(points[None])[0]))
    steep = np.quantile(rises[np.isfinite(rises)], 0.998) if np.isfinite(rises).any() else 0
    bits = context.demands.bits(x, need)
    wanted = min(
        math.ceil(math.log2(max(1024 * steep / step, 1))) + (bits > 12) * 2, _MAX_INPUT_BITS
    )
    if wanted <= bits and not form.exact:
        return context.operand(node), False
    if term and is_uniform(term.scale, term.zero) and term.value.bounds.bits <= max(wanted, bits):
        return term, False
    to = context.format(x, replace(need, per_channel=False), max(wanted, bits))
    term = Term(rescale(context.builder, form, to), to.scale, to.zero)
    context.note_rounding(x, term, to)
    return term, False


def lower_map(context: Context, node: Node) -> Linear:
    op, y = node.op, node.output
    assert isinstance(op, Map)
    last = op.body.nodes[-1].op
    if isinstance(last, Round):
        to = Format.of(1, 0, int(max(last.lo, -(2.0**31))), int(min(last.hi, 2.0**31 - 1)))
    else:
        to = context.format(y, replace(context.demands.finest(y), per_channel=False))
    x, direct = _table_input(context, node, float(to.scale))

    def function(codes: Array) -> Array:
        results = _defined(op.evaluate((x.scale * (codes - x.zero))[None])[0])
        return np.asarray(np.clip(results / to.scale + to.zero, to.lo, to.hi))

    bounds = x.value.bounds
    lo, hi = (-np.inf, np.inf) if direct else _seen(context, node.inputs[0]) / x.scale + x.zero
    value = tabulate(context.builder, x.value, function, bounds.min, bounds.max, (lo, hi))
    result = Term(value, to.scale, to.zero, isinstance(last, Round))
    if not result.exact:
        context.note_rounding(y, result, to)
    return result.linear()


def lower_lookup(context: Context, node: Node) -> Linear:
    op, builder = node.op, context.builder
    assert isinstance(op, Lookup)
    count, width = op.rows.shape
    row = rescale(builder, context.forms[node.inputs[0]], Format.of(1, 0, 0, count - 1))
    index = combine(builder, [(row, width)], np.arange(width))
    to = common_grid([Linear(op.rows.shape, (), reals(op.rows))])
    need = context.demands.finest(node.output)
    bits, whole = context.demands.bits(node.output, need), np.all(op.rows == np.rint(op.rows))
    exact = to is not None and bool(to.bits <= bits or whole)
    if to is None or not exact:  # every row can be asked for, whatever calibration saw
        finite = np.append(op.rows[np.isfinite(op.rows)], 0)
        scale = np.ptp(finite) / (2**bits - 1) or 1
        to = Format.of(scale, round(-finite.min() / scale), 0, 2**bits - 1)
    value = builder.add(Table(to.codes(np.nan_to_num(op.rows)).astype(np.int64).ravel()), index)
    return Term(value, to.scale, to.zero, exact).linear()
