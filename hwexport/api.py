"""The public functions. Each returns what its command prints with `--json`."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from hwexport.commands import (
    building,
    exporting,
    inspection,
    ladders,
    measuring,
    reloading,
    running,
    summary,
    training,
    verification,
)
from hwexport.commands.description import RefusalDescription
from hwexport.commands.display import Report, report_of
from hwexport.commands.session import Runnable
from hwexport.commands.session import Session as Session
from hwexport.config.gathering import plain
from hwexport.errors import InputError
from hwexport.io.protos import model_file
from hwexport.ir.graph import Array

if TYPE_CHECKING:
    from onnx import ModelProto

AnyPath = str | os.PathLike[str]
AnyModel: TypeAlias = "AnyPath | ModelProto"
AnyDevice = str | int | None


def _path(path: AnyPath | None) -> Path | None:
    return None if path is None else Path(path)


def _name(path: AnyPath | None) -> str | None:
    return None if path is None else os.fspath(path)


def _device(device: AnyDevice) -> str | None:
    return None if device is None else str(device)


def _stored(path: AnyPath) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise InputError(
            f"This takes the path of an export, and got a {type(path).__name__}. Export the model "
            "first, as with hwexport.spirv(model, 'out'), and give that folder."
        )
    return Path(path)


def _export(target: str, model: AnyModel, output: AnyPath | None, options: Any) -> Report:
    with model_file(model) as source:
        return report_of(exporting.export(target, source, _path(output), options), summary.model)


def quantize(model: AnyModel, output: AnyPath, **options: Any) -> Report:
    """Save a model's integer graph as an `.hwx` file, which any target can export."""
    with model_file(model) as source:
        return report_of(exporting.quantize(source, Path(output), options), summary.model)


def spirv(model: AnyModel, output: AnyPath | None = None, **options: Any) -> Report:
    """Export SPIR-V kernels, their weights, a dispatch plan and a C host to a folder."""
    return _export("spirv", model, output, options)


def webgpu(model: AnyModel, output: AnyPath | None = None, **options: Any) -> Report:
    """Export WGSL kernels, a JavaScript module and a demo page to a folder."""
    return _export("webgpu", model, output, options)


def c(model: AnyModel, output: AnyPath | None = None, **options: Any) -> Report:
    """Export C source with no runtime, a CMake file, an example and a self-test to a folder."""
    return _export("c", model, output, options)


def verilog(model: AnyModel, output: AnyPath | None = None, **options: Any) -> Report:
    """Export a Verilog pipeline to a folder."""
    return _export("verilog", model, output, options)


def ladder(
    model: AnyModel, output: AnyPath | None = None, *, ii: Sequence[int] = (), **options: Any
) -> Report:
    """Plan a Verilog design for each interval of `ii`, and plot cost against speed as SVG."""
    with model_file(model) as source:
        result = ladders.ladder(source, _path(output), ii, options)
    return report_of(result, summary.ladder, result.plot)


def weights(path: AnyPath, model: AnyModel, output: AnyPath, **options: Any) -> Report:
    """Put a retrained model into a `reloadable` export. The new folder has the same code."""
    with model_file(model) as source:
        result = reloading.weights(_stored(path), source, Path(output), options)
    return report_of(result, summary.model)


def train(
    path: AnyPath,
    input: Any,
    labels: Any,
    output: AnyPath,
    *,
    epochs: int = 10,
    batch: int = 16,
    rate: float | None = None,
    held_out: float = 0.1,
    held_out_input: Any = None,
    held_out_labels: Any = None,
    seed: int = 0,
    checkpoint: AnyPath | None = None,
    on: str | None = None,
    device: AnyDevice = None,
) -> Report:
    """Train an export that was made with `train`, on its own target. `output` gets the new weights.

    The share `held_out` of the samples is only scored, unless other samples are given for that.
    With a `checkpoint` to start from, `input` and `labels` may be None.
    """
    request = training.TrainRequest(
        data=input,
        labels=labels,
        epochs=plain(epochs),
        batch=plain(batch),
        rate=rate,
        held_out=plain(held_out),
        held_out_data=held_out_input,
        held_out_labels=held_out_labels,
        seed=seed,
        checkpoint=_path(checkpoint),
        on=on,
        device=_device(device),
    )
    return report_of(training.train(_stored(path), Path(output), request), summary.trained)


def inspect(path: AnyModel, *, ir: bool = False, **options: Any) -> Report:
    """Describe a model or an export. `unsupported` lists the nodes that cannot be compiled."""
    with model_file(path) as source:
        result = inspection.inspect(source, ir, options)
    if isinstance(result, RefusalDescription):
        return report_of(result, lambda refusal: [refusal.error])
    return report_of(result, summary.model)


def load(
    path: AnyPath,
    device: AnyDevice = None,
    on: str | None = None,
    *,
    seed: int = 0,
    serial: AnyPath | None = None,
) -> Session:
    """Open an export or an `.hwx` file once, for any number of runs. The options are `run`'s."""
    whole = _stored(path).absolute()  # the caller may change its working directory
    return Session(Runnable(whole, on, _device(device), _name(serial), seed))


def run(
    path: AnyPath,
    input: Any,
    output: AnyPath | None = None,
    *,
    on: str | None = None,
    raw: bool = False,
    seed: int = 0,
    device: AnyDevice = None,
    serial: AnyPath | None = None,
) -> dict[str, Array]:
    """Run an export or an `.hwx` file, and return the outputs by name.

    `input` is a path, a mapping of arrays, or one array. With `raw`, both sides are integer codes.
    A noise port that `input` has no array for is filled from `seed`.
    """
    return running.run(
        _stored(path), input, _path(output), on, raw, _device(device), seed, _name(serial)
    )


def verify(
    path: AnyPath,
    input: Any = None,
    *,
    samples: int | None = None,
    on: str | None = None,
    device: AnyDevice = None,
    serial: AnyPath | None = None,
) -> Report:
    """Compare an export's files with the reference, bit for bit. The verdict is under `passed`."""
    result = verification.verify(
        _stored(path), input, plain(samples), on, _device(device), _name(serial)
    )
    return report_of(result, summary.verdict)


def synth(path: AnyPath, *, part: str | None = None, route: bool = False) -> Report:
    """Synthesise a Verilog export with Yosys. With `route`, place and time it with nextpnr too.

    `passed` is false if it does not fit, or misses a clock that the export was asked for.
    """
    return report_of(measuring.synth(_stored(path), part, route), summary.synthesis)


def bitstream(path: AnyPath) -> Report:
    """Build a Verilog export that has a board. The bitstream is `file`, inside the export.

    `passed` is false, and there is no file, if the design does not fit or misses its clock.
    """
    return report_of(building.bitstream(_stored(path)), summary.bitstream)


def bench(path: AnyPath, *, device: AnyDevice = None) -> Report:
    """Time a SPIR-V, WebGPU or C export from host array to host array, and kernel by kernel."""
    return report_of(measuring.bench(_stored(path), _device(device)), summary.timing)


def tune(
    path: AnyPath,
    *,
    tries: int = 8,
    device: AnyDevice = None,
    seconds: float | None = None,
    keep: AnyPath | None = None,
) -> Report:
    """Time `tries` schedules of each layer on a device, and keep the fastest in the export.

    The search stops after `seconds`. Its results join the file `keep`, for the option `tuning`.
    """
    result = measuring.tune(
        _stored(path), plain(tries), _device(device), plain(seconds), _path(keep)
    )
    return report_of(result, summary.tuning)
