"""The JavaScript module and the demo page, in Chromium on SwiftShader."""

import base64
import io
import json
import re
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import hwexport
from hwexport.bundle.folder import read_hwx
from hwexport.ir import hwx
from hwexport.ir.bounds import Bounds
from hwexport.ir.graph import Builder, Value
from hwexport.ir.model import Model, Port
from hwexport.ir.ops.pointwise import Binary
from hwexport.ir.stimuli import stimuli
from hwexport.targets.webgpu import compiler
from tests.support.browser import WEBGPU, browser, served
from tests.support.builder import Net, quantized
from tests.support.random_graphs import random_graph
from tests.support.random_scans import random_scan
from tests.support.stateful import signal_model
from tests.support.targets import save_graph
from tests.support.web import assert_module_gives, choose, opened, settled

EXAMPLE = Path(__file__).parents[3] / "examples" / "camera.html"
FAKE_CAMERA = "--use-fake-device-for-media-stream", "--use-fake-ui-for-media-stream"
NO_DOT = "Object.defineProperty(navigator.gpu, 'wgslLanguageFeatures', { value: new Set() })"
KEEP_DEVICE = """
  const request = GPUAdapter.prototype.requestDevice;
  GPUAdapter.prototype.requestDevice = async function () {
    return (window.device = await request.call(this));
  };"""
DRAW = """(pixels) => {
  const canvas = Object.assign(document.createElement("canvas"), { width: 10, height: 8 });
  canvas.getContext("2d").putImageData(new ImageData(Uint8ClampedArray.from(pixels), 10), 0, 0);
  return canvas.toDataURL().split(",")[1];
}"""


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """The folder that is served. Its `cnn` takes a picture of 8 by 10 pixels, from 0 to 1."""
    folder = tmp_path_factory.mktemp("served")
    g = Net()
    x = g.relu(g.conv(g.input(3, 8, 10, low=0), 3, 4, strides=[3, 3]))
    saved = quantized(g.save(g.dense(g.op("Flatten", x), 24, 3, out="y"), folder), calib=g.draw(32))
    hwexport.webgpu(saved, folder / "cnn")
    (folder / "blank.html").write_text("<title>blank</title>")
    return folder


@pytest.fixture(scope="module")
def address(root):
    with served(root) as found:
        yield found


@pytest.fixture(scope="module")
def chromium():
    with browser([*WEBGPU, *FAKE_CAMERA]) as found:
        yield found


@pytest.fixture(scope="module")
def blank(chromium, address):
    page = chromium.new_page()
    page.goto(f"{address}/blank.html")
    return page


@pytest.fixture(scope="module")
def demo(chromium, address):
    return opened(chromium, f"{address}/cnn", viewport={"width": 360, "height": 640})


def saved_results(page):
    with page.expect_download() as download:
        page.click("#save")
    return json.loads(download.value.path().read_text())["y"]["values"]


def expected_results(root, samples):
    return hwexport.run(root / "cnn", samples, on="reference")["y"].ravel().tolist()


def upload(name, data, kind="application/octet-stream"):
    return {"name": name, "mimeType": kind, "buffer": data}


def written(save, *arrays, **named):
    save(buffer := io.BytesIO(), *arrays, **named)
    return buffer.getvalue()


def check_raw(page, root, name, saved, **options):
    hwexport.webgpu(saved, root / name, **options)
    model = read_hwx(saved)
    codes = {port.name: port.restore(x) for port, x in zip(model.inputs, stimuli(model, 5))}
    assert_module_gives(page, f"/{name}", codes, hwexport.run(saved, codes, raw=True), raw=True)


@pytest.mark.parametrize(("seed", "profile"), [(2, "mobile"), (4, "gpu")])
def test_a_random_graph(seed, profile, blank, root, tmp_path):
    saved = save_graph(random_graph(seed), tmp_path)
    check_raw(blank, root, f"graph{seed}", saved, profile=profile, batch=2)


def test_repeated_dispatches_in_several_submissions(blank, root, tmp_path, monkeypatch):
    monkeypatch.setattr(compiler, "_SUBMISSION_WORK", 2)
    monkeypatch.setattr(
        compiler, "build_program", partial(compiler.build_program, dispatch_cost=-1e9)
    )
    check_raw(blank, root, "scan", save_graph(random_scan(3), tmp_path))
    assert '"repeat"' in (root / "scan/kernels/plan.json").read_text()


