"""Functions of one number, and lookups in a constant matrix."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from hwexport.ir.arrays import is_uniform
from hwexport.ir.graph import Array, Node, Value, between
from hwexport.ir.ops.floating import Map, Round
from hwexport.ir.ops.pointwise import Lookup, Table
from hwexport.quantizer.context import LoweringContext
from hwexport.quantizer.demands import OUTPUT, Need
from hwexport.quantizer.grids import common_grid
from hwexport.quantizer.linear import Format, Linear, Term, reals
from hwexport.quantizer.rescale import combine, rescale
from hwexport.quantizer.settings import WIDE
from hwexport.quantizer.tables import (
    DIRECT_BITS,
    Curve,
    jumps,
    live_span,
    probes,
    tabulate,
)

_MAX_INPUT_BITS = 40
_MAX_EXACT_TABLE_BITS = 16
_MAX_THRESHOLDS = 8
_FRACTION_BITS = 10

ArrayFunction = Callable[[Array], Array]


def _function(op: Map) -> ArrayFunction:
    return lambda x: op.evaluate(np.asarray(x, np.float64)[None])[0]


def _on_codes(function: ArrayFunction, x: Term, domain: tuple[float, float]) -> Curve:
    """At a pole, a code stands for the values beside it. Outside the domain, its edge serves."""

    def curve(codes: Array) -> Array:
        values = function(np.clip(x.scale * (codes - x.zero), *domain))
        if not x.exact and np.isinf(values).any():
            values = np.where(np.isinf(values), function(x.scale * (codes + 0.25 - x.zero)), values)
        known = np.flatnonzero(~np.isnan(values))
        if not known.size:
            return np.zeros_like(values)
        return np.asarray(
            values[known[np.minimum(np.searchsorted(known, range(len(values))), len(known) - 1)]]
        )

    return curve


def _narrow_operand(context: LoweringContext, node: Node, bits: int) -> Term | None:
    """The operand, if it has so few codes that each can get an entry."""
    form = context.forms[node.inputs[0]]
    term = form.as_term()
    if term and is_uniform(term.scale, term.zero) and term.value.bounds.bits <= bits:
        return term
    grid = common_grid([form]) if form.exact else None
    return context.operand(node) if grid and grid.bits <= bits else None


def _seen(context: LoweringContext, x: Value) -> Array:
    stats = context.calibration[x]
    return np.unique(np.concatenate([stats.rows.ravel()[:4096], stats.lo.min(1), stats.hi.max(1)]))


def _codes_in_use(context: LoweringContext, node: Node, x: Term) -> Array:
    seen = np.rint(_seen(context, node.inputs[0]) / x.scale + x.zero).astype(np.int64)
    source = node.inputs[0]
    cover = context.requirement(source, context.demands.of(node, source)).cover or ()
    ends = [*seen[[0, -1]], *np.rint(np.array(cover) / x.scale + x.zero)]
    return np.concatenate([seen, probes(int(min(ends)), int(max(ends)))])


def _result_format(context: LoweringContext, node: Node) -> Format:
    y = node.output
    return context.format(y, replace(context.demands.finest(y), per_channel=False))


def _operand_bits(context: LoweringContext, node: Node) -> tuple[int, Format]:
    """The bits at which the operand's rounding hardly shows in the result, and its usual format."""
    assert isinstance(node.op, Map)
    x = node.inputs[0]
    wide = context.demands.finest(node.output).wide
    function = _function(node.op)
    usual = context.format(x, Need(wide, per_channel=False, extra=2))
    seen = _seen(context, x)
    bits = usual.bits
    nudge = float(usual.scale) / 4
    step = float(_result_format(context, node).scale)
    while bits < _MAX_INPUT_BITS and not context.forced_format(x):
        errors = np.abs(function(seen + nudge) - function(seen))
        if np.square(errors[np.isfinite(errors)]).sum() <= len(seen) * (step / 4) ** 2:
            break
        bits = bits + 2
        nudge = nudge / 4
    return bits, usual


def resolution(context: LoweringContext, node: Node) -> float:
    """The step that all roundings before a very steep function must keep, as before a logarithm."""
    assert isinstance(node.op, Map)
    if isinstance(node.op.body.nodes[-1].op, Round):
        return np.inf
    bits, usual = _operand_bits(context, node)
    return float(usual.scale) * 2.0 ** (usual.bits - bits) if bits > usual.bits + 4 else np.inf


def _fine_operand(context: LoweringContext, node: Node) -> Term:
    x = node.inputs[0]
    (bits, _) = _operand_bits(context, node)
    if term := _narrow_operand(context, node, bits):
        return term
    to = context.format(x, replace(context.demands.of(node, x), per_channel=False), bits)
    term = context.in_format(context.forms[x], to)
    context.note_rounding(x, term, to)
    return term


