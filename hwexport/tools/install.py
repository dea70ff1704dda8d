"""Installs pinned conda-forge builds into the user's cache folder, with no root and no conda.

The packages come from conda-forge, from a mirror of it, or from a folder that `download` filled.
"""

import asyncio
import hashlib
import json
import platform
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import rattler
from filelock import FileLock
from rattler.exceptions import SolverError
from rattler.package_streaming import download_to_path

from hwexport.errors import Error, InputError, ToolError
from hwexport.io.swap import write_file, writing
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
_CHANNEL = "conda-forge"
_ARCHIVES = ".conda", ".tar.bz2"


def _source(given: str | None) -> str | Path:
    """A channel's name or URL, or a folder."""
    if given is None or "://" in given:
        return given or _CHANNEL
    if not given or not Path(given).is_dir():
        raise InputError(
            f"--from {given} is neither a folder nor a URL. Give a mirror of conda-forge, or a "
            "folder that `hwexport tools download` has filled."
        )
    return Path(given).resolve()


@contextmanager
def _explaining(source: str | Path, failure: str) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except SolverError as error:
        machine = f"{platform.system()} {platform.machine()}"
        if source == _CHANNEL:
            raise ToolError(
                f"There are no builds of all the tools for {machine}. "
                f"Exporting needs none. To run and verify, {_alternative()}"
            ) from None
        raise ToolError(
            f"The packages of --from do not make up the tools for {machine}: {error}\nFill a "
            "folder with `hwexport tools download FOLDER`, on a machine of the same kind."
        ) from None
    except Exception as error:  # rattler's exceptions share no base class
        raise ToolError(
            f"The tools could not be {failure}: {error}\nCheck the network and the disk, and try "
            f"again. `--from` takes a mirror or a folder of packages. Or else {_alternative()}"
        ) from None


def install(origin: str | None = None) -> None:
    """Install the tools, unless they are there already."""
    source = _source(origin)
    with _explaining(source, "installed"):
        cache_folder().mkdir(parents=True, exist_ok=True)
        with FileLock(cache_folder() / "install.lock"):
            if receipt().exists():
                return
            print(f"Installing the tools (400 MB of packages) in {tool_folder()}", file=sys.stderr)
            for left in tool_folder(), *cache_folder().glob("downloads-*"):  # by an interrupted try
                shutil.rmtree(left, ignore_errors=True)
            with tempfile.TemporaryDirectory(prefix="downloads-", dir=cache_folder()) as downloads:
                asyncio.run(_fetch(source, Path(downloads)))
            receipt().write_text("\n".join(PACKAGES) + "\n", "utf-8")


def download(folder: Path, origin: str | None = None) -> int:
    """Make `folder` a conda channel with just the tools' packages. Gives their number."""
    source = _source(origin)
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
    with _explaining(source, "downloaded"), tempfile.TemporaryDirectory() as scratch:
        return asyncio.run(_save(source, folder, Path(scratch)))


def _alternative() -> str:
    oldest = {name: ".".join(map(str, program.oldest)) for name, program in PROGRAMS.items()}
    return (
        "put Verilator {verilator}, Yosys {yosys}, Icarus Verilog {iverilog} and SPIRV-Tools (or "
        "newer ones) on PATH, and install a Vulkan driver.\n"
    ).format(**oldest) + _WAYS.get(platform.system(), _WAYS["Linux"])


async def _record_of(path: Path) -> rattler.RepoDataRecord:
    try:
        return await rattler.RepoDataRecord.from_package_archive(path)
    except Exception as error:
        raise ToolError(f"{path} is damaged, so copy it again: {error}") from None


async def _solve(source: str | Path, scratch: Path) -> list[rattler.RepoDataRecord]:
    """A folder with no index is taken as loose packages."""
    channels = [source.as_uri() if isinstance(source, Path) else source]
    loose = []
    if isinstance(source, Path) and not (source / "noarch" / "repodata.json").exists():
        channels = []
        paths = sorted(path for path in source.rglob("*") if path.name.endswith(_ARCHIVES))
        # macOS puts a file of attributes beside each file on a USB stick.
        loose = [await _record_of(path) for path in paths if not path.name.startswith("._")]
    with working("Resolving packages"):
        return await rattler.solve(
            channels,
            PACKAGES,
            gateway=rattler.Gateway(cache_dir=scratch / "index"),
            additional_packages=[x for x in loose if x.subdir in _subdirs()],
            virtual_packages=rattler.VirtualPackage.detect(),
        )


def _subdirs() -> tuple[str, str]:
    return str(rattler.Subdir.current()), "noarch"


def _is_intact(path: Path, record: rattler.RepoDataRecord) -> bool:
    return path.is_file() and hashlib.sha256(path.read_bytes()).digest() == record.sha256


async def _save(source: str | Path, folder: Path, scratch: Path) -> int:
    """The index is the source's, since conda-forge corrects dependencies there. It comes last."""
    if isinstance(source, Path):
        raise InputError(f"{source} is a folder already. Copy it, or leave --from out.")
    records = await _solve(source, scratch)
    indices: dict[str, dict[str, Any]] = {
        subdir: {"info": {"subdir": subdir}, "packages": {}, "packages.conda": {}}
        for subdir in _subdirs()
    }
    client = rattler.Client()
    with working("Downloading", len(records)) as advance:
        for record in records:
            name = Path(record.file_name).name
            table = "packages.conda" if name.endswith(".conda") else "packages"
            entry = json.loads(record.to_json())
            indices[record.subdir][table][name] = {
                key: item for key, item in entry.items() if key not in ("channel", "fn", "url")
            }
            if not _is_intact(path := folder / record.subdir / name, record):
                path.parent.mkdir(exist_ok=True)
                await download_to_path(client, record.url, path)
                if not _is_intact(path, record):
                    raise ToolError(f"{path} was damaged on its way. Download again.")
            advance(1)
    for subdir, index in indices.items():
        write_file(folder / subdir / "repodata.json", json.dumps(index, indent=1).encode())
    return len(records)


async def _fetch(source: str | Path, downloads: Path) -> None:
    records = await _solve(source, downloads)
    with working("Installing", len(records)) as advance:

        class Reporter(rattler.InstallerReporter):
            def on_transaction_operation_complete(self, operation: int) -> None:
                advance(1)

        reporter = Reporter()  # type: ignore[abstract]  # the other callbacks do nothing
        await rattler.install(records, tool_folder(), downloads / "packages", reporter=reporter)
