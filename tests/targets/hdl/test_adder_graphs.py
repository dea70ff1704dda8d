import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from hwexport.targets.hdl.adders import counters
from hwexport.targets.hdl.adders.circuit import Circuit
from hwexport.targets.hdl.adders.compressor_tree import add_up
from hwexport.targets.hdl.adders.matrices import ConstantMatrix, shared_sums
from hwexport.targets.hdl.adders.pipeline import Pipeliner, costs_by_layer
from hwexport.targets.hdl.adders.sharing import CseMethod, adder_graph
from hwexport.targets.hdl.adders.sums import bits_of
from hwexport.targets.hdl.devices.families import ECP5, XC7, Fabric
from hwexport.targets.hdl.rtl.csd import csd_digit_counts, csd_digits
from tests.support.circuits import Evaluated, inputs_of

quick = settings(max_examples=60, deadline=None, derandomize=True, database=None)
fabrics = st.sampled_from([Fabric(XC7, 100), Fabric(ECP5, 100)])
methods = st.builds(
    CseMethod, st.integers(0, 5), st.sampled_from([0.7, 1.05, 3]), st.booleans(), st.booleans()
)


@st.composite
def layers(draw):
    """A matrix, and the range of each input."""
    shape = (draw(st.integers(1, 9)), draw(st.integers(1, 6)))
    peak = draw(st.sampled_from([1, 7, 128, 2**15]))
    weights = draw(arrays(np.int64, shape, elements=st.integers(-peak, peak), fill=st.nothing()))
    reach = draw(st.sampled_from([1, 3, 200, 2**16]))
    ends = st.lists(st.integers(-reach, reach), min_size=2, max_size=2, unique=True)
    return weights, [tuple(sorted(draw(ends))) for _ in weights]


def corners(ranges):
    """Every extreme of every linear form is at one of them."""
    return np.array(list(itertools.product(*ranges)))


def forms_of(graph):
    forms = list(np.eye(graph.inputs, dtype=np.int64))

    def total(terms):
        return sum((forms[t.node] * (t.sign << t.shift) for t in terms), 0 * forms[0])

    for terms in graph.adders:
        forms.append(total(terms))
    return forms, np.array(list(map(total, graph.outputs))).T


@given(st.integers(-(2**40), 2**40), st.booleans())
@quick
def test_digits_add_up_and_are_the_fewest(value, compact):
    found = list(csd_digits(value, compact))
    assert sum(sign << place for place, sign in found) == value
    assert len(found) == csd_digit_counts(np.array(value)) <= bin(value).count("1")


@given(layers(), methods)
@quick
def test_a_graph_equals_its_matrix_and_keeps_to_its_depth(layer, method):
    weights, ranges = layer
    graph = adder_graph(weights, [hi - lo for lo, hi in ranges], method)
    np.testing.assert_array_equal(forms_of(graph)[1], weights)
    depths = [0] * graph.inputs
    for a, b in graph.adders:
        depths.append(1 + max(depths[a.node], depths[b.node]))
    assert max(depths) <= max(method.depth, method.differences)


@given(layers(), methods, fabrics)
@quick
def test_every_node_is_wide_enough_at_the_extremes(layer, method, fabric):
    (weights, ranges) = layer
    circuit = Circuit(fabric)
    graph = adder_graph(weights, [hi - lo for lo, hi in ranges], method)
    nodes = shared_sums(circuit, inputs_of(circuit, ranges), graph)
    found = Evaluated(circuit, samples := corners(ranges))
    for node, form in zip(nodes, forms_of(graph)[0], strict=True):
        value = node.constant + sum(found.unsigned(row) << at for at, row in node.rows)
        np.testing.assert_array_equal(value, samples @ form)


@given(layers(), fabrics)
@quick
def test_the_chosen_circuit_gives_the_product(layer, fabric):
    (weights, ranges) = layer
    circuit = Circuit(fabric)
    sums = ConstantMatrix(weights, ranges, fabric, 0.04).times(circuit, inputs_of(circuit, ranges))
    ys = [total.number(circuit) for total in sums]
    inside = np.random.default_rng(0).integers(
        *np.array(ranges).T, (50, len(ranges)), endpoint=True
    )
    found = Evaluated(circuit, samples := np.vstack([corners(ranges), inside]))
    np.testing.assert_array_equal(np.stack([found.number(y) for y in ys], 1), samples @ weights)
    assert [(y.lo, y.hi) for y in ys] == list(
        zip((samples @ weights).min(0), (samples @ weights).max(0))
    )


@given(st.lists(st.lists(st.integers(0, 41), max_size=30), min_size=1, max_size=12), fabrics)
@quick
def test_a_compressor_tree_sums_any_columns(columns, fabric):
    """Its bits are constants, or those of one input, inverted or not and repeated at will."""
    circuit = Circuit(fabric)
    samples = np.random.default_rng(0).integers(0, 1 << 20, (64, 1))
    circuit.cell("input", (), 20)
    total = add_up(circuit, [[bit or 1 for bit in column] for column in columns])
    found = Evaluated(circuit, samples)
    expected = sum(
        found.unsigned([bit or 1]) << c for c, bits in enumerate(columns) for bit in bits
    )
    np.testing.assert_array_equal(found.unsigned(total), expected % (1 << len(columns)))


