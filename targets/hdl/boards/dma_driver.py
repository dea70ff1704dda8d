"""Streams samples through a core with PYNQ's AXI DMA channels. It needs only NumPy.

An export for a Zynq board holds a copy of this file.
"""

from __future__ import annotations

import time
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np


class DmaError(RuntimeError):
    """A transfer failed. Load the overlay again before the next run."""


class DmaPort:
    """One stream, with its channel and a buffer for a sample of `size` bytes.

    A sample is one transfer, since the core ends each with `tlast`.
    """

    def __init__(self, name: str, channel: Any, size: int, allocate: Callable[..., Any]) -> None:
        self.name = name
        self.channel = channel
        self.size = size
        self.buffer = allocate((size,), np.uint8)
        self.is_busy = False
        self.finished = 0

    def start(self) -> None:
        self.channel.transfer(self.buffer)
        self.is_busy = True

    def has_finished(self) -> bool:
        """True once for each transfer. PYNQ's own `wait` would block the other ports."""
        if self.is_busy and self.channel.error:
            raise DmaError(f"The DMA of {self.name} reports an error. Is this the right overlay?")
        if not (self.is_busy and self.channel.idle):
            return False
        self.channel.wait()  # it returns at once, and refreshes the processor's cache
        self.is_busy = False
        self.finished += 1
        return True


def stream_samples(
    inputs: Sequence[DmaPort],
    outputs: Sequence[DmaPort],
    data: Sequence[bytes],
    patience: float,
    clock: Callable[[], float] = time.monotonic,
) -> list[bytes]:
    """Send each input's bytes, and return each output's. All ports are served at once.

    It gives up if no transfer ends for `patience` seconds.
    """
    ports = [*inputs, *outputs]
    samples = len(data[0]) // inputs[0].size
    if any(len(own) != samples * port.size for port, own in zip(inputs, data)):
        raise ValueError("All inputs need the same number of whole samples.")
    if any(port.is_busy for port in ports):
        raise DmaError("An earlier run did not finish. Load the overlay again.")
    received = [bytearray() for _ in outputs]
    for port in ports:
        port.finished = 0
    last_move = clock()
    while waiting := [port for port in ports if port.finished < samples]:
        is_overdue = clock() - last_move > patience
        for port in outputs:
            if port in waiting and not port.is_busy:
                port.start()
        for port, own in zip(inputs, data):
            if port in waiting and not port.is_busy:
                port.buffer[:] = np.frombuffer(own, np.uint8, port.size, port.finished * port.size)
                port.start()
        finished = [port for port in waiting if port.has_finished()]
        for port, result in zip(outputs, received):
            if port in finished:
                if port.channel.transferred != port.size:
                    raise DmaError(
                        f"{port.name} gave {port.channel.transferred} bytes, not {port.size}. Is "
                        "this the right overlay?"
                    )
                result += port.buffer.tobytes()
        if finished:
            last_move = clock()
        elif is_overdue:
            raise DmaError(
                f"The core has stopped, in sample {waiting[0].finished} of {waiting[0].name}."
            )
    return [bytes(result) for result in received]


def load_weights(
    weights: DmaPort,
    checksum: DmaPort,
    image: bytes,
    patience: float,
    clock: Callable[[], float] = time.monotonic,
) -> None:
    """Send a reloadable core its weights, and check that they arrived intact."""
    if len(image) != weights.size:
        raise ValueError(f"The core takes {weights.size} bytes of weights, not {len(image)}.")
    (answer,) = stream_samples([weights], [checksum], [image], patience, clock)
    if int.from_bytes(answer, "little") != zlib.crc32(image):
        raise DmaError("The core's checksum is not that of the weights. Is this the right overlay?")
