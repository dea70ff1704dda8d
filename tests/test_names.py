"""Names are text, whatever they hold."""

import ast
import re
from html.parser import HTMLParser

import numpy as np
import pytest

import hwexport
from hwexport.io.samples import npz_bytes
from hwexport.tools import locate
from tests.support.browser import WEBGPU, browser, served
from tests.support.builder import Net, assert_close, oracle
from tests.support.host import Host, build
from tests.support.native import WARNINGS
from tests.support.web import choose, opened

MARK = "PLANTED"
NAMES = [
    f"\"; $(touch {MARK}) `touch {MARK}` '",
    f"*/ int {MARK} /* \\",
    f"a\n\n# {MARK}\r\n| x |",
    f"<script>{MARK}</script>&amp;[{MARK}](x)",
    f"../up/../../{MARK}",
    f"[exec touch {MARK}] {{ @@top $x %s {{0}}",
    *("größe 入力 \N{RIGHT-TO-LEFT OVERRIDE}", "module", "wire", "aclk", "con", "-rf", "7", "\0"),
    *("a.b", "a/b", "A_b", "a_b_2", "a" * 300, "b" + "a" * 300, "a" * 301, "a_b_tdata"),
    *("a_b_BYTES", "a_b_lengths", "a_b_done", "a_b_ELEMENTS"),
]
PORTS = [name.replace("\0", "0") for name in NAMES]  # an archive's members cannot hold a zero byte


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Every name is that of a node, and of an input or of an output."""
    folder = tmp_path_factory.mktemp("names") / f'it\'s "$(touch {MARK})" größe\n;'
    folder.mkdir()
    g = Net()
    outputs = []
    for one, other in zip(PORTS[::2], PORTS[1::2]):
        outputs.append(g.op("Relu", g.dense(g.input(2, name=one), 2, 2), out=other))
    for node, name in zip(g.nodes[::2] + g.nodes[1::2], NAMES[1::2] + NAMES[::2]):
        node.name = name
    path = g.save(outputs, folder).rename(folder / f"module `touch {MARK}`\n*.onnx")
    return path, g.draw(16)


def outside_code(markdown):
    """A warning is prose, in which markup is escaped."""
    markdown = re.sub(r"(?m)^\*\*Warning:\*\* (\\.|[^\\`*<\[&\n])*$", "", markdown)
    return re.sub(r"(`+).*?(?<!`)\1(?!`)", "", re.sub(r"(?s)\n```.*?\n```", "", markdown))


def assert_harmless(export, tmp_path_factory):
    tags = []
    shown = []
    for path in (path for path in export.rglob("*") if path.is_file()):
        assert re.fullmatch(r"[\w.]{1,200}", path.name, re.ASCII)
        if path.suffix in (".v", ".h", ".c", ".tcl", ".ys", ".xdc", ".sdc"):  # only as identifiers
            assert not re.search(rf"(?<!\w){MARK}(?!\w)", path.read_text("ascii")), path
        if path.suffix == ".py":
            assert MARK not in {
                x.id for x in ast.walk(ast.parse(path.read_bytes())) if isinstance(x, ast.Name)
            }
    assert not re.search(rf"\b{MARK}\b", outside_code((export / "README.md").read_text("utf-8")))
    (page := HTMLParser()).handle_starttag = lambda *tag: tags.append(tag)
    page.handle_data = lambda text: shown.append(text)
    page.feed((export / "report.html").read_text("utf-8"))
    assert NAMES[3] in shown
    assert not {MARK, f"<script>{MARK}"}.intersection(text[-15:] for text in shown)
    assert MARK.lower() not in {name for _, attributes in tags for name, _ in attributes}
    assert not [*tmp_path_factory.getbasetemp().rglob(MARK)]


def test_spirv(model, tmp_path_factory):
    (path, samples) = model
    out = model[0].with_name("-spirv $x")
    hwexport.spirv(path, out, calib=samples, bits=16, profile="portable")
    results = hwexport.run(out, samples, saved := out.with_name("y.npz"))
    assert_close(oracle(path, samples), results, 40)
    np.testing.assert_equal(dict(np.load(saved)), results)
    host = Host(out, tmp_path_factory.mktemp("host"))
    status, opened = host.create(out)
    found = [np.empty_like(y[0]) for y in results.values()]
    assert status == 0
    host.run(opened, [x[0] for x in samples.values()], found)
    host.c.hwexport_destroy(opened)
    np.testing.assert_equal(found, [y[0] for y in results.values()])
    assert_harmless(out, tmp_path_factory)


def test_c(model, tmp_path_factory):
    (path, samples) = model
    out = tmp_path_factory.mktemp("c") / f'"$(touch {MARK})" ;'
    assert hwexport.c(path, out, calib=samples, cpu="portable", verify=True)["verify"]["passed"]
    for program in "example", "self_test":
        line = ["cc", "-fsyntax-only", *WARNINGS, "-Isrc", f"host/{program}.c"]
        assert locate.run(line, cwd=out).stdout == ""
    assert_harmless(out, tmp_path_factory)


def test_webgpu(model, tmp_path_factory):
    (path, samples) = model
    out = tmp_path_factory.mktemp("site")
    hwexport.webgpu(path, out, calib=samples)
    for source in (*out.glob("kernels/*.wgsl"), *out.rglob("*.[jt]s"), out / "index.html"):
        assert MARK not in source.read_text("utf-8"), source
    (saved := out.with_name("names.npz")).write_bytes(npz_bytes(samples))
    with browser(WEBGPU) as chromium, served(out) as address:
        page = opened(chromium, address)
        assert page.inner_text("#bits strong") == "Bit-exact"
        choose(page, saved)
        assert page.locator("bdi").all_text_contents() == PORTS[::2] + PORTS[1::2]
        assert page.locator("bdi *").count() == 0
    assert_harmless(out, tmp_path_factory)


@pytest.mark.parametrize(("ii", "engine"), [(4, "icarus"), (1, "verilator")])
def test_verilog(ii, engine, model, tmp_path_factory):
    (path, samples) = model
    out = model[0].with_name(f"verilog {ii}")
    top = hwexport.verilog(path, out, calib=samples, ii=ii, bits=3)["top"]
    assert hwexport.verify(out, on=engine, samples=2)["passed"]
    sources = f"../tb/{top}_tb.v", *(path.name for path in out.glob("rtl/*.v"))
    done = locate.run(["iverilog", "-t", "null", *sources], cwd=out / "rtl")
    assert (done.returncode, done.stdout) == (0, "")
    build(
        out.with_name("streams.o"),
        "-c",
        "-x",
        "c",
        "-Wno-unused",
        "-I",
        out / "host",
        out / "host" / f"{top}_streams.h",
    )
    assert_harmless(out, tmp_path_factory)


def test_chosen_widths_name_any_layer(tmp_path):
    g = Net()
    x = g.input(2, name=NAMES[0])
    for name in "".join(NAMES[:7]), "\x7f\N{GRINNING FACE}", "x[0]", "x0":
        x = g.relu(g.op("Add", g.op("MatMul", x, np.eye(2) + 0.1 * g.weights(2, 2)), 1))
        g.nodes[-3].name = name
    path = g.save(x, tmp_path)
    calib = g.draw(32)
    chosen = hwexport.quantize(path, tmp_path / "m.hwx", calib=calib, min_sqnr=25)
    assert (
        hwexport.inspect(path, calib=calib, config=chosen["config"])["layers"] == chosen["layers"]
    )
