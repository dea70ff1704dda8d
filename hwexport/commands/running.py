"""`run`: computes an export's or an `.hwx` file's outputs for the user's samples."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from hwexport.bundle.folder import read_hwx
from hwexport.commands.loading import is_hwx
from hwexport.errors import InputError
from hwexport.io.samples import input_codes, npz_bytes
from hwexport.io.swap import write_file
from hwexport.ir.graph import Array
from hwexport.targets.base import REFERENCE, Engine, ReferenceRunner, Runner
from hwexport.targets.table import open_export


def choose_engine(
    path: Path,
    engines: Sequence[Engine],
    wanted: str | None,
    device: str | None,
    serial: str | None = None,
) -> Engine:
    """Besides `engines`, anything can run on the reference. A serial port implies its engine."""
    allowed = {engine.name: engine for engine in (*engines, REFERENCE)}
    implied = [engine.name for engine in engines if engine.takes_serial and serial is not None]
    name = [*implied, *allowed][0] if wanted is None else wanted
    if name not in allowed:
        raise InputError(f"{path} cannot run on {wanted!r}. Give --on {' or '.join(allowed)}.")
    if device is not None and not allowed[name].takes_device:
        raise InputError(f"This runs on {name}, which has no --device to choose. Leave it out.")
    if serial is not None and not allowed[name].takes_serial:
        raise InputError(f"This runs on {name}, which has no --serial port. Leave it out.")
    return allowed[name]


def run(
    path: Path,
    data: object,
    output: Path | None,
    on: str | None,
    raw: bool,
    device: str | None,
    seed: int = 0,
    serial: str | None = None,
) -> dict[str, Array]:
    if not isinstance(seed, int | np.integer) or seed < 0:
        raise InputError(f"--seed cannot be {seed!r}: it must be a whole number from 0 on.")
    if output is not None and output.suffix.lower() not in (".npz", ""):
        raise InputError(f"-o {output} must end in .npz, which is the form that results have.")
    if is_hwx(path) and not path.is_dir():
        engine = choose_engine(path, (), on, device, serial)
        model = read_hwx(path)
    else:
        target, export = open_export(path)
        engine = choose_engine(path, target.engines, on, device, serial)
        model = export.model
    samples, codes = input_codes(model, data, raw, seed)
    device = serial if engine.takes_serial else device
    runner: Runner
    runner = ReferenceRunner(model) if engine is REFERENCE else target.open(export, engine, device)
    with runner:
        results = runner.run(codes)
    named = model.restore(results) if raw else model.decode(results)
    arrays = {name: np.ascontiguousarray(samples.like(array)) for name, array in named.items()}
    if output is not None:
        write_file(output, npz_bytes(arrays))
    return arrays
