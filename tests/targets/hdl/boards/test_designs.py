"""What `--board` implies, and the files that it adds."""

import re

import pytest

import hwexport
from hwexport import InputError, TargetError, ToolError
from hwexport.targets.hdl.boards import bitstream
from hwexport.targets.hdl.boards.catalog import BOARDS, SerialBoard
from hwexport.targets.hdl.boards.flows import clock_setting
from hwexport.targets.hdl.devices.cost import Cost
from hwexport.targets.hdl.toolchain.routing import Routed
from hwexport.targets.hdl.toolchain.synthesis import Mapped
from hwexport.tools import locate, wheels
from tests.support.layers import layers
from tests.support.targets import save_graph


@pytest.fixture
def model(here):
    return save_graph(layers((8,), (8, 1, 1)), here)


@pytest.mark.parametrize(
    ("board", "constraints", "line", "loader"),
    [
        ("icebreaker", "pcf", "set_io -pullup yes rx 6", "ice40_generic board/graph.bin"),
        ("ulx3s-85f", "lpf", 'LOCATE COMP "tx" SITE "L4";', "ulx3s board/graph.bit"),
        ("tangnano9k", "cst", 'IO_LOC "osc" 52;', "tangnano9k board/graph.fs"),
    ],
)
def test_an_export_has_its_pins_and_says_how_to_program(board, constraints, line, loader, model):
    design = hwexport.verilog(model, "out", board=board)
    out = model.parent / "out"
    assert (design["board"], design["clock_mhz"]) == (board, BOARDS[board].mhz)
    assert design["fps"] >= design["link"]["fps"]
    assert line in (out / f"board/graph.{constraints}").read_text()
    assert f"openFPGALoader -b {loader}\n" in (out / "README.md").read_text()
    hwexport.verilog(model, "again", board=board)
    assert (out / "manifest.json").read_text() == (out / "../again/manifest.json").read_text()


def test_no_comment_begins_with_the_top_modules_name(model):
    """Verilator would take it for a directive, and refuse the file."""
    hwexport.verilog(model, "out", board="icebreaker", top="verilator")
    for path in model.parent.glob("out/*/*.v"):
        assert not re.search(r"//\s*verilator", path.read_text()), path


def test_another_board_is_a_few_lines(model, monkeypatch):
    stick = SerialBoard(
        "HX8K", "ice40_hx8k_b_evn.ICE40HX8KBEVNPlatform", "ice40hx8k", 48, 10**6, ""
    )
    monkeypatch.setitem(BOARDS, "hx8k", stick)
    assert hwexport.verilog(model, "out", board="hx8k")["link"]["baud"] == 10**6
    assert "set_io osc J3" in (model.parent / "out/board/graph.pcf").read_text()
    assert "SB_PLL40_CORE" in (model.parent / "out/board/graph_clock.v").read_text()


@pytest.mark.parametrize(
    ("board", "command", "names"),
    [
        ("icebreaker", "yowasp-icepll -i 12 -o 30 -m", ["DIVR", "DIVF", "DIVQ", "FILTER_RANGE"]),
        ("ulx3s-85f", "yowasp-ecppll -i 25 -o 75", ["CLKI_DIV", "CLKFB_DIV", "CLKOP_DIV"]),
        ("tangnano9k", "gowin_pll -i 27 -o 63", ["IDIV_SEL", "FBDIV_SEL"]),
    ],
)
def test_a_pll_is_set_as_the_familys_own_tool_sets_it(board, command, names, here):
    mhz, setting = clock_setting(BOARDS[board], asked := float(command.split()[4]))
    assert locate.run([*command.split(), "-f", "pll.v"], cwd=here).returncode == 0
    found = re.findall(r"\.(\w+)\((\d+'b)?(\d+)\)", (here / "pll.v").read_text())
    theirs = {name: int(digits, 2 if base else 10) for name, base, digits in found}
    assert mhz == asked
    assert [setting.parameters[name] for name in names] == [theirs[name] for name in names]


