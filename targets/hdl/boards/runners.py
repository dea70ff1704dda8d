"""The engines `board` and `board-sim`."""

from collections.abc import Sequence

import numpy as np
import serial
from serial.tools import list_ports

from hwexport.errors import InputError, TargetError, ToolError
from hwexport.ir.graph import Array
from hwexport.progress import working
from hwexport.sim.dma import SimulatedDma
from hwexport.sim.loading import Loads, check_load
from hwexport.sim.serial_port import SimulatedSerial, simulated_board
from hwexport.targets.base import Runner
from hwexport.targets.hdl.boards.catalog import ZynqBoard
from hwexport.targets.hdl.boards.dma_driver import DmaError, DmaPort, load_weights, stream_samples
from hwexport.targets.hdl.boards.serial_driver import SerialDriver, open_port
from hwexport.targets.hdl.boards.stored import FOLDER, board_of, link_of
from hwexport.targets.hdl.runner import VerilogExport, core_of

_SIMULATED_DELAY = 1e-4


class SerialRunner(Runner):
    """A board behind a serial link: on the port of this name, or with none, in Verilator."""

    def __init__(self, export: VerilogExport, name: str | None) -> None:
        self._core = core = core_of(export)
        link = link_of(export)
        hz = export.manifest.design.clock_mhz * 1e6
        patience = core.timeout / hz
        self._is_simulated = name is None
        self._port: serial.SerialBase
        if name is None:
            design = simulated_board(core, export.path / FOLDER)
            self._port = port = SimulatedSerial(design, hz, link.baud)
            self._driver = SerialDriver(port, link, patience, port.seconds, _SIMULATED_DELAY)
        else:
            self._port = open_port(name, link.baud)
            self._driver = SerialDriver(self._port, link, patience)

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        core = self._core
        data = [port.pack(codes).tobytes() for port, codes in zip(core.inputs, inputs)]
        sizes = [len(inputs[0]) * port.beats * port.beat_bytes for port in core.outputs]
        if loads := core.loads:
            if not self._driver.is_started:  # a reset makes the core wait for its weights
                (image,) = loads.images
                size = loads.checksum.beats * loads.checksum.beat_bytes
                unused = [b""] * len(data), [0] * len(sizes)
                answers = self._exchange("Loading", [*unused[0], image], [*unused[1], size])
                check_load(image, answers[-1])
            data.append(b"")
            sizes.append(0)
        results = self._exchange("Running", data, sizes)
        return [port.unpack(np.frombuffer(x, np.uint8)) for port, x in zip(core.outputs, results)]

    def _exchange(self, verb: str, data: Sequence[bytes], sizes: Sequence[int]) -> list[bytes]:
        core = self._core
        with working(f"{verb} on {self._port.name}", sum(map(len, data)) + sum(sizes)) as advance:
            try:
                return self._driver.exchange(data, sizes, advance)
            except ToolError as error:
                if not self._is_simulated:
                    raise
                raise TargetError(f"The design in {core.folder.parent} fails. {error}") from None

    def reset(self) -> None:
        self._driver.stop()

    def close(self) -> None:
        self._port.close()


class ZynqSimulation(Runner):
    """The PYNQ driver, on models of the DMA channels around the core in Verilator."""

    def __init__(self, export: VerilogExport) -> None:
        self._core = core_of(export)
        self._start()

    def reset(self) -> None:
        self._dma.close()
        self._start()

    def _start(self) -> None:
        core = self._core
        self._dma = dma = SimulatedDma(core)
        self._inputs, self._outputs = (
            [DmaPort(x.prefix, dma.channels[x.prefix], x.sample_bytes, np.zeros) for x in side]
            for side in (core.inputs, core.outputs)
        )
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
                    self._inputs, self._outputs, data, core.timeout, lambda: self._dma.cycle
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
