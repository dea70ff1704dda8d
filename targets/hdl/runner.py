"""Runs an export's Verilog in a simulator."""

import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from itertools import starmap

import numpy as np
from pydantic import TypeAdapter

from hwexport.bundle.folder import Export
from hwexport.bundle.manifest import digest
from hwexport.bundle.results import Measurements
from hwexport.errors import InputError, TargetError
from hwexport.ir.graph import Array, Value
from hwexport.progress import working
from hwexport.sim import cosim, verilator
from hwexport.sim.bench_process import BenchProcess
from hwexport.sim.job import MemoryFailed, Outcome, SimulatedCore, Stuck
from hwexport.sim.loading import IMAGE_FILE, Loads
from hwexport.sim.memory_port import ERROR_PIN, MemoryPort
from hwexport.sim.ports import PORT_BITS, StreamPort
from hwexport.sim.stuck import explain
from hwexport.sim.traffic import BROKEN_FRAMES, due_flags
from hwexport.targets.base import Observation, Runner
from hwexport.targets.hdl.figures import VerilogFigures
from hwexport.tools.extras import require

VerilogExport = Export[VerilogFigures]

# The interval can be measured only once the pipeline has filled, which takes a few samples.
_TIMED_SAMPLES = {"verilator": 6, "cocotb": 3, "icarus": 3}
TIMED_WITH_MEMORY = 2
"""With external memory, samples are slow and follow one another through the same engines."""
_MANY_SAMPLES = 256
"""A simulation that stays open is optimised as for a run of so many."""


def _is_stream_of(x: Value, port: StreamPort) -> bool:
    is_named = re.fullmatch(r"[sm]_axis_\w+", port.prefix, re.ASCII) is not None
    has_width = port.element_bits in (1, 2, 4, 8, 16, 32, 64)
    if not (is_named and has_width and port.beats > 0 and port.size == x.size):
        return False
    if port.data_bits is None:
        return port.elements is None
    return port.data_bits in PORT_BITS and port == port.with_width(port.data_bits)


def intact_file(export: VerilogExport, name: str) -> bytes:
    """A core cannot tell damaged weights, or another export's, from the right ones."""
    data = export.read(name)
    if digest(data) != export.manifest.files.get(name):
        raise InputError(f"{export.path / name} is not the file that was exported. Export again.")
    return data


def _loads(export: VerilogExport) -> Loads | None:
    if not (figures := export.manifest.design.weights_file):
        return None
    if len(image := export.read(IMAGE_FILE)) != figures.bytes or not image:
        raise InputError(
            f"{export.path / IMAGE_FILE} has {len(image):,} bytes, and this core takes "
            f"{figures.bytes:,}. Export again."
        )
    if figures.data_bits not in (None, *PORT_BITS):
        raise ValueError(figures.data_bits)
    return Loads([image], figures.data_bits)


def _memory_of(export: VerilogExport) -> MemoryPort | None:
    if (dram := export.manifest.design.dram) is None:
        return None
    if dram.image not in export.manifest.files:
        raise ValueError(dram.image)
    image = export.path / dram.image
    if image.stat().st_size > dram.size_bytes:
        raise InputError(f"{image} is larger than the core's memory. Export again.")
    return MemoryPort(image, dram.size_bytes, dram.data_bits, dram.bytes_per_cycle)


def core_of(export: VerilogExport) -> SimulatedCore:
    """The manifest's names go into paths and into the harness's source, so they are checked."""
    manifest = export.manifest
    values = export.model.port_values
    figures = manifest.design
    top = str(manifest.top)
    with suppress(ValueError):
        inputs, outputs = (
            TypeAdapter(list[StreamPort]).validate_python([port.packing for port in side])
            for side in (manifest.inputs, manifest.outputs)
        )
        pairs = list(zip(values, inputs + outputs, strict=True))
        has_top = re.fullmatch(r"\w+", top, re.ASCII) and f"rtl/{top}.v" in manifest.files
        if has_top and all(starmap(_is_stream_of, pairs)):
            layers = {x.name: x.layer for x in figures.stages if x.layer is not None}
            cycles = figures.ii_cycles, figures.latency_cycles
            folder = export.path / "rtl"
            memory = _memory_of(export)
            loads = _loads(export)
            return SimulatedCore(
                folder, top, inputs, outputs, *cycles, layers, loads, memory=memory
            )
    raise InputError(f"The manifest of {export.path} is damaged. Export again.")


def check_current(export: VerilogExport) -> None:
    """A simulator reads the ROM files whenever it starts, so they must still be this export's."""
    with suppress(ValueError):  # the manifest may be another target's by now
        if export.is_current():
            return
    raise InputError(f"{export.path} was exported again since it was opened. Open it again.")


