"""Reads an ONNX file, and pins the shapes of its inputs."""

from collections.abc import Mapping
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from hwexport.errors import InputError
from hwexport.ir.graph import Shape

OLDEST_OPSET = 7


def read_onnx(path: Path) -> onnx.ModelProto:
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    except DecodeError:
        raise InputError(
            f"{path} is not an ONNX model, or it is cut short. Export or copy it again."
        ) from None
    if not model.graph.output:
        raise InputError(f"{path} is not an ONNX model: it holds no graph with an output.")
    try:
        onnx.load_external_data_for_model(model, str(path.parent))
    except (OSError, ValueError, onnx.checker.ValidationError) as error:
        raise InputError(
            f"{path} keeps its weights in another file, which cannot be read: {error}\n"
            "Put that file beside the model."
        ) from None
    return model


def check_opset(version: int, operators: set[str]) -> None:
    """An older opset will do, if none of the model's operators has changed since."""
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
    pinned = {
        dim.dim_param: 1 for info in inputs for dim in info.type.tensor_type.shape.dim[:1]
    }  # a symbolic batch
    for info in inputs:
        pinned.update(
            zip((d.dim_param for d in info.type.tensor_type.shape.dim), shapes.get(info.name, ()))
        )
    pinned = {**pinned, **dims}
    pinned.pop("", None)
    return {
        info.name: tuple(shapes[info.name]) if info.name in shapes else _declared(info, pinned)
        for info in inputs
    }


def _declared(info: onnx.ValueInfoProto, pinned: Mapping[str, int]) -> Shape | str:
    way_out = f"--shape {info.name}=1x3x64x64, with its real sizes"
    if not info.type.tensor_type.HasField("shape"):
        return f"Input {info.name!r} has no shape. Give it as {way_out}."
    shape = []
    for axis, dim in enumerate(info.type.tensor_type.shape.dim):
        size = dim.dim_value if dim.HasField("dim_value") else pinned.get(dim.dim_param, -1)
        if size < 0 and axis:
            pin = f"--dim {dim.dim_param}=N or " if dim.dim_param else ""
            return f"Axis {axis} of input {info.name!r} has no fixed size. Give {pin}{way_out}."
        shape.append(1 if size < 0 else size)
    return tuple(shape)
