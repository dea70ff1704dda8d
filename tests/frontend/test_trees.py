"""Tree ensembles against onnxruntime, and on both targets."""

import numpy as np
import pytest

import hwexport
from hwexport.bundle.folder import read_hwx
from hwexport.errors import Refusal
from hwexport.frontend.importer import import_model
from hwexport.targets.hdl.request import Request
from hwexport.targets.hdl.unrolled.design import unroll
from tests.support.builder import Net, assert_close, oracle, quantized
from tests.support.forests import AGGREGATES, ML, MODES, TRANSFORMS, grow, indexed, listed
from tests.support.targets import check_both, check_verilog

QUARTERS = np.arange(-4, 5) / 4


def quarters(net, features=3, **settings):
    """An input whose values often equal a threshold, and those thresholds."""
    rows = settings.get("batch", 1)
    x = net.input(
        features, sampler=lambda n: net.rng.choice(QUARTERS, n * rows * features), **settings
    )
    return x, [QUARTERS] * features


def regressor(net, x, trees, vote=None, **attributes):
    """By default, leaves are small integers, so that any wrong branch shows in an exact sum."""
    vote = vote or (lambda _: {0: net.rng.randint(-99, 99)})
    attributes = {"n_targets": 1} | listed(trees, "target", vote) | attributes
    return net.op("TreeEnsembleRegressor", x, domain=ML, **attributes)


def classifier(net, x, trees, vote, labels, **attributes):
    attributes |= listed(trees, "class", vote)
    return net.op(
        "TreeEnsembleClassifier", x, results=2, domain=ML, classlabels_int64s=labels, **attributes
    )


def agrees(net, outputs, folder, decibels=60, samples=None, **options):
    path = net.save(outputs, folder)
    samples = samples or net.draw(200)
    model = quantized(path, **({"calib": net.draw(100), "bits": 16} | options))
    assert_close(oracle(path, samples), hwexport.run(model, samples), decibels)
    return model


@pytest.mark.parametrize("aggregate", AGGREGATES)
@pytest.mark.parametrize("votes", ["one target", "by tree", "all", "some"])
def test_regressor(aggregate, votes, tmp_path):
    net = Net(aggregate + votes)
    x, values = quarters(net, batch=2)
    targets = 1 if votes == "one target" else 3

    def vote(tree):
        ids = {"all": range(3), "some": np.flatnonzero(net.rng.rand(3) < 0.3).tolist()}
        return {i: net.rng.uniform(-1, 1) * 10.0**i for i in ids.get(votes, [tree % targets])}

    trees = [None, *(grow(net.rng, values, 4, MODES[:6]) for _ in range(4))]
    base = net.rng.uniform(-1, 1, targets).tolist()
    settings = {"n_targets": targets, "aggregate_function": aggregate, "base_values": base}
    agrees(net, regressor(net, x, trees, vote, **settings), tmp_path)


def ensemble(targets, transform, dtype=np.float32):
    """onnxruntime takes only whole numbers as members of a set."""
    net = Net("ensemble")
    net.versions[ML] = 5
    x = net.input(3, sampler=lambda n: net.rng.randint(-4, 5, 3 * n), dtype=dtype)

    def vote(tree):
        target = tree % targets if transform == 4 else net.rng.randint(targets)
        return target, net.rng.uniform(0.05, 0.3)

    trees = [grow(net.rng, [4 * QUARTERS] * 3, 3, MODES) for _ in range(3)]
    attributes = indexed(trees, vote, dtype) | {"post_transform": transform, "n_targets": targets}
    return net, x, attributes


@pytest.mark.parametrize(("targets", "transform"), [(1, 0), (3, 0), (3, 3), (1, 4), (3, 4)])
@pytest.mark.parametrize("aggregate", range(4), ids=AGGREGATES)
def test_tree_ensemble(targets, transform, aggregate, tmp_path):
    net, x, attributes = ensemble(targets, transform, np.float64 if aggregate % 2 else np.float32)
    y = net.op("TreeEnsemble", x, domain=ML, aggregate_function=aggregate, **attributes)
    agrees(net, y, tmp_path)


