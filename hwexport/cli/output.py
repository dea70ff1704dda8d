"""Prints a command's report, as JSON or as text that ends with the next command."""

import json
import logging
import shlex
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TextIO

Command = Sequence[str | Path]
"""The words after `hwexport`."""


class _Warnings(logging.StreamHandler[TextIO]):
    """Prints each warning, and keeps it for the JSON report."""

    def __init__(self) -> None:
        super().__init__()
        self.setFormatter(logging.Formatter("WARNING: %(message)s"))
        self.messages: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.messages.append(record.getMessage())
        super().emit(record)


collected = _Warnings()


def show(
    report: Mapping[str, Any], lines: Iterable[str], as_json: bool, following: Command = ()
) -> None:
    """`following` is the command that a user is likely to want next."""
    if as_json:
        if collected.messages:
            warnings = [*report.get("warnings", ()), *collected.messages]
            report = {**report, "warnings": list(dict.fromkeys(warnings))}
        print(json.dumps(report, indent=1))
        return
    print("\n".join(lines).rstrip())
    if following:
        # A path that starts with a dash would be taken for a flag.
        words = (f"./{x}" if isinstance(x, Path) and str(x)[0] == "-" else x for x in following)
        print(f"\nNext: hwexport {shlex.join(map(str, words))}")
