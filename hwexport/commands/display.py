"""Lets a notebook show the API's results as the command line's summary.

Results are plain dictionaries, since libraries such as PyYAML refuse a subclass. So the latest
ones are remembered, and IPython's formatter for `dict` knows them by their identity.
"""

import base64
import html
import sys
from collections import deque
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from hwexport.bundle.results import Result

_R = TypeVar("_R", bound=Result)

Report = dict[str, Any]
"""What a command prints with `--json`."""

_pages: deque[tuple[Report, str]] = deque(maxlen=100)


@cache
def _register(formatter: Any) -> None:
    """Other dictionaries are shown as they were."""

    def page_of(shown: object) -> Any:
        found = next((page for report, page in list(_pages) if report is shown), None)
        return found or (earlier and earlier(shown))

    earlier = formatter.for_type(dict, page_of)


def report_of(
    result: _R, summary: Callable[[_R], Iterable[str]], plot: str | None = None
) -> Report:
    """`plot` is the path of an SVG file to show below the text."""
    report = result.as_dict()
    if "IPython" in sys.modules and (shell := sys.modules["IPython"].get_ipython()):
        _register(shell.display_formatter.formatters["text/html"])
        warnings = (f"WARNING: {warning}" for warning in report.get("warnings", ()))
        _pages.append((report, _page([*warnings, *summary(result)], plot)))
    return report


def _page(lines: Iterable[str], plot: str | None) -> str:
    text = html.escape("\n".join(lines).rstrip())
    page = f'<pre style="white-space: pre; overflow-x: auto">{text}</pre>'  # tables must not wrap
    if plot:
        data = base64.b64encode(Path(plot).read_bytes()).decode()
        page += f'<img alt="The plot" src="data:image/svg+xml;base64,{data}">'
    return page
