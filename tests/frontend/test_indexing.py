"""TopK, scatters, NonMaxSuppression and lengths that depend on the data, against onnxruntime."""

import numpy as np
import pytest
from onnx import TensorProto

import hwexport
from hwexport.bundle.folder import read_hwx
from hwexport.errors import Refusal
from hwexport.frontend.importer import import_model
from hwexport.ir.ops.scan import Scan
from hwexport.ir.ops.suppression import Suppress
from tests.support.builder import Net, assert_close, oracle, quantized
from tests.support.targets import check_both

REDUCTIONS = "none", "add", "mul", "max", "min"


def whole(g, *shape, name="x", low=-4, high=4):
    """Floats with few values, so that ties are common and there is one exact answer."""
    x = g.input(*shape, name=name, batch=None, low=low, high=high, dtype=np.int8)
    return g.op("Cast", x, to=TensorProto.FLOAT)


def index(g, *shape, low, high):
    return g.input(*shape, name="at", batch=None, low=low, high=high, dtype=np.int64)


def check(g, outputs, folder, decibels=np.inf):
    """Compare sample by sample. Past onnxruntime's entries, there must be only the filling."""
    path = g.save(outputs, folder)
    calib, test = g.calibration_and_test()
    saved = quantized(path, calib=calib, bits=16)
    assert read_hwx(saved).error_report.reference == "onnxruntime"
    found = hwexport.run(saved, test)
    shapes = {port.name: port.shape for port in read_hwx(saved).outputs}
    expected = {
        name: np.full((32, *shapes[name]), -(y.dtype.kind == "i"), y.dtype)
        for name, y in found.items()
    }
    for i in range(32):
        for name, (y,) in oracle(path, {k: x[i : i + 1] for k, x in test.items()}).items():
            expected[name][i, *map(slice, y.shape)] = y
    assert_close(expected, {k: y.reshape(expected[k].shape) for k, y in found.items()}, decibels)
    return saved


@pytest.mark.parametrize(
    ("opset", "axis", "k", "largest"), [(9, -1, 2, 1), (11, 1, 5, 0), (18, 0, 1, 0), (18, 2, 7, 1)]
)
def test_top_k_gives_a_tie_to_the_lower_index(opset, axis, k, largest, tmp_path):
    g = Net(opset=opset)
    given = ([], {"k": k}) if opset < 10 else ([g.ints(k)], {"largest": largest})
    check(g, g.op("TopK", whole(g, 2, 6, 7), *given[0], axis=axis, results=2, **given[1]), tmp_path)


def test_top_k_of_32_bit_integers_on_both_targets(tmp_path):
    g = Net()
    x = g.input(6, low=-(2**31), high=2**31 - 2, dtype=np.int32)
    check_both(check(g, g.op("TopK", x, g.ints(4), results=2)[1], tmp_path))


@pytest.mark.parametrize("live", [False, True])
@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_scatters(reduction, live, tmp_path):
    g = Net(opset=18)
    x = whole(g, 3, 4, 3)
    updates = g.op("Clip", whole(g, 2, 5, 3, name="u"), -2.0, 2.0)  # products must fit 64 bits
    at = (
        index(g, 2, 5, 3, low=-3, high=2)
        if live
        else g.const(g.rng.randint(-3, 3, (2, 5, 3)), "i8")
    )
    column, pairs = (g.op("Slice", at, g.ints(0), g.ints(n), g.ints(2)) for n in (1, 2))
    shared = g.op("Expand", column, g.ints(2, 5, 3))
    outputs = [
        g.op("ScatterElements", x, at, updates, axis=1, reduction=reduction),
        g.op("ScatterElements", x, shared, updates, axis=-2, reduction=reduction),
        g.op("ScatterND", x, pairs, updates, reduction=reduction),
    ]
    check(g, outputs, tmp_path)


@pytest.mark.parametrize("live", [False, True])
def test_a_mean_counts_the_data_too(live, tmp_path):
    """onnxruntime lacks this reduction."""
    g = Net(opset=29)
    at = index(g, 3, low=0, high=2) if live else g.ints(0, 2, 0)
    y = g.op("ScatterElements", [3, 5, 1], at, whole(g, 3), reduction="mean", out="y")
    saved = quantized(g.save(y, tmp_path), calib=g.draw(64), bits=16)
    sample = {"x": np.array([[4, -2, 1]])} | ({"at": np.array([[0, 2, 0]])} if live else {})
    np.testing.assert_allclose(hwexport.run(saved, sample)["y"].ravel(), [8 / 3, 5, -0.5], 0, 1e-3)


