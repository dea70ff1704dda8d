"""The link's gateware in Verilator with the host's driver, on a good line and on bad ones."""

import itertools
import os
import random
from pathlib import Path

import pytest

import hwexport
from hwexport import InputError, ToolError
from hwexport.ir.interpreter import run
from hwexport.ir.stimuli import stimuli
from hwexport.targets.hdl.boards import protocol
from hwexport.targets.hdl.boards.protocol import LinkCommand, LinkStatus, Message
from hwexport.targets.hdl.boards.serial_driver import SerialDriver
from hwexport.targets.hdl.runner import core_of
from hwexport.targets.table import open_export
from hwexport.tools import locate
from tests.support.boards import crossed_ports, plugged_in, simulated_port

MANUAL = Path(__file__).parents[4] / "docs" / "boards.md"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("link")
    hwexport.verilog(crossed_ports(folder), folder / "out", board="icebreaker", ii=175)
    return folder / "out"


@pytest.fixture
def port(folder):
    with simulated_port(folder) as port:
        yield port


def check_a_sample(folder, port):
    _, export = open_export(folder)
    core = core_of(export)
    codes = stimuli(export.model, 1)
    sent = [x.pack(own).tobytes() for x, own in zip(core.inputs, codes)]
    due = [x.pack(own).tobytes() for x, own in zip(core.outputs, run(export.model.graph, codes))]
    driver = SerialDriver(port, export.manifest.design.link, 1e-4, port.seconds, 0)
    assert driver.exchange(sent, list(map(len, due)), lambda _: None) == due


def spoil(port, method, change):
    """Pass the bytes that the port writes or reads through `change`."""
    original = getattr(port, method)
    if method == "write":
        port.write = lambda data: original(change(data))
    else:
        port.read = lambda size: change(original(size))


def answer(port, request):
    port.timeout = 0.003
    port.write(protocol.encode_frame(request))
    return protocol.decode_frame((port.read(1) + port.read(port.in_waiting))[1:-1])


def test_the_whole_design_is_bit_exact_and_passes_lint(folder):
    found = hwexport.verify(folder, on="board-sim", samples=3)
    assert (found["passed"], found["engine"]) == (True, "board-sim")
    sources = [*folder.glob("rtl/*.v"), *folder.glob("board/*_link*.v")]
    done = locate.run(["verilator", "--lint-only", "--top-module", "graph_link", *sources])
    assert done.returncode == 0 and "warning" not in done.stdout.lower(), done.stdout


def test_a_frame_is_as_the_manual_says(folder, port):
    frame = protocol.encode_frame(Message(LinkCommand.WRITE, 1, 0, 0, 2, b"\x7e\x41"))
    assert frame.hex(" ") in MANUAL.read_text()
    identity = bytes.fromhex(hwexport.inspect(folder)["link"]["identity"])
    assert answer(port, Message(LinkCommand.IDENTIFY, 7)) == (0x80, 7, 0, 1, 16, identity)
    assert answer(port, Message(LinkCommand.READ, 8)).port == LinkStatus.STOPPED
    assert answer(port, Message(LinkCommand.START, 9)).port == LinkStatus.OK
    assert answer(port, Message(99, 10, 0, 0, 3, b"new")).port == LinkStatus.UNKNOWN
    assert answer(port, Message(LinkCommand.WRITE, 11, 2)).port == LinkStatus.UNKNOWN


def test_the_board_takes_a_write_whole_or_not_at_all(port):
    answer(port, Message(LinkCommand.START, 0))
    # The second is a repeat, and the third is more than fits.
    for position, length, taken in (0, 9, 9), (0, 9, 9), (9, 520, 9), (9, 1, 10):
        request = Message(LinkCommand.WRITE, 1, 0, position, length, bytes(length))
        assert answer(port, request).position == taken


