"""What holds for every operator class: true traits, a right `batched`, and a row in each table."""

import importlib
import inspect
import pkgutil

import numpy as np
import pytest

from hwexport.autodiff import backward
from hwexport.ir import hwx, ops
from hwexport.ir.batching import batched
from hwexport.ir.bounds import Bounds
from hwexport.ir.cost import bit_operations, macs
from hwexport.ir.graph import Builder, Graph, Op, Value, stacked
from hwexport.ir.interpreter import run
from hwexport.ir.ops import floating
from hwexport.ir.ops.forest import Forest, Splits, TreeLevel, Trees
from hwexport.ir.ops.movement import Concat, Reshape, Take, Transpose
from hwexport.ir.ops.pointwise import Binary, BitLength, Constant, Lookup, Rescale, Select, Table
from hwexport.ir.ops.reductions import Conv, MatMul, Pool, Reduce
from hwexport.ir.ops.scan import BatchedScan, Scan
from hwexport.ir.ops.suppression import Suppress
from hwexport.ir.ops.window import WindowAxis
from hwexport.ir.perturbation import NOISE_RULES
from hwexport.ir.traits import Trait
from hwexport.ir.verifier import verify_graph
from hwexport.kernels.codegen.primitives import ELEMENT_RULES
from hwexport.kernels.groups import FUSION_KINDS
from hwexport.passes.continuous import TIME_RULES
from hwexport.passes.layout import LAYOUT_RULES
from hwexport.quantizer.formats.propagation import OPERAND_RULES
from hwexport.quantizer.formats.sensitivity import SENSITIVITY_RULES
from hwexport.quantizer.lowering.operators import LOWERINGS
from hwexport.targets.hdl.dataflow.lowering import STAGE_RULES
from hwexport.targets.hdl.dataflow.stages.elements import POINTWISE_RULES
from hwexport.targets.hdl.unrolled.lowering import UNROLL_RULES
from hwexport.targets.hdl.unrolled.size import OPERATION_RULES
from tests.support.random_graphs import random_graph
from tests.support.random_scans import random_scan

ROW = np.array([2, -1, 3])
WEIGHTS = np.arange(-5, 7).reshape(2, 2, 3)
WINDOW = (WindowAxis(2, before=1),)
X = 4, 3
PAIR = np.arange(2)
NONE = PAIR[:0]
STUMPS = Trees(
    PAIR[:, None],
    (
        TreeLevel(PAIR, np.arange(4).reshape(2, 2), NONE, NONE),
        TreeLevel(NONE, NONE.reshape(2, 0), np.arange(4), np.tile(PAIR, 2)),
    ),
)


def graph_of(op, *shapes):
    builder = Builder()
    inputs = list(map(Value, shapes))
    return builder.finish(inputs, builder.add_all(op, *inputs))


# An instance of each class, with the shapes of its operands.
EXAMPLES = [
    (Binary("multiply"), X, (4, 1)),
    (BitLength(), X),
    (Concat(0), X, (2, 3)),
    (Constant(ROW, X),),
    (Conv(WEIGHTS, WINDOW, pad_value=1), X),
    (Forest(Splits(PAIR, PAIR, PAIR > 0, PAIR > 0, np.zeros((2, 1, 0), int)), STUMPS), X),
    (Lookup(np.arange(24).reshape(8, 3)), (4, 1)),
    (MatMul(), X, (3, 2)),
    (Pool("sum", WINDOW), X),
    (Reduce("sum", 0), X),
    (Rescale((ROW,), ROW, *map(np.array, (1, -99, 99))), X),
    (Reshape((2, 6)), X),
    (Scan(graph_of(floating.Arithmetic("add"), (3,), (3,)), 4, 1), (3,), X),
    (Select(), (4, 1), X, X),
    (Suppress(2, 0.1), (3, 4), (2, 3), (2, 3)),
    (Table(ROW, -4, 2), X),
    (Take(1, np.array([2, 2, 0])), X),
    (Transpose((1, 0)), X),
    (floating.Affine(ROW, ROW), X),
    (floating.ArgMax(0), X),
    (floating.Arithmetic("add"), X, (1, 3)),
    (floating.Clip(ROW - 4, ROW), X),
    (floating.ExactConv(WEIGHTS, WINDOW), X),
    (floating.FourierConv(WEIGHTS[:, :1]), X),
    (floating.Function("Sin", np.sin), X),
    (floating.Map(graph_of(floating.Function("Sin", np.sin), ())), X),
    (floating.Normalize(0, 1e-5), X),
    (floating.Round(ROW, np.array(1)), X),
    (floating.Softmax(0), X),
]
every_example = pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example[0].name)


