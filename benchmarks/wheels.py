"""Whether a plain install has a wheel for every dependency on each platform, as uv resolves it."""

import os
import subprocess
import sys
from pathlib import Path

from benchmarks.common import table

PLATFORMS = {
    "Linux, x86-64": "x86_64-manylinux_2_28",
    "Linux, aarch64": "aarch64-manylinux_2_28",
    "macOS 14, Arm": "aarch64-apple-darwin",
    "macOS 14, x86-64": "x86_64-apple-darwin",
    "Windows, x86-64": "x86_64-pc-windows-msvc",
    "Windows, Arm": "aarch64-pc-windows-msvc",
}
PYTHONS = "3.11", "3.13"


def resolved(platform, python, work):
    """The number of packages, or else None."""
    project = Path(__file__).parents[1] / "pyproject.toml"
    line = [sys.executable, "-m", "uv", "pip", "compile", project, "--only-binary", ":all:"]
    line += ["--python", sys.executable, "--python-version", python, "--python-platform", platform]
    line += ["--no-header", "--no-annotate", "--cache-dir", work]
    settings = os.environ | {"MACOSX_DEPLOYMENT_TARGET": "14.0"}
    done = subprocess.run(line, env=settings, capture_output=True, text=True)
    if done.returncode:
        print(done.stderr, file=sys.stderr)
        return None
    return len(done.stdout.splitlines())


def main(work):
    rows = [
        (name, *(resolved(platform, python, work) for python in PYTHONS))
        for name, platform in PLATFORMS.items()
    ]
    print("Packages of a plain install, all as wheels\n")
    table(("Platform", *(f"Python {python}" for python in PYTHONS)), rows)
    if any(None in row for row in rows):
        sys.exit("A platform lacks a wheel.")
