"""`--grad`: each rule against finite differences, and whole models against other sources."""

import numpy as np
import onnx
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from onnx import numpy_helper

import hwexport
from hwexport.autodiff import adjoints
from hwexport.autodiff.gradient import with_gradients
from hwexport.frontend.importer import import_model
from hwexport.ir.interpreter import evaluate
from hwexport.passes import BEFORE_GRADIENTS, optimize
from tests.frontend.test_operators import ONE_INPUT
from tests.support.builder import Net, quantized, sqnr
from tests.support.targets import check_both


def differentiated(model, request, samples, *others):
    prepared = optimize(import_model(model), samples, BEFORE_GRADIENTS)
    return evaluate(optimize(with_gradients(prepared, [request, *others]), samples), samples)


def spelled_norm(g, x):
    d = g.op("Sub", x, g.op("ReduceMean", x, axes=[-1]))
    variance = g.op("ReduceMean", g.op("Pow", d, 2.0), axes=[-1])
    return g.op("Div", d, g.op("Sqrt", g.op("Add", variance, 0.01)))


def rolled(g, x):
    return g.op("Gather", g.op("Sin", x), g.ints(3, 0, 1, 2), axis=1)


def attention(g, x):
    scores = g.op("MatMul", x, g.op("Transpose", rolled(g, x), perm=[0, 1, 3, 2]))
    masked = g.op("Add", scores, np.where(np.tri(5), 0, -np.inf))
    return g.op("MatMul", g.op("Softmax", masked), x)


GRAPHS = {  # each takes [1, 4, 5, 6]
    "dense": lambda g, x: g.op("Add", g.op("MatMul", x, g.weights(6, 3)), g.bias(3)),
    "batched weights": lambda g, x: g.op("MatMul", x, g.weights(4, 6, 3)),
    "conv": lambda g, x: g.conv(x, 4, 3, pads=[1, 1, 1, 1]),
    "strided conv": lambda g, x: g.conv(
        x, 4, 6, (2, 3), strides=[2, 3], pads=[3, 0, 0, 1], group=2
    ),
    "dilated conv": lambda g, x: g.conv(x, 4, 4, (2, 2), dilations=[3, 2], strides=[1, 2], group=4),
    "skipping conv": lambda g, x: g.conv(x, 4, 2, (1, 1), strides=[3, 2]),
    "1-D conv": lambda g, x: g.conv(g.op("Reshape", x, g.ints(2, 4, 15)), 4, 2, (4,), strides=[2]),
    "transposed conv": lambda g, x: g.op("ConvTranspose", x, g.weights(4, 2, 3, 3), strides=[2, 2]),
    "quantized weights": lambda g, x: g.op(
        "MatMul", x, g.op("DequantizeLinear", g.const(g.weights(6, 3) * 99, np.int8), 0.01)
    ),
    "max pool": lambda g, x: g.pool("MaxPool", x, 2, 2),
    "overlapping max pool": lambda g, x: g.pool("MaxPool", x, 3, 2, (1, 1, 1, 2)),
    "average pool": lambda g, x: g.pool("AveragePool", x, 3, 2, (1, 0, 2, 1)),
    "global pools": lambda g, x: g.op(
        "Mul", g.op("GlobalMaxPool", x), g.op("GlobalAveragePool", x)
    ),
    "relu": lambda g, x: g.relu(x),
    "clip": lambda g, x: g.op("Clip", x, -0.5, 0.25),
    "prelu": lambda g, x: g.op("PRelu", x, g.bias(6)),
    "abs": lambda g, x: g.op("Abs", x),
    "add": lambda g, x: g.op("Sub", g.op("ReduceSum", x, g.ints(2)), rolled(g, x)),
    "multiply": lambda g, x: g.op("Mul", g.op("ReduceMean", x, axes=[1, 3]), rolled(g, x)),
    "square": lambda g, x: g.op("ReduceL2", x, axes=[2]),
    "divide": lambda g, x: g.op("Div", rolled(g, x), g.op("ReduceL1", x, axes=[2])),
    "extremes": lambda g, x: g.op("Min", g.op("Max", x, rolled(g, x)), g.op("Cos", x)),
    "where": lambda g, x: g.op("Where", g.op("Less", x, 0.1), rolled(g, x), g.op("Exp", x)),
    "powers": lambda g, x: g.op("Pow", g.op("Pow", 3.0, x), 1.7),
    "nearest image": lambda g, x: g.op("Sub", x, g.op("Round", x)),
    "swish": lambda g, x: g.op("Mul", x, g.op("Sigmoid", g.op("Mul", x, 1.7))),
    "softmax": lambda g, x: g.op("Softmax", x, axis=1),
    "log softmax": lambda g, x: g.op("LogSoftmax", x, axis=2),
    "log sum exp": lambda g, x: g.op("ReduceLogSumExp", x, axes=[3]),
    "product": lambda g, x: g.op("ReduceProd", x, axes=[2]),
    "layer norm": lambda g, x: g.op("LayerNormalization", x, g.bias(6), g.bias(6)),
    "spelled norm": spelled_norm,
    "L2 norm": lambda g, x: g.op("LpNormalization", x, axis=1),
    "instance norm": lambda g, x: g.op("InstanceNormalization", x, g.bias(4), g.bias(4)),
    "attention": attention,
    "slice": lambda g, x: g.op("Slice", x, g.ints(4), g.ints(0), g.ints(3), g.ints(-2)),
    "gather": lambda g, x: g.op("Gather", x, g.ints(3, 1, 3, 3), axis=2),
    "concat": lambda g, x: g.op("Concat", x, g.op("ReduceMin", x, axes=[2]), x, axis=2),
    "pad": lambda g, x: g.op("Pad", x, g.ints(0, 1, 2, 0, 0, 0, 1, 3), mode="reflect"),
    "resize": lambda g, x: g.op("Resize", x, "", [1, 1, 2, 1.5], mode="linear"),
}


