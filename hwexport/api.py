"""The public functions. Each returns what its command prints with `--json`."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hwexport.commands import (
    building,
    exporting,
    inspection,
    ladders,
    measuring,
    reloading,
    running,
    verification,
)
from hwexport.ir.graph import Array

AnyPath = str | os.PathLike[str]
Report = dict[str, Any]


def _path(path: AnyPath | None) -> Path | None:
    return None if path is None else Path(path)


def _name(path: AnyPath | None) -> str | None:
    return None if path is None else os.fspath(path)


def quantize(model: AnyPath, output: AnyPath, **options: Any) -> Report:
    """Save a model's integer graph as an `.hwx` file, which any target can export."""
    return exporting.quantize(Path(model), Path(output), options).as_dict()


def spirv(model: AnyPath, output: AnyPath | None = None, **options: Any) -> Report:
    """Export SPIR-V kernels, their weights, a dispatch plan and a C host to a folder."""
    return exporting.export("spirv", Path(model), _path(output), options).as_dict()


def webgpu(model: AnyPath, output: AnyPath | None = None, **options: Any) -> Report:
    """Export WGSL kernels, a JavaScript module and a demo page to a folder."""
    return exporting.export("webgpu", Path(model), _path(output), options).as_dict()


def verilog(model: AnyPath, output: AnyPath | None = None, **options: Any) -> Report:
    """Export a Verilog pipeline to a folder."""
    return exporting.export("verilog", Path(model), _path(output), options).as_dict()


def ladder(
    model: AnyPath, output: AnyPath | None = None, *, ii: Sequence[int] = (), **options: Any
) -> Report:
    """Plan a Verilog design for each interval of `ii`, and plot cost against speed as SVG."""
    return ladders.ladder(Path(model), _path(output), ii, options).as_dict()


def weights(path: AnyPath, model: AnyPath, output: AnyPath, **options: Any) -> Report:
    """Put a retrained model into a `reloadable` export. The new folder has the same code."""
    return reloading.weights(Path(path), Path(model), Path(output), options).as_dict()


def inspect(path: AnyPath, *, ir: bool = False, **options: Any) -> Report:
    """Describe a model or an export. `unsupported` lists the nodes that cannot be compiled."""
    return inspection.inspect(Path(path), ir, options).as_dict()


def run(
    path: AnyPath,
    input: Any,
    output: AnyPath | None = None,
    *,
    on: str | None = None,
    raw: bool = False,
    seed: int = 0,
    device: str | None = None,
    serial: AnyPath | None = None,
) -> dict[str, Array]:
    """Run an export or an `.hwx` file, and return the outputs by name.

    `input` is a path, a mapping of arrays, or one array. With `raw`, both sides are integer codes.
    A noise port that `input` has no array for is filled from `seed`.
    """
    return running.run(Path(path), input, _path(output), on, raw, device, seed, _name(serial))


def verify(
    path: AnyPath,
    input: Any = None,
    *,
    samples: int | None = None,
    on: str | None = None,
    device: str | None = None,
    serial: AnyPath | None = None,
) -> Report:
    """Compare an export's files with the reference, bit for bit. The verdict is under `passed`."""
    return verification.verify(Path(path), input, samples, on, device, _name(serial)).as_dict()


def synth(path: AnyPath, *, part: str | None = None, route: bool = False) -> Report:
    """Synthesise a Verilog export with Yosys. With `route`, place and time it with nextpnr too.

    `passed` is false if it does not fit, or misses a clock that the export was asked for.
    """
    return measuring.synth(Path(path), part, route).as_dict()


def bitstream(path: AnyPath) -> Report:
    """Build a Verilog export that has a board. The bitstream is `file`, inside the export.

    `passed` is false, and there is no file, if the design does not fit or misses its clock.
    """
    return building.bitstream(Path(path)).as_dict()


def bench(path: AnyPath, *, device: str | None = None) -> Report:
    """Time a SPIR-V or WebGPU export from host array to host array, and kernel by kernel."""
    return measuring.bench(Path(path), device).as_dict()


def tune(
    path: AnyPath,
    *,
    tries: int = 8,
    device: str | None = None,
    seconds: float | None = None,
    keep: AnyPath | None = None,
) -> Report:
    """Time `tries` schedules of each layer on a device, and keep the fastest in the export.

    The search stops after `seconds`. Its results join the file `keep`, for the option `tuning`.
    """
    return measuring.tune(Path(path), tries, device, seconds, _path(keep)).as_dict()
