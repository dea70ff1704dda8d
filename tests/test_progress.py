from contextlib import contextmanager

import hwexport
from hwexport import progress
from hwexport.sim import bench_process
from tests.support.layers import layers
from tests.support.targets import save_graph


def test_the_time_left_follows_the_pace_so_far():
    task = progress._Activity("Running", 1000, started=5)
    assert task.status(9) == "Running, 0%"
    task.done = 250
    task.advanced = 15
    assert task.status(18) == "Running, 25%, 27 s left"
    assert task.status(50) == "Running, 25%"
    task.advanced = 205
    assert task.status(205) == "Running, 25%, 10 min left"


def test_a_simulation_reports_its_cycles(tmp_path, monkeypatch):
    shares = {}

    @contextmanager
    def working(label, total):
        steps = []
        yield steps.append
        shares[label] = sum(steps) / total

    monkeypatch.setattr(bench_process, "working", working)
    path = save_graph(layers((12, 12, 4), (4, 3, 1)), tmp_path)
    assert hwexport.verilog(path, tmp_path / "out", ii=6000, verify=True)["verify"]["passed"]
    assert set(shares) == {"Running at full rate", "Running with stalls"}  # they run at once
    assert all(0.6 < share < 1 for share in shares.values()), shares
