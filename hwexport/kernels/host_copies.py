"""Copies a port's codes into and out of mapped memory, which `Packing.view` shows as cells.

NumPy is slow if its innermost loop is as short as a cell, so a copy moves whole words, or else one
lane of every cell.
"""

import math

import numpy as np

from hwexport.ir.graph import Array

_FEW_CELLS = 256
"""Up to so many, further calls of NumPy cost more than short loops do."""


def _words(cells: Array) -> Array:
    """The last axis must be one contiguous word. It is dropped."""
    return cells.view("<u4")[..., 0]


def _write_whole_cells(cells: Array, codes: Array) -> None:
    lanes = cells.shape[-1]
    if lanes == 1 or cells.size <= _FEW_CELLS * lanes:
        cells[...] = codes
    elif codes.strides[-1] == codes.itemsize:
        _words(cells)[...] = _words(codes.astype(cells.dtype, order="C", copy=False))
    else:
        for lane in range(lanes):
            cells[..., lane] = codes[..., lane]


def write_codes(cells: Array, codes: Array) -> None:
    """`codes` may have any integer type and memory order."""
    rows, planes, lanes = cells.shape
    # Samples keep their own axis, since joining transposed ones into rows would copy them.
    leading = (samples := math.gcd(rows, *codes.shape[:1])), rows // samples
    cells = cells.reshape(*leading, planes, lanes)
    codes = codes.reshape(*leading, -1)
    full, rest = divmod(codes.shape[2], lanes)
    if full:
        whole = codes[..., : full * lanes].reshape(*leading, full, lanes)
        _write_whole_cells(cells[:, :, :full], whole)
    for lane in range(rest):
        cells[..., full, lane] = codes[..., full * lanes + lane]


def read_codes(cells: Array, channels: int) -> Array:
    """A copy, as [row, channel], in the cells' own type."""
    rows, _, lanes = cells.shape
    copied = cells.copy() if lanes == 1 or rows == 1 else _words(cells).copy().view(cells.dtype)
    return np.asarray(copied.reshape(rows, -1)[:, :channels])