def test_many_updates_for_one_place(tmp_path):
    g = Net()
    at = g.const(np.r_[np.arange(12), [3] * 40][:, None], "i8")
    check(g, g.op("ScatterND", np.ones(14), at, whole(g, 52), reduction="add"), tmp_path)


def test_a_run_time_index_out_of_range_is_ignored(tmp_path):
    g = Net(opset=9)
    y = g.op("Scatter", np.zeros(3), index(g, 4, low=0, high=2), [1, 2, 3, 4], out="y")
    saved = quantized(g.save(y, tmp_path), calib=g.draw(32))
    assert hwexport.run(saved, np.array([[3, -4, -1, 1000]]))["y"].ravel().tolist() == [0, 0, 3]


def test_gather_nd_with_batch_axes(tmp_path):
    g = Net()
    at = index(g, 2, 5, 2, low=-3, high=2)
    check(g, g.op("GatherND", whole(g, 2, 3, 4, 2), at, batch_dims=1), tmp_path)


def test_a_one_hot_code_is_not_transposed(tmp_path):
    g = Net()
    saved = check(g, g.op("Gather", whole(g, 50, 4), index(g, 6, low=0, high=49)), tmp_path)
    nodes = read_hwx(saved).graph.nodes
    assert not [n for n in nodes if n.op.name == "transpose" and n.output.size == 6 * 50]


def suppression(g, batch, classes, count, most, **attributes):
    boxes = whole(g, batch, count, 4, name="boxes", low=-1, high=6)
    scores = whole(g, batch, classes, count, name="scores")
    settings = g.ints(most), [0.2], [1.0]
    rows = g.op("NonMaxSuppression", boxes, scores, *settings, out="rows", **attributes)
    return boxes, scores, rows


@pytest.mark.parametrize(("batch", "classes", "centred"), [(1, 1, 0), (2, 3, 0), (1, 2, 1)])
def test_selected_boxes_and_scores(batch, classes, centred, tmp_path):
    g = Net()
    boxes, scores, rows = suppression(g, batch, classes, 14, 5, center_point_box=centred)
    chosen = g.op("GatherND", boxes, g.op("Gather", rows, g.ints(0, 2), axis=1))
    check(g, [rows, chosen, g.op("GatherND", scores, rows), g.op("Shape", rows)], tmp_path)


def test_suppression_on_both_targets_and_in_the_readme(tmp_path):
    g = Net()
    check_both(check(g, suppression(g, 1, 2, 5, 4)[2], tmp_path))
    text = (tmp_path / "verilog" / "README.md").read_text()
    assert "output 'rows' along axis 0" in text
    assert "8 entries" in text
    assert "filled with -1" in text


def test_a_lost_box_fails_the_check_against_onnxruntime(tmp_path, monkeypatch):
    g = Net()
    path = g.save(suppression(g, 1, 1, 9, 9)[2], tmp_path)
    right = Suppress.evaluate
    monkeypatch.setattr(
        Suppress, "evaluate", lambda op, *xs: np.where(np.arange(9) < 2, right(op, *xs), -1)
    )
    with pytest.raises(hwexport.TargetError, match="NonMaxSuppression"):
        quantized(path, calib=g.draw(32))


def test_a_head_that_filters_suppresses_and_pads(tmp_path):
    """The steps of a detector from PyTorch. The class, beside the boxes, must stay whole."""
    g = Net()
    boxes = g.input(30, 4, batch=None, high=640, low=0)
    scores = g.op("Mul", whole(g, 30, name="scores"), 0.25)
    classes = whole(g, 30, 1, name="classes", low=0, high=79)
    mask = g.op("Greater", scores, 0.3)

    def confident(x):
        return g.op("GatherND", x, g.op("Transpose", g.op("NonZero", mask)))

    moved = g.op("Add", confident(boxes), g.op("Mul", confident(classes), 4096))
    operands = (
        g.op("Unsqueeze", moved, g.ints(0)),
        g.op("Unsqueeze", confident(scores), g.ints(0, 1)),
    )
    rows = g.op("NonMaxSuppression", *operands, g.ints(2**63 - 1), [0.1])
    keep = g.op("Slice", g.op("Gather", rows, g.const(2, "i8"), axis=1), g.ints(0), g.ints(8))
    found = g.op("Concat", *(g.op("Gather", confident(x), keep) for x in (boxes, classes)), axis=1)
    missing = g.op("Mul", g.op("Sub", g.ints(8), g.op("Shape", found, end=1)), g.ints(5))
    flat = g.op("Reshape", found, g.ints(-1))
    filled = g.op("Pad", flat, g.op("Concat", g.ints(0), missing, axis=0))
    saved = check(g, g.op("Reshape", filled, g.ints(8, 5), out="y"), tmp_path, 70)
    labels = hwexport.run(saved, g.draw(8))["y"][..., 4]
    np.testing.assert_array_equal(labels, np.rint(labels))
    assert [n.op.steps for n in read_hwx(saved).graph.nodes if isinstance(n.op, Scan)] == [8]


