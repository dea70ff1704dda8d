"""Reads the labels for training, and checks them against the samples and the loss."""

import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from hwexport.errors import InputError
from hwexport.io.samples import TEXT_SUFFIXES
from hwexport.io.sheets import read_labels
from hwexport.ir.graph import Array
from hwexport.ir.model import Port
from hwexport.ir.npy import DAMAGE
from hwexport.ir.training import Training
from hwexport.wording import counted

_USUAL_NAMES = "labels", "label", "y", "Y", "y_train", "targets", "target", "class"


def _chosen(arrays: Mapping[str, Any], names: list[str], source: str) -> Any:
    only = list(arrays) if len(arrays) == 1 else []
    for name in (name for name in (*names, *only) if name in arrays):
        return arrays[name]
    raise InputError(f"{source} needs an array named {names[0]!r}, and has {list(arrays)}.")


def _read(path: Path, port: Port, names: list[str], classes: int) -> Any:
    if path.suffix.lower() in TEXT_SUFFIXES:
        size = math.prod(port.shape)
        rows = np.array(read_labels(path, names, size, classes), np.float64)
        return rows.reshape(-1, *port.shape) if rows.shape[1:] == (size,) else rows
    try:
        loaded = np.load(path, allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return loaded
        with loaded:
            return _chosen(loaded, names, str(path))
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror or error}.") from None
    except DAMAGE:
        raise InputError(
            f"{path} is damaged, or holds no array of numbers. Give an .npy, .npz or .csv file."
        ) from None


def _shaped(array: Array, port: Port, classes: int, count: int, source: str) -> Array:
    """Axes of length one do not matter. The class of a whole sample may be one-hot."""

    def long_axes(shape: tuple[int, ...]) -> list[int]:
        return [n for n in shape if n != 1]

    sample = long_axes(port.shape)
    fits = long_axes(array.shape[1:]) == sample
    if (fits and array.shape[:1] == (count,)) or long_axes(array.shape) == long_axes(
        (count, *sample)
    ):
        return array.reshape(count, *port.shape)
    if not sample and array.shape[:1] == (count,) and long_axes(array.shape[1:]) == [classes]:
        rows = array.reshape(count, classes)
        if np.array_equal(rows, rows.argmax(1)[:, None] == np.arange(classes)):
            return np.reshape(rows.argmax(1), (count, *port.shape))
    if classes in array.shape[1:] and array.size == count * classes * math.prod(sample) > 0:
        raise InputError(
            f"{source} has shape {array.shape}, which looks like a score for each class. Give "
            "class numbers, as numpy.argmax makes them."
        )
    if fits:
        raise InputError(
            f"{source} has labels for {counted(len(np.atleast_1d(array)), 'sample')}, and the "
            f"input has {count:,}. Give them for each sample, in the same order."
        )
    wanted = ", ".join(["samples", *map(str, sample)])
    raise InputError(f"{source} needs shape ({wanted}), and has {array.shape}.")


class LabelReader:
    """Turns the user's labels into codes, with every check, for one call or for many."""

    def __init__(self, training: Training) -> None:
        self._port, self._value = training.step.model.input(training.step.inputs[-1].name)
        self._classes = training.classes
        self._names = [self._port.name, training.prediction.output, *_USUAL_NAMES]
        self._dtype = self._value.bounds.dtype
        self._ends = np.array([self._value.bounds.min, self._value.bounds.max])
        self._limits = self._port.real(self._ends + np.array([-0.5, 0.5])).tolist()

    def codes(self, given: Any, count: int) -> Array:
        """For `count` samples, from a path, an array or a mapping that holds one."""
        port = self._port
        source = "The array of labels"
        if isinstance(given, str | os.PathLike):
            source = str(given)
            given = _read(Path(given), port, self._names, self._classes)
        elif isinstance(given, Mapping):
            given = _chosen(given, self._names, "The mapping of labels")
        try:
            array = np.asarray(given)
        except ValueError:
            raise InputError(f"{source} has rows that differ in shape.") from None
        if array.dtype.kind not in "fiub":
            kind = "text" if array.dtype.kind in "SU" else array.dtype.name
            raise InputError(f"{source} needs numbers, and has {kind}.")
        array = _shaped(array, port, self._classes, count, source)
        if self._classes:
            self._check_range(array, source)
            return port.arrange(array, self._value).astype(self._dtype)
        with np.errstate(over="ignore"):
            array = array.astype(np.float32).astype(np.float64)  # as C has them
        self._check_range(array, source)
        return port.encode(port.arrange(array, self._value), self._value).astype(self._dtype)

    def _check_range(self, array: Array, source: str) -> None:
        classes = self._classes
        is_valid = (self._limits[0] < array) & (array < self._limits[1])
        if classes and array.dtype.kind == "f":
            is_valid &= array == np.rint(array)
        if is_valid.all():
            return
        at = tuple(np.argwhere(~is_valid)[0])
        found = f"sample {at[0]} has {array[at]:g}"
        if classes:
            hint = " Classes count from 0." * bool(array.min() == 1 and array.max() == classes)
            raise InputError(
                f"{source} needs class numbers from 0 to {classes - 1}, and {found}.{hint}"
            )
        lo, hi = self._port.real(self._ends)
        raise InputError(
            f"{source} needs values from {lo:.4g} to {hi:.4g}, and {found}. Scale the labels like "
            f"the model's output, or export again with --input-range {self._port.name}=LO:HI."
        )
