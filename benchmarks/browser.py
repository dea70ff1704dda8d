"""Every published model as a WebGPU export: verified on wgpu, and then in Chromium."""

import time

import numpy as np

import hwexport
from benchmarks.common import model_folder, table
from tests.support.browser import WEBGPU, browser, served
from tests.support.web import assert_module_gives, opened

SAMPLES = 8


def check(source, site, chromium, address):
    """In Chromium, the page checks its own codes, and the module gets the model's test samples."""
    options = {"input_format": "bipolar"} if source.name.startswith("unsw") else {}
    if (source / "calib.npz").exists():
        options["calib"] = source / "calib.npz"
    report = hwexport.webgpu(source / "model.onnx", site, **options)
    for data in None, source / "test.npz":
        verdict = hwexport.verify(site, data, samples=64, on="webgpu")
        assert verdict["passed"], verdict
    start = time.perf_counter()
    page = opened(chromium, f"{address}/{site.name}")
    seconds = time.perf_counter() - start
    assert page.inner_text("#bits strong") == "Bit-exact", page.inner_text(".cards")
    samples = {name: x[:SAMPLES] for name, x in np.load(source / "test.npz").items()}
    assert_module_gives(page, f"/{site.name}", samples, hwexport.run(site, samples, on="reference"))
    page.close()
    download = sum(path.stat().st_size for path in site.glob("kernels/*")) >> 10
    return source.name, report["kernels"], download, "Bit-exact", "Bit-exact", f"{seconds:.1f}"


def main(work):
    sources = sorted(x.parent for x in model_folder("mnist8_float").parent.glob("*/model.onnx"))
    with browser(WEBGPU) as chromium, served(work) as address:
        rows = (check(source, work / source.name, chromium, address) for source in sources)
        table(("Model", "Kernels", "KiB", "wgpu", "Chromium", "Seconds to the verdict"), rows)