def solved(weights, ranges):
    circuit = Circuit(Fabric(XC7, 100))
    sums = ConstantMatrix(weights, ranges, circuit.fabric, 0.04).times(
        circuit, inputs_of(circuit, ranges)
    )
    return circuit, [bit for total in sums for bit in bits_of(total.number(circuit))]


def test_a_matrix_costs_far_less_than_an_adder_for_each_digit():
    weights = np.random.default_rng(0).integers(-128, 128, (12, 4))
    circuit, _ = solved(weights, [(0, 255)] * 12)
    assert sum(cell.luts for cell in circuit.cells) < 0.6 * 8 * csd_digit_counts(weights).sum()


@pytest.mark.parametrize("inverted", [0, 0.5, 0.9])
def test_a_tall_tree_is_near_the_bound_of_full_counters(inverted):
    circuit = Circuit(Fabric(XC7, 100))
    generator = np.random.default_rng(0)
    rows = np.array([circuit.cell("input", (), 12) for _ in range(24)])
    rows ^= generator.random((24, 1)) < inverted
    total = add_up(circuit, [*rows.T.tolist(), [], [], [], [], []])
    assert sum(cell.luts for cell in circuit.cells) < 0.7 * (rows.size - len(total))
    found = Evaluated(circuit, generator.integers(0, 1 << 12, (64, 24)))
    np.testing.assert_array_equal(found.unsigned(total), sum(map(found.unsigned, rows)))


def test_plain_adders_finish_what_the_plans_leave(monkeypatch):
    monkeypatch.setattr(counters, "levels_for", lambda *arguments: 2)
    monkeypatch.setattr(counters, "_MAX_PLANS", 1)
    circuit = Circuit(Fabric(XC7, 100))
    rows = np.array([circuit.cell("input", (), 4) for _ in range(20)])
    total = add_up(circuit, [*rows.T.tolist(), [], [], [], [], []])
    found = Evaluated(circuit, samples := np.random.default_rng(0).integers(0, 16, (64, 20)))
    np.testing.assert_array_equal(found.unsigned(total), samples.sum(1))


def test_a_digit_of_any_minimal_form_is_shared():
    """Each weight of the first input has the digit 2, but 3 = 4 - 1 and 11 = 16 - 4 - 1 hide it."""
    graph = adder_graph(np.array([[2, 3, 11], [1, 1, 1]]), [255, 255], CseMethod(1, 0.6))
    assert forms_of(graph)[0][2].tolist() == [2, 1]


def test_no_register_parts_a_digit_from_its_adder():
    weights = np.random.default_rng(0).integers(-128, 128, (6, 3))
    circuit, outputs = solved(weights, [(-128, 127)] * 6)
    timing = Pipeliner(circuit, outputs)
    pipeline = timing.cut(timing.stages_for(0), 0)
    (cost,) = costs_by_layer(circuit, pipeline).values()
    assert cost.lut == sum(circuit.cells[index].luts for index in pipeline.stage_of)


def test_a_matrix_of_several_blocks_gives_the_product():
    generator = np.random.default_rng(0)
    weights = generator.integers(-3, 4, (70, 66)) * (generator.random((70, 66)) < 0.1)
    circuit = Circuit(Fabric(XC7, 100))
    ranges = [(-8, 7)] * 69 + [(5, 5)]
    sums = ConstantMatrix(weights, ranges, circuit.fabric, 0).times(
        circuit, inputs_of(circuit, ranges)
    )
    ys = [x.number(circuit) for x in sums]
    samples = generator.integers(*np.array(ranges).T, (40, 70), endpoint=True)
    found = Evaluated(circuit, samples)
    np.testing.assert_array_equal(np.stack([found.number(y) for y in ys], 1), samples @ weights)


@pytest.mark.parametrize("stages", [1, 2, 3, 12])
def test_cuts_keep_order_and_time_and_beat_the_earliest_ones(stages):
    circuit, outputs = solved(
        np.random.default_rng(0).integers(-128, 128, (6, 6)), [(-128, 127)] * 6
    )
    timing = Pipeliner(circuit, outputs)
    limit = 1.3 * timing.limit_for(stages)
    pipeline = timing.cut(stages, limit)
    assert pipeline.slowest <= limit + 1e-6
    for index, stage in pipeline.stage_of.items():
        sources = (
            circuit.drivers[bit >> 1]
            for row in circuit.cells[index].operands
            for bit in row
            if bit > 1
        )
        assert all(0 <= pipeline.stage_of[source] <= stage < stages for source in sources)

    def registers(p):
        (cost,) = costs_by_layer(circuit, p).values()
        return cost.ff + 6 * cost.lut

    timing._fewest_registers = lambda *arguments: {}
    assert registers(pipeline) < registers(timing.cut(stages, limit)) or stages == 1
