import json
import zipfile

import numpy as np
import pytest

import hwexport
from hwexport import InputError
from hwexport.ir import hwx
from hwexport.ir.interpreter import run
from hwexport.ir.ops.scan import MAX_STEPS, Scan
from hwexport.ir.stimuli import stimuli
from hwexport.ir.unrolling import without_scans
from tests.support.random_scans import random_scan
from tests.support.targets import save_graph


@pytest.mark.parametrize("seed", range(10))
def test_a_stored_scan_equals_its_unrolled_steps(seed, tmp_path):
    graph = random_scan(seed)
    model = hwx.load(path := save_graph(graph, tmp_path))
    assert hwx.dumps(model) == path.read_bytes()
    plain = without_scans(graph, MAX_STEPS)
    codes = stimuli(model, 4)
    assert not any(isinstance(node.op, Scan) for node in plain.nodes)
    for y, found, expected in zip(graph.outputs, run(model.graph, codes), run(plain, codes)):
        np.testing.assert_array_equal(found, expected)
        assert np.all((y.bounds.lo <= found) & (found <= y.bounds.hi))


def attributes(graph, op):
    return next(node for node in graph["nodes"] if node["op"] == op)["attributes"]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda g: attributes(g, "scan").update(steps=0), "1 to 65,536 steps"),
        (lambda g: attributes(g, "scan").update(states=9), "an input for each state"),
        (lambda g: attributes(g, "scan").update(body=3), "damaged"),
        (lambda g: attributes(g, "scan")["body"]["graph"]["inputs"][0].update(hi=-1), "proved for"),
        (lambda g: attributes(g, "result").update(start=1), "not one of its results"),
    ],
)
def test_a_bad_scan_is_refused(change, cause, tmp_path):
    path = save_graph(random_scan(25), tmp_path)
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    change((document := json.loads(members["model.json"]))["graph"])
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in (members | {"model.json": json.dumps(document)}).items():
            archive.writestr(name, data)
    with pytest.raises(InputError, match=cause):
        hwexport.inspect(path)
