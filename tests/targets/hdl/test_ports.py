"""`--port-bits` and `--resync`."""

import runpy
import sys

import numpy as np
import pytest

import hwexport
from hwexport import InputError, TargetError
from hwexport.ir.bounds import Bounds
from hwexport.ir.graph import Builder, Value
from hwexport.ir.ops.pointwise import Rescale
from hwexport.ir.stimuli import stimuli
from hwexport.sim import traffic
from hwexport.sim.ports import StreamPort
from hwexport.targets.hdl.dataflow.resync import FrameGuard
from hwexport.targets.hdl.dataflow.top import Shell
from hwexport.targets.hdl.runner import core_of
from hwexport.targets.table import open_export
from hwexport.tools import locate
from tests.hunt.ports import with_possible_ports
from tests.support.planting import plant
from tests.support.random_graphs import random_graph
from tests.support.targets import check_verilog, save_graph, simulate
from tests.support.yosys import run_bench


def tripled(folder, shape=(7, 3), codes=(-5, 6)):
    """21 codes of 4 bits in, and of 8 bits out, so that no port's last beat is full."""
    builder = Builder(integer=True)
    x = Value(shape, Bounds.of(*codes).per_channel(shape))
    limits = np.array(3 * codes[0]), np.array(3 * codes[1])
    y = builder.add(Rescale((np.array(3),), np.array(0), np.array(0), *limits), x)
    return save_graph(builder.finish([x], [y]), folder)


def test_a_samples_codes_lie_back_to_back():
    port = StreamPort("s_axis_x", beats=5, lanes=1, element_bits=4, signed=True).with_width(16)
    codes = np.array([[1, -2, 3, -8, 7], [0, 1, 2, 3, -1]])
    data = port.pack(codes)
    assert data.tolist() == [[0xE1, 0x83], [0x07, 0], [0x10, 0x32], [0x0F, 0]]
    assert (port.sample_bytes, port.last_keep, port.pins["tkeep"]) == (3, 0b01, 2)
    np.testing.assert_array_equal(port.unpack(data), codes)


@pytest.mark.parametrize(("seed", "bits", "resync"), [(1, 8, "tuser"), (2, 32, "tlast")])
def test_random_graph_is_bit_exact_under_stalls(seed, bits, resync, tmp_path):
    graph = random_graph(seed, steps=3)
    options = {"ii": 8 * max(x.size for x in graph.values), "port_bits": bits, "resync": resync}
    check_verilog(save_graph(graph, tmp_path), **with_possible_ports(options, graph))


@pytest.mark.parametrize(
    ("codes", "options", "engine"),
    [
        ((-5, 6), {"port_bits": 128, "ii": 7, "resync": "tlast"}, "verilator"),
        ((-900, 30000), {"port_bits": 8}, "icarus"),  # a code spans beats
        ((-5, 6), {"port_bits": 256, "ii": 1, "resync": "tuser"}, "icarus"),
        ((-5, 6), {"port_bits": 256, "ii": 1, "interface": "plain"}, "icarus"),
    ],
)
def test_the_predicted_cycles_hold(codes, options, engine, tmp_path):
    design = hwexport.verilog(tripled(tmp_path, codes=codes), tmp_path / "out", **options)
    found = hwexport.verify(tmp_path / "out", on=engine)
    assert found["passed"]
    assert all(found[key] == design[key] for key in ("ii_cycles", "latency_cycles"))
    text = (tmp_path / "out/rtl/graph.v").read_text()
    assert text.count(f"put wire [{options['port_bits'] - 1}:0] m_axis_y0_tdata") == 1


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ports")
    hwexport.verilog(tripled(folder), folder / "out", ii=21, port_bits=32, resync="tlast")
    return folder / "out"


def test_the_exported_benches_and_helpers_serve_such_ports(export, tmp_path):
    assert "PASS" in run_bench(export, "graph", sorted(export.glob("rtl/*.v")), "-g2005").stdout
    assert locate.run([sys.executable, export / "tb/test_graph.py"], tmp_path).returncode == 0
    helper = runpy.run_path(export / "host/graph_streams.py")
    _, opened = open_export(export)
    core = core_of(opened)
    (codes,) = stimuli(opened.model, 1)
    assert helper["pack"]("x0", codes, raw=True) == core.inputs[0].pack(codes).tobytes()[:11]
    received = core.outputs[0].pack(3 * codes).tobytes()[:21]
    np.testing.assert_array_equal(helper["unpack"]("y0", received, raw=True), 3 * codes)
    assert "graph_s_axis_x0_BYTES 11\n" in (export / "host/graph_streams.h").read_text()


def test_tkeep_shows_a_frame_that_is_off_by_one_byte(export, monkeypatch):
    """The core is right to flag them, so the bench, which expects no flag, complains."""
    marks = iter([10, 12, 11])

    def off_by_one(port, codes, seed):
        frames = [traffic._marks(port, port.beats, next(marks)) for _ in codes]
        return traffic.Traffic(port.pack(codes), np.vstack(frames))

    monkeypatch.setattr("hwexport.sim.job.input_traffic", off_by_one)
    with pytest.raises(TargetError, match="flagged 1 short and 1 long"):
        simulate(export, "icarus", [np.ones((3, 21), int)])


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ((Shell.output, "port.last_keep", "port.full_keep"), "has tkeep wrong"),
        ((FrameGuard._follow_tlast, "at_end & lacks)", "0)"), "flagged 0 short and 1 long"),
    ],
)
def test_the_bench_finds_a_planted_fault(fault, cause, tmp_path, monkeypatch):
    plant(monkeypatch, *fault)
    with pytest.raises(TargetError, match=cause):
        check_verilog(tripled(tmp_path), ii=21, port_bits=32, resync="tlast")


def test_ports_that_cannot_be_had_are_refused(tmp_path):
    path = tripled(tmp_path)
    with pytest.raises(TargetError, match=r"Give --ii 21, or --port-bits 32\."):
        hwexport.verilog(path, tmp_path / "out", ii=7, port_bits=8)
    with pytest.raises(InputError, match="--port-bits cannot be 24: it should be a power of two"):
        hwexport.verilog(path, tmp_path / "out", port_bits=24)
    with pytest.raises(InputError, match="no frames for --resync"):
        hwexport.verilog(path, tmp_path / "out", ii=1, interface="plain", resync="tlast")
