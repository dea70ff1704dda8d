import pytest

import hwexport
from benchmarks import calibration
from hwexport import InputError, ToolError
from hwexport.targets.hdl.devices.cost import Cost
from hwexport.targets.hdl.devices.families import FAMILIES
from hwexport.targets.hdl.toolchain import routing, synthesis
from hwexport.targets.hdl.toolchain.synthesis import Mapped
from tests.support.commands import command, report
from tests.support.layers import layers
from tests.support.targets import save_graph
from tests.support.yosys import simulate_netlist

IN_BLOCKS = {"layer0": {"weight_memory": "block", "buffer_memory": "block"}}


def test_the_netlist_with_packed_dsps_and_block_ram_gives_the_same_bits(tmp_path):
    path = save_graph(layers((4, 4, 2), (4, 3, 2)), tmp_path)
    out = tmp_path / "out"
    tables = {"layer0": IN_BLOCKS["layer0"] | {"output_lanes": 2, "input_lanes": 2}}
    design = hwexport.verilog(path, out, part="xc7z020", layers=tables)
    cells, bench = simulate_netlist(out, "graph", "xilinx")
    assert cells["DSP48E1"] == design["estimate"]["dsp"] == design["multipliers"] / 2 == 2
    assert 18 * cells["RAMB18E1"] == design["estimate"]["bram_kbit"] > 0
    assert "PASS" in bench.stdout, bench.stdout


def test_a_core_with_more_ports_than_pins_is_routed_and_timed(here):
    graph = layers((6, 6, 16), (0, 3, 1), (4, 1, 1), codes=(0, 15), weights=(-8, 7))
    save_graph(graph, here)
    design = report("verilog", "graph.hwx", "--part", "ice40up5k", "--clock", 20, "--ii", 1400)
    found = report("synth", "graph_verilog", "--route")
    assert found["fits"]
    assert found["fmax_mhz"] >= 20
    assert {hop["layer"] for hop in found["critical_path"]} & {"layer0", "layer1"}
    assert found["lut"] == pytest.approx(design["estimate"]["lut"], rel=0.2)
    assert [found[k] for k in ("dsp", "bram_kbit")] == [*design["estimate"].values()][2:]


def test_a_gowin_part_gets_its_dsps_and_block_ram_and_is_routed(here):
    save_graph(layers((4, 4, 2), (2, 3, 2)), here)
    part = "GW1NR-LV9QN88PC6/I5"
    design = hwexport.verilog("graph.hwx", "out", part=part, clock=54, ii=72, layers=IN_BLOCKS)
    found = hwexport.synth("out", route=True)
    assert found["passed"] and found["fmax_mhz"] >= 54
    assert found["lut"] == pytest.approx(design["estimate"]["lut"], rel=0.25)
    assert [found[k] for k in ("dsp", "bram_kbit")] == [*design["estimate"].values()][2:] == [2, 54]
    with pytest.raises(InputError, match="Unsupported package 'CABGA256'"):
        hwexport.synth("out", part="LFE5U-85F-6BG256C", route=True)


_ROUTER = """\
#!/bin/sh
echo 0.9
case "$*" in *static) mhz={static};; *heap) mhz={heap};; *) exit;; esac
echo $* >> {log}
[ $mhz != 0 ] || exit 1
hop='{{"delay": 4, "to": {{"cell": "driven"}}}}'
echo '{{"fmax": {{"clock": {{"achieved": '$mhz'}}}},' > report.json
echo '"critical_paths": [{{"from": "clock", "to": "clock", "path": ['$hop']}}]}}' >> report.json
"""


@pytest.mark.parametrize(
    ("static", "heap", "best", "runs"),
    [
        (210, 250, 210, 1),
        (180, 250, 180, 3),  # a near miss gets other seeds, and not the other placer
        (120, 250, 250, 2),
        (120, 110, 120, 2),
        (120, 0, 120, 2),
        (0, 90, 90, 2),
    ],
)
def test_a_7_series_route_takes_the_better_placer(static, heap, best, runs, here, monkeypatch):
    """The router is a stand-in, which fails at 0 MHz. `./dev bench xilinx` runs the real one."""
    save_graph(layers((2,), (2, 1, 1)), here)
    hwexport.verilog("graph.hwx", "out", part="XC7Z020-2CLG484I", clock=200)
    monkeypatch.setenv("PATH", str(here))
    with pytest.raises(ToolError, match="nextpnr-himbaechel-xilinx is not installed"):
        hwexport.synth("out", route=True)
    router = here / "nextpnr-himbaechel-xilinx"
    router.write_text(_ROUTER.format(static=static, heap=heap, log=here / "log"))
    router.chmod(0o755)
    monkeypatch.setattr(synthesis, "synthesise", lambda *_: {"graph": Mapped(Cost(), {}, 0)})
    found = hwexport.synth("out", route=True)
    assert (found["passed"], found["fmax_mhz"]) == (best >= 200, best)
    assert (here / "log").read_text().count("--device xc7z020clg484-2 ") == runs
    assert "DSPs" in found["untimed"]
    assert found["untimed"] in (here / "out/report.html").read_text()


def test_a_design_that_does_not_fit_gets_exit_1(here):
    (here / "own.toml").write_text("ii = 20\n[parts.tiny]\nlike = 'lfe5u-12f'\ndsp = 1")
    save_graph(layers((8,), (8, 1, 1), rescaled=False), here)
    command("verilog", "graph.hwx", "--config", "own.toml", "--part", "lfe5u-12f")
    done = command("synth", "graph_verilog", "--part", "tiny", code=1)
    assert "DOES NOT FIT tiny, for want of: dsp" in done.stdout
    assert "Yosys: mapping to LUTs" in done.stderr
    with pytest.raises(InputError, match=r"vivado\.tcl"):
        hwexport.synth("graph_verilog", part="xczu3eg", route=True)


def test_the_benchmark_that_fits_the_prices_runs(tmp_path, monkeypatch):
    monkeypatch.setattr(calibration, "LAYERS", 1)
    stages = list(calibration.sweep("ice40", 1, tmp_path))
    planned, found = (sum(stage[n].lut for stage in stages) for n in (2, 3))
    assert 0.6 * found < planned < 1.5 * found
    assert calibration.fitted("ice40", stages).keys() == FAMILIES["ice40"].luts.keys()


@pytest.mark.parametrize(
    ("reached", "best", "tried"),
    [
        ([101, 120, 120], 101, [1]),
        ([96, 116, 120], 116, [1, 2]),
        ([96, 99, 90], 99, [1, 2, 3]),
        ([96, None, 120], 96, [1, 2]),
        ([70, 120, 120], 70, [1]),
    ],
)
def test_only_a_near_miss_is_routed_again(reached, best, tried):
    seeds = []

    def attempt(seed):
        seeds.append(seed)
        return reached[seed - 1] and routing.Routed(reached[seed - 1], [])

    assert routing.best_of_seeds(attempt, 100).fmax_mhz == best
    assert seeds == tried
