"""The runner verifies the model after each pass, and a failure names the pass."""

from dataclasses import replace

import numpy as np
import pytest

from hwexport.ir.graph import Builder, Value
from hwexport.ir.model import Model, Port
from hwexport.ir.ops.floating import Arithmetic, Clip
from hwexport.ir.ops.movement import Reshape
from hwexport.ir.ops.scan import Scan
from hwexport.passes import PASSES, on_bodies, on_graph, optimize


@pytest.fixture
def model():
    """A scan that adds up a sequence, with a ReLU after each addition."""
    inner = Builder()
    operands = Value((2,)), Value((2,))
    total = inner.add(Arithmetic("add"), *operands)
    body = inner.finish(operands, [inner.add(Clip(np.array(0.0), np.array(np.inf)), total)])
    outer = Builder()
    inputs = Value((2,)), Value((3, 2))
    graph = outer.finish(inputs, outer.add_all(Scan(body, 3, 1), *inputs))
    ports = Port("start", "float32", (2,), (0,)), Port("x", "float32", (3, 2), (0, 1))
    return Model(graph, ports, (Port("y", "float32", (2,), (0,)),))


def reverse_nodes(graph):
    """Breaks the body, but not the main graph, which has a single node."""
    return replace(graph, nodes=graph.nodes[::-1])


@pytest.mark.parametrize("as_pass", [on_bodies, on_graph])
def test_a_pass_that_breaks_a_body_is_named_though_the_next_would_mend_it(model, as_pass):
    mending = replace(as_pass(reverse_nodes), name="mend")
    with pytest.raises(AssertionError, match=r"pass reverse_nodes broke .* in its body, clip"):
        optimize(model, {}, [*PASSES[:3], as_pass(reverse_nodes), mending])


def test_a_pass_that_builds_a_wrong_node_is_named(model):
    def misshape(graph):
        Builder().add(Reshape((7,)), graph.inputs[0])

    with pytest.raises(AssertionError, match=r"pass misshape broke .* cannot become \[7\]"):
        optimize(model, {}, [on_bodies(misshape)])


def test_a_pass_that_crashes_is_named(model):
    def crash(graph):
        return graph.producers[graph.inputs[0]]

    with pytest.raises(KeyError, match="in the pass crash"):
        optimize(model, {}, [on_bodies(crash)])
