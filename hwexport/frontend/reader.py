"""Reads an ONNX file, checks its opset, and gives each input a static shape."""

import re
from collections.abc import Mapping
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from hwexport.errors import InputError
from hwexport.frontend.limits import check_model
from hwexport.ir.graph import Shape

OLDEST_OPSET = 7

_MAX_BYTES = 1 << 31
_OTHER_KINDS = {
    rb"\Z": "it is empty. Export or copy it again",
    rb"version .*git-lfs": "it is a Git LFS pointer. Fetch the model with `git lfs pull`",
    rb"PK\x03\x04": "it is a ZIP archive. Export a PyTorch or Keras model to ONNX first",
    rb".{4}TFL3": "it is a TensorFlow Lite model. Convert it to ONNX first",
    rb"\x89HDF": "it is an HDF5 file. Export a Keras model to ONNX first",
    rb"(?i)\s*<(!doctype|html)": "it is a web page. Download the raw file",
}


def _parsed(path: Path) -> onnx.ModelProto:
    try:
        if path.is_char_device() or path.stat().st_size >= _MAX_BYTES:
            raise InputError(f"{path} is not an ONNX model: that is a file of less than 2 GiB.")
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    try:
        if (model := onnx.load_model_from_string(data)).graph.output:
            return model
        cause = "it holds no graph with an output. Export or copy it again"
    except DecodeError:
        cause = "it is cut short, damaged, or nested over 30 graphs deep. Export or copy it again"
    known = (text for start, text in _OTHER_KINDS.items() if re.match(start, data[:64], re.DOTALL))
    raise InputError(f"{path} is not an ONNX model: {next(known, cause)}.")


def read_onnx(path: Path) -> onnx.ModelProto:
    model = _parsed(path)
    check_model(model)
    try:
        onnx.load_external_data_for_model(model, str(path.parent))
    except (OSError, ValueError, onnx.checker.ValidationError) as error:
        raise InputError(
            f"{path} keeps its weights in another file, which cannot be read: {error}\n"
            "Put that file in the model's folder. Files outside it, and links, are not read."
        ) from None
    return model


def check_opset(version: int, operators: set[str]) -> None:
    """An opset before 7 is accepted if none of the model's operators changed up to opset 7."""
    newest = onnx.defs.onnx_opset_version()
    known = (name for name in operators if onnx.defs.has(name, OLDEST_OPSET))
    if any(version < onnx.defs.get_schema(name, OLDEST_OPSET).since_version for name in known):
        raise InputError(
            f"The model has opset {version}, and the oldest supported is {OLDEST_OPSET}. "
            "Export it again, or raise it with onnx.version_converter."
        )
    if version > newest:
        raise InputError(
            f"The model has opset {version}, and the installed onnx package knows up to {newest}. "
            "Upgrade onnx, or export the model for an older opset."
        )


def input_shapes(
    inputs: list[onnx.ValueInfoProto], dims: Mapping[str, int], shapes: Mapping[str, Shape]
) -> dict[str, Shape | str]:
    """Each input's shape, or the message that says why it has none."""
    names = [info.name for info in inputs]
    symbols = {dim.dim_param for info in inputs for dim in info.type.tensor_type.shape.dim} - {""}
    for flag, given, known in ("--dim", dims, sorted(symbols)), ("--shape", shapes, names):
        for name in set(given) - set(known):
            raise InputError(f"{flag} names {name!r}, but the model has {known or 'none'}.")
    axes = {info.name: info.type.tensor_type.shape.dim for info in inputs}
    # A symbolic first axis is a batch of one, unless --shape or --dim gives its size.
    pinned = {dim.dim_param: 1 for name in names for dim in axes[name][:1]}
    for name in names:
        pinned.update(zip((dim.dim_param for dim in axes[name]), shapes.get(name, ())))
    pinned.update(dims)
    pinned.pop("", None)
    return {
        info.name: tuple(shapes[info.name]) if info.name in shapes else _declared(info, pinned)
        for info in inputs
    }


def _declared(info: onnx.ValueInfoProto, pinned: Mapping[str, int]) -> Shape | str:
    remedy = f"--shape {info.name}=1x3x64x64, with its real sizes"
    if not info.type.tensor_type.HasField("shape"):
        return f"Input {info.name!r} has no shape. Give it as {remedy}."
    shape = []
    for axis, dim in enumerate(info.type.tensor_type.shape.dim):
        size = dim.dim_value if dim.HasField("dim_value") else pinned.get(dim.dim_param, -1)
        if size < 0 and axis:
            pin = f"--dim {dim.dim_param}=N or " if dim.dim_param else ""
            return f"Axis {axis} of input {info.name!r} has no fixed size. Give {pin}{remedy}."
        shape.append(1 if size < 0 else size)
    return tuple(shape)