def test_edges_without_self_loops(tmp_path):
    """A graph convolution's normalisation, in which a node with no edge gets zero."""
    g = Net(opset=18)
    edges = index(g, 2, 9, low=0, high=4)
    differ = g.op("Not", g.op("Equal", *(g.op("Gather", edges, g.const(i, "i8")) for i in (0, 1))))
    kept = g.op("Compress", edges, differ, axis=1)
    joined = g.op("Concat", kept, g.const([[0, 1], [0, 1]], "i8"), axis=1)
    targets = g.op("Gather", joined, g.const(1, "i8"))
    ones = g.op("Expand", [1.0], g.op("Shape", targets))
    root = g.op("Pow", g.op("ScatterElements", np.zeros(5), targets, ones, reduction="add"), -0.5)
    check(g, [joined, g.op("Where", g.op("Equal", root, np.inf), 0.0, root)], tmp_path, 70)


def test_a_pole_that_no_table_sees_is_refused(tmp_path):
    g = Net()
    y = g.op("Equal", g.op("Div", g.input(4), g.input(4, name="z")), np.inf)
    with pytest.raises(Refusal, match="compares with infinity"):
        quantized(g.save(y, tmp_path))


def test_nodes_after_a_filter(tmp_path):
    g = Net(opset=17)
    x = whole(g, 11, 4)
    flags = g.op("Greater", whole(g, 10, name="f"), 0.0)
    kept = g.op("Compress", x, g.op("Concat", g.const([1], "?"), flags, axis=0), axis=0)
    length = g.op("Shape", kept, end=1)
    count = g.op("Squeeze", length)
    outputs = [
        *g.op("TopK", kept, g.op("Min", length, g.ints(4)), axis=0, results=2),
        *(g.op(name, kept, axes=[0]) for name in ("ReduceMax", "ReduceMin", "ReduceMean")),
        g.op("ReduceSum", g.op("Transpose", kept), g.ints(0), keepdims=0),
        g.op("ArgMin", kept, axis=0),
        g.op("Gather", kept, g.ints(-1, 0)),
        g.op("Reshape", g.op("Transpose", kept), g.ints(-1)),
        g.op("Reshape", g.op("Flatten", kept, axis=2), g.ints(-1, 2)),
        g.op("Slice", kept, g.ints(1, 1), g.ints(-1, 3)),
        g.op("Add", g.op("Slice", x, g.ints(0), length), kept),
        g.op("Pad", kept, g.ints(1, 0, 2, 0), 7.0),
        g.op("Softmax", g.op("MatMul", kept, g.weights(4, 3))),
        g.op("Range", g.const(0, "i8"), count, g.const(2, "i8")),
        g.op("NonZero", kept),
        g.op("Size", kept),
    ]
    check(g, outputs, tmp_path, 55)


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda g, x: g.op("Softmax", g.op("Compress", x, g.op("Less", x, 0))), "depends on the"),
        (lambda g, x: g.op("CumSum", g.op("NonZero", x), g.const(1, "i8")), "depends on the data"),
        (lambda g, x: g.op("ScatterND", x, g.const([[10**6]], "i8"), [1]), "outside an axis"),
        (lambda g, x: g.op("TopK", x, g.ints(70_000), results=2)[0], "limit of 65,536"),
        (lambda g, x: g.op("ScatterElements", x, g.op("Cast", x, to=7), x), r"limit of 2\^28"),
    ],
)
def test_refusals(build, cause):
    g = Net()
    model = g.model(build(g, g.input(70_000, batch=None)))
    with pytest.raises(Refusal, match=cause):
        import_model(model)
