"""`report.html`, in a real browser."""

import shutil

import pytest

import hwexport
from hwexport.bundle.results import SynthResult
from hwexport.targets.hdl.target import VERILOG
from tests.support.browser import browser
from tests.support.builder import Net
from tests.support.commands import small_cnn

ODD = '</script><img src=x onerror="document.title=1">&amp; é'


@pytest.fixture(scope="module")
def show():
    """Opens an export's page, and fails on a script error or a request for another file."""
    with browser() as chromium:
        tab = chromium.new_page(viewport={"width": 1100, "height": 800})
        troubles = []
        tab.on("pageerror", lambda error: troubles.append(error))
        tab.on("request", lambda r: r.url.endswith("/report.html") or troubles.append(r.url))

        def open_page(folder):
            tab.goto((folder / "report.html").resolve().as_uri())
            assert not troubles
            assert tab.evaluate("document.documentElement.scrollWidth <= innerWidth")
            return tab

        yield open_page


def answers(page):
    titles, found = (page.locator(f".card {part}").all_text_contents() for part in ("h2", "strong"))
    return dict(zip(titles, found, strict=True))


def column(page, title, index):
    table = page.locator("section", has=page.get_by_role("heading", name=title))
    return table.locator(f"td:nth-child({index})").all_text_contents()


def test_results_join_the_page_until_the_next_export(show, here):
    made = hwexport.spirv(small_cnn(here), "out", calib="calib.npz")
    first = (here / "out/report.html").read_bytes()
    level = made["accuracy"]["outputs"][0]["sqnr_db"]
    found = answers(show(here / "out"))
    assert found["Accuracy"] == f"{level:.1f} dB SQNR"
    assert (found["Speed"], found["Bits"]) == ("Not timed yet", "Not verified yet")
    hwexport.verify("out", samples=2)
    timed = hwexport.bench("out")
    found = answers(page := show(here / "out"))
    assert (found["Speed"], found["Bits"]) == (f"{timed['latency_ms']:.3f} ms", "Bit-exact")
    times = [k["ms"] for k in timed["kernels"]]
    digits = 3 if sum(times) >= 0.1 else 4
    assert column(page, "Kernels", 4) == [f"{ms:.{digits}f}" for ms in times]

    weights = here / "out/kernels/weights.bin"
    weights.write_bytes(bytes(weights.stat().st_size))
    hwexport.verify("out", samples=2)
    assert answers(show(here / "out"))["Bits"] == "Mismatch"
    hwexport.spirv("model.onnx", "out", calib="calib.npz")
    assert (here / "out/report.html").read_bytes() == first


def test_a_core_shows_its_bottleneck_its_warnings_and_its_fit(show, here, monkeypatch):
    made = hwexport.verilog(small_cnn(here), "out", part="xc7a35t", ii=400)
    page = show(here / "out")
    assert answers(page)["Fit"] == "Should fit xc7a35t"
    assert answers(page)["Accuracy"] == "Unknown"
    assert "ACCURACY ON REAL DATA IS UNKNOWN" in page.locator(".warning").inner_text()
    assert page.locator("#worst .name").text_content() == made["bottleneck"]

    def luts():
        return [int(text.replace(",", "")) for text in column(page, "Cycles and resources", 4)]

    assert sum(luts()) == sum(stage["lut"] for stage in made["stages"])
    for falling in True, False:
        page.get_by_role("button", name="LUT").click()
        assert luts() == sorted(luts(), reverse=falling)

    figures = {"part": "xc7a35t", "fits": False, "short": ["dsp"], "capacity": made["capacity"]}
    result = SynthResult(**made["estimate"] | figures | {"dsp": 180})
    monkeypatch.setattr(VERILOG, "synth", lambda *_: result)
    hwexport.synth("out")
    assert answers(show(here / "out"))["Fit"] == "Too large for xc7a35t"
    assert column(page, "The whole core", 5)[2] == "200%"


def test_300_nodes_with_branches_and_odd_names_stay_legible(show, here):
    g = Net()
    x = g.input(4, name=ODD)
    for _ in range(75):
        x = g.op("Add", x, g.op("Mul", g.relu(g.dense(x, 4, 4)), 0.1))
    g.nodes[0].name = ODD + "long" * 40
    hwexport.spirv(g.save(x, here), "out", profile="portable")
    page = show(here / "out")
    assert page.title().startswith("SPIR-V")
    assert page.locator(".port .name").first.text_content().endswith(ODD[-20:])
    assert ODD in column(page, "Ports", 1)
    assert page.locator(".layer").count() >= 75
    assert page.locator(".link").count() > page.locator(".layer").count() + 70
    assert page.evaluate("document.documentElement.scrollHeight") < 4000
    overlaps = """g => [...g.querySelectorAll('text')].map(t => t.getBBox())
        .some((box, n, all) => n && box.x < all[n - 1].x + all[n - 1].width)"""
    assert not page.locator("svg g").evaluate_all(f"all => all.some({overlaps})")


def test_a_page_that_is_missing_or_the_users_own_does_no_harm(here):
    hwexport.spirv(small_cnn(here), "out")
    page = here / "out/report.html"
    page.write_bytes(page.read_bytes()[:300])
    assert hwexport.verify("out", samples=1)["passed"]
    assert b"Bit-exact" in page.read_bytes()
    page.write_text("my notes")
    shutil.copytree("out", "copy", ignore=shutil.ignore_patterns("report.html"))
    assert all(hwexport.verify(folder, samples=1)["passed"] for folder in ("out", "copy"))
    with pytest.raises(hwexport.InputError, match="your own file"):
        hwexport.spirv("model.onnx", "out")
    assert page.read_text() == "my notes"
