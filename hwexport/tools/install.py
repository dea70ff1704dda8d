"""Installs pinned conda-forge builds into the user's cache folder, with no root and no conda."""

import asyncio
import platform
import shutil
import sys
import tempfile
from pathlib import Path

import rattler
from filelock import FileLock
from rattler.exceptions import SolverError

from hwexport.errors import ToolError
from hwexport.progress import working
from hwexport.tools.locate import PROGRAMS, cache_folder, receipt, tool_folder

PACKAGES = (
    "verilator 5.052.*",
    "yosys 0.69.*",
    "iverilog 13.*",
    "spirv-tools 2026.4.*",
    "mesa-lavapipe 26.2.*",
    "libvulkan-loader 1.4.*",
    "libvulkan-headers 1.4.*",
    "vulkan-validation-layers 1.4.*",
)
_WAYS = {
    "Darwin": "With Homebrew: brew install verilator yosys icarus-verilog spirv-tools molten-vk "
    "vulkan-loader",
    "Linux": "YosysHQ's OSS CAD Suite has the first three. On Debian or Ubuntu, the rest is: apt "
    "install spirv-tools libvulkan1 mesa-vulkan-drivers",
    "Windows": "The simulators work best in WSL. For Vulkan, your GPU's driver is enough.",
}


def install() -> None:
    """Install the tools, unless they are there already."""
    try:
        cache_folder().mkdir(parents=True, exist_ok=True)
        with FileLock(cache_folder() / "install.lock"):
            if receipt().exists():
                return
            print(f"Installing the tools (400 MB to fetch) in {tool_folder()}", file=sys.stderr)
            for left in tool_folder(), *cache_folder().glob("downloads-*"):  # by an interrupted try
                shutil.rmtree(left, ignore_errors=True)
            with tempfile.TemporaryDirectory(prefix="downloads-", dir=cache_folder()) as downloads:
                asyncio.run(_fetch(Path(downloads)))
            receipt().write_text("\n".join(PACKAGES) + "\n", "utf-8")
    except SolverError:
        raise ToolError(
            f"There are no builds of all the tools for {platform.system()} {platform.machine()}. "
            f"Exporting needs none. To run and verify, {_alternative()}"
        ) from None
    except Exception as error:  # rattler's exceptions share no base class
        raise ToolError(
            f"The tools could not be installed: {error}\nCheck the network and the disk, and run "
            f"`hwexport tools install` again. Or else {_alternative()}"
        ) from None


def _alternative() -> str:
    oldest = {name: ".".join(map(str, program.oldest)) for name, program in PROGRAMS.items()}
    return (
        "put Verilator {verilator}, Yosys {yosys}, Icarus Verilog {iverilog} and SPIRV-Tools (or "
        "newer ones) on PATH, and install a Vulkan driver.\n"
    ).format(**oldest) + _WAYS.get(platform.system(), _WAYS["Linux"])


async def _fetch(downloads: Path) -> None:
    with working("Resolving packages"):
        records = await rattler.solve(
            ["conda-forge"],
            PACKAGES,
            gateway=rattler.Gateway(cache_dir=downloads / "index"),
            virtual_packages=rattler.VirtualPackage.detect(),
        )
    with working("Installing", len(records)) as advance:

        class Reporter(rattler.InstallerReporter):
            def on_transaction_operation_complete(self, operation: int) -> None:
                advance(1)

        reporter = Reporter()  # type: ignore[abstract]  # the other callbacks do nothing
        await rattler.install(records, tool_folder(), downloads / "packages", reporter=reporter)
