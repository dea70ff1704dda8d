"""Steps that scatter, rank and select. See `rules.py`."""

import numpy as np
from onnx import helper, parser

from tests.hunt.draft import Discard
from tests.hunt.rules import rule


def _reduction(m, x):
    kinds = ["none", *["add"] * (m.opset >= 16), *["max", "min"] * (m.opset >= 18)]
    return m.pick(*kinds, *["mul"] * (m.opset >= 16 and x.peak < 4))


@rule(takes=None)
def top_k(m, x):
    axis = m.axis(x)
    count = m.r.randint(1, min(x.shape[axis], 6))
    settings = {"k": count, "K": [count], "largest": m.pick(0, 1), "results": 2}
    return m.pick(*m.op("TopK", x, axis=axis, **settings))


@rule()
def scatter_elements(m, x):
    axis = m.axis(x)
    length = x.shape[axis]
    if m.odds():
        indices = m.const(m.rng.randint(-length * (m.opset >= 11), length, x.shape), "i8")
        updates = m.twin(x)
    else:
        indices = m.op("ArgMax", m.twin(x), axis=axis)
        updates = m.op("ReduceMax", m.twin(x), axes=[axis])
    name = "Scatter" if m.opset < 11 else "ScatterElements"
    return m.op(name, x, indices, updates, axis=axis, reduction=_reduction(m, x))


@rule()
def scatter_nd(m, x):
    x = m.ranked(x, max(x.rank, 2))
    if m.odds():
        rows = m.op("Flatten", x, axis=x.rank - 1)
        x = m.op("Transpose", rows)
        indices = m.op("ArgMax", rows, axis=1)
        updates = m.numbers(rows.shape[0], x.shape[1], size=x.peak)
    else:
        ends = x.shape[: m.r.randint(1, x.rank)]
        indices = m.const(m.rng.randint(0, ends, (3, len(ends))), "i8")
        updates = m.op("GatherND", m.twin(x), indices=m.rng.randint(0, ends, (3, len(ends))))
    return m.op("ScatterND", x, indices, updates, reduction=_reduction(m, x))


def _padded(m, text, *operands):
    """A function whose `kept` varies in length. It is padded, since a step needs one shape."""
    if m.opset < 13:
        raise Discard
    function = parser.parse_function(
        f"""<domain: "hunt"> F ({", ".join("abc"[: len(operands)])}) => (y) {{
            {text}
            zero = Constant <value_ints = [0]> ()
            most = Constant <value_ints = [5]> ()
            first = Slice(kept, zero, most)
            length = Shape(first)
            missing = Sub(most, length)
            pads = Concat <axis = 0> (zero, missing)
            y = Pad(first, pads)
        }}"""
    )
    function.opset_import.append(helper.make_opsetid("", m.opset))
    return m.op("Padded", *operands, domain="hunt", function=function)


@rule()
def filtered(m, x):
    x = m.op("Reshape", x, m.ints(-1))
    flags = m.op("Greater", x, float(np.median(x.data)))
    by_index = "at = NonZero(b) rows = Transpose(at) kept = GatherND(a, rows)"
    return _padded(m, m.pick(by_index, "kept = Compress(a, b)"), x, flags)


@rule()
def suppression(m, x):
    if x.size > 64:
        raise Discard
    count = m.pick(*(n for n in range(1, x.size + 1) if x.size % n == 0 and x.size // n < 4))
    scores = m.op("Reshape", x, m.ints(1, -1, count))
    boxes = m.const(m.rng.randint(0, 9, (1, count, 4)))
    text = f"""
        limit = Constant <value_ints = [{m.pick(1, 2, 5)}]> ()
        overlap = Constant <value_floats = [{m.pick(0.0, 0.25, 0.5)}]> ()
        rows = NonMaxSuppression <center_point_box = {m.pick(0, 1)}> (a, b, limit, overlap)
        two = Constant <value_int = 2> ()
        kept = Gather <axis = 1> (rows, two)"""
    return _padded(m, text, boxes, scores)
