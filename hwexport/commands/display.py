"""The API's results: dictionaries that a notebook shows as the command line's summary."""

import base64
import html
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

from hwexport.bundle.results import Result

_R = TypeVar("_R", bound=Result)


class Report(dict[str, Any]):
    """What a command prints with `--json`. A copy or a pickle of it is a plain dictionary."""

    _text = ""
    _picture = ""

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(self._text)

    def _repr_html_(self) -> str:
        style = "white-space: pre; overflow-x: auto"  # wrapping would break the tables
        return f'<pre style="{style}">{html.escape(self._text)}</pre>{self._picture}'

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def report_of(
    result: _R, summary: Callable[[_R], Iterable[str]], plot: str | None = None
) -> Report:
    """`plot` is the path of an SVG file to show below the text."""
    report = Report(result.as_dict())
    warnings = (f"WARNING: {warning}" for warning in report.get("warnings", ()))
    report._text = "\n".join([*warnings, *summary(result)]).rstrip()
    if plot:
        data = base64.b64encode(Path(plot).read_bytes()).decode()
        report._picture = f'<img alt="The plot" src="data:image/svg+xml;base64,{data}">'
    return report