def test_conversions_give_the_reference_s_bits(blank, root, tmp_path):
    """Each input is an output too. The values lie on and beside the ties, and out of range."""
    plain = Port("", "float32", (2, 3, 5), (2, 0, 1), 0.1, 3)
    cases = [  # the input, its greatest code, and how the output differs
        (plain, 127, {}),
        (replace(plain, zero_point=-0.5), 2**15 - 1, {"dtype": "float16", "scale": 3.3}),
        (replace(plain, zero_point=0.3), 2**20, {"dtype": "float16", "scale": 1e-9}),
        (replace(plain, rounding="sticky"), 300, {"dtype": "int8", "scale": 0.5}),
        (replace(plain, dtype="float64"), 2**31 - 1, {"dtype": "int32", "scale": 1.5}),
        (replace(plain, scale=(0.3, 7.0, 1e-3)), 127, {"dtype": "uint64"}),
        (replace(plain, dtype="uint8", scale=2.0), 60, {"dtype": "bool", "scale": 0.25}),
        (replace(plain, dtype="int64", scale=1.0, zero_point=0), 2**31 - 1, {}),
    ]
    values = tuple(Value((10, 3), Bounds.of(-top, top).per_channel((10, 3))) for _, top, _ in cases)
    values += (Value((10, 3), Bounds.of(0, 2**32 - 1).per_channel((10, 3))),)  # stored in 64 bits
    cases.append((replace(plain, dtype="float64"), 2**32, {}))
    inputs = tuple(replace(x, name=f"x{i}") for i, (x, _, _) in enumerate(cases))
    outputs = tuple(replace(x, name=f"y{i}", **y) for i, (x, _, y) in enumerate(cases))
    builder = Builder(integer=True)
    wide = builder.add(Binary("multiply"), values[4], values[7])  # beyond a double's precision
    outputs += replace(inputs[7], name="whole"), replace(inputs[0], name="real")
    model = Model(builder.finish(values, [*values, wide, wide]), inputs, outputs)
    (saved := tmp_path / "ports.hwx").write_bytes(hwx.dumps(model))
    hwexport.webgpu(saved, root / "ports", batch=3)
    generator = np.random.default_rng(0)
    samples = {}
    for port, (_, top, _) in zip(inputs, cases):
        reach = top if port.dtype == "int64" else top + top // 8
        real = port.restore(port.real(generator.integers(-2 * reach, 2 * reach, (40, 10, 3)) / 2))
        beside = real * (1 + generator.choice([0, 0, 2.0**-24, -(2.0**-24), 2.0**-52], real.shape))
        samples[port.name] = beside if port.dtype.startswith("float") else np.rint(real)
    with np.errstate(over="ignore"):
        assert_module_gives(blank, "/ports", samples, hwexport.run(saved, samples))
    codes = {port.name: port.restore(x) for port, x in zip(inputs, stimuli(model, 4))}
    assert_module_gives(blank, "/ports", codes, hwexport.run(saved, codes, raw=True), raw=True)


def test_calls_keep_their_order_and_the_state_until_a_reset(blank, root, tmp_path):
    g, y = signal_model("tcn", 1)
    saved = quantized(g.save(y, tmp_path), continuous="x:2", calib=g.draw(32))
    hwexport.webgpu(saved, root / "stream")
    frames = g.draw(4)["x"]
    script = """async (frames) => {
      const model = await (await import("/cnn/model.js")).load({ url: "stream" });
      const reused = new Float32Array(frames[0].length);
      const feed = (frame) => (reused.set(frame), model.run(reused));
      const calls = frames.map(feed);
      model.reset();
      model.run([...frames[0], ...frames[0].map(() => NaN)]).catch(() => {});
      calls.push(...frames.map(feed));
      return (await Promise.all(calls)).flatMap((outputs) => [...Object.values(outputs)[0]]);
    }"""
    (expected,) = hwexport.run(saved, frames).values()
    assert blank.evaluate(script, frames.reshape(4, -1).tolist()) == 2 * expected.ravel().tolist()


def test_the_module_says_what_is_wrong(blank):
    script = """async () => {
      const { load } = await import("/cnn/model.js");
      const failure = (call) => call.then(() => "none", (x) => `${x.reason}: ${x.message}`);
      const device = await (await navigator.gpu.requestAdapter()).requestDevice();
      const [closed, model] = [await load({ device }), await load({ device })];
      const x = new Float32Array(240);
      closed.close();
      const calls = [model.run({ z: x }), model.run(x.slice(1)), model.run(x.with(3, Infinity))];
      calls.push(model.run(x.with(3, 0.5), { raw: true }), load({ url: "/nowhere" }));
      const found = await Promise.all([...calls, closed.run(x), model.run({ x })].map(failure));
      device.destroy();
      return [...found, await failure(model.run(x))];
    }"""
    starts = [
        'bad-input: Input "x" is missing',
        'bad-input: Input "x" needs a flat array of 240 values',
        'bad-input: Input "x" holds Infinity',
        'bad-input: Input "x" holds 0.5, and takes whole numbers',
        "bad-files: /nowhere/manifest.json cannot be loaded: status 404",
        "closed:",
        "none",
        "device-lost:",
    ]
    assert [text[: len(start)] for text, start in zip(blank.evaluate(script), starts)] == starts


