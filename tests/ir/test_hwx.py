import json
import zipfile

import numpy as np
import pytest

import hwexport
from hwexport import InputError
from hwexport.ir import hwx
from hwexport.ir.interpreter import run
from hwexport.ir.stimuli import stimuli
from hwexport.ir.text import format_graph
from tests.support.random_graphs import random_graph
from tests.support.targets import save_graph


@pytest.mark.parametrize("seed", range(20))
def test_round_trip(seed, tmp_path):
    graph = random_graph(seed)
    model = hwx.load(path := save_graph(graph, tmp_path))
    assert hwx.dumps(model) == path.read_bytes()
    assert format_graph(model.graph) == format_graph(graph)
    for found, expected in zip(*(run(g, stimuli(model, 4)) for g in (model.graph, graph))):
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda d: d.update(version=hwx.VERSION + 1), "upgrade hwexport"),
        (lambda d: d["graph"]["nodes"][0].update(op="teleport"), "damaged"),
        (lambda d: d["graph"]["nodes"][0].update(inputs=[99]), "damaged"),
        (lambda d: d["graph"]["inputs"][0].update(hi=2**40), "32 bits"),
        (lambda d: d["outputs"][0].update(scale=0), "no valid format"),
    ],
)
def test_a_bad_file_is_refused(change, cause, tmp_path):
    path = save_graph(random_graph(1), tmp_path)
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    change(document := json.loads(members["model.json"]))
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in (members | {"model.json": json.dumps(document)}).items():
            archive.writestr(name, data)
    with pytest.raises(InputError, match=cause):
        hwexport.inspect(path)