class SimulatorRunner(Runner):
    """One process serves all calls, and the core keeps its own state between them."""

    def __init__(self, export: VerilogExport, engine: str) -> None:
        self._export = export
        self._engine = engine
        self._core = core_of(export)
        self._afresh = Simulation(export, engine, self._core)
        self._process: BenchProcess | None = None
        self._is_started = False

    def _built(self, samples: int) -> BenchProcess:
        if self._process is None and self._engine == "verilator":
            self._process = verilator.Harness(self._core, samples)
        elif self._process is None:
            self._process = cosim.Cosimulation(self._core, self._engine == "icarus")
        return self._process

    def prepare(self) -> None:
        self._built(_MANY_SAMPLES).is_detached = True

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        if not self._is_started:
            check_current(self._export)
            self._is_started = True
        with working("Simulating"):
            try:
                return self._built(len(inputs[0])).run(inputs).outputs
            except Stuck:
                self._afresh.simulate(inputs)  # it finds the cause
                raise

    def reset(self) -> None:
        self._is_started = False
        if self._process:
            self._process.stop()

    def close(self) -> None:
        if self._process:
            self._process.close()


class Simulation:
    """Each run starts the simulator anew, from a reset."""

    def __init__(
        self, export: VerilogExport, engine: str, bench: SimulatedCore | None = None
    ) -> None:
        """`bench` has the core's streams, and runs in its place."""
        if engine != "verilator":
            require("cocotb", f"--on {engine}", "cocotb", "cocotbext", "find_libpython")
        self._core = bench or core_of(export)
        self._timed = TIMED_WITH_MEMORY if export.manifest.design.dram else _TIMED_SAMPLES[engine]
        self._engine = engine
        dram = export.manifest.design.dram
        self._spare = int(bool(dram and dram.overlaps))
        """The last sample overlaps with no other, so it is too quick to be timed."""

    def simulate(self, inputs: Sequence[Array], seed: int = 0) -> Outcome:
        """With a seed other than zero, the ports stall at random and a reset comes on the way.

        A core that resynchronises then also gets broken copies of the first sample, before it.
        """
        ports = [port for port in self._core.inputs if port.resync]
        spare = BROKEN_FRAMES if seed and ports else 0
        order = np.append(np.zeros(spare, int), np.arange(len(inputs[0])))
        outcome = self._simulate([codes[order] for codes in inputs], seed)
        faulty = f"The Verilog in {self._core.folder} is faulty"
        for port in ports:
            if (found := outcome.flagged[port.prefix]) != (due := due_flags(port, seed)):
                raise TargetError(
                    f"{faulty}: {port.prefix} flagged {found[0]} short and {found[1]} long "
                    f"frame(s), but got {due[0]} and {due[1]}."
                )
        if any((codes[0] != codes[spare]).any() for codes in outcome.outputs):
            raise TargetError(f"{faulty}: the extra beats of a long frame changed a result.")
        outputs = [codes[spare:] for codes in outcome.outputs]
        return replace(outcome, outputs=outputs, finished=outcome.finished[spare:])

    def _simulate(self, inputs: Sequence[Array], seed: int) -> Outcome:
        def start(core: SimulatedCore) -> Outcome:
            if self._engine == "verilator":
                return verilator.simulate(core, inputs, seed)
            return cosim.simulate(core, inputs, seed, icarus=self._engine == "icarus")

        with working("Simulating with stalls" if seed else "Simulating"):
            try:
                return start(self._core)
            except Stuck as stuck:
                message = f"{stuck}\n{explain(self._core, stuck, start)}"
                raise TargetError(message.strip()) from None

    def _check_error_flag(self, inputs: Sequence[Array], memory: MemoryPort) -> None:
        """The first read fails, so the run is short."""
        core = replace(self._core, memory=replace(memory, failing="read"))
        with suppress(MemoryFailed):
            traffic = verilator.simulate(core, [codes[:1] for codes in inputs], 0).traffic
            if traffic is None or traffic[0, 0]:
                raise TargetError(f"The Verilog in {core.folder} never raises {ERROR_PIN}.")

    def _both(self, timed: Sequence[Array], inputs: Sequence[Array]) -> tuple[Outcome, Outcome]:
        """The outcomes at full rate and with stalls. Verilator's two runs take a core each."""
        if self._engine != "verilator":
            return self.simulate(timed), self.simulate(inputs, seed=1)
        with working("Simulating"):
            verilator.build(self._core, len(timed[0]))  # or each run would build it
            pool = ThreadPoolExecutor(1)
            stalled = pool.submit(self.simulate, inputs, seed=1)
            pool.shutdown(wait=False)  # an interruption must not wait for the other run
            try:
                full = self.simulate(timed)
            except TargetError:
                stalled.exception()  # waits, so that no program is left running
                raise
            return full, stalled.result()

    def observe(self, inputs: Sequence[Array]) -> Observation:
        """Runs at full rate, which gives the interval and the latency, and with stalls."""
        count = len(inputs[0])
        memory = self._core.memory
        order = np.arange(max(count, self._timed + self._spare)) % count
        full, stalled = self._both([codes[order] for codes in inputs], inputs)
        last = -1 - self._spare
        measurements = Measurements(
            ii_cycles=int(full.finished[last] - full.finished[last - 1]),
            latency_cycles=int(full.finished[0] - full.started),
        )
        if memory and full.traffic is not None:
            read, written = (full.traffic[last] - full.traffic[last - 1]).tolist()
            measurements.dram_read_bytes = read
            measurements.dram_written_bytes = written
            self._check_error_flag(inputs, memory)
        return Observation({"full rate": full.outputs, "stalls": stalled.outputs}, measurements)
