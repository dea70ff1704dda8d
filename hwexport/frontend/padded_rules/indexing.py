"""Rules for gathers, scatters and selections with padded operands."""

from hwexport.frontend.operators.gathers import unexpanded
from hwexport.frontend.operators.selection import suppressed
from hwexport.frontend.padded_rules.dispatch import PaddedCall, pads, unfit
from hwexport.frontend.padding import Padded, aligned, bare, filled, packed, padded
from hwexport.frontend.tensor import Tensor, Unsupported, concat


def _from_front(indices: Tensor, x: Padded) -> Tensor:
    """A negative index counts from the last real entry of `x`."""
    indices = bare(indices)
    negative = (-indices).positive()
    if negative.is_constant and not negative.array.any():
        return indices
    return indices + negative * x.extent.length.reshape(())


@pads("Gather")
def gather(call: PaddedCall) -> Tensor:
    x = call[0]
    indices = call[1]
    axis = x.axis(call.attribute("axis", 0))
    if isinstance(x, Padded) and axis != x.along:
        call.only_padded()
        moved = (indices.rank - 1) * (axis < x.along)
        return padded(call.plain()[0], x.along + moved, x.extent)
    (y,) = call.plain(packed(x), _from_front(indices, x)) if isinstance(x, Padded) else call.plain()
    return padded(y, axis + indices.along, indices.extent) if isinstance(indices, Padded) else y


@pads("GatherND")
def gather_nd(call: PaddedCall) -> Tensor:
    x = call[0]
    indices = call[1]
    batch = call.attribute("batch_dims", 0)
    depth = indices.shape[-1]
    operands = [x, indices]
    if isinstance(indices, Padded) and not batch <= indices.along < indices.rank - 1:
        raise unfit(f"axis {indices.along} of its indices is not a list of them")
    if isinstance(x, Padded):
        if not batch <= x.along < batch + depth:
            raise unfit(f"it does not index axis {x.along}")
        columns = [bare(indices).take(-1, [column]) for column in range(depth)]
        columns[x.along - batch] = _from_front(columns[x.along - batch], x)
        operands = [packed(x), concat(columns, -1)]
    (y,) = call.plain(*operands)
    return padded(y, indices.along, indices.extent) if isinstance(indices, Padded) else y


@pads("GatherElements")
def gather_elements(call: PaddedCall) -> Tensor:
    x = call[0]
    indices = call[1]
    axis = x.axis(call.attribute("axis", 0))
    if all(y.along == axis for y in call.inputs if isinstance(y, Padded)):
        operands = [x, indices]
        if isinstance(x, Padded):
            operands = [packed(x), _from_front(unexpanded(bare(indices)), x).expand(indices.shape)]
    else:
        x, indices = operands = aligned(call.inputs)
        if not (isinstance(x, Padded) and isinstance(indices, Padded) and x.along == indices.along):
            raise Unsupported("the lengths of its inputs depend on the data in different ways")
    (y,) = call.plain(*operands)
    return padded(y, indices.along, indices.extent) if isinstance(indices, Padded) else y


@pads("Scatter", "ScatterElements", "ScatterND")
def scatter(call: PaddedCall) -> Tensor:
    """An update that is not real gets an index out of range, and is then ignored."""
    data = call[0]
    if isinstance(data, Padded):
        raise unfit(f"it updates a tensor along axis {data.along}")
    indices, updates = aligned(call.inputs[1:])
    if not (isinstance(indices, Padded) and isinstance(updates, Padded)):
        raise Unsupported("the lengths of its inputs depend on the data in different ways")
    if call.type == "ScatterND":
        lists_updates = indices.along < indices.rank - 1
    else:
        lists_updates = indices.along == data.axis(call.attribute("axis", 0))
    if not lists_updates or updates.along != indices.along:
        raise unfit(f"it does not scatter along axis {indices.along}")
    few = unexpanded(bare(indices))
    few = few.expand((indices.extent.bound, *(1,) * (few.rank - 1 - indices.along)))
    marked = filled(padded(few, indices.along, indices.extent), max(data.shape))
    return call.plain(data, marked.expand(indices.shape), updates)[0]


@pads("NonZero")
def non_zero(call: PaddedCall) -> Tensor:
    return call.plain(filled(packed(call.only_padded()), 0))[0]


@pads("NonMaxSuppression")
def non_max_suppression(call: PaddedCall) -> Tensor:
    boxes, scores = aligned([packed(x) if isinstance(x, Padded) else x for x in (call[0], call[1])])
    axes = [x.along if isinstance(x, Padded) else None for x in (boxes, scores, *call.operands[2:])]
    if not isinstance(boxes, Padded) or axes != [1, 2, *[None] * (len(axes) - 2)]:
        raise Unsupported("only the number of its boxes may depend on the data")
    return suppressed(call, bare(boxes), bare(scores), boxes.extent.real)
