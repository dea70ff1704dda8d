"""The engines `board` and `board-sim`."""

from collections.abc import Callable, Sequence

import numpy as np
import serial
from serial.tools import list_ports

from hwexport.errors import InputError, TargetError, ToolError
from hwexport.ir.graph import Array
from hwexport.progress import working
from hwexport.sim.dma import SimulatedDma
from hwexport.sim.loading import Loads, check_load
from hwexport.sim.serial_port import SimulatedBoard, SimulatedSerial, simulated_board
from hwexport.targets.base import Observation, Runner
from hwexport.targets.hdl.boards.catalog import SerialBoard, ZynqBoard
from hwexport.targets.hdl.boards.dma_driver import (
    CoreMemory,
    DmaError,
    DmaPort,
    load_weights,
    stream_samples,
)
from hwexport.targets.hdl.boards.image_loading import load_image
from hwexport.targets.hdl.boards.sdram_benches import whole_design, without_link
from hwexport.targets.hdl.boards.serial_driver import SerialDriver, open_port
from hwexport.targets.hdl.boards.stored import FOLDER, board_of, image_of, link_of
from hwexport.targets.hdl.runner import Simulation, VerilogExport, check_current, core_of

_SIMULATED_DELAY = 1e-4


def simulated_design(export: VerilogExport, with_link: bool = True) -> SimulatedBoard:
    """A serial board's design, and its SDRAM if the core uses that."""
    core = core_of(export)
    design = simulated_board(core, export.path / FOLDER)
    board = board_of(export, "--on board-sim")
    if not (core.memory and isinstance(board, SerialBoard)):
        return design
    bench = whole_design if with_link else without_link
    return bench(core, design, board, export.manifest.design.clock_mhz)


def observe_with_sdram(export: VerilogExport, inputs: Sequence[Array]) -> Observation:
    """The core's bits and cycles on the board's own controller, with the serial link left out."""
    return Simulation(export, "verilator", simulated_design(export, False)).observe(inputs)


def _load_weights(
    loads: Loads, exchange: Callable[[bytes, int, Callable[[int], None]], bytes]
) -> None:
    (image,) = loads.images
    size = loads.checksum.beats * loads.checksum.beat_bytes
    with working("Loading the weights", len(image) + size) as advance:
        check_load(image, exchange(image, size, advance))


class SerialRunner(Runner):
    """A board behind a serial link: on the port of this name, or with none, in Verilator."""

    def __init__(self, export: VerilogExport, name: str | None) -> None:
        self._export = export
        self._core = core_of(export)
        self._image = image_of(export)
        self._is_simulated = name is None
        self._is_running = False
        self._connect(name)

    def _connect(self, name: str | None) -> None:
        export = self._export
        link = link_of(export)
        hz = export.manifest.design.clock_mhz * 1e6
        patience = (self._core.timeout + len(self._image or b"")) / hz
        self._port: serial.SerialBase
        if name is None:
            self._port = port = SimulatedSerial(simulated_design(export), hz, link.baud)
            self._driver = SerialDriver(port, link, patience, port.seconds, _SIMULATED_DELAY)
        else:
            self._port = open_port(name, link.baud)
            self._driver = SerialDriver(self._port, link, patience)

    def _load(self, inputs: int, outputs: int) -> None:
        """After each START. The loader's ports follow so many of the core's."""

        def exchange(requests: bytes, answers: int, advance: Callable[[int], None]) -> bytes:
            data = [b""] * inputs + [requests]
            return self._driver.exchange(data, [0] * outputs + [answers], advance)[-1]

        if not self._driver.is_started:
            try:
                if loads := self._core.loads:
                    _load_weights(loads, exchange)
                else:
                    load_image(self._image or b"", exchange)
            except BaseException:
                self._driver.stop()
                raise

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        core = self._core
        data = [port.pack(codes).tobytes() for port, codes in zip(core.inputs, inputs)]
        sizes = [len(inputs[0]) * port.beats * port.beat_bytes for port in core.outputs]
        self._is_running = True
        try:
            if self._image is not None or core.loads:
                self._load(len(data), len(sizes))
                data.append(b"")
                sizes.append(0)
            total = sum(map(len, data)) + sum(sizes)
            with working(f"Running on {self._port.name}", total) as advance:
                results = self._driver.exchange(data, sizes, advance)
        except ToolError as error:
            if not self._is_simulated:
                raise
            raise TargetError(f"The design in {core.folder.parent} fails. {error}") from None
        self._is_running = False
        return [port.unpack(np.frombuffer(x, np.uint8)) for port, x in zip(core.outputs, results)]

    def reset(self) -> None:
        self._driver.stop()
        if self._is_simulated and self._is_running:  # the process may be dead, or in mid-reply
            check_current(self._export)
            self._port.close()
            self._connect(None)
        self._is_running = False

    def close(self) -> None:
        self._port.close()