@pytest.mark.parametrize(("targets", "transform"), [(3, 1), (3, 2), (1, 2)])
def test_transforms_are_numbered_as_in_the_specification(targets, transform, tmp_path):
    net, x, attributes = ensemble(targets, 0)
    y = net.op("TreeEnsemble", x, domain=ML, **attributes)
    y = net.op({1: "Softmax", 2: "Sigmoid"}[transform], y)
    z = net.op("TreeEnsemble", x, domain=ML, **(attributes | {"post_transform": transform}))
    samples = net.draw(100)
    found = hwexport.run(quantized(net.save(z, tmp_path), calib=samples, bits=16), samples)
    np.testing.assert_allclose(found[z], oracle(net.model(y), samples)[y], atol=1e-3)


@pytest.mark.parametrize("transform", TRANSFORMS[:3])
@pytest.mark.parametrize("least", [-0.3, 0.0])
@pytest.mark.parametrize(
    ("ids", "bases"),
    [([0], 0), ([0], 1), ([0], 2), ([1], 0), ([1], 1), ([0, 1], 0), ([0, 1], 1), ([0, 1], 2)],
)
def test_two_classes(transform, least, ids, bases, tmp_path):
    net = Net("two")
    x, values = quarters(net)
    trees = [grow(net.rng, values, 3) for _ in range(3)]
    settings = {"post_transform": transform, "base_values": [0.02, -0.05][:bases] or None}

    def vote(_):
        return {i: net.rng.uniform(least, 0.3) for i in ids}

    agrees(net, classifier(net, x, trees, vote, [7, -2], **settings), tmp_path)


@pytest.mark.parametrize("base", [None, [0.1, -0.2, 0.3, 0.0]])
def test_a_class_with_no_vote_wins_only_by_its_base_value(base, tmp_path):
    net = Net("many")
    x, values = quarters(net)
    trees = [grow(net.rng, values, 3) for _ in range(3)]

    def vote(_):
        return {net.rng.randint(4): net.rng.uniform(-1, 0.2)}

    agrees(net, classifier(net, x, trees, vote, [4, 3, 9, 1], base_values=base), tmp_path)


@pytest.mark.parametrize("classes", [2, 3])
def test_tied_votes_go_to_the_first_class(classes, tmp_path):
    net = Net("ties")
    x, values = quarters(net)
    trees = [grow(net.rng, values, 3) for _ in range(10)]

    def vote(_):
        shares = np.eye(classes)[net.rng.randint(classes)] / 10
        return dict(enumerate(shares[1:] if classes == 2 else shares))

    agrees(net, classifier(net, x, trees, vote, list(range(classes))), tmp_path, bits=8)


@pytest.mark.parametrize("text", ["int8*0.1", "uint8*1/255", "Q3.5", "int6"])
def test_every_code_of_a_given_format_goes_the_way_of_its_float(text, tmp_path):
    net = Net(text)
    x = net.input(1)
    grid = np.float32(np.arange(-128, 256) * {"i": 0.1, "u": 1 / 255, "Q": 1 / 32}[text[0]])
    near = np.concatenate([grid, np.nextafter(grid, 99), np.nextafter(grid, -99)])
    y = regressor(net, x, [grow(net.rng, [near], 1, MODES[:6]) for _ in range(300)])
    path = net.save(y, tmp_path)
    model = read_hwx(stored := quantized(path, input_format=text))
    bounds = model.graph.inputs[0].bounds
    samples = {x: model.inputs[0].decode(np.arange(bounds.min, bounds.max + 1).reshape(-1, 1, 1))}
    np.testing.assert_array_equal(hwexport.run(stored, samples)[y], oracle(path, samples)[y])


def test_codes_beside_each_threshold_in_unlike_units(tmp_path):
    net = Net("units")
    x = net.input(4)
    values = np.float32(net.rng.normal(size=(4, 50)) ** 3 * np.c_[[1e-9, 1, 1e12, 0.1]])
    values[3] += 101325
    y = regressor(net, x, [grow(net.rng, values, 1) for _ in range(300)])
    path = net.save(y, tmp_path)
    model = read_hwx(stored := quantized(path))
    (codes,) = model.encode({x: values.T[:, None]})
    beside = np.concatenate([codes + step for step in range(-2, 3)])
    samples = {x: np.concatenate([model.inputs[0].decode(beside), 1e3 * values.T[:, None]])}
    np.testing.assert_array_equal(hwexport.run(stored, samples)[y], oracle(path, samples)[y])


