"""Runs a core under the C++ harness, which is much faster than the cocotb bench."""

import tempfile
from collections.abc import Sequence
from importlib import resources
from pathlib import Path

from hwexport.ir.graph import Array
from hwexport.sim.builds import verilate
from hwexport.sim.job import Outcome, SimulatedCore, read_outcome, write_inputs
from hwexport.tools.locate import run

_OPTIONS = "--prefix", "Vcore", "--x-initial", "unique"


def simulate(core: SimulatedCore, inputs: Sequence[Array], seed: int) -> Outcome:
    """With a nonzero seed, the ports stall at random and the core is reset once in mid-run."""

    def sources(work: Path) -> list[Path]:
        lists = (
            f"#define {name} "
            + " ".join(f"PORT({p.prefix}, {p.beats}, {p.beat_bytes})" for p in ports)
            for name, ports in (("INPUTS", core.inputs), ("OUTPUTS", core.outputs))
        )
        handshake = f"#define HANDSHAKE {int(core.outputs[0].handshake)}"
        (work / "ports.h").write_text("\n".join([*lists, handshake, ""]), "utf-8")
        (work / "harness.cpp").write_bytes(
            (resources.files(__package__) / "harness.cpp").read_bytes()
        )
        return [work / "harness.cpp"]

    program = verilate(core, len(inputs[0]), _OPTIONS, sources)
    with tempfile.TemporaryDirectory(prefix="hwexport-") as work:
        stalls = write_inputs(Path(work), core, inputs, seed)
        settings = len(inputs[0]), core.timeout, stalls.reset_at, stalls.reset_for
        done = run([program, work, *map(str, settings)], cwd=core.folder)
        return read_outcome(Path(work), core, done.stdout)
