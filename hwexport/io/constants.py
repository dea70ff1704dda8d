"""Reads the values of `--const`: a number, a list or an `.npy` file."""

import json
import os
import re
from pathlib import Path
from typing import Any

import numpy as np

from hwexport.errors import InputError
from hwexport.ir.graph import MAX_ELEMENTS, Array
from hwexport.ir.npy import DAMAGE

_FORMS = "give a number, a list such as 1,2,3 or [[1,2],[3,4]], or an .npy file"


def is_array_file(given: object) -> bool:
    is_text = isinstance(given, str) and given.lower().endswith(".npy")
    return is_text or isinstance(given, os.PathLike)


def _number(text: str) -> int | float:
    truths = {"true": True, "false": False}
    if text.strip().lower() in truths:
        return truths[text.strip().lower()]
    try:
        return int(text)
    except ValueError:
        return float(text)


def _from_text(text: str) -> Any:
    if text.lstrip().startswith("["):
        return json.loads(re.sub("inf(inity)?", "Infinity", text.lower()))
    return [_number(part) for part in text.split(",")] if "," in text else _number(text)


def _checked(array: Array) -> Array:
    if array.dtype.kind not in "fiub":
        raise ValueError(_FORMS)
    if array.size > MAX_ELEMENTS:
        raise ValueError("it is past the limit of 2^28 elements")
    if np.isnan(array).any():
        raise ValueError("it holds NaN")
    return array


def parse_constant(given: Any) -> Path | Array:
    """The path of a file, which is not read yet, or else the values. Raises `ValueError`."""
    if is_array_file(given):
        return Path(given)
    try:
        array = np.asarray(_from_text(given) if isinstance(given, str) else given)
    except (RecursionError, ValueError):
        raise ValueError(_FORMS) from None
    return _checked(array)


def read_constant(name: str, parsed: Path | Array) -> Array:
    if not isinstance(parsed, Path):
        return parsed
    place = f"--const {name}: {parsed}"
    try:
        array = np.lib.format.open_memmap(parsed, "r")
    except OSError as error:
        raise InputError(f"{place} cannot be read: {error.strerror or error}.") from None
    except DAMAGE:
        raise InputError(f"{place} is damaged, or not an .npy file of numbers.") from None
    try:
        return np.array(_checked(array))
    except ValueError as error:
        raise InputError(f"{place} cannot be used: {error}.") from None