def check_against_differences(g, y, x):
    """The results are weighted, since the plain sum of a softmax or a norm is constant."""
    shape = import_model(g.model(y)).outputs[0].shape
    model = g.model(g.op("Mul", y, g.rng.normal(size=shape), out="y"))
    plain = import_model(model)
    nudges = 1e-6 * np.eye(x.size).reshape(-1, *x.shape)
    up, down = (evaluate(plain, {"x": x + sign * nudges})["y"] for sign in (1, -1))
    expected = (up - down).reshape(x.size, -1).sum(1) / 2e-6
    found = differentiated(model, "y:x", {"x": x[None]})
    assert list(found) == ["y", "grad_x"]
    assert found["grad_x"].shape == (1, *x.shape)
    assert sqnr(expected, found["grad_x"]) > 100


@pytest.mark.parametrize("name", GRAPHS)
def test_rule_matches_finite_differences(name):
    g = Net(name)
    y = GRAPHS[name](g, g.input(4, 5, 6))
    check_against_differences(g, y, g.rng.uniform(-1, 1, (1, 4, 5, 6)))


@pytest.mark.parametrize(("name", "low", "high", "attributes"), ONE_INPUT)
def test_slope_matches_finite_differences(name, low, high, attributes):
    g = Net(name, opset=20)
    y = g.op(name, g.input(40), **attributes)
    check_against_differences(g, y, g.rng.uniform(low, high, (1, 40)))


def test_every_rule_is_tested():
    used = set()
    for build in GRAPHS.values():
        g = Net()
        model = g.model(build(g, g.input(4, 5, 6)))
        used.update(type(node.op) for node in import_model(model).graph.nodes)
    # These have no operand or no gradient, or only the passes make them.
    others = {"ArgMax", "Constant", "Forest", "Lookup", "Map", "Suppress"}
    others.add("FourierConv")  # tests/frontend/test_signals.py checks its gradient
    assert {kind.__name__ for kind in adjoints.RULES.rows.keys() - used} == others


def test_a_tie_goes_to_the_first_element(tmp_path):
    g = Net()
    path = g.save(
        g.op("MaxPool", g.input(1, 3, 3), kernel_shape=[2, 2], pads=[1, 1, 0, 0], out="y"), tmp_path
    )
    x = np.array([[[[0, 0.5, 0.5], [0.5, 0.5, -1], [-1, -1, 0.5]]]])
    found = hwexport.run(quantized(path, grad="y:x"), x)["grad_x"]
    np.testing.assert_allclose(found[0, 0], [[1, 4, 0], [3, 1, 0], [0, 0, 0]], atol=0.01)


