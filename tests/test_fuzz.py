"""Each reader takes a damaged file or refuses it with a message, and does nothing else.

HWEXPORT_FUZZ multiplies the number of files, and is their seed.
"""

import io
import json
import os
import random
import shutil
import subprocess
import tomllib
import zipfile
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import pytest

import hwexport
from hwexport.bundle import folder
from hwexport.bundle.manifest import digest
from hwexport.commands import summary
from hwexport.commands.inspection import inspect
from hwexport.config.gathering import restored
from hwexport.io.samples import load_samples
from hwexport.ir.model import Port
from hwexport.ir.stimuli import stimuli
from hwexport.kernels.profiles import PROFILES
from hwexport.targets.base import ReferenceRunner
from hwexport.targets.hdl.options import VerilogOptions
from hwexport.targets.hdl.runner import core_of
from hwexport.targets.spirv.compiler import compile_kernels
from hwexport.targets.spirv.stored import read_plan
from hwexport.targets.table import gather_options, open_export
from tests.hunt.cases import draw
from tests.support.host import build, write_host
from tests.support.mutations import damaged_bytes, damaged_documents, damaged_json

TESTS = Path(__file__).parent
EFFORT = int(os.environ.get("HWEXPORT_FUZZ", "1"))
FIRST = TESTS / "version1"
SECOND = TESTS / "version2"
PLAN = "kernels/plan.json"

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def r():
    return random.Random(EFFORT)


def fuzz(path, versions, use):
    outcomes = Counter()
    crashes = {}
    for number, data in enumerate(versions):
        path.write_bytes(data)
        try:
            use(path)
            outcomes["taken"] += 1
        except hwexport.Error:
            outcomes["refused"] += 1
        except Exception as error:
            kept = shutil.copy(path, path.with_name(f"crash{number}{path.suffix}"))
            crashes.setdefault(
                repr(error)[:50], (kept, pytest.ExceptionInfo.from_exception(error).traceback[-1])
            )
    assert not crashes, "\n".join(f"{error} on {at[0]}\n{at[1]}" for error, at in crashes.items())
    assert outcomes["taken"] and outcomes["refused"]


