"""Small models for `--continuous` and `--state`, and onnxruntime as their oracle.

A model of `SIGNALS` takes a frame's length, and its weights do not depend on that. So the same
function builds the model of the whole signal, which tells what the frames should give.
"""

import numpy as np

import hwexport
from hwexport.bundle.folder import read_hwx
from hwexport.ir.stimuli import stimuli
from hwexport.targets.base import ReferenceRunner
from tests.support.builder import Net, oracle
from tests.support.targets import simulate


def _causal(g, x, c_in, c_out, kernel=3, dilation=1, stride=1, **attributes):
    pads = [(kernel - 1) * dilation + 1 - stride, 0]
    return g.conv(
        x, c_in, c_out, (kernel,), dilations=[dilation], strides=[stride], pads=pads, **attributes
    )


def _slice(g, x, start, stop, axis=2):
    return g.op("Slice", x, g.ints(start), g.ints(stop), g.ints(axis))


def tcn(g, steps):
    """Dilations, a residual branch, and an input whose zero point is not 0."""
    x = g.relu(_causal(g, g.input(2, steps, low=-0.3), 2, 3))
    y = g.relu(_causal(g, x, 3, 3, dilation=3))
    return _causal(g, g.op("Add", x, g.op("Mul", y, -0.7)), 3, 2, kernel=2, out="y")


def chomp(g, steps):
    """PyTorch's two forms: padding on both sides with a slice, and an explicit Pad."""
    x = g.conv(g.input(2, steps), 2, 3, (3,), dilations=[2], pads=[4, 4])
    x = _slice(g, g.relu(x), 0, -4)
    padded = g.op("Pad", x, g.ints(0, 0, 2, 0, 0, 0), g.const(0.5))
    return g.conv(padded, 3, 2, (3,), out="y")


def strided(g, steps):
    x = g.relu(_causal(g, g.input(1, steps), 1, 4, kernel=4, stride=2))
    x = g.op("MaxPool", g.op("Sub", x, 1.0), kernel_shape=[3], strides=[2], pads=[1, 0])
    return g.op("AveragePool", x, kernel_shape=[3], pads=[2, 0], count_include_pad=1, out="y")


def upsampled(g, steps):
    x = g.op("ConvTranspose", g.input(2, steps), g.weights(2, 2, 4), strides=[2])
    x = g.op("Resize", _slice(g, x, 0, -2), "", g.const([1, 1, 2]))
    return _causal(g, x, 2, 1, out="y")


def emphasis(g, steps):
    """A delay with no window."""
    x = g.input(1, steps)
    late = _slice(g, g.op("Pad", x, g.ints(0, 0, 1, 0, 0, 0)), 0, -1)
    return g.op("Sub", x, g.op("Mul", late, 0.97), out="y")


def time_rows(g, steps):
    """A spectrogram as [channel, time, frequency]."""
    x = g.relu(g.conv(g.input(1, steps, 4), 1, 2, pads=[2, 1, 0, 1]))
    return g.conv(x, 2, 2, (2, 3), pads=[2, 1, 0, 1], dilations=[2, 1], strides=[1, 2], out="y")


def time_columns(g, steps):
    """A spectrogram as [channel, frequency, time], with a softmax over the frequencies."""
    x = g.relu(g.conv(g.input(1, 3, steps), 1, 2, pads=[1, 2, 1, 0]))
    return g.op("Softmax", g.conv(x, 2, 1, (1, 2), pads=[0, 1, 0, 0]), axis=2, out="y")


def recurrent(g, steps):
    """A convolution, and a GRU that starts from a constant."""
    x = g.op("Transpose", _causal(g, g.input(2, steps), 2, 3), perm=[2, 0, 1])
    w, r = g.weights(1, 6, 3, fan_in=3), g.weights(1, 6, 2, fan_in=2)
    y, _ = g.op("GRU", x, w, r, "", "", [[[0.5, -0.25]]], hidden_size=2, results=2)
    return g.op("Transpose", g.op("Squeeze", y, g.ints(1)), perm=[1, 2, 0], out="y")


SIGNALS = {
    build.__name__: (build, 3 if build is time_columns else 2)
    for build in (tcn, chomp, strided, upsampled, emphasis, time_rows, time_columns, recurrent)
}
"""Each with the time axis of its input and its output."""


