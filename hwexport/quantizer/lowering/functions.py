"""Lowers functions of one number (`Map`) to tables or thresholds, and embedding lookups."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from hwexport.ir.arrays import is_uniform
from hwexport.ir.bounds import IRError
from hwexport.ir.graph import Array, Node, between
from hwexport.ir.ops.floating import Map, Round, is_pole_test
from hwexport.ir.ops.pointwise import Lookup, Table
from hwexport.quantizer.formats.functions import (
    function_of,
    observed_values,
    table_input_bits,
    table_result_format,
)
from hwexport.quantizer.formats.need import OUTPUT
from hwexport.quantizer.lowering.context import LoweringContext
from hwexport.quantizer.lowering.grids import common_grid
from hwexport.quantizer.lowering.linear import Linear, Term
from hwexport.quantizer.lowering.rescale import combine, rescale
from hwexport.quantizer.lowering.tables import (
    DIRECT_BITS,
    Curve,
    distinct_codes,
    spread_codes,
    tabulate,
    thresholds,
    varying_span,
)
from hwexport.quantizer.number_format import Format, as_floats
from hwexport.quantizer.settings import WIDE

_MAX_EXACT_TABLE_BITS = 16
_MAX_THRESHOLDS = 8
_FRACTION_BITS = 10


def on_codes(function: Callable[[Array], Array], x: Term, domain: tuple[float, float]) -> Curve:
    """`function` as a curve over the codes of `x`, with inputs clamped to `domain`.

    An inexact code at a pole is evaluated a quarter step beside it. A code with an undefined result
    takes the next defined one.
    """

    def evaluate(codes: Array) -> Array:
        values = function(np.clip(x.scale * (codes - x.zero), *domain))
        if not x.exact and np.isinf(values).any():
            values = np.where(np.isinf(values), function(x.scale * (codes + 0.25 - x.zero)), values)
        return values

    def curve(codes: Array) -> Array:
        points = codes
        values = evaluate(points)
        if not np.isnan(values).any():
            return values
        if np.isnan(values).all():  # as for the one entry of a flat function, such as x / x
            points = spread_codes(x.value.bounds.min, x.value.bounds.max)
            values = evaluate(points)
        known = np.flatnonzero(~np.isnan(values))
        if not known.size:
            return np.zeros(codes.shape)
        following = np.searchsorted(points[known], codes)
        return np.asarray(values[known[np.minimum(following, len(known) - 1)]])

    return curve


def _narrow_operand(context: LoweringContext, node: Node, bits: int) -> Term | None:
    """The operand as a term of at most `bits` bits, if that needs no rounding."""
    form = context.forms[node.inputs[0]]
    term = form.as_term()
    if term and is_uniform(term.scale, term.zero) and term.value.bounds.bits <= bits:
        return term
    grid = common_grid([form]) if form.exact else None
    return context.operand(node) if grid and grid.bits <= bits else None


def _codes_in_use(context: LoweringContext, node: Node, x: Term) -> Array:
    """The codes at which a table must be accurate: the calibrated and the required range."""
    source = node.inputs[0]
    values = observed_values(context.chooser.statistics(source))
    seen = np.rint(values / x.scale + x.zero).astype(np.int64)
    cover = context.chooser.requirement(source, context.needs.operands[node, source]).cover or ()
    ends = [*seen[[0, -1]], *np.rint(np.array(cover) / x.scale + x.zero)]
    return np.concatenate([seen, spread_codes(int(min(ends)), int(max(ends)))])


def _fine_operand(context: LoweringContext, node: Node) -> Term:
    """The operand, rounded finely enough for the function's slope."""
    x = node.inputs[0]
    bits, _ = table_input_bits(context.chooser, node, context.needs.finest[node.output])
    if term := _narrow_operand(context, node, bits):
        return term
    to = context.chooser.format(
        x, replace(context.needs.operands[node, x], per_channel=False), bits
    )
    term = context.in_format(context.forms[x], to)
    context.note_rounding(x, term, to)
    return term


