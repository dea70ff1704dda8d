"""Runs the GPU benchmark from a kit, as its `run.py`. It needs only Python and a Vulkan driver.

The kit's packages are unpacked in a temporary virtual environment. Nothing is installed.
"""

import ctypes
import json
import os
import platform
import site
import subprocess
import sys
import tempfile
import venv
import zipfile
from pathlib import Path

KIT = Path(__file__).resolve().parent
_SHARED_DATA = "/usr/local/share", "/usr/share", "/usr/local/nvidia/share"
"""The last is where some container runtimes put NVIDIA's driver."""


def unpack(wheels, folder):
    folder.mkdir(exist_ok=True)
    for wheel in wheels.glob("*.whl"):
        with zipfile.ZipFile(wheel) as archive:
            for entry in archive.infolist():
                path = Path(archive.extract(entry, folder))
                if entry.external_attr >> 16 & 0o100:
                    path.chmod(0o755)


def link_missing_libraries(folder):
    """Returns the variables for finding them. A library that the system has is never replaced."""
    folder.mkdir()
    for library in (KIT / "libraries").iterdir():
        try:
            ctypes.CDLL(library.name)
        except OSError:
            (folder / library.name).symlink_to(library)
    variables = {
        "LD_LIBRARY_PATH": [os.getenv("LD_LIBRARY_PATH"), str(folder)],
        "XDG_DATA_DIRS": [os.getenv("XDG_DATA_DIRS"), *_SHARED_DATA],
        "__EGL_VENDOR_LIBRARY_DIRS": [
            os.getenv("__EGL_VENDOR_LIBRARY_DIRS"),
            *(f"{x}/glvnd/egl_vendor.d" for x in ("/etc", *_SHARED_DATA)),
        ],
    }
    return {name: os.pathsep.join(filter(None, paths)) for name, paths in variables.items()}


def main():
    kit = json.loads((KIT / "kit.json").read_text())
    here = "{}.{}".format(*sys.version_info), platform.machine()
    if here != (kit["python"], kit["machine"]):
        sys.exit(
            f"This kit is for Python {kit['python']} on {kit['machine']}. Use that Python, or "
            f"prepare it again with --python {here[0]} --machine {here[1]}."
        )
    with tempfile.TemporaryDirectory() as name:
        prefix = Path(name)
        venv.create(prefix, symlinks=True)
        packages = prefix / "lib" / f"python{here[0]}" / "site-packages"
        unpack(KIT / "packages", packages)
        unpack(KIT / "peers", prefix / "peers")
        # This Python's own packages come last, for those that the kit was prepared without.
        paths = str(KIT / "source"), *site.getsitepackages(), site.getusersitepackages()
        (packages / "kit.pth").write_text("\n".join(paths))
        variables = os.environ | link_missing_libraries(prefix / "libraries")
        variables["ORT_DISABLE_TELEMETRY"] = "1"
        variables.pop("PYTHONPATH", None)
        models = "--prepared", KIT / "models", "--models", ",".join(kit["models"])
        command = prefix / "bin" / "python", "-m", "benchmarks", "gpu", *models, *sys.argv[1:]
        return subprocess.run(command, cwd=prefix, env=variables).returncode


if __name__ == "__main__":
    sys.exit(main())
