"""Einsum, as a series of matrix products."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hwexport.frontend.call import Call, lowers
from hwexport.frontend.products import product
from hwexport.frontend.tensor import Tensor, Unsupported

_DOTS = "0123456789"
"""Letters for the axes that an ellipsis stands for, aligned at the end."""


class _Factor(NamedTuple):
    """An operand of the equation, with one subscript letter for each axis."""

    tensor: Tensor
    letters: str

    def lengths(self, letters: Sequence[str]) -> list[int]:
        return [self.tensor.shape[self.letters.index(c)] for c in letters]

    def arranged(self, *groups: Sequence[str]) -> Tensor:
        """The tensor with one axis for each group of letters."""
        moved = self.tensor.transpose(self.letters.index(c) for group in groups for c in group)
        return moved.reshape(math.prod(self.lengths(group)) for group in groups)

    def only(self, wanted: str) -> "_Factor":
        """The factor summed over all letters that are not `wanted`."""
        kept = "".join(c for c in self.letters if c in wanted)
        axes = [axis for axis, c in enumerate(self.letters) if c not in wanted]
        return _Factor(self.tensor.reduce("sum", axes).reshape(self.lengths(kept)), kept)


def _factor(x: Tensor, term: str) -> _Factor:
    """Pair an operand with its term. A repeated letter selects the diagonal."""
    letters = term.replace("...", _DOTS[len(_DOTS) - max(x.rank - len(term) + 3, 0) :])
    if len(letters) != x.rank:
        raise Unsupported(f"the term {term!r} does not suit shape {list(x.shape)}")
    for letter, count in Counter(letters).items():
        for _ in range(count - 1):
            first = letters.index(letter)
            last = letters.rindex(letter)
            pair = x.move_axis(last, first + 1).merged(first, first + 2)
            x = pair.take(first, np.arange(x.shape[first]) * (x.shape[last] + 1))
            letters = letters[:last] + letters[last + 1 :]
    return _Factor(x, letters)


def _multiplied(a: _Factor, b: _Factor, wanted: str) -> _Factor:
    """Contract two factors over the letters that are not `wanted` later."""
    a, b = a.only(wanted + b.letters), b.only(wanted + a.letters)
    a, b = (b, a) if a.tensor.is_constant else (a, b)
    batch = [c for c in a.letters if c in b.letters and c in wanted]
    terms = [c for c in a.letters if c not in wanted]
    rows, columns = ([c for c in x.letters if c not in y.letters] for x, y in ((a, b), (b, a)))
    if a.lengths(terms) != b.lengths(terms):
        lengths = dict(zip(terms, map(max, a.lengths(terms), b.lengths(terms))))
        a, b = (
            _Factor(x.tensor.expand(tuple(lengths.get(c, 1) for c in x.letters)), x.letters)
            for x in (a, b)
        )
    y = product(a.arranged(*batch, rows, terms), b.arranged(*batch, terms, columns))
    shape = *y.shape[:-2], *a.lengths(rows), *b.lengths(columns)
    return _Factor(y.reshape(shape), "".join(batch + rows + columns))


@lowers("Einsum")
def einsum(call: Call) -> Tensor:
    terms, arrow, result = call.attribute("equation").replace(" ", "").partition("->")
    factors = [_factor(x, term) for x, term in zip(call.inputs, terms.split(","), strict=True)]
    dots = "".join(c for c in _DOTS if any(c in x.letters for x in factors))
    if not arrow:
        result = "..." + "".join(sorted(c for c in terms if c.isalpha() and terms.count(c) == 1))
    result = result.replace("...", dots)
    total = factors[0]
    for index, factor in enumerate(factors[1:], 2):
        total = _multiplied(total, factor, result + "".join(x.letters for x in factors[index:]))
    return total.only(result).arranged(*result).typed(call[0].dtype)