def operator_classes():
    """Those that a stored or imported graph can hold. Only `batched` makes a `BatchedScan`."""
    names = (f"{ops.__name__}.{module.name}" for module in pkgutil.iter_modules(ops.__path__))
    members = (x for name in names for x in vars(importlib.import_module(name)).values())
    classes = {x for x in members if inspect.isclass(x) and issubclass(x, Op)}
    return {x for x in classes if not inspect.isabstract(x)} - {BatchedScan}


def operands_for(op, shapes, samples):
    rng = np.random.default_rng(0)
    dtype = np.float64 if op.in_float_graph else np.int64
    return [rng.integers(-6, 7, (samples, *shape)).astype(dtype) for shape in shapes]


def dependencies(op, shapes):
    """For each operand, whether each element of the result depends on each of its elements."""
    operands = operands_for(op, shapes, 32)
    result = op.evaluate(*operands)
    for at, shape in enumerate(shapes):
        rows = []
        for position in np.ndindex(shape):
            changed = [x.copy() for x in operands]
            changed[at][:, *position] += 3
            rows.append((op.evaluate(*changed) != result).any(0).ravel())
        yield np.array(rows)


def is_pointwise(op, shapes):
    for shape, depends in zip(shapes, dependencies(op, shapes)):
        numbers = np.arange(len(depends))
        source = np.broadcast_to(numbers.reshape(shape), op.infer(*shapes)).ravel()
        if np.any(depends & (numbers[:, None] != source)):
            return False
    return True


def is_movement(op, shapes):
    """Numbered operands show the source of each element. Any other values must move alike."""
    operands = operands_for(op, shapes, 1)
    flat = np.concatenate([x.ravel() for x in operands])
    parts = np.split(np.arange(len(flat)), np.cumsum([x.size for x in operands]))
    sources = op.evaluate(*(part.reshape(x.shape) for part, x in zip(parts, operands)))
    return np.array_equal(op.evaluate(*operands), flat[sources])


def is_reduction(op, shapes):
    return all(depends.sum(0).max() > 1 for depends in dependencies(op, shapes))


def is_monotone(op, shapes):
    rising = [np.sort(x, 0) for x in operands_for(op, shapes, 32)]
    return op.has(Trait.POINTWISE) and np.all(np.diff(op.evaluate(*rising), axis=0) >= 0)


TRAIT_CHECKS = {
    Trait.POINTWISE: is_pointwise,
    Trait.MOVEMENT: is_movement,
    Trait.REDUCTION: is_reduction,
    Trait.MONOTONE: is_monotone,
    Trait.LOOP: lambda op, shapes: isinstance(op.attributes["body"], Graph),
}


def test_every_class_has_an_example():
    assert {type(op) for op, *_ in EXAMPLES} == operator_classes()


@every_example
def test_declared_traits_are_true(example):
    op, *shapes = example
    assert len(op.traits - {Trait.MONOTONE}) == 1
    assert {trait for trait in op.traits if not TRAIT_CHECKS[trait](op, shapes)} == set()