def test_prices_that_equal_their_thresholds(tmp_path):
    """XGBoost splits at values of the data. No power-of-two scale of 32 bits holds these."""
    net = Net("prices")
    prices = np.float32(np.append(np.arange(1, 200), 500_000) / 100)
    x = net.input(1, sampler=lambda n: net.rng.choice(prices, n))
    y = regressor(net, x, [("LT", 0, [price], None, None) for price in prices])
    model = agrees(net, y, tmp_path, np.inf, {x: prices.reshape(-1, 1, 1)})
    assert not any("thresholds" in warning for warning in read_hwx(model).warnings)


def test_thresholds_that_32_bits_cannot_resolve_are_warned_of(tmp_path):
    net = Net("decades")
    trees = [("LEQ", 1, [10.0**n], None, None) for n in range(-9, 9)]
    path = net.save(regressor(net, net.input(2), trees), tmp_path)
    (warning,) = read_hwx(quantized(path)).warnings
    assert "1 feature(s) from number 1" in warning


def test_a_pipeline_is_folded_into_the_thresholds(tmp_path):
    """Thresholds equal the scaled values, so float32 rounding in the Scaler decides."""
    net = Net("pipeline")
    raw = np.float32(net.rng.normal(273, 2, 30))
    heat = net.input(2, name="heat", sampler=lambda n: net.rng.choice(raw, 2 * n))
    offset, scale = np.float32([273.1, 0.37])
    scaled = net.op("Scaler", heat, domain=ML, offset=[float(offset)], scale=[float(scale)])
    other, values = quarters(net, 1, name="other")
    x = net.op("Concat", net.op("Neg", other), scaled, net.input(1, name="unused"), axis=1)
    values += [(raw - offset) * scale] * 2
    y = regressor(net, x, [grow(net.rng, values, 3, MODES[:6]) for _ in range(20)])
    model = agrees(net, y, tmp_path, np.inf)
    assert [port.name for port in read_hwx(model).inputs] == ["heat", "other"]


def test_trees_behind_a_layer_and_beside_one(tmp_path):
    net = Net("stacked")
    x = net.input(4)
    hidden = net.dense(x, 4, 3)
    features = net.op("Concat", hidden, x, axis=1)
    trees = [grow(net.rng, [QUARTERS / 2] * 7, 3) for _ in range(5)]
    agrees(net, regressor(net, features, trees), tmp_path, 30)


def test_a_chain_of_categories_is_one_test(tmp_path):
    """LightGBM's form: 400 equality tests share their true child."""
    net = Net("categories")
    x = net.input(1, high=900, low=0, dtype=np.int32)
    count = 400
    attributes = {
        "nodes_treeids": [0] * (count + 2),
        "nodes_nodeids": list(range(count + 2)),
        "nodes_featureids": [0] * (count + 2),
        "nodes_modes": ["BRANCH_EQ"] * count + ["LEAF"] * 2,
        "nodes_values": [2.0 * n for n in range(count + 2)],
        "nodes_truenodeids": [count + 1] * (count + 2),
        "nodes_falsenodeids": list(range(1, count + 3)),
        "class_treeids": [0, 0],
        "class_nodeids": [count, count + 1],
        "class_ids": [0, 0],
        "class_weights": [0.0, 1.0],
        "classlabels_int64s": [0, 1],
    }
    outputs = net.op("TreeEnsembleClassifier", x, results=2, domain=ML, **attributes)
    assert len(read_hwx(agrees(net, outputs, tmp_path, np.inf)).graph.nodes) < 50


def test_the_integer_graph_grows_with_the_nodes(tmp_path):
    net = Net("large")
    trees = [grow(net.rng, net.rng.uniform(-1, 1, (8, 50)), 7, stop=0) for _ in range(100)]
    model = read_hwx(agrees(net, regressor(net, net.input(8), trees), tmp_path, np.inf))
    assert sum(node.output.size for node in model.graph.nodes) < 8 * 100 * 127
    assert not any(node.op.weight_count for node in model.graph.nodes)