def _staircase(context: LoweringContext, node: Node, op: Map, last: Round) -> Linear:
    """A function that the model rounds. Each step must be in its place, however few there are."""
    builder = context.builder
    form = context.forms[node.inputs[0]]
    narrow = _narrow_operand(context, node, _MAX_EXACT_TABLE_BITS if form.exact else DIRECT_BITS)
    x = narrow or context.term(node.inputs[0], OUTPUT)
    lo = max(last.lo, -(2.0**31))
    hi = min(last.hi, 2.0**31 - 1)
    domain = form.range()
    bounds = x.value.bounds
    stairs = _on_codes(lambda v: np.clip(_function(op)(v), lo, hi), x, domain)
    places = jumps(stairs, bounds.min, bounds.max, _MAX_THRESHOLDS if bounds.bits > 6 else 1)
    if places is not None:
        levels = stairs(np.array([bounds.min, *places]))
        passed = (combine(builder, [(x.value, 1)], 1 - place, lo=0, hi=1) for place in places)
        terms = (Term.of(bit, rise, exact=True) for bit, rise in zip(passed, np.diff(levels)))
        return Linear(node.output.shape, tuple(terms), reals(levels[0])).clip(
            levels.min(), levels.max()
        )
    if narrow:
        first, final = live_span(stairs, bounds.min, bounds.max)
        entries = stairs(np.arange(first, final + 1)).astype(np.int64)
        return Term.of(builder.add(Table(entries, first), x.value), exact=True).linear()
    before = _function(Map(between(op.body.producers, op.body.inputs, op.body.nodes[-1].inputs)))
    unit = 2.0**_FRACTION_BITS
    ends = (lo - last.zero - 1, hi - last.zero + 1)
    slope = _on_codes(lambda v: np.clip(before(v) / last.step, *ends) * unit, x, domain)
    wide = x.exact and bounds.bits > _MAX_EXACT_TABLE_BITS and context.calibration.genuine
    judged = _codes_in_use(context, node, x) if wide else None
    fine = Term.of(tabulate(builder, x.value, slope, judged), 1 / unit).linear()
    return Term.of(
        rescale(builder, fine, Format.of(1, last.zero, lo, hi), last.mode), exact=True
    ).linear()


def lower_map(context: LoweringContext, node: Node) -> Linear:
    op = node.op
    y = node.output
    assert isinstance(op, Map)
    if isinstance(last := op.body.nodes[-1].op, Round):
        return _staircase(context, node, op, last)
    to = _result_format(context, node)
    function = _function(op)
    judged = None
    x = _narrow_operand(context, node, DIRECT_BITS)
    if x is None:
        x = _fine_operand(context, node)
        judged = _codes_in_use(context, node, x)
    curve = _on_codes(
        lambda v: function(v) / to.scale + to.zero, x, context.forms[node.inputs[0]].range()
    )
    # A format that was stretched to a known range has its fine step for the small values alone.
    stretched = to.bits > WIDE and context.outputs.of(y).cover and y not in context.steps
    tolerance = replace(
        context.table_tolerance, share=2.0**-WIDE if stretched and not to.zero else 0
    )
    value = tabulate(
        context.builder, x.value, lambda c: np.clip(curve(c), to.lo, to.hi), judged, tolerance
    )
    context.note_rounding(y, result := Term(value, to.scale, to.zero), to)
    return result.linear()


def lower_lookup(context: LoweringContext, node: Node) -> Linear:
    op = node.op
    builder = context.builder
    assert isinstance(op, Lookup)
    row = rescale(builder, context.forms[node.inputs[0]], Format.of(1, 0, 0, len(op.rows) - 1))
    need = context.demands.finest(node.output)
    whole = np.all(op.rows == np.rint(op.rows))
    bits = context.demands.bits(node.output, need)
    few = whole or len(np.unique(op.rows.ravel()[: 2 << bits])) <= 1 << bits  # a quick test
    to = common_grid([Linear(op.rows.shape, (), reals(op.rows))]) if few else None
    exact = to is not None and bool(to.bits <= bits or whole)
    if to is None or not exact:  # every row can be asked for, whatever calibration saw
        finite = np.where(np.isfinite(op.rows), op.rows, 0)
        axis = 0 if need.per_channel and not need.padded else None
        lo = np.minimum(finite.min(axis), 0)
        hi = np.maximum(finite.max(axis), 0)
        scale = np.where(hi > lo, hi - lo, 1) / (2**bits - 1)
        to = Format.of(scale, np.rint(-lo / scale), 0, 2**bits - 1)
    value = builder.add(Lookup(to.codes(np.nan_to_num(op.rows)).astype(np.int64)), row)
    return Term(value, to.scale, to.zero, exact).linear()
