"""`bitstream`: builds an export for its board, and puts the result in the export's folder."""

from pathlib import Path

from hwexport.bundle.folder import built_files
from hwexport.bundle.results import BitstreamResult, RecordedResults
from hwexport.commands.recording import record
from hwexport.errors import InputError
from hwexport.io import swap
from hwexport.targets.table import open_export


def bitstream(path: Path) -> BitstreamResult:
    """An earlier bitstream is removed even if this build fails, so that none is ever stale."""
    target, export = open_export(path)
    result, files = target.bitstream(export)
    with swap.writing(path), swap.locked(path):
        if not export.is_current():
            raise InputError(f"{path} was exported again during the build. Run it once more.")
        for name in [*built_files(path), *files]:
            (path / name).unlink(missing_ok=True)
        if files:
            swap.swap(path, [], files)
    record(target, export, RecordedResults(bitstream=result))
    return result
