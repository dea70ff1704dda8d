"""Reads text files, and CSV tables of numbers in the dialects that spreadsheets write."""

import csv
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from hwexport.errors import InputError

_ENCODINGS = ["utf-8", "windows-1252", "latin-1"]
_REMARK = re.compile(r"\s*(sep=|#(?!N/A|[A-Z/0]+[!?]))")  # a spreadsheet's #DIV/0! is no comment
_NO_VALUE = re.compile(r"#N/A|#[A-Z/0]+[!?]|n/a|NA|null|none", re.IGNORECASE)


class _Row(NamedTuple):
    line: int
    cells: list[str]


def read_text(path: Path) -> str:
    """The text, with plain line feeds and without the end-of-file mark of DOS."""
    from bs4 import UnicodeDammit  # slow to import, and most commands read no text

    try:
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    # It would warn about an empty file.
    text = UnicodeDammit(data or b"\n", user_encodings=_ENCODINGS).unicode_markup or ""
    return re.sub(r"\r+\n?", "\n", text).rstrip("\x1a")


def _number(cell: str, decimal_comma: bool = True) -> float | None:
    cell = cell.replace("\N{MINUS SIGN}", "-")
    try:
        return None if "_" in cell else float(cell.replace(",", ".") if decimal_comma else cell)
    except ValueError:
        return {"true": 1.0, "false": 0.0}.get(cell.lower())


def _delimiter(line: str, size: int) -> str:
    spaced = len(line.split()) == size > 1 and not re.search(r'[",] | [",]', line)
    return next((mark for mark in ";\t" + "," * (not spaced) if mark in line), " ")


def _headings(rows: Sequence[_Row], size: int) -> int:
    """How many leading rows are titles, column names or units, and not data with a bad value."""
    count = 0
    for index, (_, cells) in enumerate(rows):
        filled = [cell for cell in cells if cell]
        words = [cell for cell in filled if _number(cell) is None]
        if not words:
            # pandas numbers unnamed columns
            counting = size > 3 and cells == list(map(str, range(size)))
            return count + (counting and any("." in c for x in rows[index:] for c in x.cells))
        if all(map(_NO_VALUE.fullmatch, words)) or (
            size == 1 and index and re.search(r"\d", words[0])
        ):
            return count
        if words != filled and (len(cells) >= size == len(filled) or words[0] != filled[0]):
            return count
        if words == filled or not index:  # a title with numbers in it is first, or above a header
            count = index + 1
    return count


def _has_decimal_commas(path: Path, rows: Sequence[_Row], delimiter: str) -> bool:
    """Raises if the mark could also be a thousands separator."""
    cells = [(row.line, cell) for row in rows for cell in row.cells]
    dotted = any("." in cell for _, cell in cells)
    mark = "." if delimiter == ";" else "" if dotted else ","
    marked = [(line, cell) for line, cell in cells if mark and mark in cell]
    grouped = all(re.fullmatch(r"[-+]?[1-9]\d{0,2}[.,]\d{3}", cell) for _, cell in marked)
    if grouped and 0 < len(marked) < len(cells):
        raise InputError(
            f"{path}, line {marked[0][0]}: in {marked[0][1]!r}, {mark!r} may be a decimal mark or "
            "may group thousands. Save it with commas between values, decimal points and no groups."
        )
    return not dotted


def _read_cells(path: Path, size: int) -> tuple[list[_Row], str]:
    """The rows that hold anything, and the delimiter."""
    numbered = enumerate(read_text(path).split("\n"), 1)
    lines = [(n, x.strip()) for n, x in numbered if x.strip(' \t,;"') and not _REMARK.match(x)]
    delimiter = _delimiter(lines[-1][1] if lines else "", size)
    rows = []
    for n, line in lines:
        try:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
        except csv.Error as error:
            raise InputError(f"{path}, line {n}: {error}. Save it as plain CSV.") from None
        rows.append(_Row(n, [cell.strip() for cell in cells]))
    return rows, delimiter


def read_rows(path: Path, name: str, size: int) -> list[list[float]]:
    """The samples of input `name`, which has `size` elements."""
    rows, delimiter = _read_cells(path, size)
    return _samples(path, rows[_headings(rows, size) :], delimiter, name, size)


def _is_units(cells: Sequence[str]) -> bool:
    return all(_number(cell) is None and not _NO_VALUE.fullmatch(cell) for cell in cells)


def _named_column(path: Path, rows: Sequence[_Row], names: Sequence[str]) -> list[_Row] | None:
    """The rows below a header with one of the `names`. Their other cells are emptied."""
    for index, (_, cells) in enumerate(rows):
        header = [cell.lower() for cell in cells]
        named = [header.index(x) for x in map(str.lower, names) if x in header]
        if not named or len(header) == 1:
            continue
        below = list(rows[index + 1 :])
        if long := next((row for row in below if any(row.cells[len(header) :])), None):
            raise InputError(
                f"{path}, line {long.line} has more cells than the header. Save it with decimal "
                "points, and with quotes around text."
            )
        column = named[0]
        if len(below) > 1 and _is_units(below[0].cells) and not _is_units(below[1].cells):
            del below[0]
        return [_Row(n, [""] * column + row[column : column + 1]) for n, row in below]
    return None


def read_labels(path: Path, names: Sequence[str], size: int, classes: int) -> list[list[float]]:
    """As `read_rows`, but from the column with one of the `names`, or without pandas' index.

    A row of class numbers can have any length, since it may be one-hot or hold them all.
    """
    rows, delimiter = _read_cells(path, size)
    if size == 1 and (column := _named_column(path, rows, names)) is not None:
        return _samples(path, column, delimiter, names[0], size)
    if rows and not rows[0].cells[0] and all(row.cells[0] for row in rows[1:]):
        rows = [_Row(n, cells[1:]) for n, cells in rows[1:]]
    last = list(filter(None, rows[-1].cells)) if rows else []
    if classes and (word := next((x for x in last if _number(x) is None), None)):
        raise InputError(
            f"{path}, line {rows[-1].line}: {word!r} is no class number. Give numbers from 0 to "
            f"{classes - 1}, alone or in a column named {names[0]!r}."
        )
    size = len(last) if classes else size
    return _samples(path, rows[_headings(rows, size) :], delimiter, names[0], size)


def _samples(
    path: Path, rows: Sequence[_Row], delimiter: str, name: str, size: int
) -> list[list[float]]:
    used = {column for row in rows for column, cell in enumerate(row.cells) if cell}
    decimal_comma = _has_decimal_commas(path, rows, delimiter)
    samples = []
    for n, cells in rows:
        kept = {i: cell for i, cell in enumerate(cells) if i in used or len(cells) == size}
        if len(kept) != size:
            split = delimiter == "," and size < len(kept) <= 2 * size and decimal_comma
            raise InputError(
                f"{path}, line {n}: input {name!r} takes {size} values a row, and there are "
                f"{len(kept)}. Give one sample a row, with no label or index column"
                f"{', and no decimal commas' * split}."
            )
        samples.append(
            [x for cell in kept.values() if (x := _number(cell, decimal_comma)) is not None]
        )
        if len(samples[-1]) < size:
            column = next(i for i, cell in kept.items() if _number(cell, decimal_comma) is None)
            raise InputError(
                f"{path}, line {n}, column {column + 1}: {cells[column]!r} is not a number."
            )
    return samples
