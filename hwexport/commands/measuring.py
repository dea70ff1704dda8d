"""`bench`, `tune` and `synth`. A target that lacks one of them refuses it."""

from pathlib import Path

from hwexport.bundle.folder import write_folder
from hwexport.bundle.results import BenchResult, RecordedResults, SynthResult, TuneResult
from hwexport.commands.assembly import assemble
from hwexport.commands.recording import record
from hwexport.errors import InputError
from hwexport.targets.base import TuneRequest
from hwexport.targets.table import open_export


def bench(path: Path, device: str | None) -> BenchResult:
    target, export = open_export(path)
    result = target.bench(export, device)
    result.next_command = target.after_bench
    record(target, export, RecordedResults(bench=result))
    return result


def synth(path: Path, part: str | None, route: bool) -> SynthResult:
    target, export = open_export(path)
    result = target.synth(export, part, route)
    record(target, export, RecordedResults(synth=result))
    return result


def tune(
    path: Path, tries: int, device: str | None, seconds: float | None, keep: Path | None
) -> TuneResult:
    """If a faster export is found, it replaces this one. The user's edits stay as they are."""
    if tries < 1:
        raise InputError(f"--tries cannot be {tries}: it must be at least 1.")
    if seconds is not None and not seconds > 0:
        raise InputError(f"--seconds cannot be {seconds:g}: it must be more than 0.")
    target, export = open_export(path)
    result, faster = target.tune(export, TuneRequest(tries, device, seconds, keep))
    if faster:
        edited = export.changed_files()
        configs = {
            name: export.read(name)
            for name in export.manifest.files
            if name.endswith(".toml") and name not in edited and (path / name).is_file()
        }
        _, files = assemble(target, export.model, faster, export.manifest.options, configs)
        write_folder(path, files | {name: export.read(name) for name in edited if name in files})
    return result
