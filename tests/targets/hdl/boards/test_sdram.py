"""The ULX3S with its SDRAM: LiteDRAM, the loader and the host, against a model of the chip."""

import re
import shutil

import numpy as np
import pytest

import hwexport
from hwexport import InputError, TargetError, ToolError
from hwexport.ir.interpreter import run
from hwexport.ir.stimuli import stimuli
from hwexport.sim.serial_port import simulated_board
from hwexport.targets.hdl.boards import image_loading
from hwexport.targets.hdl.boards.catalog import BOARDS
from hwexport.targets.hdl.boards.image_loading import PAGE_BYTES, load_image, memory_request
from hwexport.targets.hdl.boards.protocol import MemoryCommand
from hwexport.targets.hdl.boards.runners import SerialRunner
from hwexport.targets.hdl.boards.sdram_benches import without_link
from hwexport.targets.hdl.boards.serial_driver import SerialDriver
from hwexport.targets.hdl.runner import Simulation, core_of
from hwexport.targets.table import open_export
from tests.support.boards import in_dram, simulated_port
from tests.support.layers import layers
from tests.support.targets import save_graph


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sdram")
    graph = layers((2, 2, 8), (48, 1, 1), (20, 3, 2))
    # At this rate a byte takes 80 cycles, which keeps the loading short.
    return open_export(in_dram(folder, graph, board="ulx3s-85f", dram=1.75, baud=6_250_000))[1]


@pytest.fixture
def driver(export):
    with simulated_port(export.path) as port:
        patience = core_of(export).timeout / 50e6
        yield SerialDriver(port, export.manifest.design.link, patience, port.seconds, 0)


def to_loader(driver, change=bytes):
    return lambda data, answers, advance: driver.exchange(
        [b"", change(data)], [0, answers], advance
    )[1]


def image_of(export):
    return export.read(export.manifest.design.dram.image)


def test_the_whole_design_is_bit_exact_and_as_fast_as_planned(export):
    assert len(image_of(export)) > PAGE_BYTES, "one page starts in the SDRAM, and one is sent"
    found = hwexport.verify(export.path, on="board-sim")
    assert found["passed"]
    assert found["ii_cycles"] < 1.1 * export.manifest.design.ii_cycles


def test_every_pin_of_the_top_module_has_a_site(export):
    ports = re.findall(
        r"put wire (?:\[(\d+):0\] )?(\w+)|inout", (export.path / "board/graph_board.v").read_text()
    )
    sites = re.findall(
        r'LOCATE COMP "(.*)" SITE "(.*)"', (export.path / "board/graph.lpf").read_text()
    )
    names = {
        f"{name}[{n}]" if top else name
        for top, name in ports
        if name
        for n in range(int(top or 0) + 1)
    }
    assert names | {f"sdram_dq[{n}]" for n in range(16)} == {name for name, _ in sites}
    assert len({site for _, site in sites}) == len(sites)


def test_the_core_gives_nothing_until_the_whole_image_is_there(export, driver):
    image = image_of(export)
    core = core_of(export)
    # The first page is in the SDRAM, so a check of it passes. That must not release the core.
    first = image[:PAGE_BYTES]
    requests = [
        (MemoryCommand.CHECK, first),
        (MemoryCommand.RELEASE, first),
        (MemoryCommand.RELEASE, image),
    ]
    data = b"".join(memory_request(command, 0, own) for command, own in requests)
    assert to_loader(driver)(data, 3, lambda _: None) == bytes([1, 0, 0])
    sample = core.inputs[0].pack(stimuli(export.model, 1)[0]).tobytes()
    with pytest.raises(ToolError, match="its core has stopped"):
        driver.exchange([sample, b""], [1, 0], lambda _: None)


def test_a_memory_that_keeps_a_wrong_bit_starts_nothing(export, driver):
    image = image_of(export)
    spoiled = image[PAGE_BYTES:-1] + bytes([image[-1] ^ 1])
    with pytest.raises(ToolError, match="does not hold what was written"):
        load_image(image, to_loader(driver, lambda data: data.replace(image[PAGE_BYTES:], spoiled)))


def test_weights_are_sent_once_and_again_after_a_loss_of_power(export, monkeypatch):
    stored = []

    def noting(command, start, data):
        stored.extend([start] if command == MemoryCommand.STORE else [])
        return memory_request(command, start, data)

    def check():
        np.testing.assert_array_equal(runner.run(codes)[0].ravel(), expected.ravel())

    monkeypatch.setattr(image_loading, "memory_request", noting)
    codes = stimuli(export.model, 1)
    (expected,) = run(export.model.graph, codes)
    with SerialRunner(export, None) as runner, simulated_port(export.path) as fresh:
        check()
        runner.reset()
        check()
        assert stored == [PAGE_BYTES]
        runner._port._simulation, fresh._simulation = fresh._simulation, runner._port._simulation
        with pytest.raises(TargetError, match="was reset or programmed during the run"):
            runner.run(codes)
        check()
        assert stored == [PAGE_BYTES] * 2


def test_a_damaged_image_is_never_sent(export, tmp_path):
    copy = shutil.copytree(export.path, tmp_path / "out")
    (copy / export.manifest.design.dram.image).write_bytes(image_of(export)[::-1])
    with pytest.raises(InputError, match=r"graph\.bin is not the file that was exported"):
        hwexport.verify(copy, on="board-sim")


def test_the_chip_refuses_a_controller_for_a_slower_clock(export):
    core = core_of(export)
    bench = without_link(
        core, simulated_board(core, export.path / "board"), BOARDS["ulx3s-85f"], 100
    )
    with pytest.raises(TargetError, match="The SDRAM got "):
        Simulation(export, "verilator", bench).simulate(stimuli(export.model, 1))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"board": "icebreaker", "dram": 1}, "has no DRAM"),
        ({"board": "ulx3s-85f", "dram": 4}, "at most 2 bytes a cycle"),
        ({"board": "ulx3s-85f", "dram": 1, "clock": 100}, "from 25 to 75 MHz"),
    ],
)
def test_what_the_board_lacks_is_refused(options, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        hwexport.verilog(save_graph(layers((8,), (8, 1, 1)), tmp_path), tmp_path / "out", **options)


def test_the_board_uses_its_dram_only_for_a_model_that_needs_it(tmp_path):
    for outputs, needs_it in (8, False), (1024, True):
        model = save_graph(layers((1024,), (outputs, 1, 1)), tmp_path)
        design = hwexport.verilog(model, tmp_path / "out", board="ulx3s-85f")
        assert ("dram" in design, design["clock_mhz"]) == (needs_it, 50 if needs_it else 75)
        assert (tmp_path / "out/board/graph_sdram.v").exists() == needs_it
        ii = design["ii_cycles"]
        ladder = hwexport.ladder(model, tmp_path / "plot.svg", ii=[ii], board="ulx3s-85f")
        (step,) = ladder["steps"]
        assert (step["styles"] == ["shared engine"]) == needs_it
        assert ladder["clock_mhz"] == step["clock_mhz"] == design["clock_mhz"]
