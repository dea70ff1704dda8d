"""The package and the README's commands."""

import re
import shutil
import subprocess
import sys
import zipfile
from collections import Counter
from pathlib import Path

import hwexport

ROOT = Path(__file__).parents[1]


def test_demo(tmp_path):
    done = subprocess.run(
        [sys.executable, ROOT / "examples" / "demo.py", tmp_path], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Bit-exact") == 2
    assert float(done.stdout.split("classify ")[1].split("%")[0]) > 95


def test_the_wheel_holds_every_source_file(tmp_path):
    source = tmp_path / "source"
    junk = shutil.ignore_patterns(".*", "build", "__pycache__", "*.egg-info")
    shutil.copytree(ROOT, source, symlinks=True, ignore=junk)
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "-o", tmp_path, source],
        check=True,
        capture_output=True,
    )
    expected = {
        f"hwexport/{p.relative_to(source / 'hwexport')}"
        for p in (source / "hwexport").rglob("*")
        if p.is_file()
    }
    for name in "sim", "targets":
        expected |= {
            f"hwexport/{p.relative_to(source)}" for p in (source / name).rglob("*") if p.is_file()
        }
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if name.startswith("hwexport/")} == expected


def test_public_names_are_documented_in_the_reference():
    page = (ROOT / "docs" / "usage.md").read_text()
    assert dir(hwexport) == hwexport.__all__
    for name in hwexport.__all__:
        assert getattr(hwexport, name).__doc__
        assert f"`{name}" in page


def test_no_two_classes_share_a_name():
    files = (
        path for folder in ("hwexport", "sim", "targets") for path in (ROOT / folder).rglob("*.py")
    )
    names = Counter(
        name for p in files for name in re.findall(r"(?m)^class _?(\w+)", p.read_text())
    )
    assert [name for name, count in names.items() if count > 1] == []
