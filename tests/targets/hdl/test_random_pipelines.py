import random

import pytest

import hwexport
from tests.support.random_graphs import random_graph
from tests.support.targets import check_verilog, save_graph


def some_interval(graph, seed):
    least = max(x.rows for x in (*graph.inputs, *graph.producers))
    return least * random.Random(seed).choice([1, 2, 3, 7, 30])


@pytest.mark.parametrize("seed", range(20))
def test_random_graph_is_bit_exact_under_stalls(seed, tmp_path):
    graph = random_graph(seed)
    check_verilog(save_graph(graph, tmp_path), some_interval(graph, seed))


@pytest.mark.parametrize("seed", range(100, 105))
def test_random_graph_keeps_its_predicted_pace(seed, tmp_path):
    graph = random_graph(seed)
    ii = some_interval(graph, seed)
    design = hwexport.verilog(save_graph(graph, tmp_path), tmp_path / "out", ii=ii)
    report = hwexport.verify(tmp_path / "out", samples=40)
    assert report["passed"], report
    assert report["ii_cycles"] == design["ii_cycles"] <= ii
