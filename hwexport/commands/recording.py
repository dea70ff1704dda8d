"""Keeps an export's `report.html` up to date with what the commands find."""

import logging
from typing import Any

from hwexport.bundle.folder import REPORT, Export, has_report
from hwexport.bundle.results import RecordedResults, stored_in
from hwexport.commands.assembly import report_page
from hwexport.errors import Error
from hwexport.io import swap
from hwexport.targets.table import AnyTarget

_log = logging.getLogger("hwexport")


def _rewrite(target: AnyTarget, export: Export[Any], new: RecordedResults) -> None:
    if not export.is_current():
        return
    changes = {command: result for command, result in new if result}
    results = stored_in(export.read(REPORT)).model_copy(update=changes)
    page = report_page(target, export.manifest, export.model, export.read, results)
    swap.write_file(export.path / REPORT, page)


def record(target: AnyTarget, export: Export[Any], new: RecordedResults) -> None:
    """A page that cannot take the result gives only a warning, since the result still holds."""
    path = export.path / REPORT
    try:
        if has_report(export.path):
            with swap.locked(export.path):
                _rewrite(target, export, new)
    except (OSError, Error):
        _log.warning(f"{path} cannot be written, so it does not show this result.")
    except (ArithmeticError, LookupError, TypeError, ValueError):
        _log.warning(f"{path} does not show this result, since the manifest's figures are damaged.")
