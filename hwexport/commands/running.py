"""`run`: computes an export's or an `.hwx` file's outputs for the user's samples."""

from pathlib import Path

from hwexport.commands.session import Runnable
from hwexport.errors import InputError
from hwexport.io.samples import npz_bytes
from hwexport.io.swap import write_file
from hwexport.ir.graph import Array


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
    if output is not None and output.suffix.lower() not in (".npz", ""):
        raise InputError(f"-o {output} must end in .npz, which is the form that results have.")
    runnable = Runnable(path, on, device, serial, seed)
    samples = runnable.feeder.read(data)
    codes = runnable.feeder.encode(samples, raw)  # bad data is refused before the slow opening
    with runnable.open() as runner:
        arrays = {name: samples.like(y) for name, y in runnable.results(runner, codes, raw).items()}
    if output is not None:
        write_file(output, npz_bytes(arrays))
    return arrays
