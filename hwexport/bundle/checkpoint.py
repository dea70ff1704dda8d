"""Checkpoints: the variables of a trainable model, as bytes. See docs/formats.md.

`targets/training/checkpoint.inc` reads and writes the same format in C.
"""

import struct
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from hwexport.errors import InputError
from hwexport.io.swap import write_file
from hwexport.ir import hwx
from hwexport.ir.factors import ceil_div
from hwexport.ir.graph import Array
from hwexport.ir.model import Model
from hwexport.ir.training import Training, Variable

_MAGIC = b"HWXC"
_VERSION = 1
_HEADER = struct.Struct("<4sIII32s")
"""The magic, the version, a sequence number, the size, and the model's identity."""
_CRC_BYTES = 4
_BLOCK = 256


def _with_crc(data: bytes) -> bytes:
    return data + zlib.crc32(data).to_bytes(_CRC_BYTES, "little")


def _is_whole(data: bytes, size: int) -> bool:
    return size > _CRC_BYTES and _with_crc(data[: size - _CRC_BYTES]) == data[:size]


def _places(training: Training) -> Iterator[tuple[Variable, int]]:
    offset = _HEADER.size + _CRC_BYTES
    for x in training.variables:
        yield x, offset
        offset += ceil_div(x.nbytes, 4) * 4


def checkpoint_bytes(training: Training) -> int:
    end = max(offset + x.nbytes for x, offset in _places(training))
    return ceil_div(end + _CRC_BYTES, _BLOCK) * _BLOCK


def dump_checkpoint(model: Model, codes: Mapping[str, Array]) -> bytes:
    assert model.training
    size = checkpoint_bytes(model.training)
    header = _with_crc(_HEADER.pack(_MAGIC, _VERSION, 0, size, hwx.identity(model)))
    data = bytearray(header.ljust(size - _CRC_BYTES, b"\0"))
    for x, offset in _places(model.training):
        data[offset : offset + x.nbytes] = codes[x.name].astype(x.bounds.dtype).tobytes()
    return _with_crc(bytes(data))


def parse_checkpoint(model: Model, data: bytes, source: Path) -> dict[str, Array]:
    """Bytes after the end are ignored, so that a dump of a slot in flash will do."""
    assert model.training
    damaged = InputError(f"The checkpoint {source} is damaged. Use an earlier one.")
    if not data.startswith(_MAGIC):
        raise InputError(f"{source} is not a checkpoint, or is damaged.")
    if not _is_whole(data, _HEADER.size + _CRC_BYTES):
        raise damaged
    _, version, _, size, identity = _HEADER.unpack_from(data)
    if version != _VERSION:
        raise InputError(
            f"The checkpoint {source} has version {version}, and this hwexport reads {_VERSION}. "
            "Upgrade hwexport."
        )
    if (identity, size) != (hwx.identity(model), checkpoint_bytes(model.training)):
        raise InputError(
            f"The checkpoint {source} belongs to another model, or to one that was quantized with "
            "other options or samples. Use the export that saved it."
        )
    if not _is_whole(data, size):
        raise damaged
    found = {}
    for x, offset in _places(model.training):
        codes = np.frombuffer(data, x.bounds.dtype, x.codes.size, offset).astype(np.int64)
        if codes.min() < x.lo or codes.max() > x.hi:
            raise damaged
        found[x.name] = codes.reshape(x.codes.shape)
    return found


def read_checkpoint(model: Model, path: Path) -> dict[str, Array]:
    assert model.training
    try:
        with path.open("rb") as file:
            data = file.read(checkpoint_bytes(model.training))
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    return parse_checkpoint(model, data, path)


def write_checkpoint(model: Model, codes: Mapping[str, Array], path: Path) -> None:
    write_file(path, dump_checkpoint(model, codes), durable=True)
