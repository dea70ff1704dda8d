"""`hwexport.load`, and what else the API takes and gives."""

import gc
import json
import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import psutil
import pytest
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

import hwexport
from benchmarks.session import MOST_LEAKED, leaked_bytes
from hwexport.io.environment import variables_set
from hwexport.targets.base import ReferenceRunner
from hwexport.targets.spirv.vulkan.instance import binding
from tests.support.builder import Net
from tests.support.commands import small_cnn


@pytest.fixture(scope="module")
def cnn(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cnn")
    hwexport.quantize(small_cnn(folder), folder / "model.hwx", calib=folder / "calib.npz")
    hwexport.spirv(folder / "model.hwx", folder / "out", batch=np.int64(2))
    return folder


@pytest.fixture(scope="module")
def counter(tmp_path_factory):
    """It has a state, an output that needs no input, and one that ignores a sample's end."""
    folder = tmp_path_factory.mktemp("counter")
    g = Net("counter")
    first = g.op("Slice", g.input(40, 2), g.ints(0), g.ints(1), g.ints(1))
    state = g.input(1, 2, name="h")
    g.op("Add", g.op("Mul", state, 0.5), first, out="next")
    g.op("Relu", state, out="before")
    g.op("Sub", first, state, out="y")
    model = g.model(["y", "before", "next"])
    hwexport.quantize(model, folder / "model.hwx", calib=g.draw(32)["x"], state="h=next")
    hwexport.spirv(folder / "model.hwx", folder / "spirv")
    hwexport.webgpu(folder / "model.hwx", folder / "webgpu")
    hwexport.c(folder / "model.hwx", folder / "c", cpu="portable")
    hwexport.verilog(folder / "model.hwx", folder / "verilog", ii=40)
    return folder, g.draw(6)["x"]


def assert_same(found, expected):
    assert list(found) == list(expected)
    for name, y in expected.items():
        np.testing.assert_array_equal(found[name], y, name, strict=True)


def joined(parts):
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


@pytest.mark.parametrize("name", ["out", "model.hwx"])
def test_a_session_gives_what_run_gives(name, cnn):
    x = np.load(cnn / "test.npz")["x"]
    codes = np.random.default_rng(0).integers(-1, 2, x.shape) + 2
    with hwexport.load(cnn / name) as session:
        assert "x: float32[1x2x6x6]" in repr(session)
        kept = session.run(x[:2])
        for data in {"x": x[:5]}, x[3], x[:2, None], x[2:4].tolist(), cnn / "test.npz":
            assert_same(session.run(data), hwexport.run(cnn / "model.hwx", data))
        assert_same(session.run(codes, raw=True), hwexport.run(cnn / "model.hwx", codes, raw=True))
    assert_same(kept, hwexport.run(cnn / "model.hwx", x[:2]))
    session.close()
    with pytest.raises(hwexport.InputError, match="is closed"):
        session.run(x)


@pytest.mark.parametrize(
    ("name", "engine"),
    [
        ("model.hwx", None),
        ("spirv", None),
        ("webgpu", None),
        ("c", None),
        ("verilog", None),
        ("verilog", "icarus"),
    ],
)
def test_the_state_lasts_until_a_reset(name, engine, counter):
    folder, x = counter
    expected = hwexport.run(folder / "model.hwx", x)
    with hwexport.load(folder / name, on=engine) as session:
        first = session.run(x[:1])
        with pytest.raises(hwexport.InputError, match="sample 1 has NaN"):
            session.run(np.stack([x[0], x[1] * np.nan]))
        assert_same(joined([first, session.run(x[1:4]), session.run(x[4:])]), expected)
        session.reset()
        assert_same(session.run(x), expected)


def test_one_cocotb_bench_serves_all_calls(counter):
    folder, x = counter
    before = set(psutil.Process().children())
    with hwexport.load(folder / "verilog", on="icarus") as session:
        session.run(x[0])
        (simulator,) = set(psutil.Process().children()) - before
        session.run(x[1])
        assert simulator.is_running()
    assert not simulator.is_running()


def test_one_simulator_serves_all_calls_and_ends_with_the_session(counter, here):
    folder, x = counter
    shutil.copytree(folder / "verilog", "core")
    before = set(psutil.Process().children())
    session = hwexport.load("core")
    session.run(x)
    (simulator,) = set(psutil.Process().children()) - before
    scratch = Path(simulator.cmdline()[1])
    session.run(x)
    assert simulator.is_running()
    assert os.getpgid(simulator.pid) != os.getpgrp()  # or Ctrl-C at a prompt would end it
    simulator.kill()
    with pytest.raises(hwexport.TargetError, match="failed"):
        session.run(x)
    with pytest.raises(hwexport.InputError, match=r"state is unknown. Call reset\(\)"):
        session.run(x)
    session.reset()
    assert_same(session.run(x), hwexport.run(folder / "model.hwx", x))
    del session
    gc.collect()
    assert set(psutil.Process().children()) == before and not scratch.exists()

    with hwexport.load("core") as session:
        hwexport.verilog(folder / "model.hwx", "core", ii=80)
        with pytest.raises(hwexport.InputError, match="exported again"):
            session.run(x)


def test_threads_may_share_a_session(cnn):
    x = np.load(cnn / "test.npz")["x"]
    with hwexport.load(cnn / "out") as session, ThreadPoolExecutor(4) as pool:
        parts = list(pool.map(session.run, [x[n : n + 2] for n in range(0, len(x), 2)] * 8))
    assert_same(joined(parts), hwexport.run(cnn / "model.hwx", np.concatenate([x] * 8)))


def test_ctrl_c_while_waiting_for_the_gpu_leaves_no_stale_result(cnn, monkeypatch):
    """Python raises it once the wait has returned. A fence that stays set would end every wait."""
    x = np.load(cnn / "test.npz")["x"]
    raw = binding().lib
    interrupts = []

    class Driver:
        def __getattr__(self, name):
            return getattr(raw, name)

        def vkQueueSubmit(self, queue, count, info, fence):
            assert not devices or raw.vkGetFenceStatus(devices[0], fence) == binding().VK_NOT_READY
            return raw.vkQueueSubmit(queue, count, info, fence)

        def vkWaitForFences(self, device, *more):
            status = raw.vkWaitForFences(device, *more)
            if interrupts:
                devices.append(device)
                raise interrupts.pop()
            return status

    devices = []
    monkeypatch.setattr(binding(), "lib", Driver())
    with hwexport.load(cnn / "out") as session:
        interrupts.append(KeyboardInterrupt)
        with pytest.raises(KeyboardInterrupt):
            session.run(x[:2])
        assert_same(session.run(x[2:4]), hwexport.run(cnn / "model.hwx", x[2:4]))


def test_threads_leave_the_environment_as_it_was():
    """The second thread tries to come in while the first is inside, and to leave after it."""
    entered = threading.Event()
    left = threading.Event()

    def second():
        with variables_set({"HWEXPORT_PROBE": "2"}):
            entered.set()
            left.wait()

    with ThreadPoolExecutor(1) as pool:
        with variables_set({"HWEXPORT_PROBE": "1"}):
            pool.submit(second)
            entered.wait(0.1)
        left.set()
    assert os.environ.pop("HWEXPORT_PROBE", None) is None


def test_closing_from_within_a_call_waits_for_its_end(cnn, monkeypatch):
    """A signal handler would do so."""
    closed = []
    run = ReferenceRunner.run

    def interrupted(runner, codes):
        session.close()
        assert not closed
        return run(runner, codes)

    monkeypatch.setattr(ReferenceRunner, "run", interrupted)
    monkeypatch.setattr(ReferenceRunner, "close", lambda _: closed.append(True))
    session = hwexport.load(cnn / "model.hwx")
    assert session.run(cnn / "test.npz") and closed == [True]


FORKING = """
import os, signal, threading, numpy as np, hwexport
x = np.load("test.npz")["x"]
session = hwexport.load("out")
expected = session.run(x)["y"]
if not os.fork():
    signal.alarm(60)
    try:
        session.run(x)
    except hwexport.InputError as error:
        print("forked" in str(error), flush=True)
    session = hwexport.load("out")
    print((session.run(x)["y"] == expected).all(), flush=True)
    os._exit(0)
os.wait()
print((session.run(x)["y"] == expected).all())
def serve():
    while True:
        session.run(x)
threading.Thread(target=serve, daemon=True).start()
"""


def test_a_forked_process_loads_its_own_and_a_daemon_thread_ends_quietly(cnn):
    command = sys.executable, "-Wignore", "-c", FORKING
    done = subprocess.run(command, cwd=cnn, capture_output=True, text=True)
    assert (done.returncode, done.stderr, done.stdout.split()) == (0, "", ["True"] * 3)


def test_bad_values_are_refused_and_saturation_warns_once(cnn, caplog):
    x = np.load(cnn / "test.npz")["x"][:2]
    with hwexport.load(cnn / "out") as session:
        for data, raw, cause in [
            (x * np.inf, False, "finite"),
            (x * 1j, False, "real numbers"),
            (x[:0], False, "at least one sample"),
            (x, True, "fractions"),
            (np.full(x.shape, 258), True, "needs integers from"),
        ]:
            with pytest.raises(hwexport.InputError, match=cause):
                session.run(data, raw=raw)
        session.run(x * 255)
        session.run(x * 255)
    assert caplog.text.count("will saturate") == 1


def test_an_engine_that_converts_gets_checked_real_values(cnn, monkeypatch):
    given = []
    monkeypatch.setattr(ReferenceRunner, "converted_batch", 2)
    monkeypatch.setattr(ReferenceRunner, "infer", lambda _, x: given.append(x) or {"y": x["x"]})
    x = np.load(cnn / "test.npz")["x"]
    with hwexport.load(cnn / "model.hwx") as session:
        assert_same(session.run(x[:2]), {"y": x[:2]})
        assert session.run(x[:3])["y"].shape == (3, 3)
        with pytest.raises(hwexport.InputError, match="finite"):
            session.run(x[:2] * np.nan)
    assert len(given) == 1


def test_noise_goes_on_from_call_to_call(tmp_path):
    g = Net()
    x = g.input(4)
    model = g.model(g.op("Add", x, g.op("RandomNormalLike", x), out="y"))
    hwexport.quantize(model, path := tmp_path / "model.hwx", calib=g.draw(32))
    zeros = np.zeros((5, 4))
    expected = hwexport.run(path, zeros, seed=7)
    with hwexport.load(path, seed=np.int32(7)) as session:
        assert_same(joined([session.run(zeros[:2]), session.run(zeros[2:])]), expected)
        session.reset()
        assert_same(session.run(zeros), expected)


def test_a_model_in_memory_and_numpy_options_give_the_same_files(cnn, here):
    model = onnx.load(cnn / "model.onnx")
    before = model.SerializeToString()
    options = {"bits": 6, "dim": {"N": 1}, "input_range": (-2, 2), "layers": {"Conv*": {"bits": 5}}}
    hwexport.spirv(cnn / "model.onnx", "file", device="0", power_of_two=True, **options)
    options = {
        "bits": np.int8(6),
        "dim": {"N": np.uint64(1)},
        "input_range": np.array([-2, 2]),
        "layers": {"Conv*": {"bits": np.int64(5)}},
    }
    hwexport.spirv(model, device=np.int64(0), power_of_two=np.True_, **options)
    assert Path("model_spirv/manifest.json").read_bytes() == Path("file/manifest.json").read_bytes()
    assert model.SerializeToString() == before
    assert hwexport.inspect(model)["unsupported"] == []
    assert json.dumps(hwexport.verify(here / "file", samples=np.uint8(2), device=np.int64(0)))


def test_what_is_no_usable_model_is_refused_by_its_kind(cnn, here):
    model = onnx.load(cnn / "model.onnx")
    with pytest.raises(hwexport.InputError, match="Export the model first"):
        hwexport.load(model)
    with pytest.raises(hwexport.InputError, match=r"from hwexport\.load"):
        hwexport.Session(cnn / "out")
    with pytest.raises(hwexport.InputError, match="this is a GraphProto"):
        hwexport.inspect(model.graph)
    with pytest.raises(hwexport.InputError, match=r"^The ModelProto is not an ONNX model"):
        hwexport.inspect(onnx.ModelProto())
    onnx.save(model, "big.onnx", save_as_external_data=True, size_threshold=0)
    with pytest.raises(hwexport.InputError, match="load_external_data=True"):
        hwexport.inspect(onnx.load("big.onnx", load_external_data=False))


@pytest.fixture
def notebook(monkeypatch, tmp_path):
    """A function that gives the HTML that Jupyter would show for a value, if any."""
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])  # the shell replaces it
    shell = InteractiveShell.instance(config=Config(HistoryManager={"enabled": False}))
    yield lambda value: shell.display_formatter.format(value)[0].get("text/html")
    InteractiveShell.clear_instance()


def test_results_are_plain_and_a_notebook_shows_the_summary_with_names_as_text(notebook, here):
    g = Net()
    model = g.model(g.dense(g.input(2, name="<b>x"), 2, 2))
    found = hwexport.inspect(model)
    ladder = hwexport.ladder(model, ii=np.array([2, 4]))
    assert type(found) is dict and notebook({"a": 1}) is None
    page = notebook(found)
    assert "4 MACs a sample" in page and "WARNING" in page
    assert "&lt;b&gt;x" in page and "<b>" not in page
    assert [step["ii"] for step in ladder["steps"]] == [2, 4]
    assert "data:image/svg+xml" in notebook(ladder)


def test_the_benchmark_sees_a_leak_of_one_number_a_call():
    kept = []
    assert leaked_bytes(lambda: kept.append(0.5 + len(kept)), 10_000) > MOST_LEAKED
    assert leaked_bytes(lambda: np.ones(1000).tolist(), 1000) <= MOST_LEAKED
