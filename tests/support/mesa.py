"""Mesa's real Vulkan drivers for GPUs that are not there: `python -m tests.support.mesa` gets them.

Mesa's DRM shim stands in for the kernel's driver. A chip's features, limits and compiler are then
the real ones, but nothing is computed. The packages are Debian's newest. They are only unpacked, in
hwexport's cache folder, and run through their own dynamic loader.
"""

import importlib
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from filelock import FileLock

from hwexport.tools.locate import cache_folder

CHIPS = {
    "amd:vangogh": "RDNA2",
    "amd:navi31": "RDNA3",
    "nv:172": "Ampere",
    "adreno:740": "Adreno 740",
    "apple:m1": "Apple M1",
}
_VENDORS = {  # the driver, the shim, and the variable that names the chip
    "amd": ("radeon", "amdgpu", "AMDGPU_GPU_ID"),
    "nv": ("nouveau", "nouveau", "NOUVEAU_CHIPSET"),
    "adreno": ("freedreno", "freedreno", "FD_GPU_ID"),
    "apple": ("asahi", "asahi", None),
}
_KEYRING = Path("/usr/share/keyrings/debian-archive-keyring.gpg")
_ROOT = Path(__file__).parents[2]


def _folder():
    return cache_folder() / "mesa"


def _unpack(work):
    """apt gets folders of its own, so this needs no privileges and leaves the system alone."""
    query = "apt-get", "indextargets", "--no-release-info", "--format", "$(REPO_URI)"
    sources = subprocess.check_output(query, text=True).split()
    mirror = next((uri for uri in sources if uri.endswith("/debian/")), None)
    if mirror is None:
        sys.exit("Mesa's drivers come from Debian, and apt knows no mirror of it.")
    for name in "lists/partial", "cache/archives/partial", "none", "root":
        (work / name).mkdir(parents=True)
    (work / "status").touch()
    (work / "sources.list").write_text(f"deb [signed-by={_KEYRING}] {mirror} sid main\n")
    settings = {
        "Dir::Etc::sourcelist": work / "sources.list",
        "Dir::Etc::sourceparts": work / "none",
        "Dir::State::lists": work / "lists",
        "Dir::State::status": work / "status",
        "Dir::Cache": work / "cache",
        "APT::Sandbox::User": work.owner(),
        "Acquire::Languages": "none",
    }
    apt = ["apt-get", "-qq", "-y", *(f"-o{name}={value}" for name, value in settings.items())]
    packages = "mesa-vulkan-drivers", "mesa-drm-shim"
    for step in ["update"], ["install", "--download-only", "--no-install-recommends", *packages]:
        subprocess.run([*apt, *step], check=True, stdout=sys.stderr)
    for package in sorted(work.glob("cache/archives/*.deb")):
        subprocess.run(["dpkg", "-x", package, work / "root"], check=True)


def install():
    if not (shutil.which("apt-get") and _KEYRING.exists()):
        sys.exit("Mesa's drivers come from Debian, and need apt-get and debian-archive-keyring.")
    cache_folder().mkdir(parents=True, exist_ok=True)
    with FileLock(cache_folder() / "mesa.lock"):
        if not _folder().exists():
            print("Unpacking Mesa's drivers for GPUs", file=sys.stderr)
            with tempfile.TemporaryDirectory(dir=cache_folder()) as work:
                _unpack(Path(work))
                Path(work, "root").rename(_folder())


def on_chip(chip, function, *arguments):
    """Call a module's function in a process whose only Vulkan device is this chip."""
    assert _folder().exists(), "Mesa's drivers are missing; ./dev test unpacks them on Debian."
    vendor, name = chip.split(":")
    driver, shim, variable = _VENDORS[vendor]
    (preloaded,) = _folder().glob(f"usr/lib/*/lib{shim}_noop_drm_shim.so")
    libraries = preloaded.parent
    loader = next(libraries.glob("ld-linux-*.so.?"))
    manifest = next(_folder().glob(f"usr/share/vulkan/icd.d/{driver}_icd*.json"))
    command = loader, "--library-path", libraries, "--preload", preloaded, sys.executable
    with tempfile.TemporaryDirectory() as work:
        variables = {
            "VK_DRIVER_FILES": str(manifest),
            "MESA_SHADER_CACHE_DISABLE": "true",
            "NVK_I_WANT_A_BROKEN_VULKAN_DRIVER": "1",
            "XDG_RUNTIME_DIR": work,
            "XDG_CACHE_HOME": work,  # hides hwexport's tools, whose libraries are older
            **({variable: name} if variable else {}),
        }
        message = Path(work, "message")
        message.write_bytes(pickle.dumps((function.__module__, function.__name__, arguments)))
        done = subprocess.run(
            [*command, "-m", "tests.support.mesa", message],
            cwd=_ROOT,
            env=os.environ | variables,
            capture_output=True,
            text=True,
        )
        assert not done.returncode, f"{chip}: {done.stderr[-3000:]}"
        return pickle.loads(message.read_bytes())


def _answer(message):
    module, name, arguments = pickle.loads(message.read_bytes())
    message.write_bytes(pickle.dumps(getattr(importlib.import_module(module), name)(*arguments)))


if __name__ == "__main__":
    if len(sys.argv) > 1:
        _answer(Path(sys.argv[1]))
    else:
        install()
