"""A C export as its user meets it: the commands, the files, and other people's compilers."""

import ctypes
import os
import re
import shutil
import subprocess
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import hwexport
from hwexport.targets.c import builds, cache, cpus, runner
from hwexport.targets.table import open_export
from tests.support.commands import command, report, small_cnn
from tests.support.native import WARNINGS
from tests.support.retraining import residual, trained

CLANG = sys.executable, "-m", "ziglang", "cc"


@pytest.fixture(scope="module")
def cnn(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cnn")
    hwexport.quantize(small_cnn(folder), folder / "net.hwx", calib=folder / "calib.npz")
    hwexport.c(folder / "net.hwx", folder / "out")
    return folder


@pytest.fixture
def copied(cnn, tmp_path):
    hwexport.c(cnn / "net.hwx", tmp_path / "out", cpu="portable")
    return tmp_path / "out"


def execute(*line, cwd, code=0):
    done = subprocess.run(list(map(str, line)), cwd=cwd, capture_output=True, text=True)
    assert done.returncode == code, done.stdout + done.stderr
    return done.stdout + done.stderr


def contents(folder):
    return {x.relative_to(folder): x.read_bytes() for x in folder.rglob("*") if x.is_file()}


def test_the_commands(cnn, here):
    (here / "options.toml").write_text('cpu = "portable"\nname = "eye"\n')
    found = report("c", cnn / "net.hwx", "--config", "options.toml", "--verify")
    assert (found["cpu"], found["name"], found["output"]) == ("portable", "eye", "net_c")
    assert found["verify"]["passed"]
    assert f"EYE_ARENA_BYTES {found['arena_bytes']}\n" in (here / "net_c/src/hwx_eye.h").read_text()
    timed = hwexport.bench("net_c")
    assert [x["macs"] for x in timed["kernels"]] == [x["macs"] for x in found["steps"]]
    page = (here / "net_c/report.html").read_text()
    assert all(text in page for text in ("Bit-exact", "KiB of RAM", "Where the time goes"))


@pytest.mark.parametrize(
    "options", [{"cpu": "z80"}, {"name": "9lives"}, {"name": "a b"}, {"name": "hw"}], ids=str
)
def test_bad_options_are_refused(options, cnn, tmp_path):
    with pytest.raises(hwexport.InputError, match=f"--{min(options)} cannot be"):
        hwexport.c(cnn / "net.hwx", tmp_path / "out", **options)


def test_the_bytes_do_not_depend_on_the_process(cnn, tmp_path):
    hwexport.c(cnn / "net.hwx", tmp_path / "a", cpu="avx512")
    env = os.environ | {"PYTHONHASHSEED": "7", "CC": "nowhere"}
    command("c", cnn / "net.hwx", "--cpu", "avx512", "-o", tmp_path / "b", env=env)
    assert contents(tmp_path / "a") == contents(tmp_path / "b")


def test_a_session_checks_every_call(cnn, caplog):
    """After the first call, one of the same form takes the shortcut."""
    x = np.load(cnn / "test.npz")["x"].astype(np.float32)
    expected = hwexport.run(cnn / "net.hwx", x)["y"]
    with hwexport.load(cnn / "out") as session:
        for form in np.array, lambda y: {"x": y}, np.asfortranarray, np.float64, np.ndarray.tolist:
            found = [session.run(form(x[n : n + 1]))["y"] for n in range(4)]
            np.testing.assert_array_equal(np.concatenate(found), expected[:4], strict=True)
        session.run(x[:1])
        assert session._shortcut(x[:1]) is not None
        for bad in np.nan, np.inf:
            with pytest.raises(hwexport.InputError, match="NaN or infinity"):
                session.run(np.full_like(x[:1], bad))
        assert not caplog.text
        for _ in range(3):
            far = session.run(x[:1] * 1000)["y"]
        assert caplog.text.count("Values will saturate") == 1
        np.testing.assert_array_equal(far, hwexport.run(cnn / "net.hwx", x[:1] * 1000)["y"])
    with pytest.raises(hwexport.InputError, match="is closed"):
        session.run(x[:1])


def test_sessions_of_one_library_run_side_by_side(cnn):
    x = np.load(cnn / "test.npz")["x"].astype(np.float32)

    def work(n):
        with hwexport.load(cnn / "out") as session:
            return np.concatenate([session.run(x[n : n + 1])["y"] for _ in range(300)])

    with ThreadPoolExecutor(4) as pool:
        for found, expected in zip(pool.map(work, range(4)), hwexport.run(cnn / "net.hwx", x)["y"]):
            assert (found == expected).all()


def test_verify_runs_the_files_on_disk(copied):
    weights = copied / "src/hwx_net_weights.c"
    text = weights.read_text()
    weights.write_bytes(text.replace("\n", "\r\n").encode())
    assert hwexport.verify(copied)["passed"]
    weights.write_text(text.replace("{\n0x", "{\n0x7F7F7F7F^0x"))
    found = hwexport.verify(copied)
    assert found["mismatches"] and "hwx_net_weights.c, line" in found["altered"][0]
    weights.write_text(text + "nonsense")
    with pytest.raises(hwexport.TargetError, match="does not compile"):
        hwexport.verify(copied)


def test_a_build_is_cached(copied, tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "cache_folder", lambda: tmp_path / "cache")
    assert hwexport.verify(copied)["passed"]
    monkeypatch.setattr(builds, "_compile", None)
    assert hwexport.verify(shutil.move(copied, tmp_path / "moved"))["passed"]


def test_a_damaged_build_is_made_again_and_old_ones_go(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "cache_folder", lambda: tmp_path)
    monkeypatch.setattr(cache, "_KEPT", 2)

    def built(text):
        return cache.cached_build({"a.c": text}, "flags", ".so", lambda work: work / "a.c")

    built(b"whole").write_bytes(b"who")
    assert built(b"whole").read_bytes() == b"whole"
    assert [built(text).read_bytes() for text in (b"1", b"2", b"3")] == [b"1", b"2", b"3"]
    assert len(list(tmp_path.rglob("*.so"))) == 2


def test_a_model_may_be_named_as_other_c_is(cnn, tmp_path):
    """The export has a `hw_weights` of its own, and the C library a `pthread_mutex_init`."""
    for stem, name in ("hw", "model_hw"), ("pthread_mutex", "pthread_mutex"):
        path = shutil.copy(cnn / "net.hwx", tmp_path / f"{stem}.hwx")
        assert hwexport.c(path, tmp_path / stem, cpu="portable")["name"] == name
    library = ctypes.CDLL(runner._library_path(open_export(tmp_path / name)[1], cpus.PORTABLE))
    assert hasattr(library, "hwexport_run") and not hasattr(library, "pthread_mutex_run")


@pytest.mark.parametrize("variables", [{"PATH": "", "CC": ""}, {"CC": "nowhere"}, {"CC": "false"}])
def test_with_no_compiler_running_tells_the_way_out(variables, copied, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(hwexport.ToolError, match=r"Install gcc or clang.*--on reference"):
        hwexport.verify(copied)


def test_instructions_that_the_machine_lacks_are_never_run(cnn, tmp_path, monkeypatch):
    monkeypatch.setattr(cpus, "_has", lambda feature: feature == "AVX2")
    monkeypatch.setattr(runner, "shared_library", None)
    assert hwexport.c(cnn / "net.hwx", tmp_path / "native")["cpu"] == "avx2"
    hwexport.c(cnn / "net.hwx", tmp_path / "out", cpu="avx512")
    for action in hwexport.verify, hwexport.bench, hwexport.load:
        with pytest.raises(hwexport.ToolError, match="which this machine lacks"):
            action(tmp_path / "out")


def test_cmake_builds_the_example_and_the_self_test(cnn, tmp_path):
    execute("cmake", "-S", cnn / "out", "-B", ".", cwd=tmp_path)
    execute("cmake", "--build", ".", cwd=tmp_path)
    assert "100% tests passed" in execute("ctest", cwd=tmp_path)
    x = np.load(cnn / "test.npz")["x"][0].astype(np.float32)
    x.tofile(tmp_path / "x.bin")
    printed = execute("./example", "x.bin", cwd=tmp_path).split()[1:]
    assert np.array_equal(np.float32(printed), hwexport.run(cnn / "net.hwx", x)["y"].ravel())
    assert "must be a file of" in execute("./example", "Makefile", cwd=tmp_path, code=2)


def test_two_exports_link_into_one_program_with_no_library(cnn, copied, tmp_path):
    hwexport.c(cnn / "net.hwx", tmp_path / "other", cpu="avx2", name="string")
    (tmp_path / "main.cpp").write_text(
        '#include "hwx_net.h"\n#include "hwx_string.h"\n'
        'extern "C" int net_self_test(void *), string_self_test(void *);\n'
        "static uint64_t a[NET_ARENA_BYTES / 8], b[STRING_ARENA_BYTES / 8];\n"
        "int main() { net_init(a); string_init(b); return net_self_test(a) + string_self_test(b); }"
    )
    sources = [*tmp_path.glob("*/src/*.c"), *tmp_path.glob("*/host/self_test.c"), "main.cpp"]
    execute("cc", "-DHWX_NO_MAIN", "-Iout/src", "-Iother/src", *sources, cwd=tmp_path)
    execute("./a.out", cwd=tmp_path)
    # With no registers for floating point, gcc refuses any.
    flags = ["-mgeneral-regs-only", "-DHWX_NO_FLOAT", "-fno-stack-protector", "-fno-pic"]
    execute("cc", *flags, "-c", "out/src/hwx_net.c", cwd=tmp_path)
    needed = set(execute("nm", "-uj", "hwx_net.o", cwd=tmp_path).split())
    assert needed <= {"memcpy", "memset", "net_weights"}


@pytest.mark.parametrize(
    ("cpu", "compiler"),
    [
        ("portable", ("g++", "-std=c++11", "-O3")),
        ("avx512", ("g++", "-std=c++11", "-O2", *cpus.AVX512.flags)),
        ("avx2", ("gcc", "-std=c99", "-O3", "-mavx2")),
        ("avx512", (*CLANG, "-std=c99", "-O2", "-target", "x86_64-linux-gnu", "-mcpu=znver4")),
        ("avx2", (*CLANG, "-x", "c++", "-target", "x86_64-linux-gnu", "-mcpu=haswell")),
    ],
    ids=["portable", "g++", "gcc", "clang", "clang++"],
)
def test_no_compiler_warns(cpu, compiler, cnn, tmp_path):
    hwexport.c(cnn / "net.hwx", tmp_path / "out", cpu=cpu)
    units = "src/hwx_net.c", "src/hwx_net_weights.c", "host/example.c"
    (tmp_path / "all.c").write_text("".join(f'#include "out/{x}"\n' for x in units))
    assert execute(*compiler, *WARNINGS, "-Iout/src", "-c", "all.c", cwd=tmp_path) == ""


def test_gcc_assumes_nothing_about_a_kernel_that_it_calls(cnn, tmp_path):
    """Its analysis can drop a call. `./dev bench cross` has a model for which gcc 12 did."""
    hwexport.c(cnn / "net.hwx", tmp_path, cpu="portable")
    execute("gcc", "-O3", "-S", "src/hwx_net.c", cwd=tmp_path)
    kernels = re.findall(r"^(hw_kernel_.*):", (tmp_path / "hwx_net.s").read_text(), re.MULTILINE)
    assert kernels
    assert [name for name in kernels if "." in name] == []  # such as hw_kernel_0.constprop.0


def test_the_weights_are_as_aligned_as_another_file_assumes(copied):
    """clang loads them with instructions that fault otherwise."""
    check = '#include "src/hwx_net_weights.c"\n_Static_assert(__alignof__(net_weights) >= 16, "");'
    (copied / "check.c").write_text(check)
    execute(*CLANG, "-c", "check.c", cwd=copied)


def test_a_program_takes_new_weights_and_refuses_foreign_ones(tmp_path):
    first, calib, _ = trained(residual, tmp_path / "first")
    second, new_calib, test = trained(residual, tmp_path / "second", gain=3)
    hwexport.c(first, tmp_path / "a", calib=calib, reloadable=True, cpu="portable", name="net")
    hwexport.weights(tmp_path / "a", second, tmp_path / "b", calib=new_calib)
    for program in "example", "self_test":
        sources = "a/src/hwx_net.c", f"b/host/{program}.c"
        execute("cc", *WARNINGS, "-Ia/src", *sources, "-o", program, cwd=tmp_path)
    assert execute("./self_test", "b/weights.bin", cwd=tmp_path) == "PASS\n"
    assert "FAIL" in execute("./self_test", "a/weights.bin", cwd=tmp_path, code=1)

    x = test["x"][0].astype(np.float32)
    x.tofile(tmp_path / "x.bin")
    printed = execute("./example", "b/weights.bin", "x.bin", cwd=tmp_path).split()[1:]
    expected = hwexport.run(tmp_path / "b", x, on="reference")["y"].ravel()[:16]
    assert np.array_equal(np.float32(printed), expected)

    data = (tmp_path / "b/weights.bin").read_bytes()
    flipped = bytearray(data)
    flipped[len(data) // 2] ^= 1
    other = bytes(8) + data[8:-4]
    for foreign in data[:-1], other + zlib.crc32(other).to_bytes(4, "little"), flipped:
        (tmp_path / "b/weights.bin").write_bytes(foreign)
        assert "no weights for" in execute("./self_test", "b/weights.bin", cwd=tmp_path, code=2)
    with pytest.raises(hwexport.InputError, match="is damaged, or not for this export"):
        hwexport.load(tmp_path / "b")
