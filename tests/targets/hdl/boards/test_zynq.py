"""The files for a Zynq board. Neither Vivado nor PYNQ is here, so both have stand-ins."""

import os
import runpy
import shutil
import sys
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import hwexport
from hwexport import InputError, ToolError
from hwexport.ir.interpreter import run
from hwexport.ir.stimuli import stimuli
from hwexport.sim.dma import SimulatedDma
from hwexport.targets.hdl.boards.dma_driver import DmaError, DmaPort, stream_samples
from hwexport.targets.hdl.runner import core_of
from hwexport.targets.table import open_export
from hwexport.tools import locate
from tests.support.boards import crossed_ports, in_dram
from tests.support.builder import Net
from tests.support.layers import layers
from tests.support.targets import save_graph

# It logs every command that Tcl lacks, and answers the queries of build.tcl.
_VIVADO = """\
#!{tclsh}
set log [open {{{log}}} w]
proc unknown args {{puts $::log [join $args]; return [lindex $args end]}}
proc get_property {{name object}} {{
    dict get {{CONFIG.FREQ_HZ 100000000 PROGRESS 100% STATS.WNS {slack} STATS.WHS 0.1}} $name
}}
proc launch_runs args {{
    foreach name {{runs/impl_1/system_wrapper.bit gen/sources_1/bd/system/hw_handoff/system.hwh}} {{
        file mkdir [file dirname $::project/overlay.$name]
        close [open $::project/overlay.$name w]
    }}
    foreach path [glob $::staging/*] {{puts $::log "staged [file tail $path]"}}
    puts $::log [regexp -all -inline {{\\w+\\.(?:mem|hex)}} [read [open $::staging/graph.v]]]
}}
source [lindex $argv end]
close $log
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("zynq")
    hwexport.verilog(crossed_ports(folder), folder / "out", board="pynq-z2", ii=600, resync="tlast")
    return folder / "out"


@pytest.fixture(scope="module")
def with_dram(tmp_path_factory):
    return in_dram(tmp_path_factory.mktemp("zynq_dram"), board="pynq-z2", dram=6)


@pytest.fixture
def dma(folder):
    with closing(SimulatedDma(core_of(open_export(folder)[1]))) as dma:
        yield dma


def test_board_sim_is_bit_exact(folder):
    assert hwexport.verify(folder, on="board-sim")["passed"]
    with pytest.raises(InputError, match=r"Run host/graph_pynq\.py on the board"):
        hwexport.verify(folder, on="board")


def install_pynq(folder, dma, monkeypatch):
    def overlay(path):
        assert path == str(folder / "host/graph.bit")
        sides = {"s": "sendchannel", "m": "recvchannel"}
        cells = {f"dma_{k}": SimpleNamespace(**{sides[k[0]]: x}) for k, x in dma.channels.items()}
        return SimpleNamespace(**cells, dram_control=dma.control)

    clocks = SimpleNamespace(fclk0_mhz=150)
    pynq = SimpleNamespace(Overlay=overlay, allocate=dma.allocate, Clocks=clocks)
    for path in set(folder.glob("host/*.py")) - {folder / "host/graph_pynq.py"}:
        monkeypatch.setitem(sys.modules, path.stem, SimpleNamespace(**runpy.run_path(str(path))))
    monkeypatch.setitem(sys.modules, "pynq", pynq)
    return pynq


def check_exported_driver(folder, dma, tmp_path, monkeypatch):
    clocks = install_pynq(folder, dma, monkeypatch).Clocks
    monkeypatch.setattr(sys, "argv", ["", tmp_path / "in.npz", tmp_path / "out.npz"])
    model = open_export(folder)[1].model
    codes = stimuli(model, 3)
    np.savez(tmp_path / "in.npz", **{f"x{n}": own for n, own in enumerate(codes)})
    runpy.run_path(str(folder / "host/graph_pynq.py"), run_name="__main__")
    for found, expected in zip(np.load(tmp_path / "out.npz").values(), run(model.graph, codes)):
        np.testing.assert_array_equal(found, expected)
    assert clocks.fclk0_mhz == 100


def test_the_exported_driver_runs_the_simulated_core(folder, dma, tmp_path, monkeypatch):
    check_exported_driver(folder, dma, tmp_path, monkeypatch)


def test_the_driver_loads_the_image_and_heeds_the_error_flag(with_dram, tmp_path, monkeypatch):
    assert hwexport.verify(with_dram, on="board-sim")["passed"]
    core = core_of(open_export(with_dram)[1])
    with closing(SimulatedDma(core)) as dma:
        check_exported_driver(with_dram, dma, tmp_path, monkeypatch)
    failing = replace(core, memory=replace(core.memory, failing="read"))
    with closing(SimulatedDma(failing)) as dma:
        with pytest.raises(RuntimeError, match="The memory answered the core with an error"):
            check_exported_driver(with_dram, dma, tmp_path, monkeypatch)


def test_the_driver_loads_only_its_own_weights(tmp_path, monkeypatch):
    g = Net("graph")
    path = g.save(g.dense(g.input(4), 4, 3), tmp_path)
    out = tmp_path / "out"
    hwexport.verilog(path, out, board="pynq-z2", reloadable=True, top="graph", ii=12)
    copy = shutil.copy(out / "weights.bin", out / "host/weights.bin")
    with closing(SimulatedDma(core_of(open_export(out)[1]))) as dma:
        install_pynq(out, dma, monkeypatch)
        driver = runpy.run_path(str(out / "host/graph_pynq.py"))
        samples = g.draw(3)
        (found,) = driver["Accelerator"]().run(samples).values()
        (expected,) = hwexport.run(out, samples, on="reference").values()
        np.testing.assert_allclose(found, expected, rtol=1e-6)
        copy.write_bytes(copy.read_bytes()[::-1])
        with pytest.raises(ValueError, match="is not that of the export"):
            driver["Accelerator"]()


@pytest.mark.parametrize(
    ("sizes", "cause"),
    [
        ((525, 263, 2100, 500), "reports an error"),
        ((525, 263, 2100, 600), "gave 525 bytes, not 600"),
        ((525, 263, 2100), "core has stopped"),
    ],
)
def test_a_driver_for_another_overlay_gives_no_result(sizes, cause, dma):
    ports = [DmaPort(*item, size, np.zeros) for item, size in zip(dma.channels.items(), sizes)]
    data = [bytes(525), bytes(263)]
    with pytest.raises(DmaError, match=cause):
        stream_samples(ports[:2], ports[2:], data, 10_000, lambda: dma.cycle)


def with_vivado(folder, monkeypatch, slack):
    tclsh = shutil.which("tclsh", path=locate.environment()["PATH"])
    (program := folder / "vivado").write_text(
        _VIVADO.format(tclsh=tclsh, log=folder / "log", slack=slack)
    )
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")


@pytest.mark.parametrize(
    ("board", "part", "clock", "bits"),
    [
        ("pynq-z2", "xc7z020clg400-1", "ps/FCLK_CLK0", 64),
        ("kv260", "xck26-sfvc784-2LV-c", "ps/pl_clk0", 128),
    ],
)
def test_the_block_design_joins_every_port(board, part, clock, bits, tmp_path, monkeypatch):
    out = tmp_path / "a folder"
    hwexport.verilog(save_graph(layers((8,), (8, 1, 1)), tmp_path), out, board=board, ii=64)
    monkeypatch.setenv("PATH", os.defpath)
    with pytest.raises(ToolError, match="needs Vivado"):
        hwexport.bitstream(out)
    with_vivado(tmp_path, monkeypatch, slack=2)
    built = hwexport.bitstream(out)
    assert (built["passed"], built["fmax_mhz"]) == (True, 125)
    assert built["files"] == ["board/graph.bit", "board/graph.hwh"]
    log = (tmp_path / "log").read_text()
    for line in (
        f"-part {part}\n",
        "ipx::associate_bus_interfaces -busif m_axis_y0 -clock aclk",
        f"CONFIG.c_m_axis_mm2s_tdata_width {bits} dma_s_axis_x0",
        "connect_bd_intf_net dma_s_axis_x0/M_AXIS_MM2S core/s_axis_x0",
        "connect_bd_intf_net core/m_axis_y0 dma_m_axis_y0/S_AXIS_S2MM",
        f"connect_bd_net {clock} core/aclk",
        "connect_bd_net resets/peripheral_aresetn core/aresetn",
    ):
        assert line in log
    roms = [path.with_suffix(".mem").name for path in out.glob("rtl/*.hex")]
    assert roms and ".hex" not in log
    assert all(log.count(name) >= 2 for name in roms), "each is staged, and named in the Verilog"

    with_vivado(tmp_path, monkeypatch, slack=-2.5)
    late = hwexport.bitstream(out)
    assert (late["passed"], late["file"], late["fmax_mhz"]) == (False, None, 80)
    assert not (out / "board/graph.bit").exists()


def test_the_block_design_gives_the_master_a_port(with_dram, tmp_path, monkeypatch):
    with_vivado(tmp_path, monkeypatch, slack=2)
    assert hwexport.bitstream(with_dram)["passed"]
    log = (tmp_path / "log").read_text()
    for line in (
        "ipx::associate_bus_interfaces -busif m_axi -clock aclk",
        "connect_bd_intf_net core/m_axi weights/S00_AXI",
        "connect_bd_intf_net weights/M00_AXI ps/S_AXI_HP2",
        "connect_bd_intf_net control/M02_AXI dram_control/S_AXI",
        "connect_bd_net dram_control/gpio_io_o core/dram_base",
        "connect_bd_net core/dram_error dram_control/gpio2_io_i",
        "connect_bd_net ps/FCLK_CLK0 ps/S_AXI_HP2_ACLK",
    ):
        assert line in log
