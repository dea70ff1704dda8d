"""What the command line shows, and how it stops."""

import os
import pty
import re
import signal
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

from tests.support.builder import Net
from tests.support.commands import command

# The command line around work that goes on until its input ends.
SLOW = """
import subprocess, sys, hwexport, hwexport.cli, hwexport.progress
from hwexport.commands import measuring
from hwexport.tools import locate

def bench(path, device):
    with hwexport.progress.working("Outer"), hwexport.progress.working("Inner", 4) as advance:
        advance(1)
        if str(path) == "child":
            locate.run(["sh", "-c", "sh -c 'echo $$ > pid; exec sleep 600' & wait"])
        sys.stdin.read()
    raise SystemExit

measuring.bench = bench
hwexport.cli.main()
"""


def start(path="any", **pipes):
    line = [sys.executable, "-c", SLOW, "bench", path]
    return subprocess.Popen(line, stdin=subprocess.PIPE, text=True, **pipes)


@pytest.mark.parametrize("plain", [False, True])
def test_a_terminal_gets_bars_unless_it_wants_no_colour(plain):
    ours, theirs = pty.openpty()
    env = os.environ | {"TERM": "xterm", "NO_COLOR": "1" * plain}
    seen = b""
    with start(stderr=theirs, env=env):
        os.close(theirs)
        while b"25%" not in seen:
            seen += os.read(ours, 4096)
    os.close(ours)
    assert b"Inner" in seen
    assert (b"\x1b" not in seen) == plain


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_the_programs_that_we_started(number, here):
    handlers = {"preexec_fn": lambda: signal.signal(number, signal.SIG_DFL)}
    with start("child", stderr=subprocess.PIPE, **handlers) as process:
        assert re.fullmatch(r"\[ +\d+ s\] Inner, 25%\n", process.stderr.readline())
        while not (here / "pid").exists() or not (here / "pid").read_text():
            assert process.poll() is None
        grandchild = psutil.Process(int((here / "pid").read_text()))
        process.send_signal(number)
        assert process.stderr.read().endswith("error: Interrupted.\n")
    assert process.returncode == 128 + number
    with suppress(psutil.NoSuchProcess):
        assert grandchild.status() == psutil.STATUS_ZOMBIE


def test_help_has_examples_and_loads_nothing_heavy():
    done = command("verilog", "--help", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    assert "Examples:\n    hwexport verilog model.onnx" in done.stdout
    assert done.stdout.isascii()
    assert not re.search(r"\| +(numpy|onnx|amaranth|rich)$", done.stderr, re.MULTILINE)


def test_a_summary_is_short_and_ends_with_the_next_command(here):
    g = Net()
    x = g.input(4)
    for _ in range(30):
        x = g.relu(g.dense(x, 4, 4))
    lines = command("spirv", g.save(x, here), "-o", "my kernels").stdout.splitlines()
    assert len(lines) < 25
    assert lines[-1] == "Next: hwexport verify 'my kernels'"
    assert command("inspect", "my kernels").stdout.count("Gemm_58") == 3
