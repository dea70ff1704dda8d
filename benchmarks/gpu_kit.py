"""Writes a kit: all that the GPU benchmark needs on a Linux machine with no network."""

import asyncio
import json
import platform
import shutil
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

import rattler
from packaging.utils import canonicalize_name, parse_wheel_filename

from benchmarks import gpu_models

ROOT = Path(__file__).parents[1]
_SOURCES = "hwexport", "benchmarks", "tests/support"
_PACKAGES = (
    *("beautifulsoup4", "filelock", "jinja2", "ml-dtypes", "numpy", "onnx", "onnxruntime"),
    *("platformdirs", "pydantic", "rich", "scipy", "tomli-w", "vulkan"),
)
"""What the SPIR-V target imports."""
_PEERS = "ncnn", "wonnx", "onnxruntime-webgpu"
_LIBRARIES = {
    "libvulkan-loader": ["libvulkan.so.1"],
    # NVIDIA's driver loads these even with no display, and containers seldom have them.
    "libegl": ["libEGL.so.1", "libGLdispatch.so.0"],
    "xorg-libxext": ["libXext.so.6", "libX11.so.6", "libxcb.so.1", "libXau.so.6", "libXdmcp.so.6"],
}
_CONDA_PLATFORMS = {"x86_64": "linux-64", "aarch64": "linux-aarch64"}
_KEPT = "model.hwx", "sample.npz", "expected.npy", "seeded", "peer.*", "*.ncnn.bin", "*.ncnn.param"


def _write_source(folder):
    for name in _SOURCES:
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    release = version("hwexport")  # hwexport reads it from its metadata
    (metadata := folder / f"hwexport-{release}.dist-info").mkdir()
    (metadata / "METADATA").write_text(
        f"Metadata-Version: 2.1\nName: hwexport\nVersion: {release}\n"
    )


def _download(folder, python, machine, *arguments):
    tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, 32))]
    command = [sys.executable, "-m", "pip", "download", "-q", "--disable-pip-version-check"]
    command += ["-c", ROOT / "constraints.txt", "--only-binary=:all:"]
    command += ["--python-version", f"{python}.99"]  # pip would read 3.11 as 3.11.0
    command += [*(f"--platform={tag}_{machine}" for tag in tags), "-d", folder, *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def _write_wheels(kit, python, machine, options):
    without = set(map(canonicalize_name, options.without))
    wanted = [name for name in _PACKAGES if name not in without]
    if (done := _download(kit / "packages", python, machine, *wanted)).returncode:
        sys.exit(done.stderr)
    for wheel in (kit / "packages").glob("*.whl"):
        if parse_wheel_filename(wheel.name)[0] in without:
            wheel.unlink()
    for peer in (*_PEERS, "pnnx") if options.small else _PEERS:
        if (
            peer not in without
            and _download(kit / "peers", python, machine, "--no-deps", peer).returncode
        ):
            print(f"{peer} has no wheel for that machine, and is left out.", file=sys.stderr)


async def _write_libraries(folder, machine):
    subdir = _CONDA_PLATFORMS[machine]
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        records = await rattler.solve(
            ["conda-forge"],
            list(_LIBRARIES),
            gateway=rattler.Gateway(cache_dir=scratch / "index"),
            platforms=[subdir, "noarch"],
            virtual_packages=rattler.VirtualPackage.detect(),
        )
        await rattler.install(records, scratch / "prefix", scratch / "cache", show_progress=False)
        folder.mkdir()
        for library in (name for names in _LIBRARIES.values() for name in names):
            shutil.copy(scratch / "prefix" / "lib" / library, folder)


def _write_model(name, folder, small):
    gpu_models.fetch(name, folder, small)
    if not small:
        for step in gpu_models.build, gpu_models.quantize, gpu_models.convert:
            step(name, folder)
        for path in list(folder.iterdir()):
            if not any(map(path.match, _KEPT)):
                shutil.rmtree(path) if path.is_dir() else path.unlink()


def prepare(options):
    kit = options.prepare.resolve()
    if kit.exists() and any(kit.iterdir()):
        sys.exit(f"{kit} is not empty. Name a new folder.")
    python = options.python or "{}.{}".format(*sys.version_info)
    machine = options.machine or platform.machine()
    if machine not in _CONDA_PLATFORMS:
        sys.exit(f"Give --machine, as one of {', '.join(_CONDA_PLATFORMS)}.")
    _write_source(kit / "source")
    print("Fetching packages and libraries", file=sys.stderr)
    _write_wheels(kit, python, machine, options)
    asyncio.run(_write_libraries(kit / "libraries", machine))
    for name in options.models:
        print(f"Preparing {name}", file=sys.stderr)
        _write_model(name, kit / "models" / name, options.small)
    settings = {"python": python, "machine": machine, "models": options.models}
    (kit / "kit.json").write_text(json.dumps(settings))
    shutil.copy(Path(__file__).with_name("gpu_kit_run.py"), kit / "run.py")
    size = sum(path.stat().st_size for path in kit.rglob("*") if path.is_file())
    print(f"Wrote {kit}, {size / 2**20:.0f} MiB. There, run: python{python} {kit.name}/run.py")
