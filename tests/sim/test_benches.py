"""The benches must catch each broken rule of the streams, and say where a design is stuck."""

import shutil

import numpy as np
import pytest

import hwexport
from hwexport import TargetError
from hwexport.ir.stimuli import stimuli
from hwexport.sim.stalls import plan_stalls
from hwexport.targets.hdl import runner
from hwexport.targets.hdl.dataflow import timing
from hwexport.targets.hdl.runner import core_of
from hwexport.targets.table import open_export
from tests.support.builder import Net
from tests.support.targets import simulate


def skip_model(folder):
    """One branch of the sum needs a whole sample before it gives anything."""
    g = Net()
    x = g.input(12, 1, dtype=np.int8)
    backwards = g.op("Slice", x, g.ints(-1), g.ints(-99), g.ints(1), g.ints(-1))
    return g.save(g.op("Max", x, backwards, out="y"), folder)


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    folder = tmp_path_factory.mktemp("benches")
    hwexport.verilog(skip_model(folder), folder / "out", ii=12)
    return folder / "out"


def wrapped(export, folder, **pins):
    """The export, with a wrapper that alters pins. `{}` stands for a pin's true value."""
    _, export = open_export(shutil.copytree(export, folder / "out"))
    source = export.path / "rtl" / "model.v"
    core = core_of(export)
    widths = {
        f"{p.prefix}_{k}": n for p in (*core.inputs, *core.outputs) for k, n in p.pins.items()
    }
    widths |= {"aclk": 1, "aresetn": 1}
    ports = []
    lines = ["reg awake = 0; always @(posedge aclk) awake <= awake | aresetn;"]
    for pin, bits in widths.items():
        leaves = pin.startswith("m_") != pin.endswith("tready")
        near, far = (pin, f"inner_{pin}") if leaves else (f"inner_{pin}", pin)
        ports.append(f"{'output' if leaves else 'input'} [{bits - 1}:0] {pin}")
        lines.append(f"wire [{bits - 1}:0] inner_{pin};")
        lines.append(f"assign {near} = {pins.get(pin, '{}').format(far)};")
    lines.append(f"inner core ({', '.join(f'.{pin}(inner_{pin})' for pin in widths)});")
    text = source.read_text().replace("module model(", "module inner(")
    source.write_text("\n".join([text, f"module model({', '.join(ports)});", *lines, "endmodule"]))
    return export


BROKEN = [
    ("verilator icarus", "m_axis_y_tlast", "1'b1", "tlast wrong"),
    ("verilator icarus", "m_axis_y_tdata", "{} ^ !m_axis_y_tready", "changed a beat"),
    ("verilator icarus", "m_axis_y_tvalid", "{} & m_axis_y_tready", "stopped before all results"),
    ("verilator icarus", "m_axis_y_tvalid", "{} | !aresetn", "valid during a reset"),
    ("icarus", "m_axis_y_tdata", "8'bx", "m_axis_y_tdata is unknown"),
    ("icarus", "s_axis_x_tready", "1'bx", "s_axis_x_tready is unknown"),
]


@pytest.mark.parametrize(
    ("engine", "pin", "value", "cause"), [(e, *row[1:]) for row in BROKEN for e in row[0].split()]
)
def test_a_broken_rule_is_named(engine, pin, value, cause, sound, tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "explain", lambda *_: "")  # it has a test of its own
    export = wrapped(sound, tmp_path, **{pin: value})
    with pytest.raises(TargetError, match=cause):
        simulate(export.path, engine, stimuli(export.model, 3), seed=1)


def test_a_missing_tlast_at_an_input_changes_nothing(sound, tmp_path):
    export = wrapped(sound, tmp_path, s_axis_x_tlast="1'b0")
    assert hwexport.verify(export.path, on="icarus")["passed"]


@pytest.mark.parametrize("engine", ["verilator", "icarus"])
def test_a_core_that_ignores_later_resets_fails(engine, sound, tmp_path):
    export = wrapped(sound, tmp_path, aresetn="{} | awake", m_axis_y_tvalid="{} & aresetn")
    (codes,) = stimuli(export.model, 3)
    expected = np.maximum(codes, codes.reshape(3, 12)[:, ::-1].reshape(codes.shape)).reshape(3, 12)
    np.testing.assert_array_equal(simulate(export.path, engine, [codes]).outputs[0], expected)
    with pytest.raises((TargetError, AssertionError)):
        outcome = simulate(export.path, engine, [codes], seed=1)
        np.testing.assert_array_equal(outcome.outputs[0], expected)


@pytest.mark.parametrize("engine", ["verilator", "icarus"])
def test_a_fifo_that_is_too_shallow_ends_with_the_stuck_stage(engine, tmp_path, monkeypatch):
    place = timing._Scheduler.place

    def shallow(scheduler, *arguments):
        place(scheduler, *arguments)
        for fifo in (x for x in scheduler.network.stages if x.kind == "fifo"):
            fifo.depth = 4

    monkeypatch.setattr(timing._Scheduler, "place", shallow)
    monkeypatch.setattr("hwexport.targets.hdl.explore.designer.Design.latency", 40)
    hwexport.verilog(skip_model(tmp_path), tmp_path / "out", ii=12)
    with pytest.raises(
        TargetError, match=r"Stage \w+, of 'Max_1', is stuck: it waits for its input 1"
    ):
        hwexport.verify(tmp_path / "out", on=engine)


def test_each_port_stalls_alone_until_the_core_is_full():
    stalls = plan_stalls(1, ports=3, samples=4, interval=50, latency=70)
    for alone in np.eye(3, dtype=bool):
        assert b"\1" * 120 in (stalls.pauses == alone).all(1).tobytes()
    assert b"\0" * 30 in stalls.pauses.any(1).tobytes()
    assert 0 < stalls.reset_at <= 121