def _step_function(context: LoweringContext, node: Node, op: Map, last: Round) -> Linear:
    """Lower a function whose result the model rounds, keeping each threshold in its place.

    Few thresholds become comparisons, and a narrow input gets one entry for each code. Otherwise
    the function is interpolated before its rounding, and rounded afterwards.
    """
    builder = context.builder
    form = context.forms[node.inputs[0]]
    narrow = _narrow_operand(context, node, _MAX_EXACT_TABLE_BITS if form.exact else DIRECT_BITS)
    x = narrow or context.term(node.inputs[0], OUTPUT)
    lo = max(last.lo, -(2.0**31))
    hi = min(last.hi, 2.0**31 - 1)
    domain = form.range()
    bounds = x.value.bounds
    steps = on_codes(lambda v: np.clip(function_of(op)(v), lo, hi), x, domain)
    places = thresholds(steps, bounds.min, bounds.max, _MAX_THRESHOLDS if bounds.bits > 6 else 1)
    if places is not None:
        # An undefined code takes the next defined one, which must lie before the next threshold.
        spread = spread_codes(bounds.min, bounds.max)
        codes = distinct_codes(np.concatenate([spread, places, places - 1]))
        levels = steps(codes)[np.searchsorted(codes, [bounds.min, *places])]
        passed = (combine(builder, [(x.value, 1)], 1 - place, lo=0, hi=1) for place in places)
        terms = (Term.of(bit, rise, exact=True) for bit, rise in zip(passed, np.diff(levels)))
        return Linear(node.output.shape, tuple(terms), as_floats(levels[0])).clip(
            levels.min(), levels.max()
        )
    if narrow:
        first, final = varying_span(steps, bounds.min, bounds.max)
        entries = steps(np.arange(first, final + 1)).astype(np.int64)
        return Term.of(builder.add(Table(entries, first), x.value), exact=True).linear()
    before = function_of(Map(between(op.body.producers, op.body.inputs, op.body.nodes[-1].inputs)))
    unit = 2.0**_FRACTION_BITS
    ends = (lo - last.zero - 1, hi - last.zero + 1)
    unrounded = on_codes(lambda v: np.clip(before(v) / last.step, *ends) * unit, x, domain)
    wide = x.exact and bounds.bits > _MAX_EXACT_TABLE_BITS and context.calibration.from_user
    checked = _codes_in_use(context, node, x) if wide else None
    fine = Term.of(tabulate(builder, x.value, unrounded, checked), 1 / unit).linear()
    return Term.of(
        rescale(builder, fine, Format.of(1, last.zero, lo, hi), last.mode), exact=True
    ).linear()


def check_no_pole_test(op: Map) -> None:
    if any(is_pole_test(reader.op) for reader in op.body.consumers[op.body.inputs[0]]):
        raise IRError("it compares with infinity, which no code holds; compare with a finite limit")


def lower_map(context: LoweringContext, node: Node) -> Linear:
    op = node.op
    y = node.output
    assert isinstance(op, Map)
    check_no_pole_test(op)
    if isinstance(last := op.body.nodes[-1].op, Round):
        return _step_function(context, node, op, last)
    to = table_result_format(context.chooser, node, context.needs.finest[y])
    function = function_of(op)
    checked = None
    x = _narrow_operand(context, node, DIRECT_BITS)
    if x is None:
        x = _fine_operand(context, node)
        checked = _codes_in_use(context, node, x)
    curve = on_codes(
        lambda v: function(v) / to.scale + to.zero, x, context.forms[node.inputs[0]].range()
    )
    # A format that was extended to a known range needs its fine step only for small values.
    is_extended = (
        to.bits > WIDE
        and context.chooser.outputs.of(y).cover
        and y not in context.chooser.max_steps
    )
    tolerance = replace(
        context.table_tolerance, share=2.0**-WIDE if is_extended and not to.zero else 0
    )
    value = tabulate(
        context.builder, x.value, lambda c: np.clip(curve(c), to.lo, to.hi), checked, tolerance
    )
    result = Term(value, to.scale, to.zero)
    context.note_rounding(y, result, to)
    return result.linear()


def lower_lookup(context: LoweringContext, node: Node) -> Linear:
    op = node.op
    builder = context.builder
    assert isinstance(op, Lookup)
    row = rescale(builder, context.forms[node.inputs[0]], Format.of(1, 0, 0, len(op.rows) - 1))
    need = context.needs.finest[node.output]
    whole = np.all(op.rows == np.rint(op.rows))
    bits = context.chooser.nominal_bits(node.output, need)
    few = whole or len(np.unique(op.rows.ravel()[: 2 << bits])) <= 1 << bits  # a cheap pre-check
    to = common_grid([Linear(op.rows.shape, (), as_floats(op.rows))]) if few else None
    exact = to is not None and bool(to.bits <= bits or whole)
    if to is None or not exact:  # the format covers all rows, not only those calibration saw
        finite = np.where(np.isfinite(op.rows), op.rows, 0)
        axis = 0 if need.per_channel and not need.padded else None
        lo = np.minimum(finite.min(axis), 0)
        hi = np.maximum(finite.max(axis), 0)
        scale = np.where(hi > lo, hi - lo, 1) / (2**bits - 1)
        to = Format.of(scale, np.rint(-lo / scale), 0, 2**bits - 1)
    value = builder.add(Lookup(to.codes(np.nan_to_num(op.rows)).astype(np.int64)), row)
    return Term(value, to.scale, to.zero, exact).linear()
