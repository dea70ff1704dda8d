"""Operators that select elements in order of size."""

import numpy as np

from hwexport.frontend.call import Call, lowers
from hwexport.frontend.operators.gathers import gather_each
from hwexport.frontend.tensor import Tensor, Unsupported
from hwexport.ir.ops.floating import ArgMax
from hwexport.ir.ops.scan import MAX_STEPS


def check_count(count: int, remedy: str) -> None:
    if count > MAX_STEPS:
        raise Unsupported(
            f"it selects {count:,} elements, past the limit of {MAX_STEPS:,}; {remedy}"
        )


@lowers("TopK")
def top_k(call: Call) -> list[Tensor]:
    """`K` must be constant. The result is always sorted, and a tie goes to the lower index."""
    x = call[0]
    axis = x.axis(call.attribute("axis", -1))
    count = np.asarray(call.setting("k", 1, 10)).item()
    call.ignore("sorted")
    if not 0 < count <= x.shape[axis]:
        raise Unsupported(f"it selects {count} of {x.shape[axis]} elements")
    check_count(count, "lower its K")
    ranked = x if call.attribute("largest", 1) else -x
    indices = ranked.apply(ArgMax(axis, count)).typed(np.int64)
    return [gather_each(x, indices, axis), indices]