def test_a_clock_is_the_nearest_below_and_the_rate_follows_it(model):
    assert hwexport.verilog(model, "out", board="icebreaker", clock=25)["clock_mhz"] == 24.75
    design = hwexport.verilog(model, "out", board="icebreaker", clock=13)
    assert (design["clock_mhz"], design["link"]["baud"]) == (12, 1_500_000)
    assert "PLL" not in (model.parent / "out/board/graph_clock.v").read_text()


def test_a_flag_for_the_board_overrides_a_configs_part(model):
    (model.parent / "own.toml").write_text("part = 'xc7z020'\nbaud = 115200")
    design = hwexport.verilog(model, "out", board="icebreaker", config="own.toml")
    assert (design["family"], design["link"]["baud"]) == ("ice40", 115200)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"board": "icebraker"}, "is unknown. There are icebreaker"),
        ({"board": "icebreaker", "part": "xc7z020"}, "implies its part"),
        ({"board": "icebreaker", "clock": 5}, "no clock below 12 MHz"),
        ({"board": "icebreaker", "baud": 2_500_000}, "Try --baud 3000000"),
        ({"board": "icebreaker", "resync": "tlast"}, "frames of its own"),
        ({"board": "icebreaker", "ii": 1, "interface": "plain"}, "has to stall the core"),
        ({"board": "kv260", "baud": 9600}, "has no serial link"),
        ({"board": "kv260", "resync": "tuser"}, "drives no tuser"),
        ({"board": "kv260", "port_bits": 2048}, "at most --port-bits 1024"),
        ({"baud": 9600}, "Give --board too"),
    ],
)
def test_what_a_board_cannot_have_is_refused(options, cause, model):
    with pytest.raises(InputError, match=cause):
        hwexport.verilog(model, "out", **options)


def test_a_model_must_fit_beside_the_link(here):
    path = save_graph(layers((128,), (200, 1, 1)), here)
    with pytest.raises(TargetError, match="the room for a core on the iCEBreaker has 28"):
        hwexport.verilog(path, "out", board="icebreaker")


def test_a_core_alone_has_no_bitstream_and_no_board(model):
    hwexport.verilog(model, "out")
    for command in hwexport.bitstream, lambda path: hwexport.verify(path, on="board-sim"):
        with pytest.raises(InputError, match="Export again with --board"):
            command("out")


@pytest.mark.parametrize(("reached", "best"), [([23, 22, 21], 23), ([12], 12), ([None], None)])
def test_a_design_that_misses_its_clock_gets_no_bitstream(reached, best, model, monkeypatch):
    """Only a near miss is placed again, with another seed."""
    results = iter(reached)
    hwexport.verilog(model, "out", board="icebreaker")
    mapped = {"graph_board": Mapped(Cost(), {}, 0)}
    monkeypatch.setattr(bitstream.synthesis, "synthesise", lambda *_, **__: mapped)
    monkeypatch.setattr(
        bitstream.routing, "route", lambda *_: (x := next(results)) and Routed(x, [])
    )
    built = hwexport.bitstream("out")
    assert (built["passed"], built["file"], built["fmax_mhz"]) == (False, None, best)
    assert list(results) == []


def test_a_large_tool_is_installed_once_when_it_is_first_needed(tmp_path, monkeypatch):
    steps = []

    def pip(requirement, *command):
        steps.append(command)
        if "install" in command:
            program = command[0].with_name("router")
            program.parent.mkdir(parents=True)
            program.write_text("#!/bin/sh\necho 1.2\n")
            program.chmod(0o755)

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(wheels, "_step", pip)
    wanted = locate.ExternalProgram("-V", (1, 0), optional=True, wheel="router==1.2")
    monkeypatch.setitem(locate.PROGRAMS, "router", wanted)
    with pytest.raises(ToolError, match="router is not installed"):
        locate.find("router", may_install=False)
    assert locate.find("router") == locate.find("router")
    assert [step[-2:] for step in steps[1:]] == [("install", "router==1.2")]