def test_the_page_takes_an_image(demo, root):
    assert demo.inner_text("#bits strong") == "Bit-exact"
    assert demo.inner_text("#time strong").endswith(" ms")
    pixels = np.random.default_rng(0).integers(0, 256, (8, 10, 4)) | [0, 0, 0, 255]
    png = base64.b64decode(demo.evaluate(DRAW, pixels.ravel().tolist()))
    assert choose(demo, upload("photo.png", png, "image/png")) == ""
    planes = pixels[None, ..., :3].transpose(0, 3, 1, 2) / 255
    assert saved_results(demo) == (expected := expected_results(root, planes))
    assert demo.inner_text("#outputs b") == str(np.argmax(expected))
    settled(demo, lambda: demo.check("#bgr"))
    assert saved_results(demo) == expected_results(root, planes[:, ::-1])
    assert demo.evaluate("document.documentElement.scrollWidth") <= 360


def test_the_page_takes_samples_as_people_save_them(demo, root):
    x = np.random.default_rng(0).integers(0, 65, (2, 3, 8, 10)) / 64
    rows = [";".join(map(str, row)).replace(".", ",") for row in x.reshape(2, -1)]
    numbered = ",".join(map(str, range(x[0].size)))
    files = {
        "a.npz": written(np.savez_compressed, x=x.astype("f2"), labels=np.array(["cat", "dog"])),
        "b.npy": written(np.save, np.asfortranarray(x.astype(">f4"))),
        "pandas.csv": written(np.savetxt, x.reshape(2, -1), "%g", ",", "\n", numbered, "", ""),
        "numpy.txt": written(np.savetxt, x.reshape(2, -1), "%9g", header="run 2"),
        "c.csv": "\r\n".join(["red;green", *rows, ""]).encode("utf-16"),
    }
    for name, data in files.items():
        assert choose(demo, upload(name, data)) == ""
        assert saved_results(demo) == expected_results(root, x)
    refused = {
        "array of 2×8×10×3": written(np.save, x.transpose(0, 2, 3, 1)),  # noqa: RUF001
        "cut short": files["a.npz"][:-30],
        "row 2 has 3 values": b"a,b,c\n1,2,3\n",
        "row 1 has an empty cell": b"1,," + b"1," * 239,
        'row 2 has "#N/A"': b"1," * 240 + b"\n#N/A," + b"1," * 239,
        "holds NaN": written(np.save, x * np.nan),
    }
    for cause, data in refused.items():
        assert cause in choose(demo, upload("bad", data))
    assert demo.inner_text("#source") == "c.csv"
    settled(demo, lambda: demo.click("#random"))
    assert (demo.inner_text("#source"), len(saved_results(demo))) == ("Random values", 3)


def test_the_page_without_dot_products_and_then_without_its_device(chromium, address):
    page = opened(chromium, f"{address}/cnn", NO_DOT + ";" + KEEP_DEVICE)
    assert "without packed dot products" in page.inner_text("#gpu")
    assert page.inner_text("#bits strong") == "Bit-exact"
    page.evaluate("device.destroy()")
    page.wait_for_selector("#retry")
    assert page.inner_text("#gpu strong") == "Device lost"
    assert page.is_disabled("#file")


def test_the_page_without_webgpu(chromium, address):
    page = opened(chromium, f"{address}/cnn", "delete Navigator.prototype.gpu")
    assert "This browser has no WebGPU" in page.inner_text("#gpu")
    assert page.inner_text("#bits strong") == "Not run"


def test_the_page_notices_wrong_bits(chromium, address, root):
    weights = shutil.copytree(root / "cnn", root / "damaged") / "kernels/weights.bin"
    weights.write_bytes(weights.read_bytes()[::-1])
    assert opened(chromium, f"{address}/damaged").inner_text("#bits strong") == "Mismatch"


def test_the_camera_example(chromium, address, root):
    shutil.copy(EXAMPLE, root / "cnn")
    with chromium.new_page() as page:
        page.goto(f"{address}/cnn/camera.html")
        page.wait_for_selector("output:not(:text('Loading'))")
        assert re.fullmatch(r"Class [012], in [\d.]+ ms", page.inner_text("output"))