def signal_model(name, steps):
    g = Net(name)
    return g, SIGNALS[name][0](g, steps)


def whole_signal(name, frames):
    """onnxruntime's output for the frames as one signal, cut into frames again."""
    axis = SIGNALS[name][1]
    whole = np.concatenate(list(frames), axis)
    g, y = signal_model(name, whole.shape[axis])
    return np.stack(np.split(oracle(g.model(y), {"x": whole[None]})["y"][0], len(frames), axis))


def leaky(g):
    """A recurrence that is written out, and a counter."""
    x = g.input(3)
    total = g.op("Add", g.op("Mul", g.input(3, name="sum"), 0.9), x, out="next_sum")
    count = g.input(1, name="count", dtype=np.int64, low=0, high=0)
    g.op("Add", count, g.ints(1), out="next_count")
    g.op("Identity", count, out="number")
    g.dense(total, 3, 2, out="y")
    return ["y", "number", "next_sum", "next_count"], {"sum": "next_sum", "count": "next_count"}


def attention(g):
    """Caches of the last three keys and values, the one as columns and the other as rows."""
    x = g.input(1, 3)
    q, k, v = (g.op("MatMul", x, g.weights(3, 2, fan_in=3)) for _ in range(3))
    k = g.op("Transpose", k, perm=[0, 2, 1])
    keys = g.op("Concat", g.input(2, 3, name="keys"), k, axis=2)
    values = g.op("Concat", g.input(3, 2, name="values"), v, axis=1)
    g.op("MatMul", g.op("Softmax", g.op("MatMul", q, keys), axis=-1), values, out="y")
    g.op("Slice", keys, g.ints(1), g.ints(4), g.ints(2), out="next_keys")
    g.op("Slice", values, g.ints(1), g.ints(4), g.ints(1), out="next_values")
    return ["y", "next_keys", "next_values"], {"keys": "next_keys", "values": "next_values"}


def lstm(g):
    x = g.input(2, 1, 3, batch=None)
    h, c = (g.input(1, 1, 2, name=name, batch=None) for name in "hc")
    w, r = g.weights(1, 8, 3, fan_in=3), g.weights(1, 8, 2, fan_in=2)
    results = g.op("LSTM", x, w, r, "", "", h, c, hidden_size=2, results=3)
    return [g.op("Identity", results[0], out="y"), *results[1:]], dict(zip("hc", results[1:]))


def swapped(g):
    """States that feed each other, one through a transpose, and an output that is only a state."""
    x = g.input(2, 3)
    g.op("Transpose", g.op("Mul", x, x), perm=[0, 2, 1], out="next_a")
    g.op("Identity", g.input(3, 2, name="a"), out="next_b")
    g.op("Identity", g.input(3, 2, name="b"), out="y")
    return ["y", "next_a", "next_b"], {"a": "next_a", "b": "next_b"}


MACHINES = {build.__name__: build for build in (leaky, attention, lstm, swapped)}
"""Each returns its outputs, and the output for each state input."""


def fed_back(step, samples, zeros, pairs):
    """Run `step` on one sample after another, and feed the states back by hand."""
    states = {name: zeros[name] for name in pairs}
    rows = []
    for index in range(len(next(iter(samples.values())))):
        row = step({name: x[index : index + 1] for name, x in samples.items()} | states)
        states = {name: row[output].reshape(zeros[name].shape) for name, output in pairs.items()}
        rows.append(row)
    return {name: np.concatenate([row[name] for row in rows]) for name in rows[0]}


def check_in_order(path, seeds=(1, 0), count=6, **options):
    """Export Verilog, and run it in Icarus: with stalls and a reset, and then at full rate."""
    design = hwexport.verilog(path, path.parent / "verilog", **options)
    model = read_hwx(path)
    codes = stimuli(model, count)
    expected = ReferenceRunner(model).run(codes)
    for seed in seeds:
        outcome = simulate(path.parent / "verilog", "icarus", codes, seed)
        for found, truth in zip(outcome.outputs, expected, strict=True):
            np.testing.assert_array_equal(found.reshape(truth.shape), truth)
        if not seed:
            assert outcome.finished[-1] - outcome.finished[-2] <= design["ii_cycles"]
    assert design["ii_cycles"] <= (options.get("ii") or np.inf)
    return design
