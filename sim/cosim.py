"""Runs the cocotb bench on Verilator or Icarus."""

import json
import os
import shutil
import sys
from collections.abc import Sequence
from contextlib import closing
from importlib import resources
from pathlib import Path

from hwexport.errors import TargetError, ToolError
from hwexport.ir.graph import Array
from hwexport.sim.bench_process import BenchProcess, Launch
from hwexport.sim.builds import verilate
from hwexport.sim.job import Outcome, SimulatedCore
from hwexport.sim.memory_port import SIMULATED_BASE
from hwexport.sim.ports import StreamPort
from hwexport.sim.stalls import Stalls
from hwexport.tools.locate import environment, find, run, tail


def _on_verilator(core: SimulatedCore, samples: int) -> list[str | Path]:
    from cocotb_tools import config

    def sources(work: Path) -> list[Path]:
        # Only the ports are public, which leaves Verilator free to optimise the rest.
        ports = "a*", "?_axi*", "dram_*", "s_weights_t*", "m_checksum_t*"
        rules = (f'public_flat_rw -module "{core.top}" -var "{name}"' for name in ports)
        (work / "ports.vlt").write_text("\n".join(["`verilator_config", *rules, ""]), "utf-8")
        main = Path(shutil.copy(config.share_dir / "lib" / "verilator" / "verilator.cpp", work))
        return [work / "ports.vlt", main]

    link = f"-Wl,-rpath,{config.libs_dir} -L{config.libs_dir} -lcocotbvpi_verilator"
    options = ("--vpi", "--prefix", "Vtop", "-LDFLAGS", link)
    return [verilate(core, samples, options, sources)]


def _on_icarus(core: SimulatedCore, work: Path) -> list[str | Path]:
    from cocotb_tools import config

    names = [path.name for path in core.sources]  # Icarus cannot cope with every folder name
    done = run(["iverilog", "-g2005", "-s", core.top, "-o", work / "core.vvp", *names], core.folder)
    if done.returncode:
        raise TargetError(f"Icarus rejects the Verilog in {core.folder}:\n{tail(done.stdout)}")
    library = config.lib_name_path("vpi", "icarus")
    return [Path(find("iverilog")[0]).with_name("vvp"), "-m", library, work / "core.vvp"]


def _environment(core: SimulatedCore, work: Path) -> dict[str, str]:
    import find_libpython
    from cocotb_tools import config

    if (python := find_libpython.find_libpython()) is None:
        raise ToolError(
            "cocotb needs a Python with a shared libpython. Use --on verilator instead."
        )
    return {
        "COCOTB_REWRITE_ASSERTION_FILES": "",
        "COCOTB_TEST_MODULES": "hwexport_bench",
        "COCOTB_TOPLEVEL": core.top,
        "COCOTB_RESULTS_FILE": str(work / "results.xml"),
        "GPI_USERS": f"{python};{config.pygpi_entry_point()}",
        "HWEXPORT_JOB": str(work),
        "PYGPI_PYTHON_BIN": sys.executable,
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, [str(work), *sys.path])),
        "TOPLEVEL_LANG": "verilog",
    }


def _described(ports: Sequence[StreamPort]) -> list[tuple[str, int, int]]:
    return [(port.prefix, port.beats, port.beat_bytes) for port in ports]


class Cosimulation(BenchProcess):
    def __init__(self, core: SimulatedCore, icarus: bool, seed: int = 0) -> None:
        super().__init__(core, seed)
        self._is_icarus = icarus

    def _launch(self, samples: int, stalls: Stalls) -> Launch:
        core = self._core
        work = self._work
        command = _on_icarus(core, work) if self._is_icarus else _on_verilator(core, samples)
        # As a module of its own, the bench starts without importing the whole compiler.
        bench = resources.files(__package__) / "bench.py"
        (work / "hwexport_bench.py").write_bytes(bench.read_bytes())
        job = {"inputs": _described(core.all_inputs), "outputs": _described(core.all_outputs)}
        settings = {"samples": samples, "timeout": core.timeout}
        settings |= {"reset_at": stalls.reset_at, "reset_for": stalls.reset_for}
        if core.memory:
            settings |= {"memory_base": SIMULATED_BASE, "memory_bytes": core.memory.size_bytes}
        (work / "job.json").write_text(json.dumps({**job, **settings}), "utf-8")
        return command, environment() | _environment(core, work)


def simulate(core: SimulatedCore, inputs: Sequence[Array], seed: int, icarus: bool) -> Outcome:
    with closing(Cosimulation(core, icarus, seed)) as bench:
        return bench.run(inputs)
