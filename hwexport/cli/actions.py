"""Runs each command and prints its result. It loads NumPy, so `--help` does not import it."""

import json
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path

import typer

from hwexport.bundle.results import BenchResult, EpochScore, Result, VerifyResult
from hwexport.cli import output
from hwexport.cli.output import Command
from hwexport.commands import (
    building,
    exporting,
    inspection,
    ladders,
    listing,
    measuring,
    reloading,
    running,
    summary,
    training,
    verification,
)
from hwexport.commands.description import RefusalDescription
from hwexport.errors import InputError, TargetError


def _show(result: Result, lines: Iterable[str], as_json: bool, following: Command = ()) -> None:
    output.show(result.as_dict(), lines, as_json, () if result.failed else following)
    if result.failed:
        raise typer.Exit(TargetError.exit_code)


def _following(path: Path, result: VerifyResult | BenchResult) -> Command:
    return (result.next_command, path) if result.next_command else ()


def export(
    target: str, model: Path, folder: Path | None, options: Mapping[str, object], as_json: bool
) -> None:
    result = exporting.export(target, model, folder, options)
    path = Path(str(result.output))
    following = _following(path, result.verify) if result.verify else ("verify", path)
    _show(result, summary.model(result), as_json, following)


def quantize(model: Path, path: Path, options: Mapping[str, object], as_json: bool) -> None:
    result = exporting.quantize(model, path, options)
    _show(result, summary.model(result), as_json, ("spirv", path))


def ladder(
    model: Path, plot: Path | None, ii: str | None, options: Mapping[str, object], as_json: bool
) -> None:
    words = ii.replace(",", " ").split() if ii else []
    intervals = [int(word) if word.isdecimal() else word for word in words]
    result = ladders.ladder(model, plot, intervals, options)
    _show(result, summary.ladder(result), as_json)


def weights(
    path: Path, model: Path, folder: Path, options: Mapping[str, object], as_json: bool
) -> None:
    result = reloading.weights(path, model, folder, options)
    _show(result, summary.model(result), as_json, ("verify", folder))


def train(path: Path, folder: Path, request: training.TrainRequest, as_json: bool) -> None:
    def show_epoch(score: EpochScore) -> None:
        if line := summary.epoch(score):
            print(line, file=sys.stderr if as_json else sys.stdout, flush=True)

    result = training.train(path, folder, request, show_epoch)
    _show(result, summary.trained(result, with_epochs=False), as_json, ("verify", folder))


def inspect(path: Path, ir: bool, options: Mapping[str, object], as_json: bool) -> None:
    result = inspection.inspect(path, ir, options)
    if isinstance(result, RefusalDescription):
        print(json.dumps(result.as_dict(), indent=1) if as_json else result.error)
        print(f"error: {path} cannot be exported as it is.", file=sys.stderr)
        raise typer.Exit(InputError.exit_code)
    _show(result, summary.model(result), as_json)


def run(
    path: Path,
    data: Path,
    results: Path,
    on: str | None,
    raw: bool,
    device: str | None,
    seed: int,
    serial: str | None,
    as_json: bool,
) -> None:
    arrays = running.run(path, data, results, on, raw, device, seed, serial)
    report = {
        "output": str(results),
        "samples": len(next(iter(arrays.values()))),
        "outputs": {name: {"shape": x.shape, "dtype": x.dtype.name} for name, x in arrays.items()},
    }
    output.show(report, summary.outputs(arrays, results), as_json)


def verify(
    path: Path,
    data: Path | None,
    samples: int | None,
    on: str | None,
    device: str | None,
    serial: str | None,
    as_json: bool,
) -> None:
    result = verification.verify(path, data, samples, on, device, serial)
    _show(result, summary.verdict(result), as_json, _following(path, result))


def synth(path: Path, part: str | None, route: bool, as_json: bool) -> None:
    result = measuring.synth(path, part, route)
    following: Command = "run", path, "--input", "samples.npz", "-o", "results.npz"
    if result.routable and not route:
        following = "synth", path, "--route", *(("--part", part) if part else ())
    _show(result, summary.synthesis(result), as_json, following)


def bitstream(path: Path, as_json: bool) -> None:
    result = building.bitstream(path)
    following = ("verify", path, "--on", "board", "--serial", "PORT") if result.program else ()
    _show(result, summary.bitstream(result), as_json, following)


def bench(path: Path, device: str | None, as_json: bool) -> None:
    result = measuring.bench(path, device)
    _show(result, summary.timing(result), as_json, _following(path, result))


def tune(
    path: Path,
    tries: int,
    device: str | None,
    seconds: float | None,
    keep: Path | None,
    as_json: bool,
) -> None:
    result = measuring.tune(path, tries, device, seconds, keep)
    _show(result, summary.tuning(result), as_json, ("verify", path))


def tools(as_json: bool) -> None:
    result = listing.list_tools()
    _show(result, summary.tools(result), as_json)
