"""The arguments and flags that several commands share."""

import functools
import inspect as signatures
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

ModelArgument = Annotated[
    Path, Argument(metavar="MODEL", help="An .onnx or .hwx file.", readable=False)
]
FolderArgument = Annotated[Path, Argument(metavar="DIR", help="An export folder.", readable=False)]
OutputOption = Annotated[
    Path | None,
    Option(
        "-o",
        "--output",
        metavar="DIR",
        help="The export folder. By default it is named after the model.",
    ),
]
DeviceOption = Annotated[str | None, Option(metavar="NAME|INDEX", help="The Vulkan device.")]
SerialOption = Annotated[
    str | None, Option(metavar="PORT", help="The board's serial port, such as /dev/ttyUSB1.")
]
PartOption = Annotated[
    str | None,
    Option("--part", metavar="PART", help="The FPGA, such as xc7z020, lfe5u-85f-8 or ice40up5k."),
]
VerifyOption = Annotated[bool, Option("--verify", help="Verify the export once it is written.")]
JsonOption = Annotated[bool, Option("--json", help="Print one JSON object.")]


def _model_option(kind: Any, name: str, metavar: str | None, text: str) -> signatures.Parameter:
    flag = "--" + name.replace("_", "-")
    option = Option(flag, metavar=metavar, help=text)
    return signatures.Parameter(
        name,
        signatures.Parameter.KEYWORD_ONLY,
        default=None,
        annotation=Annotated[kind | None, option],
    )


_MODEL_OPTIONS = [
    _model_option(
        Path, "calib", "DATA", "Calibration samples: .npz, .npy, .csv or ONNX test data."
    ),
    _model_option(
        list[str],
        "input_range",
        "[INPUT=]LO:HI",
        "Without --calib, the range of the random samples (default -1:1).",
    ),
    _model_option(
        list[str],
        "input_format",
        "[INPUT=]FORMAT",
        "Fix a port: uintN or intN (with *SCALE), Qm.n or bipolar.",
    ),
    _model_option(int, "bits", "N", "Activation width, 2 to 16 (default 8)."),
    _model_option(int, "weight_bits", "N", "Weight width, 2 to 16 (default --bits)."),
    _model_option(
        float, "min_sqnr", "DB", "Choose the cheapest widths that reach this output quality."
    ),
    _model_option(bool, "power_of_two", None, "Use plain Qm.n formats only."),
    _model_option(bool, "reloadable", None, "Let `hwexport weights` replace the weights later."),
    _model_option(Path, "config", "FILE.toml", "Any option, and widths and formats per layer."),
    _model_option(list[str], "dim", "NAME=N", "Pin a symbolic dimension."),
    _model_option(list[str], "shape", "INPUT=1x3x64x64", "Replace an input's shape."),
    _model_option(
        list[str], "const", "INPUT=VALUE", "Fix an input to a number, a list or an .npy file."
    ),
    _model_option(
        list[str], "state", "INPUT=OUTPUT", "Keep this output, and feed it to this input next time."
    ),
    _model_option(
        list[str], "continuous", "INPUT:AXIS", "Samples are frames of one signal along this axis."
    ),
    _model_option(str, "outputs", "A,B", "Cut the graph at these tensors."),
    _model_option(
        list[str], "grad", "OUTPUT:INPUT", "Add grad_INPUT, the gradient of the sum of OUTPUT."
    ),
    _model_option(list[str], "train", "PATTERN", "Let the target train the matching layers."),
    _model_option(str, "loss", "cross-entropy|mse", "The loss that --train lowers."),
]


def takes_model_options(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer the options that all commands on a model share, in place of `**options`."""
    *own, _ = signatures.signature(command).parameters.values()

    @functools.wraps(command)
    def wrapper(**arguments: Any) -> None:
        command(**arguments)

    parameters = [*own, *_MODEL_OPTIONS]
    wrapper.__signature__ = signatures.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapper
