"""What is known of a float tensor whatever the weights are, beside its expression in codes."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from hwexport.ir.graph import Array, Shape
from hwexport.quantizer.formats.need import Need
from hwexport.quantizer.lowering.linear import Linear, Term
from hwexport.quantizer.number_format import as_floats, is_whole


@dataclass(frozen=True)
class Layout:
    """What a format may look like, for some weights. Only this may decide on the structure."""

    per_channel: bool = False
    centered: bool = True
    """The zero point is 0."""

    @staticmethod
    def allowed_by(need: Need) -> Layout:
        return Layout(need.per_channel, need.padded or need.centered)

    def suits(self, need: Need) -> bool:
        allowed = Layout.allowed_by(need)
        return self.per_channel <= allowed.per_channel and self.centered >= allowed.centered


@dataclass(frozen=True, eq=False)
class Form:
    linear: Linear
    layout: Layout | None = None
    """Set if the tensor is the codes of one term, so that a reader may need no rescale."""
    clamp: Literal["none", "relu", "any"] = "none"
    """`relu` runs from zero to one positive limit, or to none."""
    scale_shape: Shape = ()
    offset_shape: Shape = ()
    """The shapes of the constants that were applied. Those in `linear` shrink if values repeat."""

    @staticmethod
    def stored(term: Term, layout: Layout) -> Form:
        return Form(term.linear(), layout)

    @property
    def term(self) -> Term:
        (term,) = self.linear.terms
        return term

    def affine(self, scale: Array, offset: Array) -> Form:
        """Codes that the model or the user defined stay codes under their scale and zero point."""
        linear = self.linear.affine(scale, offset)
        if self.layout and self.term.exact and not (scale.ndim or offset.ndim) and scale > 0:
            (term,) = linear.terms
            zero = term.zero - linear.offset / term.scale
            zero = as_floats(np.where(is_whole(zero), np.rint(zero), zero))
            return Form.stored(replace(term, zero=zero), Layout(centered=not zero.any()))
        scale_shape = np.broadcast_shapes(self.scale_shape, scale.shape)
        offset_shape = np.broadcast_shapes(self.offset_shape, scale.shape, offset.shape)
        clamp: Literal["none", "any"] = "none" if self.clamp == "none" else "any"
        return Form(linear, None, clamp, scale_shape, offset_shape)

    def clip(self, lo: Array, hi: Array) -> Form:
        """Unlike `Linear.clip`, this keeps a clamp that the present weights cannot reach."""
        ends = (as_floats(np.clip(end, lo, hi)) for end in (self.linear.lo, self.linear.hi))
        bottom, top = ends
        is_relu = self.clamp != "any" and not (lo.ndim or hi.ndim) and bottom == 0 < top
        return Form(
            replace(self.linear, lo=bottom, hi=top),
            None,
            "relu" if is_relu else "any",
            self.scale_shape,
            np.broadcast_shapes(self.offset_shape, lo.shape, hi.shape),
        )

    def __add__(self, other: Form) -> Form:
        return Form(
            self.linear + other.linear,
            scale_shape=np.broadcast_shapes(self.scale_shape, other.scale_shape),
            offset_shape=np.broadcast_shapes(self.offset_shape, other.offset_shape),
        )
