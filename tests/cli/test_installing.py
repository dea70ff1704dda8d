"""What a plain install has on each platform, and the tools from a mirror or a folder."""

import asyncio
import io
import json
import shlex
import sys
import tarfile
import threading
import tomllib
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from rattler.index import index_fs
from typer.testing import CliRunner

import hwexport
from hwexport.cli.commands import app
from hwexport.tools import install, locate
from tests.support.builder import Net

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]


def by_default(system, machine):
    platform = {"sys_platform": system, "platform_machine": machine}
    wanted = map(Requirement, PROJECT["dependencies"])
    return {(x.name, x.specifier) for x in wanted if not x.marker or x.marker.evaluate(platform)}


def extra(name):
    return {(x.name, x.specifier) for x in map(Requirement, PROJECT["optional-dependencies"][name])}


def test_a_plain_install_is_whole_on_x86_linux_and_needs_no_compiler_on_arm():
    assert extra("cocotb") | extra("route") | extra("sdram") <= by_default("linux", "x86_64")
    assert by_default("linux", "x86_64") - by_default("linux", "aarch64") == extra("cocotb")


def test_a_missing_extra_gives_the_line_that_installs_it(here, monkeypatch):
    g = Net()
    hwexport.verilog(g.model(g.relu(g.input(2))), "core")
    monkeypatch.setitem(sys.modules, "cocotb", None)
    with pytest.raises(hwexport.ToolError, match="--on icarus needs cocotb") as refusal:
        hwexport.verify("core", on="icarus")
    line = shlex.split(str(refusal.value).splitlines()[-1])
    assert line == [sys.executable, "-m", "pip", "install", "hwexport[cocotb]"]


def write_package(folder, name, *depends):
    index = {"name": name, "version": "1", "build": "0", "build_number": 0, "depends": depends}
    index |= {"subdir": "noarch", "noarch": "generic"}
    files = {"info/index.json": json.dumps(index), "info/files": f"bin/{name}", f"bin/{name}": name}
    folder.mkdir(parents=True, exist_ok=True)
    with tarfile.open(folder / f"{name}-1-0.tar.bz2", "w:bz2") as archive:
        for path, text in files.items():
            member = tarfile.TarInfo(path)
            member.size = len(text)
            archive.addfile(member, io.BytesIO(text.encode()))


@pytest.fixture
def packages(here, monkeypatch):
    """Loose packages: a tool, the library that it needs, and one that nothing needs."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(here / "cache"))
    monkeypatch.setattr(install, "PACKAGES", ("tool 1.*",))
    for package in ("tool", "library"), ("library",), ("other",):
        write_package(here / "my packages" / "noarch", *package)
    return here / "my packages"


@contextmanager
def mirror(folder):
    asyncio.run(index_fs(folder))
    handler = partial(SimpleHTTPRequestHandler, directory=folder)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def installed():
    assert locate.receipt().exists()
    return sorted(path.name for path in (locate.tool_folder() / "bin").iterdir())


def test_from_loose_packages(packages):
    with pytest.raises(hwexport.InputError, match="neither a folder nor a URL"):
        install.install("nowhere")
    (packages / "noarch" / "library-1-0.tar.bz2").unlink()
    with pytest.raises(hwexport.ToolError, match=r"(?s)do not make up the tools.*library"):
        install.install("my packages")
    (packages / "library-1-0.tar.bz2").write_text("cut short")
    with pytest.raises(hwexport.ToolError, match=r"library-1-0\.tar\.bz2 is damaged"):
        install.install("my packages")
    write_package(packages, "library")
    (packages / "._library-1-0.tar.bz2").write_text("a Mac's attributes")
    install.install("my packages")
    assert installed() == ["library", "tool"]


def test_from_a_mirror(packages):
    with mirror(packages) as url:
        install.install(url)
    assert installed() == ["library", "tool"]


def test_a_download_installs_elsewhere_with_no_network(packages, here):
    with mirror(packages) as url:
        arguments = ["tools", "download", "stick", "--json"]
        done = CliRunner().invoke(app, arguments, env={"HWEXPORT_TOOLS_FROM": url})
    assert json.loads(done.stdout)["packages"] == 2
    (here / "stick").rename("moved")
    archive = here / "moved" / "noarch" / "tool-1-0.tar.bz2"
    intact = archive.read_bytes()
    write_package(archive.parent, "tool", "altered")
    with pytest.raises(hwexport.ToolError, match="could not be installed"):
        install.install("moved")
    archive.write_bytes(intact)
    install.install("moved")
    assert installed() == ["library", "tool"]