@pytest.mark.parametrize(
    ("trait", "op"),
    [
        (Trait.POINTWISE, floating.Softmax(0)),
        (Trait.MOVEMENT, BitLength()),
        (Trait.REDUCTION, Transpose((1, 0))),
        (Trait.MONOTONE, floating.Affine(ROW, ROW)),
    ],
)
def test_a_false_trait_would_be_noticed(trait, op):
    assert not TRAIT_CHECKS[trait](op, [X])


FLOAT = {x for x in operator_classes() if x.in_float_graph}
INTEGER = {x for x in operator_classes() if x.in_integer_graph}
# Each table, with the classes that reach it. The passes fuse every `Function` and `Round` into a
# `Map`, and the quantizer and the Verilog target open scans before they look at single nodes.
TABLES = [
    (LAYOUT_RULES, FLOAT),
    (TIME_RULES, FLOAT),
    (NOISE_RULES, FLOAT),
    (backward.RULES, FLOAT - {Scan}),
    (OPERAND_RULES, FLOAT - {floating.Function, floating.Round}),
    (SENSITIVITY_RULES, FLOAT - {Scan}),
    (LOWERINGS, FLOAT - {floating.Function, floating.Round, Scan}),
    (FUSION_KINDS, INTEGER | {BatchedScan}),
    (ELEMENT_RULES, INTEGER | {BatchedScan}),
    (STAGE_RULES, INTEGER - {Scan}),
    (POINTWISE_RULES, {x for x in INTEGER if Trait.POINTWISE in x.traits}),
    (UNROLL_RULES, INTEGER - {Scan}),
    (OPERATION_RULES, INTEGER),
]


@pytest.mark.parametrize(("table", "classes"), TABLES, ids=[table.consumer for table, _ in TABLES])
def test_every_operator_has_a_row(table, classes):
    assert [x for x in classes if table.find(x) is None] == []


def test_every_primitive_has_a_name_in_files():
    primitives = {op.name: type(op) for op, *_ in EXAMPLES if op.in_integer_graph}
    assert primitives == hwx.PRIMITIVES


@every_example
def test_a_batched_operator_agrees_with_single_samples(example):
    op, *shapes = example
    operands = operands_for(op, shapes, 5)
    batch = op.batched(5)
    inferred = batch.infer_all(*(stacked(shape, 5) for shape in shapes))
    found = batch.evaluate_all(*(x[None] for x in operands))
    assert inferred == tuple(y.shape[1:] for y in found)
    for sample in range(5):
        expected = op.evaluate_all(*(x[[sample]] for x in operands))
        for y, single in zip(found, expected, strict=True):
            np.testing.assert_allclose(y[:, sample], single, rtol=1e-12)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("draw", [random_graph, random_scan])
def test_a_batched_graph_agrees_with_single_samples(draw, seed):
    graph = draw(seed)
    batch = batched(graph, 3)
    verify_graph(batch, integer=True)
    assert sum(map(macs, batch.nodes)) == 3 * sum(map(macs, graph.nodes))
    assert bit_operations(batch) == 3 * bit_operations(graph)
    rng = np.random.default_rng(seed)
    codes = [rng.integers(x.bounds.min, x.bounds.max + 1, (6, *x.shape)) for x in graph.inputs]
    found = run(batch, [array.reshape(2, *x.shape) for array, x in zip(codes, batch.inputs)])
    for y, expected in zip(found, run(graph, codes), strict=True):
        np.testing.assert_array_equal(y.reshape(expected.shape), expected)


def test_a_batched_scalar_gains_a_channel_axis():
    builder = Builder(integer=True)
    x = Value((), Bounds.of(-4, 4))
    factor = builder.add(Constant(np.array(3), ()))
    y = builder.add(Binary("multiply"), builder.add(Transpose(()), x), factor)
    batch = batched(builder.finish([x], [builder.add(Reshape(()), y)]), 2)
    verify_graph(batch, integer=True)
    assert run(batch, [np.array([[[1], [-2]]])])[0].tolist() == [[[3], [-6]]]
