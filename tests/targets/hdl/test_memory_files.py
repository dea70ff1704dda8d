"""The benches and the host code of an export with external memory, and the cocotb engine on it."""

import runpy
import shutil
import subprocess
import sys

import numpy as np
import pytest

import hwexport
from hwexport.tools import locate
from tests.support.boards import in_dram

_HOST = """
#include "host/graph_memory.h"
static uint8_t region[graph_MEMORY_BYTES];
int main(int count, char **words) {
  const char *fault = graph_load_memory(region, sizeof region - (count > 2), words[1]);
  if (fault) fputs(fault, stderr);
  else fwrite(region, 1, graph_IMAGE_BYTES, stdout);
  return 0;
}
"""


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    return in_dram(tmp_path_factory.mktemp("memory"), dram=8)


def damaged_copies(export, folder):
    image = (export / "memory/graph.bin").read_bytes()
    for data in image[:-1], image + b"\0", bytes([image[0] ^ 1]) + image[1:]:
        (folder / "other.bin").write_bytes(data)
        yield folder / "other.bin"


def test_axi_ram_agrees_under_stalls(export):
    assert hwexport.verify(export, on="cocotb")["passed"]


def test_the_exports_benches_pass_and_need_the_image(export, tmp_path):
    rtl = shutil.copytree(export, tmp_path / "out") / "rtl"
    done = locate.run(["iverilog", "-o", "bench", "../tb/graph_tb.v", *rtl.glob("*.v")], cwd=rtl)
    assert done.returncode == 0 and not done.stdout, done.stdout
    assert "PASS" in locate.run(["vvp", "bench"], cwd=rtl).stdout
    assert locate.run([sys.executable, export / "tb/test_graph.py"]).stdout.endswith("PASS\n")
    image = rtl.parent / "memory/graph.bin"
    image.write_bytes(bytes(image.stat().st_size))
    assert "FAIL" in locate.run(["vvp", "bench"], cwd=rtl).stdout


def test_run_takes_only_the_right_image(export, tmp_path):
    folder = shutil.copytree(export, tmp_path / "out")
    for path in damaged_copies(export, tmp_path):
        shutil.copy(path, folder / "memory/graph.bin")
        with pytest.raises(hwexport.InputError, match="is not the file that was exported"):
            hwexport.run(folder, np.zeros((1, 2, 2, 4), int), raw=True)


def test_python_loads_only_the_right_image(export, tmp_path):
    host = runpy.run_path(str(export / "host/graph_memory.py"))
    region = bytearray(host["MEMORY_BYTES"])
    host["load"](region)
    assert region.startswith((export / "memory/graph.bin").read_bytes())
    with pytest.raises(ValueError, match="the core needs"):
        host["load"](region[1:])
    for path in damaged_copies(export, tmp_path):
        with pytest.raises(ValueError, match="is damaged"):
            host["load"](region, path)


def test_c_loads_only_the_right_image(export, tmp_path):
    def host(*words):
        return subprocess.run([tmp_path / "host", *words], capture_output=True, check=True)

    (tmp_path / "host.c").write_text(_HOST)
    compiler = shutil.which("cc") or next(locate.tool_folder().glob("bin/*-cc"))
    flags = "-std=c99", "-Wall", "-Wextra", "-Werror", f"-I{export}"
    done = locate.run([compiler, *flags, "host.c", "-o", "host"], cwd=tmp_path)
    assert done.returncode == 0, done.stdout
    image = export / "memory/graph.bin"
    assert host(image).stdout == image.read_bytes()
    assert b"smaller" in host(image, "in a short region").stderr
    assert b"cannot be opened" in host(tmp_path / "absent").stderr
    assert all(b"is damaged" in host(path).stderr for path in damaged_copies(export, tmp_path))
