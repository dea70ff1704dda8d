import numpy as np
import onnx
import pytest
from onnx import helper

import hwexport
from hwexport import InputError
from tests.support.builder import Net, oracle, quantized, sqnr


def refusal(path, **options):
    with pytest.raises(InputError) as caught:
        quantized(path, **options)
    assert not path.with_suffix(".hwx").exists()
    return str(caught.value)


def primitives(path, **options):
    return [node["primitive"] for node in hwexport.inspect(path, **options)["nodes"]]


def test_untidy_file_computes_what_the_tidy_one_does(tmp_path):
    g = Net()
    shift = g.op("Constant", value_floats=[0.5, -1, 2])
    path = g.save(g.op("Add", g.relu(g.dense(g.input(4), 4, 3)), shift, out="y"), tmp_path)
    calib, test = g.calibration_and_test()
    expected = oracle(path, test)
    model = onnx.load(path)
    model.graph.node.append(helper.make_node("Unique", ["x"], ["unused"]))
    model.graph.node.reverse()
    for node in model.graph.node:
        node.ClearField("name")
    model.graph.input.extend(
        helper.make_tensor_value_info(t.name, 1, t.dims) for t in model.graph.initializer
    )
    model.graph.value_info.append(helper.make_tensor_value_info("t1", 7, [9, 9, 9]))
    onnx.save(model, path)
    assert sqnr(expected["y"], hwexport.run(quantized(path, calib=calib, bits=16), test)["y"]) > 60


def test_a_gelu_written_as_a_local_function_ends_as_one_table(tmp_path):
    body = onnx.parser.parse_function("""
        <domain: "mine", opset_import: ["" : 17]>
        Gelu <gain> (x) => (y) {
            root = Constant <value_float = 1.41421356> ()
            one = Constant <value_float = 1.0> ()
            half = Constant <value_float: float = @gain> ()
            scaled = Div (x, root)
            curve = Erf (scaled)
            lifted = Add (curve, one)
            both = Mul (x, lifted)
            y = Mul (both, half)
        }""")
    g = Net()
    g.functions.append(body)
    path = g.save(
        g.op("Gelu", g.input(16, low=-3, high=3), gain=0.5, domain="mine", out="y"), tmp_path
    )
    calib, test = g.calibration_and_test()
    assert primitives(
        saved := quantized(path, calib=calib),
    ) == ["table"]
    assert sqnr(oracle(path, test)["y"], hwexport.run(saved, test)["y"]) > 40


def test_control_flow_on_shapes_folds_away(tmp_path):
    def branch(op_type):
        node = helper.make_node(op_type, ["x"], [op_type])
        result = helper.make_empty_tensor_value_info(op_type)
        return helper.make_graph([node], op_type, [], [result])

    g = Net()
    large = g.op("Greater", g.op("Size", g.input("n")), g.const(3, np.int64))
    path = g.save(
        g.op("If", large, then_branch=branch("Neg"), else_branch=branch("Relu"), out="y"), tmp_path
    )
    for x, y in ([-1, 2], [0, 2]), ([-1, 2, 3, 4], [1, -2, -3, -4]):
        saved = quantized(path, dim={"n": len(x)}, input_format="int8")
        assert hwexport.run(saved, [x])["y"].tolist() == [y]


def test_dimensions_are_pinned_by_name_or_by_shape(tmp_path):
    g = Net()
    path = g.save(g.conv(g.input(2, "h", "w", batch="N"), 2, 3), tmp_path)
    assert "--dim h=N" in refusal(path)
    assert "['N', 'h', 'w']" in refusal(path, dim="depth=4")
    assert "['x']" in refusal(path, shape="image=1x2x4x4")
    assert "larger than the padded input" in refusal(path, shape="x=1x2x2x2")
    for options, shape in (
        ({"dim": ["h=5", "w=4"]}, [1, 3, 3, 2]),
        ({"shape": "x=2x2x3x6"}, [2, 3, 1, 4]),
    ):
        assert hwexport.inspect(path, **options)["outputs"][0]["shape"] == shape


def test_refusal_lists_every_node_and_a_cut_that_works(tmp_path):
    g = Net()
    hidden = g.relu(g.dense(g.input(4), 4, 4), out="hidden")
    odd = g.op("Mystery", g.op("Unique", hidden), domain="acme")
    blurred = g.op("Softmax", g.op("Hardmax", hidden), temperature=2.0)
    path = g.save([odd, blurred, g.op("Tanh", hidden, out="fine")], tmp_path)
    message = refusal(path)
    for part in "Unique_2", "depends on the data", "acme::Mystery", "Hardmax_4", "`temperature`":
        assert part in message
    assert message.endswith("--outputs fine,hidden")
    assert len(hwexport.inspect(path)["unsupported"]) == 4
    assert [y["name"] for y in hwexport.inspect(path, outputs="fine,hidden")["outputs"]] == [
        "fine",
        "hidden",
    ]
    assert "['hidden']" in refusal(path, outputs="hiden")


def test_string_labels_are_refused_with_the_scores_as_the_way_out(tmp_path):
    g = Net()
    settings = {
        "coefficients": [1.0, 2, 3, 4],
        "classlabels_strings": ["no", "yes"],
        "domain": "ai.onnx.ml",
    }
    path = g.save(g.op("LinearClassifier", g.input(2), results=2, **settings), tmp_path)
    assert "strings" in refusal(path)
    assert refusal(path).endswith("--outputs t0_1")
    assert hwexport.inspect(path, outputs="t0_1")["outputs"][0]["shape"] == [1, 2]


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda g, x: g.op("Reshape", x, g.op("Cast", x, to=7)), "must be constant"),
        (lambda g, x: g.op("Multinomial", g.op("Reshape", x, g.ints(4))), "must be a matrix"),
        (lambda g, x: g.op("Add", x, np.ones(3)), "do not broadcast"),
        (lambda g, x: g.op("Add", x, [0, 0, 0, -np.inf]), "infinite"),
        (lambda g, x: g.op("Sigmoid", g.op("Add", x, [0, 0, 0, -3e38])), "too wide a range"),
        (lambda g, x: g.op("Add", x, "missing"), "nothing produces"),
        (lambda g, x: g.op("Shape", x), "do not depend on any input"),
    ],
)
def test_model_is_refused_with_its_cause(build, cause, tmp_path):
    g = Net()
    assert cause in refusal(g.save(build(g, g.input(4)), tmp_path))


@pytest.mark.parametrize(("opset", "cause"), [(6, "oldest supported is 7"), (999, "Upgrade onnx")])
def test_opset_out_of_reach(opset, cause, tmp_path):
    g = Net(opset=opset)
    assert cause in refusal(g.save(g.op("Add", g.input(4), 1), tmp_path))


def test_a_chain_far_deeper_than_pythons_stack(tmp_path):
    g = Net()
    x = g.input(3)
    for _ in range(1102):
        x = g.op("Gather", x, g.ints(1, 2, 0), axis=1)
    path = g.save(g.op("Add", x, "x", out="y"), tmp_path)
    found = hwexport.run(quantized(path, input_range="-4:4"), [[1, 2, -3]])["y"]
    np.testing.assert_allclose(found, [[3, -1, -2]], atol=0.05)
