"""Checks an integer model on each target."""

from dataclasses import replace
from unittest.mock import patch

import numpy as np

import hwexport
from hwexport.bundle.folder import read_hwx
from hwexport.ir import hwx
from hwexport.ir.model import Model, Port
from hwexport.ir.stimuli import stimuli
from hwexport.targets.base import ReferenceRunner
from hwexport.targets.hdl.explore import search
from hwexport.targets.hdl.runner import Simulation
from hwexport.targets.table import open_export


def plain_model(graph):
    """A model whose ports carry plain integers."""

    def ports(side, values):
        return tuple(
            Port(f"{side}{i}", "int64", x.shape, tuple(range(len(x.shape))))
            for i, x in enumerate(values)
        )

    return Model(graph, ports("x", graph.inputs), ports("y", graph.outputs))


def save_graph(graph, folder):
    path = folder / "graph.hwx"
    path.write_bytes(hwx.dumps(plain_model(graph)))
    return path


def with_channel_scales(source, path):
    """The same graph, with a scale for each channel of each port."""
    model = read_hwx(source)

    def scaled(port, x):
        return replace(port, scale=tuple(port.scale * 2.0**-n for n in range(x.channels)))

    inputs = tuple(map(scaled, model.inputs, model.graph.inputs))
    outputs = tuple(map(scaled, model.outputs, model.graph.outputs))
    path.write_bytes(hwx.dumps(replace(model, inputs=inputs, outputs=outputs)))
    return path


def simulate(folder, engine, codes, seed=0):
    _, export = open_export(folder)
    return Simulation(export, engine).simulate(codes, seed)


def check_spirv(path, profiles=("cpu", "portable")):
    for profile in profiles:
        hwexport.spirv(path, path.parent / profile, profile=profile)
        report = hwexport.verify(path.parent / profile, samples=12)
        assert report["passed"], report
        assert report["checks"] == ["spirv-val", "validation layer"]


def check_webgpu(path, **options):
    hwexport.webgpu(path, path.parent / "webgpu", **options)
    report = hwexport.verify(path.parent / "webgpu", samples=7, on="webgpu")
    assert report["passed"], report


def check_verilog(path, ii=None, **options):
    """One short run in Icarus under stalls, which is the cheapest way to see the bits."""
    design = hwexport.verilog(path, path.parent / "verilog", ii=ii, **options)
    model = read_hwx(path)
    codes = stimuli(model, 3)
    outcome = simulate(path.parent / "verilog", "icarus", codes, seed=1)
    for found, expected in zip(outcome.outputs, ReferenceRunner(model).run(codes), strict=True):
        np.testing.assert_array_equal(found.reshape(expected.shape), expected)
    return design


def check_both(path):
    """A small model's default design has 16 lanes of every function, which take seconds to write.
    This one has two. The random graphs and the hunt cover wide beats, and the other profiles."""
    check_spirv(path, ["cpu"])
    with patch.object(search, "_DEFAULT_LANES", 2):
        check_verilog(path)
