"""Keeps an export's `report.html` up to date with what the commands find."""

import logging
from typing import Any, Literal

from hwexport.bundle import folder
from hwexport.bundle.manifest import MANIFEST, Manifest
from hwexport.bundle.results import Results, kernels_of, stored_in
from hwexport.errors import Error
from hwexport.io import swap
from hwexport.io.swap import write_file
from hwexport.report.page import render
from hwexport.stored import read_plan

_log = logging.getLogger("hwexport")


def _rewrite(export: folder.Export, new: dict[str, Any]) -> None:
    if Manifest.model_validate_json(export.read(MANIFEST)) != export.manifest:
        return  # it was exported again meanwhile
    results = Results.model_validate(stored_in(export.read(folder.REPORT)).model_dump() | new)
    kernels = kernels_of(read_plan(export)) if export.manifest.target == "spirv" else []
    page = render(export.manifest, export.model, kernels, results)
    write_file(export.path / folder.REPORT, page)


def record(
    export: folder.Export, command: Literal["verify", "bench", "synth"], found: dict[str, Any]
) -> dict[str, Any]:
    """Gives `found` back, which stands even if the page cannot take it or there is none."""
    path = export.path / folder.REPORT
    try:
        if folder.has_report(export.path):
            with swap.held(export.path):
                _rewrite(export, {command: found})
    except (OSError, Error):
        _log.warning(f"{path} cannot be written, so it does not show this result.")
    except (ArithmeticError, LookupError, TypeError, ValueError):
        _log.warning(f"{path} does not show this result, since the manifest's figures are damaged.")
    return found