@pytest.mark.parametrize("method", ["write", "read"])
def test_lost_changed_and_invented_bytes_change_no_result(method, folder, port):
    r = random.Random(1)
    faults = itertools.cycle(
        [
            lambda data, at: data[:at] + data[at + 1 :],
            lambda data, at: data[:at] + bytes([data[at] ^ 4]) + data[at + 1 :],
            lambda data, at: data[:at] + bytes([protocol.FLAG]) + data[at:],
            lambda data, at: data[:at] + bytes([protocol.ESCAPE]) + data[at:],
            lambda data, at: data[:-1],
            lambda data, at: data[:at],
            lambda data, at: data + data,
        ]
    )
    calls = itertools.count()

    def now_and_then(data):
        if len(data) < 2 or next(calls) % 3:
            return data
        return next(faults)(data, r.randrange(1, len(data)))

    spoil(port, method, now_and_then)
    check_a_sample(folder, port)
    assert next(calls) > 21, "not every kind of fault was tried"


@pytest.mark.parametrize("error", [0.975, 1.025])
def test_the_uart_bears_a_host_that_is_a_little_off(error, folder, port):
    port.baudrate = int(port.baudrate * error)
    check_a_sample(folder, port)


@pytest.mark.parametrize(
    ("method", "change", "cause"),
    [
        ("write", lambda data: data[:5] + b"?" + data[6:], "6 corrupt frames in a row"),
        ("read", lambda data: data[::-1] + b"?", "6 corrupt frames in a row"),
        ("read", lambda data: b"", "has stopped answering"),
    ],
)
def test_a_line_that_goes_bad_is_named(method, change, cause, folder, port):
    calls = itertools.count()
    spoil(port, method, lambda data: change(data) if next(calls) > 4 and data else data)
    with pytest.raises(ToolError, match=cause):
        check_a_sample(folder, port)


def test_a_board_that_talks_nonsense_is_named(folder, port):
    spoil(port, "read", lambda data: data and b"\xf0\x80")
    with pytest.raises(ToolError, match="only corrupt frames at 3,000,000 baud"):
        check_a_sample(folder, port)


def test_a_board_that_restarts_during_a_run_gives_no_result(folder, port):
    calls = itertools.count()
    with simulated_port(folder) as restarted:

        def switch(data):
            if next(calls) == 3:
                port._simulation, restarted._simulation = restarted._simulation, port._simulation
            return data

        spoil(port, "write", switch)
        with pytest.raises(ToolError, match="was reset or programmed during the run"):
            check_a_sample(folder, port)


def test_a_core_that_gives_too_little_is_named(folder, port):
    link = open_export(folder)[1].manifest.design.link
    driver = SerialDriver(port, link, 1e-4, port.seconds, 0)
    with pytest.raises(ToolError, match="its core has stopped"):
        driver.exchange([b"abc", b""], [1, 1], lambda _: None)


def test_a_later_protocol_is_named(folder, port, monkeypatch):
    monkeypatch.setattr(protocol, "VERSION", 0)
    with pytest.raises(ToolError, match="speaks version 1 of the protocol"):
        check_a_sample(folder, port)


def test_the_board_engine_on_a_serial_port(folder, tmp_path):
    other = tmp_path / "other"
    hwexport.verilog(crossed_ports(tmp_path, 301), other, board="icebreaker", ii=175)
    with plugged_in(folder) as name:
        assert hwexport.verify(folder, on="board", serial=name, samples=1)["passed"]
        with pytest.raises(ToolError, match="holds the bitstream of another export"):
            hwexport.verify(other, serial=name)
    with plugged_in(folder, requests=4) as name, pytest.raises(ToolError, match="unplugged"):
        hwexport.verify(folder, on="board", serial=name, samples=1)


def test_a_port_with_no_board_behind_it(folder, tmp_path):
    with pytest.raises(ToolError, match=r"cannot be opened.*plugged in"):
        hwexport.verify(folder, on="board", serial=tmp_path / "missing")
    with pytest.raises(InputError, match="needs --serial PORT"):
        hwexport.verify(folder, on="board")
    with pytest.raises(InputError, match="has no --serial port"):
        hwexport.verify(folder, on="board-sim", serial="COM4")
    near, far = os.openpty()
    with pytest.raises(ToolError, match="does not answer at 3,000,000 baud"):
        hwexport.verify(folder, on="board", serial=os.ttyname(far))
    os.close(near)
    os.close(far)
