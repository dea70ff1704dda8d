"""Runs a core under the C++ harness, which is much faster than the cocotb bench."""

import os
from collections.abc import Sequence
from contextlib import closing
from importlib import resources
from pathlib import Path

from hwexport.ir.graph import Array
from hwexport.sim.bench_process import BenchProcess, Launch
from hwexport.sim.builds import verilate
from hwexport.sim.job import Outcome, SimulatedCore
from hwexport.sim.memory_port import SIMULATED_BASE, failure_setting, memory_header
from hwexport.sim.stalls import Stalls

_OPTIONS = "--prefix", "Vcore", "--x-initial", "unique"


def build(core: SimulatedCore, samples: int) -> Path:
    """The harness for `core`, optimised as suits a run of so many samples."""

    def sources(work: Path) -> list[Path]:
        lists = (
            f"#define {name} "
            + " ".join(f"PORT({p.prefix}, {p.beats}, {p.beat_bytes})" for p in ports)
            for name, ports in (("INPUTS", core.all_inputs), ("OUTPUTS", core.all_outputs))
        )
        handshake = f"#define HANDSHAKE {int(core.outputs[0].handshake)}"
        (work / "ports.h").write_text("\n".join([*lists, handshake, ""]), "utf-8")
        (work / "memory_settings.h").write_text(memory_header(core.memory), "utf-8")
        for name in "harness.cpp", "axi_memory.h":
            (work / name).write_bytes((resources.files(__package__) / name).read_bytes())
        for name, text in core.models.items():
            (work / name).write_text(text, "utf-8")
        return [work / name for name in (*core.models, "harness.cpp")]

    return verilate(core, samples, _OPTIONS, sources)


class Harness(BenchProcess):
    def __init__(self, core: SimulatedCore, samples: int, seed: int = 0) -> None:
        """It is optimised as suits so many samples."""
        self._program = build(core, samples)
        super().__init__(core, seed)

    def _launch(self, samples: int, stalls: Stalls) -> Launch:
        core = self._core
        settings = [samples, core.timeout, stalls.reset_at, stalls.reset_for]
        if core.memory:
            settings.append(SIMULATED_BASE)
        if not self._program.exists():  # other builds have pushed it out of the cache
            self._program = build(core, samples)
        command = list(map(str, [self._program, self._work, *settings]))
        return command, os.environ | failure_setting(core.memory)


def simulate(core: SimulatedCore, inputs: Sequence[Array], seed: int) -> Outcome:
    with closing(Harness(core, len(inputs[0]), seed)) as harness:
        return harness.run(inputs)
