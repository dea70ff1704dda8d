"""Lowers the model's own roundings, whose scales and zero points can change with its weights."""

import numpy as np

from hwexport.ir.bounds import IRError
from hwexport.ir.graph import Builder
from hwexport.ir.ops.floating import Round
from hwexport.quantizer.lowering.context import EXACT_PRECISION
from hwexport.quantizer.lowering.linear import Term
from hwexport.quantizer.number_format import Format
from hwexport.quantizer.reloadable.forms import Form, Layout
from hwexport.quantizer.reloadable.rescale import loaded_rescale


def _drops_zero_point(op: Round) -> bool:
    """A quantizer's codes are stored less their zero point, so that padding is always 0."""
    return op.mode == "even" and bool(np.isfinite(op.hi - op.lo))


def rounded_format(op: Round) -> tuple[Format, Layout]:
    """The format of the codes that stand for the operator's result."""
    if not _drops_zero_point(op):
        return Format.of(1, 0, max(op.lo, -(2.0**31)), min(op.hi, 2.0**31 - 1)), Layout()
    if np.any((op.zero < op.lo) | (op.zero > op.hi)):
        raise IRError("--reloadable needs a zero point that is one of the codes")
    span = int(op.hi - op.lo)
    return Format.of(1, -op.zero, -span, span), Layout(centered=False)


def rounded(builder: Builder, op: Round, form: Form) -> Form:
    to, layout = rounded_format(op)
    form = form.affine(1 / op.step, np.zeros(()))
    if _drops_zero_point(op):
        form = form.clip(op.lo - op.zero, op.hi - op.zero)
    else:
        form = form.affine(np.ones(()), op.zero)
    value = loaded_rescale(builder, form, Format.of(1, 0, to.lo, to.hi), op.mode, EXACT_PRECISION)
    if op.zero.ndim:
        return Form(Term.of(value, exact=True).linear()).affine(np.ones(()), -to.zero)
    return Form.stored(Term(value, to.scale, to.zero, True), layout)
