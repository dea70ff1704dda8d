"""Small models with a recurrent layer, a Scan or a Loop."""

import numpy as np
from onnx import TensorProto, helper

from tests.support.builder import Net

STEPS = 5
FEATURES = 3
UNITS = 4
_GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}


def layer(kind, batch=2, steps=STEPS, states=False, lengths=None, peepholes=False, **attributes):
    """`lengths` is a list, or True for an input. Gives the net and its outputs."""
    g = Net(kind)
    ways = 1 + (attributes.get("direction") == "bidirectional")
    x = g.input(batch, FEATURES, batch=steps)
    rows = _GATES[kind] * UNITS
    weights = [g.weights(ways, rows, n, fan_in=n) for n in (FEATURES, UNITS)]
    inputs = [x, *weights, g.bias((ways, 2 * rows)), ""]
    if lengths is True:
        inputs[4] = g.input(batch, name="n", batch=None, low=1, high=STEPS, dtype=np.int32)
    elif lengths:
        inputs[4] = g.const(lengths, np.int32)
    for name in "hc" if kind == "LSTM" else "h":
        inputs.append(g.input(batch, UNITS, name=name, batch=ways) if states else "")
    inputs += [g.bias((ways, 3 * UNITS))] if peepholes else []
    count = 3 if kind == "LSTM" else 2
    return g, g.op(kind, *inputs, results=count, hidden_size=UNITS, **attributes)


class Body(Net):
    """The body of a Scan or a Loop. Its names differ from those of the net around it."""

    def __init__(self, outer, **types):
        super().__init__("body")
        self.const = outer.const
        for name, (dtype, *shape) in types.items():
            element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
            self.inputs.append(helper.make_tensor_value_info(name, element, shape))

    def op(self, op_type, *inputs, out=None, **attributes):
        return super().op(op_type, *inputs, out=f"inner{len(self.nodes)}", **attributes)

    def graph(self, *outputs):
        names = [self.op("Identity", name) for name in outputs]
        infos = [helper.make_value_info(name, helper.TypeProto()) for name in names]
        return helper.make_graph(self.nodes, "body", self.inputs, infos)


def _loop_body(g, **types):
    return Body(g, i=(np.int64,), going=(bool,), **types)


def filter_scan():
    """A second-order filter along the middle axis, backwards, whose states change places."""
    g = Net("filter")
    x = g.input(STEPS, FEATURES, batch=2)
    gain = g.input(FEATURES, name="gain", batch=None)
    b = Body(g, **dict.fromkeys(("a", "b", "entry"), (np.float32, 2, FEATURES)))
    y = b.op("Sum", b.op("Mul", "entry", gain), b.op("Mul", "a", 0.9), b.op("Mul", "b", -0.4))
    layout = {"scan_input_axes": [1], "scan_input_directions": [1], "scan_output_axes": [-1, 0]}
    body = b.graph(y, "a", y, b.op("Softmax", "b"))
    zeros = np.zeros((2, FEATURES))
    layout["scan_output_directions"] = [1, 0]
    return g, g.op("Scan", zeros, zeros, x, results=4, body=body, num_scan_inputs=1, **layout)


def counting_scan():
    """Integers stay exact: a running sum, a scalar count and a flag."""
    g = Net("counting")
    x = g.input(batch=STEPS, low=-30_000, high=30_000, dtype=np.int16)
    b = Body(g, total=(np.int64,), seen=(bool,), entry=(np.int16,))
    wide = b.op("Cast", "entry", to=TensorProto.INT64)
    total = b.op("Add", "total", wide)
    seen = b.op("Or", "seen", b.op("Greater", total, g.const(20_001, np.int64)))
    starts = g.const(7, np.int64), g.const(False, bool)
    return g, g.op(
        "Scan", *starts, x, results=3, body=b.graph(total, seen, total), num_scan_inputs=1
    )


def sliding_loop():
    """It slices at its counter, and ends by a condition on it."""
    g = Net("sliding")
    x = g.input(9, FEATURES)
    b = _loop_body(g, at=(np.int64, 1), h=(np.float32, 1, UNITS))
    pair = b.op("Slice", x, "at", end := b.op("Add", "at", g.ints(2)), g.ints(1))
    joined = b.op("Concat", b.op("Flatten", pair), "h", axis=1)
    h = b.op("Tanh", b.op("MatMul", joined, g.weights(2 * FEATURES + UNITS, UNITS)))
    h = b.op("Mul", h, b.op("Pow", 0.9, b.op("Cast", "i", to=TensorProto.FLOAT)))
    body = b.graph(b.op("Squeeze", b.op("Less", end, g.ints(8))), end, h, h)
    starts = "", g.const(True, bool), g.ints(0), np.zeros((1, UNITS))
    return g, g.op("Loop", *starts, results=3, body=body)[1:]


def image_loop():
    """Diffusion: a padded convolution, applied to its own result."""
    g = Net("diffusion")
    x = g.input(2, 4, 3)
    b = _loop_body(g, u=(np.float32, 1, 2, 4, 3))
    u = b.op("Add", b.op("Mul", "u", 0.5), b.op("Relu", b.conv("u", 2, 2, pads=[1] * 4)))
    return g, g.op("Loop", g.const(3, np.int64), "", x, results=1, body=b.graph("going", u))


def attending_loop():
    """A decoder, which looks at a tensor from outside at each step."""
    g = Net("attending")
    memory = g.input(UNITS, batch=6)
    b = _loop_body(g, h=(np.float32, 1, UNITS))
    scores = b.op("Softmax", b.op("MatMul", "h", b.op("Transpose", memory)))
    h = b.op("Tanh", b.dense(b.op("MatMul", scores, memory), UNITS, UNITS))
    starts = g.const(3, np.int64), "", g.weights(1, UNITS)
    return g, g.op("Loop", *starts, results=2, body=b.graph("going", h, scores))


LOOPS = filter_scan, counting_scan, sliding_loop, image_loop, attending_loop


def halving_loop(count=4, stops=False, nested=False):
    """`count` may name an input. With `stops`, it ends once its state is small."""
    g = Net("halving")
    x = g.input(1, 1)
    b = _loop_body(g, h=(np.float32, 1, 1, 1))
    h = b.op("Mul", "h", 0.5)
    if nested:
        h = b.op("Reshape", b.op("RNN", h, [[[1]]], [[[1]]], hidden_size=1), g.ints(1, 1, 1))
    going = b.op("Squeeze", b.op("Greater", h, 0.1)) if stops else "going"
    if isinstance(count, str):
        g.input(name=count, batch=None, dtype=np.int64)
    starts = count if isinstance(count, str) else g.const(count, np.int64), g.const(True, bool), x
    return g, g.op("Loop", *starts, results=1, body=b.graph(going, h))
