import random

import pytest

import hwexport
from hwexport.targets.hdl import chip_planning
from tests.support.layers import VAST
from tests.support.random_graphs import random_graph
from tests.support.targets import check_verilog, save_graph


@pytest.fixture(autouse=True)
def folded(monkeypatch):
    """Graphs this small are often cheapest unrolled, which has tests of its own."""
    monkeypatch.setattr(chip_planning, "_can_unroll", lambda *_: False)


def some_request(graph, seed):
    r = random.Random(seed)
    least = max(x.rows for x in graph.values)
    ii = least * r.choice([1, 2, 3, 7, 30])
    family = r.choice(list(VAST))
    part = VAST[family] | {"dsp": r.choice([2, 10**4, 10**4])}
    return {"ii": ii, "part": "own", "parts": {"own": part}, "clock": r.choice([20, 100, 250])}


@pytest.mark.parametrize("seed", range(10))
def test_random_graph_is_bit_exact_under_stalls(seed, tmp_path):
    graph = random_graph(seed)
    check_verilog(save_graph(graph, tmp_path), **some_request(graph, seed))


@pytest.mark.parametrize("seed", range(101, 104))
def test_random_graph_keeps_its_predicted_interval(seed, tmp_path):
    graph = random_graph(seed)
    request = some_request(graph, seed)
    design = hwexport.verilog(save_graph(graph, tmp_path), tmp_path / "out", **request)
    report = hwexport.verify(tmp_path / "out", samples=40)
    assert report["passed"], report
    assert report["ii_cycles"] == design["ii_cycles"] <= request["ii"]
    assert report["latency_cycles"] == design["latency_cycles"]