def test_the_gradient_of_a_network_runs_on_both_targets(tmp_path):
    g = Net()
    x = g.pool("MaxPool", g.relu(g.conv(g.input(2, 6, 6), 2, 4)), 2, 2)
    path = g.save(g.op("Tanh", g.dense(g.op("Flatten", x), 16, 3), out="y:0"), tmp_path)
    calib, test = g.calibration_and_test()
    expected = differentiated(onnx.load(path), "y:0:x", test)
    found = hwexport.run(quantized(path, calib=calib, grad="y:0:x", bits=16), test)
    levels = sorted(map(sqnr, expected["grad_x"], found["grad_x"]))
    assert levels[1] > 60  # a gradient jumps at a kink, and one sample may lie within a step of one
    check_both(quantized(path, calib=calib, grad=["y:0:x"]))


def test_the_forward_part_is_shared(tmp_path):
    g = Net()
    path = g.save(
        g.op("Tanh", g.dense(g.op("Tanh", g.dense(g.input(8), 8, 6)), 6, 4), out="y"), tmp_path
    )
    assert hwexport.inspect(path, grad="y:x")["macs"] == 2 * hwexport.inspect(path)["macs"]


def mnist_by_hand(weights, image):
    """The gradient of the sum of the scores, by loops over the layers of that one model."""
    w1, b1, w2, b2, w3 = weights
    steps = []
    for w, b, size in (w1, b1, 2), (w2, b2, 3):
        patches = sliding_window_view(np.pad(image, ((0, 0), (2, 2), (2, 2))), (5, 5), (1, 2))
        active = np.maximum(np.einsum("iyxab,oiab->oyx", patches, w) + b, 0)
        windows = sliding_window_view(active, (size, size), (1, 2))[:, ::size, ::size]
        image = windows.max((3, 4))
        steps.append((w, size, active, windows.reshape(*image.shape, -1).argmax(3)))
    back = w3.sum(-1)
    for w, size, active, winners in reversed(steps):
        spread = np.zeros_like(active)
        for c, y, x in np.ndindex(winners.shape):
            dy, dx = divmod(winners[c, y, x], size)
            spread[c, y * size + dy, x * size + dx] = back[c, y, x]
        padded = np.pad(spread * (active > 0), ((0, 0), (2, 2), (2, 2)))
        back = np.einsum(
            "oyxab,oiab->iyx", sliding_window_view(padded, (5, 5), (1, 2)), w[..., ::-1, ::-1]
        )
    return back


def test_mnist_matches_an_independent_implementation(models, tmp_path):
    folder = models / "mnist8_float"
    model = onnx.load(folder / "model.onnx")
    stored = {x.name: numpy_helper.to_array(x).astype(float) for x in model.graph.initializer}
    weights = [stored[f"Parameter{n}"] for n in (5, 6, 87, 88, 193)]
    images = np.load(folder / "test.npz")["Input3"][:8].astype(float)
    expected = [mnist_by_hand(weights, x) for x in images]
    request = "Plus214_Output_0:Input3"
    found = differentiated(model, request, {"Input3": images})
    assert sqnr(expected, found["grad_Input3"]) > 200
    hwexport.quantize(
        folder / "model.onnx", tmp_path / "m.hwx", calib=folder / "calib.npz", grad=request, bits=16
    )
    results = hwexport.run(tmp_path / "m.hwx", images)["grad_Input3"]
    assert sqnr(expected, results) > 50


@pytest.mark.parametrize(
    ("request_", "words"),
    [
        ("y:ids", ["'ids'", "int64"]),
        ("y:z", ["OUTPUT:INPUT", "'x'"]),
        ("y", ["OUTPUT:INPUT"]),
        ("stairs:x", ["'Floor_2'", "--outputs"]),
        ("found:x", ["does not depend"]),
    ],
)
def test_what_has_no_gradient_is_refused(request_, words, tmp_path):
    g = Net()
    x = g.input(4)
    ids = g.input(name="ids", dtype=np.int64)
    y = g.op("Mul", x, found := g.op("Gather", g.weights(5, 4), ids, out="found"), out="y")
    stairs = g.op("Floor", x, out="stairs")
    path = g.save([y, stairs, found], tmp_path)
    with pytest.raises(hwexport.InputError) as refusal:
        quantized(path, grad=request_)
    assert all(word in str(refusal.value) for word in words), refusal.value