def test_a_forest_too_wide_for_one_beat_names_a_speed_that_works(tmp_path):
    net = Net("wide")
    trees = [("LT", 0, [n], None, None) for n in range(2100)]
    model = quantized(net.save(regressor(net, net.input(2), trees), tmp_path))
    with pytest.raises(hwexport.TargetError, match=r"65,535 bits.*--ii 2100"):
        # A choice for the layers rules out the unrolled design, which has no such beat.
        hwexport.verilog(model, tmp_path / "verilog", ii=100, layers={"*": {"multipliers": "dsp"}})


def test_scores_that_no_sample_reaches_do_not_saturate(tmp_path):
    net = Net("rare")
    leaves = iter([0.11, 0.23, 97.3])
    tree = "LEQ", 0, [5.0], ("LEQ", 0, [0.0], None, None), None
    y = regressor(net, net.input(1), [tree], lambda _: {0: next(leaves)}, base_values=[0.5])
    agrees(net, y, tmp_path, samples={"x": np.float32([[[6]]])})


def test_both_targets_and_a_result_every_clock(tmp_path):
    net = Net("targets")
    x, values = quarters(net)
    trees = [grow(net.rng, values, 2, MODES[:6]) for _ in range(4)]
    outputs = classifier(net, x, trees, lambda n: {n % 3: net.rng.uniform(-1, 1)}, [5, 6, 9])
    model = agrees(net, outputs, tmp_path, 40, input_format="Q2.2", bits=8)
    check_both(model)
    assert check_verilog(model, ii=1, interface="plain")["ii_cycles"] == 1


@pytest.mark.parametrize("part", ["xc7z020", "lfe5u-85f-8"])
def test_unrolled_trees_of_every_depth_reach_the_right_leaves(part, tmp_path):
    """Some are merged into one table, some share an adder's LUTs, and some exceed a LUT."""
    net = Net("depths")
    x, values = quarters(net, 8)
    trees = [grow(net.rng, values, depth, stop=0.25) for depth in (1, 2, 2, 3, 3, 4, 4, 5, 5, 8)]
    samples = net.draw(150)
    model = agrees(net, regressor(net, x, trees), tmp_path, input_format="Q2.2")
    hwexport.verilog(model, tmp_path / "out", ii=1, part=part)
    found = hwexport.run(tmp_path / "out", samples, on="icarus")
    np.testing.assert_equal(found, hwexport.run(model, samples))


def test_an_unrolled_tree_takes_few_luts_for_each_bit_of_its_leaves(tmp_path):
    net = Net("small")
    x, values = quarters(net, 8)
    trees = [grow(net.rng, values, 3, stop=0) for _ in range(16)]
    model = agrees(net, regressor(net, x, trees), tmp_path, input_format="Q2.2")
    design = unroll(read_hwx(model).graph, Request(ii=1, plain=True))
    assert design.cost.lut < 2 * 8 * len(trees)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"nodes_truenodeids": [0, 0, 0]}, "cycle"),
        ({"nodes_truenodeids": [9, 0, 0]}, "a node that it does not have"),
        ({"nodes_nodeids": [0, 1, 1]}, "the same id"),
        ({"nodes_featureids": [2, 0, 0]}, "feature 2 of only 2"),
        ({"nodes_featureids": [-1, 0, 0]}, "negative"),
        ({"nodes_featureids": [0]}, "differ in length"),
        ({"nodes_modes": ["BRANCH_NEAR", "LEAF", "LEAF"]}, "node mode"),
        ({"target_ids": [0, 1]}, "a target or class"),
        ({"target_nodeids": [1, 1]}, "several votes"),
        ({"target_weights": [np.inf, 1.0]}, "infinite"),
        ({"base_values": [1.0, 2.0]}, "2 base values"),
        ({"n_targets": 1 << 40}, "limit of 2\\^24"),
    ],
)
def test_refusals(changes, cause):
    net = Net()
    y = regressor(net, net.input(2), [("LT", 0, [0.5], None, None)], **changes)
    with pytest.raises(Refusal, match=cause):
        import_model(net.model(y))
