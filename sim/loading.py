"""The two extra streams of a reloadable core: its weights go in, and their CRC-32 comes out."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass

from hwexport.errors import TargetError
from hwexport.sim.ports import StreamPort

IMAGE_FILE = "weights.bin"
CHECKSUM_BYTES = 4


def weights_port(size: int, data_bits: int | None) -> StreamPort:
    """For an image of `size` bytes. No port of a model has such a prefix."""
    port = StreamPort("s_weights", size, 1, 8, False)
    return port.with_width(data_bits) if data_bits else port


def checksum_port(data_bits: int | None) -> StreamPort:
    port = StreamPort("m_checksum", 1, CHECKSUM_BYTES, 8, False)
    return port.with_width(data_bits) if data_bits else port


def checksum_of(image: bytes) -> bytes:
    return zlib.crc32(image).to_bytes(CHECKSUM_BYTES, "little")


def check_load(image: bytes, answer: bytes) -> None:
    """`answer` is what the checksum port gave."""
    if (found := answer[:CHECKSUM_BYTES]) != (due := checksum_of(image)):
        raise TargetError(
            f"The weights did not reach the core intact: its CRC-32 is {found[::-1].hex()}, and "
            f"that of {IMAGE_FILE} is {due[::-1].hex()}."
        )


@dataclass(frozen=True)
class Loads:
    """The images that a run loads in turn. Each serves an equal share of the samples."""

    images: Sequence[bytes]
    data_bits: int | None

    @property
    def weights(self) -> StreamPort:
        return weights_port(len(self.images[0]), self.data_bits)

    @property
    def checksum(self) -> StreamPort:
        return checksum_port(self.data_bits)


class CoreStreams:
    """Lists all streams of a core."""

    inputs: Sequence[StreamPort]
    outputs: Sequence[StreamPort]
    loads: Loads | None

    @property
    def all_inputs(self) -> list[StreamPort]:
        """The model's, and then that of a reloadable core's weights."""
        return [*self.inputs, self.loads.weights] if self.loads else [*self.inputs]

    @property
    def all_outputs(self) -> list[StreamPort]:
        return [*self.outputs, self.loads.checksum] if self.loads else [*self.outputs]
