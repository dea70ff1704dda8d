"""Steps that make recurrent layers, loops and the parts of transformers. See `rules.py`."""

import numpy as np
from onnx import TensorProto, helper

from tests.hunt.draft import Discard, value_info
from tests.hunt.rules import MS, maybe, rule

_MOST_STEPS = 9


def sequence(m, x):
    """Three axes, of which the first is short."""
    x = m.within(m.ranked(x, 3), -4, 4)
    x = m.op("Transpose", x, perm=[1, 0, 2]) if x.shape[0] == 1 else x
    if x.shape[0] > _MOST_STEPS:
        raise Discard
    return x


def tame(m, *shape):
    """Weights under which a loop does not blow up."""
    return m.rng.uniform(-1, 1, shape) / np.sqrt(shape[-1])


@rule(4)
def recurrent(m, x):
    x = sequence(m, x)
    name = m.pick("LSTM", "GRU", "RNN")
    direction = m.pick("forward", "forward", "reverse", "bidirectional")
    (steps, batch, features) = x.shape
    units = m.pick(1, 2, 3, 5)
    ways = 1 + (direction == "bidirectional")
    rows = units * {"LSTM": 4, "GRU": 3, "RNN": 1}[name]
    curve = m.pick("Tanh", "Softsign")
    curves = {"LSTM": ["Sigmoid", curve, "Tanh"], "GRU": ["Sigmoid", curve], "RNN": [curve]}[name]
    settings = {
        "B": maybe(m, tame(m, ways, 2 * rows)),
        "sequence_lens": m.rng.randint(1, steps + 1, batch, np.int32) if m.odds(0.2) else None,
        "initial_h": maybe(m, tame(m, ways, batch, units)),
        "initial_c": maybe(m, tame(m, ways, batch, units)),
        "P": tame(m, ways, 3 * units) if m.odds(0.2) else None,
        "clip": 0.8 if m.odds(0.2) else None,
        "linear_before_reset": m.pick(0, 1),
        "input_forget": int(m.odds(0.2)),
    }
    if m.odds(0.2):
        settings |= {"activations": curves * ways}
    weights = tame(m, ways, rows, features), tame(m, ways, rows, units)
    shape = {"hidden_size": units, "direction": direction, "results": 2 + (name == "LSTM")}
    return m.pick(*m.op(name, x, *weights, **shape, **settings))


def cell(m, x, entry):
    """The nodes that take `state` and an entry of `x` to `next` and `emitted`."""
    width = x.shape[-1]
    tag = len(m.nodes)
    state, mixed, both, after, emitted = (
        f"{n}{tag}" for n in ("state", "mixed", "both", "next", "emitted")
    )
    nodes = [
        helper.make_node("MatMul", [state, m.const(tame(m, width, width))], [mixed]),
        helper.make_node(m.pick("Add", "Sub", "Max"), [m.pick(mixed, mixed, state), entry], [both]),
        helper.make_node(m.pick("Tanh", "Relu", "Identity", "Sigmoid"), [both], [after]),
        helper.make_node(m.pick("Mul", "Add"), [after, m.pick(entry, state, after)], [emitted]),
    ]
    return nodes, *(value_info(name, x.data[:, 0]) for name in (state, after, emitted))


@rule(3)
def loop(m, x):
    x = sequence(m, x)
    entry = f"entry{len(m.nodes)}"
    start = m.op("Gather", x, indices=0) if m.odds() else m.const(tame(m, *x.shape[1:]))
    nodes, state, *outputs = cell(m, x, entry)
    if m.odds():
        body = helper.make_graph(nodes, "body", [state, value_info(entry, x.data[:, 0])], outputs)
        settings = {f"scan_{side}_directions": [m.pick(0, 1)] for side in ("input", "output")}
        settings |= {"scan_output_axes": [m.pick(0, 1, 2)], "num_scan_inputs": 1}
        return m.pick(*m.op("Scan", start, x, body=body, results=2, **settings))
    step, going = (
        helper.make_tensor_value_info(f"{name}_{entry}", kind, [])
        for name, kind in (("step", TensorProto.INT64), ("going", TensorProto.BOOL))
    )
    read = helper.make_node("Gather", [x, step.name], [entry])
    body = helper.make_graph([read, *nodes], "body", [step, going, state], [going, *outputs])
    count = m.const(m.r.randint(1, x.shape[0]), np.int64)
    return m.pick(*m.op("Loop", count, m.const(True, bool), start, body=body, results=2))


