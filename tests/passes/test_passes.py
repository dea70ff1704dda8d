"""The passes remove what they should. The conformance cases check that they keep the meaning."""

import numpy as np
import pytest

from hwexport.frontend.importer import import_model
from hwexport.ir.interpreter import run
from hwexport.passes import optimize
from tests.support.builder import Net
from tests.support.cases import CASES
from tests.support.operators import MODELS


def optimized(g, outputs):
    before = import_model(g.model(outputs))
    samples = g.draw(3)
    after = optimize(before, samples)
    results = [model.restore(run(model.graph, model.arrange(samples))) for model in (before, after)]
    for name, expected in results[0].items():
        np.testing.assert_allclose(results[1][name], expected, 1e-9, 1e-9)
    return after


@pytest.mark.parametrize(
    ("name", "operators"),
    [
        ("conv_after_pad_and_before_batch_norm", "conv affine"),
        ("conv_channels_last", "conv affine"),
        ("flatten_after_conv", "conv affine clip reshape conv affine"),
        ("gemm_attributes", "conv affine clip conv affine"),
    ],
)
def test_only_the_work_is_left(name, operators):
    g = Net(name)
    model = optimized(g, (CASES.get(name) or MODELS[name][0])(g))
    assert [node.op.name for node in model.graph.nodes] == operators.split()


@pytest.mark.parametrize(
    "name", ["squeeze_and_excite", "instance_and_group_norm", "resize_linear", "pools"]
)
def test_layout_costs_at_most_the_transposes_that_a_reshape_forces(name):
    g = Net(name, MODELS[name][1])
    nodes = optimized(g, MODELS[name][0](g)).graph.nodes
    assert sum(node.op.name == "transpose" for node in nodes) <= (name == "instance_and_group_norm")


def test_a_scale_stays_out_of_weights_whose_sums_are_also_used():
    g = Net()
    sums = g.op("MatMul", g.input(3), g.weights(3, 3))
    model = optimized(g, [g.op("Mul", sums, 5), g.op("Add", g.op("Mul", sums, 1), 2)])
    assert [node.op.name for node in model.graph.nodes] == ["conv", "affine", "affine"]


def test_a_clamp_moves_ahead_of_a_max_pool():
    g = Net()
    model = optimized(g, g.relu(g.pool("MaxPool", g.conv(g.input(1, 6, 6), 1, 2), 2, 2)))
    assert [node.op.name for node in model.graph.nodes] == ["conv", "affine", "clip", "pool"]
