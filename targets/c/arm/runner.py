"""Runs an Arm export in the emulator, from its files as they are on disk."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from hwexport.bundle.results import Measurements
from hwexport.errors import InputError
from hwexport.ir.graph import Array
from hwexport.targets.base import Observation
from hwexport.targets.batches import BatchRunner
from hwexport.targets.c.arm.cores import ArmCore, require_emulator
from hwexport.targets.c.arm.toolchain import cross_compile
from hwexport.targets.c.figures import WEIGHTS_FILE
from hwexport.targets.c.runner import CExport, cpu_of, port_views
from hwexport.targets.c.trainer import ENTRIES, EmulatedTrainer


class EmulatedRuntime:
    """One arena, which keeps the states. `call` reaches the export's other functions on it.

    Those are named in `entries`, without the export's prefix.
    """

    def __init__(self, export: CExport, core: ArmCore, entries: Sequence[str] = ()) -> None:
        require_emulator()
        from hwexport.targets.c.arm.emulator import Emulator

        figures = export.manifest.design
        self._prefix = f"{figures.name}_"
        files = {x: export.read(x) for x in export.manifest.files if x.startswith("src/")}
        names = [self._prefix + x for x in ("run", "init", "reset", *entries)]
        flags = cpu_of(export).optimisation, "-DHWX_NO_FLOAT"
        self.emulator = Emulator(cross_compile(files, core, names, flags), core)
        self.arena = self.emulator.allocate(figures.arena_bytes, 8)
        self._mirror = np.zeros(figures.arena_bytes, np.uint8)
        views = port_views(export, self._mirror)
        self._inputs = views[: len(export.model.inputs)]
        self._outputs = views[len(export.model.inputs) :]
        self.flash_bytes = self.emulator.flash_bytes
        if not figures.reloadable:
            self.call("init")
            return
        data = export.read(WEIGHTS_FILE)
        weights = self.emulator.allocate(len(data), 8)
        self.emulator.write(weights, data)
        self.flash_bytes += len(data)
        if self.call("init", weights, len(data)):
            raise InputError(
                f"{export.path / WEIGHTS_FILE} is damaged, or not for this export. Export again."
            )

    def call(self, entry: str, *arguments: int) -> int:
        """The arena is the first argument."""
        return self.emulator.call(self._prefix + entry, self.arena, *arguments)

    def _address(self, view: Array) -> int:
        return self.arena + int(view.ctypes.data - self._mirror.ctypes.data)

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        for view, codes in zip(self._inputs, inputs):
            self.emulator.write(self._address(view), codes.astype(view.dtype).tobytes())
        self.call("run")
        return [
            np.frombuffer(self.emulator.read(self._address(y), y.nbytes), y.dtype).copy()
            for y in self._outputs
        ]

    def instructions(self, inputs: Sequence[Array]) -> Counter[str]:
        """Runs one sample, and counts by function."""
        with self.emulator.counting() as counts:
            self.run(inputs)
        return counts

    def reset(self) -> None:
        self.call("reset")

    def close(self) -> None:
        """The emulator ends with its last reference."""


def emulated_runner(export: CExport, core: ArmCore) -> BatchRunner:
    runtime = EmulatedRuntime(export, core, ENTRIES if export.model.training else ())
    runner = BatchRunner(export.model, runtime, 1)
    if export.model.training:
        runner.trainer = EmulatedTrainer(export, runtime)
    return runner


def observe(export: CExport, cores: Sequence[ArmCore], inputs: Sequence[Array]) -> Observation:
    """Every core runs the inputs. The measurements are those of the first."""
    runtimes = {core.name: EmulatedRuntime(export, core) for core in cores}
    runs = {name: BatchRunner(export.model, x, 1).run(inputs) for name, x in runtimes.items()}
    first = runtimes[cores[0].name]
    measurements = Measurements(
        device=f"an emulated {' and '.join(runtimes)}",
        instructions=first.instructions([x[-1] for x in inputs]).total(),
        stack_bytes=first.emulator.stack_bytes,
        flash_bytes=first.flash_bytes,
    )
    return Observation(runs, measurements)
