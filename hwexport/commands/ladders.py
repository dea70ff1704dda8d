"""`ladder`: plans a design for each of several intervals, and plots cost against speed."""

from collections.abc import Sequence
from pathlib import Path

from hwexport.bundle.results import LadderResult
from hwexport.commands.loading import Given, load
from hwexport.config.gathering import plain
from hwexport.errors import InputError
from hwexport.io.swap import write_file
from hwexport.report.ladder import plot
from hwexport.targets.table import TARGETS, gather_options

_MAX_STEPS = 64
_MAX_INTERVAL = 10**15


def _intervals(given: object) -> list[int]:
    given = plain(given)
    items = list(given) if isinstance(given, Sequence) and not isinstance(given, str) else [given]
    counts = [x for x in items if type(x) is int and 0 < x <= _MAX_INTERVAL]
    if len(counts) < len(items) or len(counts) > _MAX_STEPS:
        raise InputError(
            f"--ii should be at most {_MAX_STEPS} numbers of cycles, each 1 or more, as in 1,2,4."
        )
    return sorted(set(counts))


def ladder(source: Path, output: Path | None, ii: object, given: Given) -> LadderResult:
    path = Path(f"{source.stem}_ladder.svg") if output is None else output
    if path.suffix.lower() != ".svg":
        raise InputError(f"The plot is an SVG file, so -o {path} must end in .svg.")
    intervals = _intervals(ii)
    target = TARGETS["verilog"]
    options = gather_options(target.options, given)
    resolved = target.resolve(options, source)
    result = target.ladder(load(source, options, given).model, resolved, intervals)
    if not result.failed:
        write_file(path, plot(source.stem, result))
        result.plot = str(path)
    return result