@rule(2)
def along_an_axis(m, x):
    x = m.ranked(x, max(x.rank, 2))
    axis = m.axis(x)
    match m.pick("sum", "triangle", "reverse", "elements", "picked", "nan"):
        case "sum":
            return m.op("CumSum", x, axis=axis, exclusive=m.pick(0, 1), reverse=m.pick(0, 1))
        case "triangle":
            return m.op("Trilu", x, k=m.pick(-1, 0, 2), upper=m.pick(0, 1))
        case "reverse":
            time = m.pick(0, 1)
            lengths = m.rng.randint(1, x.shape[time] + 1, x.shape[1 - time])
            return m.op(
                "ReverseSequence", x, sequence_lens=lengths, time_axis=time, batch_axis=1 - time
            )
        case "elements":
            picks = m.rng.randint(-x.shape[axis], x.shape[axis], x.shape)
            return m.op("GatherElements", x, indices=picks, axis=axis)
        case "nan":
            shares = m.op("Softmax", m.within(x, -9, 9), axis=axis)
            return m.op("Where", m.op("IsNaN", shares), 0.0, shares)
    return m.op("GatherElements", x, m.op("ArgMin", m.twin(x), axis=axis), axis=axis)


@rule(2)
def einsum(m, x):
    x = m.ranked(x, m.pick(2, 3, 4))
    first = "abcd"[: x.rank]
    if m.odds():
        other = m.twin(x)
        second = "".join(m.pick(c, c, own) for c, own in zip(first, "wxyz"))
    else:
        second = "".join(m.r.sample(first, m.pick(1, 2)))
        other = m.numbers(*(x.shape[first.index(c)] for c in second), 3)
        second += "z"
    letters = sorted({*first, *second})
    result = "".join(m.r.sample(letters, m.r.randint(1, min(len(letters), 4))))
    return m.op("Einsum", x, other, equation=f"{first},{second}->{result}")


@rule(4)
def attention(m, x):
    x = m.within(m.ranked(x, 3), -3, 3)
    batch, tokens, width = x.shape
    heads = m.pick(*(n for n in (1, 2, 3) if width % n == 0))
    lengths = maybe(m, m.rng.randint(1, tokens + 1, batch))
    mask = "" if lengths is None else m.const(np.arange(tokens) < lengths[:, None], np.int32)
    settings = {"scale": maybe(m, 0.3), "num_heads": heads, "unidirectional": m.pick(0, 1)}
    others = [m.within(m.twin(x), -3, 3) for _ in range(2)]
    match m.pick("standard", "packed", "separate", "spelled"):
        case "standard":
            settings |= {"q_num_heads": heads, "kv_num_heads": heads, "is_causal": m.pick(0, 1)}
            return m.op("Attention", x, *others, **settings)
        case "packed":
            weights = tame(m, 3 * width, width).T, tame(m, 3 * width)
            return m.op("Attention", x, *weights, mask, domain=MS, **settings)
        case "separate":
            return m.op("MultiHeadAttention", x, *others, "", mask, domain=MS, **settings)
    scores = m.op("FusedMatMul", x, others[0], transB=1, alpha=width**-0.5, domain=MS)
    hidden = m.op("Where", m.const(np.tri(tokens), bool), scores, m.pick(-1e4, -1e8))
    return m.op("MatMul", m.op("Softmax", hidden, axis=2), others[1])


@rule(2)
def fused(m, x):
    x = m.ranked(x, 3)
    gain = m.numbers(x.shape[-1])
    bias = m.numbers(x.shape[-1])
    name = m.pick("BiasGelu", "FastGelu", "QuickGelu", "Skip", "SkipSimplified", "Embed")
    if "Gelu" in name:
        return m.op(name, m.within(x, -9, 9), *[bias] * (name != "QuickGelu"), domain=MS)
    operands = [x, m.twin(x), gain, bias]
    if name == "Embed":
        ids = m.cast(m.op("ArgMax", x, axis=2, keepdims=0), "i4")
        tables = (m.numbers(rows, x.shape[-1]) for rows in (x.shape[2], x.shape[1]))
        operands = [ids, "", *tables, "", gain, bias]
    epsilon = 1e-3 * x.peak**2 if name != "Embed" else 1e-3
    return m.op(
        f"{name}LayerNormalization",
        *operands,
        epsilon=epsilon,
        domain=MS,
        results=2 if name == "Embed" else 1,
    )[0]
