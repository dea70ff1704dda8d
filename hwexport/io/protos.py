"""Lets a model in memory take the same path through the commands as a file does."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from hwexport.errors import Error, InputError

if TYPE_CHECKING:
    import onnx

_NAME = "The ModelProto"


def _serialized(model: object) -> bytes:
    import onnx  # it is slow to load, and running an export does without it
    from google.protobuf.message import EncodeError

    if not isinstance(model, onnx.ModelProto):
        raise InputError(
            f"A model is a path or an onnx.ModelProto, and this is a {type(model).__name__}. From "
            "PyTorch, give torch.onnx.export(module, inputs).model_proto."
        )
    if any(x.data_location == x.EXTERNAL for x in model.graph.initializer):
        raise InputError(
            f"{_NAME} was loaded without the weights that it keeps in another file. Give the "
            "model's path, or load it with load_external_data=True."
        )
    try:
        return bytes(model.SerializeToString())
    except (EncodeError, ValueError):
        raise InputError(
            f"{_NAME} is past 2 GiB. Save it with save_as_external_data=True, and give its path."
        ) from None


@contextmanager
def model_file(model: "str | os.PathLike[str] | onnx.ModelProto") -> Iterator[Path]:
    """A `ModelProto` is a temporary `model.onnx`, so the caller's object is never changed."""
    if isinstance(model, str | os.PathLike):
        yield Path(model)
        return
    with tempfile.TemporaryDirectory(prefix="hwexport-") as folder:
        path = Path(folder, "model.onnx")
        path.write_bytes(_serialized(model))
        try:
            yield path
        except Error as error:
            error.args = (str(error).replace(str(path), _NAME),)
            raise