def archives(path, r, count):
    """Damage inside each kind of member, where no checksum gives it away, and to the whole."""
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}

    def packed(name, data):
        with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
            for item in (members | {name: data}).items():
                archive.writestr(*item)
        return buffer.getvalue()

    for name in members.keys() & {"model.json"}:
        yield from (packed(name, data) for data in damaged_json(members[name], r, count))
    for name in r.choices([name for name in members if name.endswith(".npy")], k=count // 4):
        yield packed(name, *damaged_bytes(members[name], r, 1))
        other = np.ones(r.choice([(), (0,), (1, 1), (2, 3, 4, 5)]), r.choice("bqQf?U"))
        np.save(buffer := io.BytesIO(), other)
        yield packed(name, buffer.getvalue())
    yield from damaged_bytes(path.read_bytes(), r, count // 4)


@pytest.mark.parametrize(
    "path", sorted(TESTS.glob("version*/*.hwx")), ids=lambda path: path.parent.name
)
def test_hwx(path, r, tmp_path):
    def use(path):
        list(summary.model(inspect(path, True, {})))
        model = folder.read_hwx(path)
        model.decode(ReferenceRunner(model).run(stimuli(model, 1)))
        if r.random() < 0.05:
            compile_kernels(model.graph, PROFILES["portable"])

    fuzz(tmp_path / "model.hwx", archives(path, r, 120 * EFFORT), use)


def use_export(path):
    list(summary.model(inspect(path, False, {})))
    _, export = open_export(path)
    export.changed_files()
    if export.manifest.target == "spirv":
        plan = read_plan(export)
        assert plan.environment and plan.made_for
    else:
        core = core_of(export)
        assert core.sources and core.inputs[0].pack(stimuli(export.model, 1)[0]).size
        restored(VerilogOptions, export.manifest.options, path).request()


@pytest.mark.parametrize("name", ["verilog/manifest.json", "gpu/manifest.json", f"gpu/{PLAN}"])
def test_manifest_and_plan(name, r, tmp_path):
    target, _, file = name.partition("/")
    out = shutil.copytree(SECOND / target, tmp_path / "out")
    manifest = json.loads((out / "manifest.json").read_bytes())

    def use(path):
        if file == PLAN:  # or its checksum would be all that is tested
            manifest["files"][PLAN] = digest(path.read_bytes())
            (out / "manifest.json").write_text(json.dumps(manifest))
        use_export(out)

    fuzz(out / file, damaged_json((out / file).read_bytes(), r, 200 * EFFORT), use)


def test_a_changed_plan_never_reaches_the_driver(tmp_path):
    out = shutil.copytree(SECOND / "cpu", tmp_path / "out")
    plan = json.loads((out / PLAN).read_bytes())
    (out / PLAN).write_text(json.dumps(plan, indent=4), newline="\r\n")
    assert hwexport.verify(out, samples=1)["passed"]
    plan["dispatches"][0]["groups"] = [65535] * 3
    (out / PLAN).write_text(json.dumps(plan))
    with pytest.raises(hwexport.InputError, match="does not belong"):
        hwexport.verify(out)


CONFIG = b"""
calib = "dense.npz"
bits = 6
input_range = { x = "0:1" }
input_format = "uint8*1/255"
dim = []
shape = {}
outputs = "y"
power-of-two = false
batch = 2
ii = 100
clock = 62.5
part = "own"
[parts.own]
like = "xc7z020"
dsp = 4
[layers."Gemm*"]
format = "Q2.5"
rounding = "floor"
output_lanes = 2
"""


def as_toml(item):
    if isinstance(item, dict):
        return "{" + ", ".join(f"{json.dumps(k)} = {as_toml(v)}" for k, v in item.items()) + "}"
    if isinstance(item, list):
        return f"[{', '.join(map(as_toml, item))}]"
    return "2024-01-01" if item is None else json.dumps(item).replace("NaN", "nan")


def test_config(r, tmp_path):
    def use(path):
        gather_options(VerilogOptions, {"config": path}).request()
        hwexport.inspect(FIRST / "dense.onnx", config=path)

    shutil.copy(FIRST / "dense.npz", tmp_path)
    documents = damaged_documents(tomllib.loads(CONFIG.decode()), r, 150 * EFFORT)
    texts = ("\n".join(f"{k} = {as_toml(v)}" for k, v in x.items()).encode() for x in documents)
    extremes = b"a = " + b"[" * 5000, b"bits = " + b"9" * 5000
    fuzz(tmp_path / "c.toml", [*texts, *damaged_bytes(CONFIG, r, 50 * EFFORT), *extremes], use)


@pytest.mark.parametrize("name", ["x.npz", "x.npy", "x.csv", "input_0.pb"])
def test_data(name, r, tmp_path):
    x = np.arange(12.0).reshape(4, 3)
    path = tmp_path / name
    count = 300 * EFFORT
    if name == "x.npz":
        np.savez_compressed(path, x=x)
    elif name == "x.npy":
        np.save(path, x)
    elif name == "x.csv":
        np.savetxt(path, x, "%.2f", ";", header='Run "1"\na;b;c', comments="")
    else:
        onnx.save_tensor(onnx.numpy_helper.from_array(x[:1]), path)
    versions = (
        archives(path, r, count) if name == "x.npz" else damaged_bytes(path.read_bytes(), r, count)
    )
    ports = [Port("x", "float32", (1, 3), (0, 1))]
    fuzz(
        path,
        list(versions),
        lambda p: load_samples(tmp_path if p.suffix == ".pb" else p, ports, {}),
    )


def test_onnx(r, tmp_path):
    cases = (draw(6 * r.randrange(1000)) for _ in range(6 * EFFORT))
    files = (x for c in cases for x in damaged_bytes(c.model.SerializeToString(), r, 25))
    fuzz(tmp_path / "m.onnx", files, lambda path: json.dumps(hwexport.inspect(path)))


def test_the_c_loader_under_sanitizers(r, tmp_path):
    host = write_host(tmp_path) / "host"
    checks = "-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-O0"
    program = build(tmp_path / "loader", *checks, "-I", host, TESTS / "support" / "loader.c")
    out = shutil.copytree(SECOND / "gpu", tmp_path / "out")
    statuses = Counter()
    settings = {"ASAN_OPTIONS": "detect_leaks=0"}  # the driver has leaks of its own
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen([program, out], env=os.environ | settings, **pipes) as loader:
        for path in out / "manifest.json", out / PLAN:
            for data in damaged_json(sound := path.read_bytes(), r, 400 * EFFORT):
                path.write_bytes(data)
                loader.stdin.write(b"v" if path.name == "plan.json" and r.random() < 0.1 else b"r")
                status = loader.stdout.readline()
                assert status, f"{path} crashes the loader"
                statuses[int(status)] += 1
            path.write_bytes(sound)
    assert loader.returncode == 0
    assert min(statuses[0], statuses[3]) > 100
