"""Prints a command's report, as JSON or as text that ends with the next command."""

import json
import logging
import shlex
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

import typer

from hwexport.cli import summary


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
    report: dict[str, Any],
    lines: Callable[[Any], Iterator[str]],
    as_json: bool,
    following: Sequence[str | Path] = (),
) -> None:
    """`following` is the command that a user is likely to want next."""
    if logged := collected.messages:
        report = {**report, "warnings": list(dict.fromkeys([*report.get("warnings", ()), *logged]))}
    print(json.dumps(report, indent=1) if as_json else "\n".join(lines(report)).rstrip())
    if not report.get("verify", report).get("passed", True):
        raise typer.Exit(1)
    if following and not as_json:
        words = (f"./{x}" if isinstance(x, Path) and str(x)[0] == "-" else x for x in following)
        print(f"\nNext: hwexport {shlex.join(map(str, words))}")


def after_verify(path: Path, verdict: dict[str, Any]) -> tuple[str, Path]:
    return "bench" if verdict["engine"] == "vulkan" else "synth", path


def show_export(report: dict[str, Any], as_json: bool) -> None:
    path = Path(report["output"])
    following = after_verify(path, report["verify"]) if "verify" in report else ("verify", path)
    show(report, summary.model, as_json, following)