class ZynqSimulation(Runner):
    """The PYNQ driver, on models of the DMA channels around the core in Verilator."""

    def __init__(self, export: VerilogExport) -> None:
        self._export = export
        self._core = core_of(export)
        self._image = image_of(export)
        self._start()

    def reset(self) -> None:
        check_current(self._export)
        self._dma.close()
        self._start()

    def _start(self) -> None:
        core = self._core
        image = self._image
        self._dma = dma = SimulatedDma(core)
        self._inputs, self._outputs = (
            [DmaPort(x.prefix, dma.channels[x.prefix], x.sample_bytes, np.zeros) for x in side]
            for side in (core.inputs, core.outputs)
        )
        self._memory = None
        if core.memory and image is not None:
            self._memory = CoreMemory(image, core.memory.size_bytes, dma.control, dma.allocate)
        self._is_loaded = not core.loads

    def _load(self, loads: Loads) -> None:
        weights, checksum = (
            DmaPort(x.prefix, self._dma.channels[x.prefix], x.sample_bytes, np.zeros)
            for x in (loads.weights, loads.checksum)
        )
        (image,) = loads.images
        patience = self._core.timeout + 8 * len(image)
        load_weights(weights, checksum, image, patience, lambda: self._dma.cycle)
        self._is_loaded = True

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        core = self._core
        samples = len(inputs[0])
        data = [
            port.pack(codes).reshape(samples, -1)[:, : port.sample_bytes].tobytes()
            for port, codes in zip(core.inputs, inputs)
        ]
        with working("Simulating"):
            try:
                if core.loads and not self._is_loaded:
                    self._load(core.loads)
                results = stream_samples(
                    self._inputs,
                    self._outputs,
                    data,
                    core.timeout,
                    lambda: self._dma.cycle,
                    self._memory,
                )
            except DmaError as error:
                raise TargetError(f"The Verilog in {core.folder} is faulty. {error}") from None
        outputs = []
        for port, result in zip(core.outputs, results):
            rows = np.frombuffer(result, np.uint8).reshape(samples, -1)
            outputs.append(
                port.unpack(np.pad(rows, ((0, 0), (0, -rows.shape[1] % port.beat_bytes))))
            )
        return outputs

    def close(self) -> None:
        self._dma.close()


def open_simulated_board(export: VerilogExport) -> Runner:
    if isinstance(board_of(export, "--on board-sim"), ZynqBoard):
        return ZynqSimulation(export)
    return SerialRunner(export, None)


def observe_simulated_board(export: VerilogExport, inputs: Sequence[Array]) -> Observation:
    with open_simulated_board(export) as runner:
        runs = {"board-sim": runner.run(inputs)}
    if not (export.manifest.design.dram and isinstance(runner, SerialRunner)):
        return Observation(runs)
    alone = observe_with_sdram(export, inputs)
    return Observation({**runs, **alone.runs}, alone.measurements)


def open_board(export: VerilogExport, serial_port: str | None) -> Runner:
    board = board_of(export, "--on board")
    if isinstance(board, ZynqBoard):
        raise InputError(
            f"The {board.title} has no serial link. Run host/{export.manifest.top}_pynq.py on the "
            "board itself, as the export's README says, or give --on board-sim."
        )
    if serial_port is None:
        found = ", ".join(sorted(x.device for x in list_ports.comports() if x.vid)) or "none"
        raise InputError(f"--on board needs --serial PORT. The USB serial ports here: {found}.")
    return SerialRunner(export, serial_port)
