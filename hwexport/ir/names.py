"""Turns ONNX names into identifiers that are valid in file names and in Verilog."""

import re
import unicodedata
from collections.abc import Collection, Iterable

_LONGEST = 40


def identifier(name: str) -> str:
    """Letters, digits and single underscores. A long name keeps its end, the most specific part."""
    plain = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode()
    return re.sub(r"[^A-Za-z0-9]+", "_", plain)[-_LONGEST:].strip("_") or "unnamed"


def distinct_identifiers(names: Iterable[str]) -> list[str]:
    """An identifier for each name, numbered where two would be equal apart from case."""
    taken: dict[str, str] = {}
    for name in map(identifier, names):
        choice = name
        count = 1
        while choice.lower() in taken:
            count += 1
            choice = f"{name}_{count}"
        taken[choice.lower()] = choice
    return list(taken.values())


def distinct_name(name: str, taken: Collection[str]) -> str:
    """`name`, with as many underscores after it as it takes to differ from those `taken`."""
    while name in taken:
        name += "_"
    return name
