"""A model for the tests of boards, and a simulated board behind a real serial port."""

import os
import select
import threading
import tty
from contextlib import contextmanager, suppress

import numpy as np

import hwexport
from hwexport.ir.bounds import Bounds
from hwexport.ir.graph import Builder, Value
from hwexport.ir.ops.pointwise import Rescale
from hwexport.sim.serial_port import SimulatedSerial
from hwexport.targets.hdl.boards.runners import simulated_design
from hwexport.targets.table import open_export
from tests.support.dram import cramped
from tests.support.layers import layers
from tests.support.targets import save_graph


def crossed_ports(folder, factor=300):
    """Two inputs and two outputs that all move in step. A sample outgrows an iCE40's buffers."""
    builder = Builder(integer=True)
    shape = 175, 3
    x = Value(shape, Bounds.of(0, 255).per_channel(shape))
    z = Value(shape, Bounds.of(-8, 7).per_channel(shape))

    def mixed(factors, lo, hi):
        constants = map(np.array, (0, 0, lo, hi))
        return builder.add(Rescale(tuple(map(np.array, factors)), *constants), x, z)

    outputs = [mixed((factor, 1), -8, 1 << 20), mixed((1, -1), 0, 255)]
    return save_graph(builder.finish([x, z], outputs), folder)


def in_dram(folder, graph=None, **options):
    """An export of a small model whose weights are in external memory."""
    model = save_graph(graph or layers((2, 2, 4), (8, 1, 1), (4, 3, 2)), folder)
    with cramped():
        hwexport.verilog(model, folder / "out", ii=20_000, **options)
    return folder / "out"


def simulated_port(folder):
    _, export = open_export(folder)
    figures = export.manifest.design
    return SimulatedSerial(simulated_design(export), figures.clock_mhz * 1e6, figures.link.baud)


@contextmanager
def plugged_in(folder, requests=float("inf")):
    """Yields the name of a pseudo-terminal. The board is unplugged after so many `requests`."""
    board = simulated_port(folder)
    board.timeout = 0.005
    near, far = os.openpty()
    tty.setraw(far)
    is_over = threading.Event()

    def relay():
        served = 0
        with suppress(OSError):
            while served < requests and not is_over.is_set():
                if select.select([near], [], [], 0.05)[0]:
                    board.write(os.read(near, 4096))
                    os.write(near, board.read(1) + board.read(board.in_waiting))
                    served += 1
        os.close(near)

    thread = threading.Thread(target=relay)
    thread.start()
    try:
        yield os.ttyname(far)
    finally:
        is_over.set()
        thread.join()
        os.close(far)
        board.close()
