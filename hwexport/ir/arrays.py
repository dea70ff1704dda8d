"""Helpers for constant arrays that are stored in compact form and broadcast to a tensor."""

import numpy as np
from numpy.typing import ArrayLike

from hwexport.ir.graph import Array


def compact(data: ArrayLike) -> Array:
    """The smallest array that broadcasts to the same values."""
    array = np.asarray(data)
    for axis in range(array.ndim):
        first = array.take([0], axis)
        if array.shape[axis] > 1 and np.all(array == first):
            array = first
    while array.shape[:1] == (1,):
        array = array[0, ...]
    return array


def aligned(array: Array, rank: int) -> Array:
    """The array with leading axes of length one, up to `rank` axes."""
    return array.reshape((1,) * (rank - array.ndim) + array.shape)


def is_uniform(*arrays: ArrayLike) -> bool:
    return all(compact(array).ndim == 0 for array in arrays)


def is_per_channel(*arrays: ArrayLike) -> bool:
    """Whether the arrays vary along the last axis at most."""
    return all(compact(array).ndim <= 1 for array in arrays)
