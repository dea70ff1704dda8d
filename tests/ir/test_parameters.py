"""Ranges are proved for all values that a parameter may take, and not only for its current ones."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

from hwexport.ir import hwx
from hwexport.ir.bounds import Bounds, IRError, RangeError
from hwexport.ir.graph import Builder, Value
from hwexport.ir.interpreter import run
from hwexport.ir.ops.pointwise import Constant, Lookup, Rescale, Table
from hwexport.ir.ops.reductions import Conv
from hwexport.ir.ops.window import WindowAxis
from hwexport.ir.parameters import Parameter
from hwexport.ir.text import format_graph
from hwexport.ir.verifier import verify_graph
from tests.support.random_graphs import random_graph
from tests.support.targets import check_both, save_graph

LO = -8
HI = 7
DENSE = Conv(np.array([[[1, -1]]]))


def value(lo, hi, shape):
    return Value(shape, Bounds.of(lo, hi).per_channel(shape))


def declared(op, lo=LO, hi=HI):
    """`op`, with every attribute made a parameter that can be one with this range."""
    names = (name for name in op.replaceable if name not in ("shift", "lo", "hi"))
    return replace(op, parameters=tuple(Parameter(name, name, lo, hi) for name in names))


def reloaded(graph, draw):
    """The same graph and ranges, with `draw(parameter, shape)` as the values of each parameter."""

    def redrawn(parameter, old):
        if isinstance(old, tuple):
            return tuple(redrawn(parameter, part) for part in old)
        return np.asarray(draw(parameter, old.shape))

    def changed(op):
        arrays = {p.attribute: redrawn(p, getattr(op, p.attribute)) for p in op.parameters}
        return replace(op, **arrays)

    return replace(graph, nodes=tuple(replace(node, op=changed(node.op)) for node in graph.nodes))


@pytest.fixture
def graph():
    """Every kind of parameter, with current values that are far smaller than its range."""
    b = Builder(integer=True)
    x = value(-2, 5, (3, 1))
    rows = b.add(declared(Lookup(np.array([[0, 1], [1, -1], [2, 0]]))), x)
    conv = Conv(np.array([[[1], [0]], [[-1], [2]]]), (WindowAxis(2, before=1),), 2, pad_value=9)
    sums = b.add(declared(conv), rows)
    offsets = b.add(declared(Constant(np.array([1, 0]), (3, 2))))
    rescale = Rescale((np.array([1, 2]), np.array(1)), *map(np.array, (1, 1, -9999, 9999)))
    scaled = b.add(declared(rescale), sums, offsets)
    return b.finish([x], [scaled, b.add(declared(Table(np.array([0, 2, -1]), -2, 1)), scaled)])


def test_other_values_from_the_range_stay_within_the_same_bounds(graph):
    rng = np.random.default_rng(0)
    codes = [rng.integers(-2, 6, (16, 3, 1))]

    def check(x, array):
        assert x.bounds.holds(Bounds.of(array, array))

    for _ in range(30):
        other = reloaded(graph, lambda p, shape: rng.choice([p.lo, p.hi], shape))
        verify_graph(other, integer=True)
        run(other, codes, check)


@pytest.mark.parametrize("seed", range(8))
def test_random_graphs_keep_their_proof_for_other_values(seed):
    def widened(op):
        """Each parameter's range is that of its current values."""
        parameters = []
        for name in op.replaceable:
            arrays = op.multipliers if name == "multipliers" else (getattr(op, name),)
            lo = min(int(array.min()) for array in arrays)
            hi = max(int(array.max()) for array in arrays)
            parameters.append(Parameter(name, name, lo, hi))
        return replace(op, parameters=tuple(parameters))

    rng = np.random.default_rng(seed)
    for node in random_graph(seed).nodes:
        builder = Builder(integer=True)
        y = builder.add(widened(node.op), *node.inputs)
        graph = builder.finish(node.inputs, [y])
        (other,) = reloaded(graph, lambda p, shape: rng.choice([p.lo, p.hi], shape)).nodes
        as_constants = builder.add(replace(other.op, parameters=()), *node.inputs)
        assert y.bounds.holds(as_constants.bounds)


@pytest.mark.parametrize("rounding", ["floor", "even"])
def test_shifts_and_clamps_keep_the_proof_for_all_their_values(rounding):
    ranges = {"shift": (0, 3), "lo": (-9, 2), "hi": (3, 20)}
    parameters = tuple(Parameter(name, name, *ends) for name, ends in ranges.items())
    op = Rescale((np.array(3),), *map(np.array, (1, 2, 0, 3)), rounding, parameters=parameters)
    bounds = Builder(integer=True).add(op, value(-2, 9, (1,))).bounds
    seen = set()
    for values in itertools.product(*(range(lo, hi + 1) for lo, hi in ranges.values())):
        other = replace(op, **dict(zip(ranges, map(np.array, values))))
        seen.update(other.evaluate(np.arange(-2, 10)).tolist())
    assert (bounds.min, bounds.max) == (min(seen), max(seen))


def test_a_sum_takes_its_range_from_the_declaration():
    y = Builder(integer=True).add(declared(DENSE), value(-1, 10, (2,)))
    assert (y.bounds.min, y.bounds.max) == (2 * 10 * LO, 2 * 10 * HI)


@pytest.mark.parametrize("outside", [LO - 1, HI + 1])
@pytest.mark.parametrize("name", ["rows", "weights", "data", "multipliers", "bias", "entries"])
def test_a_value_outside_the_range_is_refused(graph, name, outside):
    other = reloaded(graph, lambda p, shape: np.full(shape, outside if p.name == name else 0))
    with pytest.raises(IRError, match=f"parameter '{name}' leaves its range, -8..7"):
        verify_graph(other, integer=True)


@pytest.mark.parametrize(
    ("attributes", "cause"),
    [
        (["groups"], "'groups' cannot be a parameter"),
        (["nothing"], "'nothing' cannot be a parameter"),
        (["weights", "weights"], "'weights' is declared a parameter twice"),
    ],
)
def test_a_bad_declaration_is_refused(attributes, cause):
    op = replace(DENSE, parameters=tuple(Parameter("p", name, LO, HI) for name in attributes))
    with pytest.raises(IRError, match=cause):
        Builder(integer=True).add(op, value(0, 1, (2,)))


def test_a_range_that_could_overflow_is_refused():
    with pytest.raises(RangeError):
        Builder(integer=True).add(declared(DENSE, hi=2**40), value(0, 2**30, (2,)))


def test_a_float_graph_has_no_parameters():
    with pytest.raises(IRError, match="only the integer graph"):
        Builder().add(declared(DENSE), Value((2,)))


def test_round_trip(graph, tmp_path):
    path = save_graph(graph, tmp_path)
    model = hwx.load(path)
    assert model.format_version == 3
    assert hwx.dumps(model) == path.read_bytes()
    assert [n.op.parameters for n in model.graph.nodes] == [n.op.parameters for n in graph.nodes]
    assert format_graph(model.graph) == format_graph(graph)


def test_both_targets_run_the_current_values(graph, tmp_path):
    check_both(save_graph(graph, tmp_path))
