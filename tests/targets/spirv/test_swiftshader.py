"""A second Vulkan driver that computes, so that no kernel relies on a habit of lavapipe's."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import hwexport
from hwexport.ir.bounds import Bounds
from hwexport.ir.graph import Builder, Value
from hwexport.ir.ops.reductions import Reduce
from hwexport.kernels.profiles import PROFILES
from tests.support.commands import command, small_cnn
from tests.support.swiftshader import environment
from tests.support.targets import save_graph

ROOT = Path(__file__).parents[3]


@pytest.mark.parametrize("profile", [name for name in PROFILES if name != "cpu"])
def test_a_profile_gives_the_bits_of_the_reference(profile):
    line = sys.executable, "-m", "tests.support.swiftshader", profile
    done = subprocess.run(line, cwd=ROOT, env=environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert f"{profile} is exact on SwiftShader" in done.stdout


def test_auto_suits_it_and_the_cpu_profile_is_refused(here):
    arguments = "spirv", small_cnn(here), "--calib", "calib.npz", "-o", "auto", "--verify", "--json"
    found = json.loads(command(*arguments, env=environment()).stdout)
    assert (found["profile"], found["verify"]["passed"]) == ("portable", True)
    assert "SwiftShader" in found["verify"]["device"]
    hwexport.spirv("auto/model.hwx", "cpu", profile="cpu")
    assert "shaderInt64" in command("verify", "cpu", code=3, env=environment()).stderr


def test_it_finishes_long_loops_though_it_is_older_than_vulkan_1_4(here):
    b = Builder(integer=True)
    x = Value((70001, 1), Bounds.of(0, 9).per_channel((1, 1)))
    path = save_graph(b.finish([x], [b.add(Reduce("sum", 0), x)]), here)
    hwexport.spirv(path, "out", profile="portable")
    command("verify", "out", "--samples", 3, env=environment())
