"""Reads and writes `.hwx` files: a ZIP of `model.json` and `.npy` arrays. See docs/formats.md."""

import hashlib
import io
import itertools
import json
import zipfile
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import cache
from operator import index
from pathlib import Path
from typing import Any, Literal, get_args, get_origin, get_type_hints

import numpy as np
from pydantic import TypeAdapter

from hwexport.ir.bounds import Bounds, IRError
from hwexport.ir.error_report import ErrorReport
from hwexport.ir.graph import Array, Builder, Graph, MultiResultOp, Node, Op, Value, checked_shape
from hwexport.ir.model import Distribution, Model, Port, State
from hwexport.ir.npy import DAMAGE, read_member
from hwexport.ir.ops.movement import Concat, Reshape, Take, Transpose
from hwexport.ir.ops.pointwise import Binary, BitLength, Constant, Lookup, Rescale, Select, Table
from hwexport.ir.ops.reductions import Conv, MatMul, Pool, Reduce
from hwexport.ir.ops.scan import Scan
from hwexport.ir.ops.window import WindowAxis
from hwexport.ir.parameters import Parameter
from hwexport.ir.training import (
    Loss,
    Phase,
    Prediction,
    TrainedTensor,
    Training,
    Variable,
    verify_training,
)
from hwexport.ir.verifier import is_input_range, verify_interface

VERSION = 4
"""The newest version of `.hwx` files and manifests that this release reads."""

# These names, and the operators' field names, are part of the format.
PRIMITIVES: dict[str, type[Op]] = {
    "binary": Binary,
    "bitlength": BitLength,
    "concat": Concat,
    "constant": Constant,
    "conv": Conv,
    "lookup": Lookup,
    "matmul": MatMul,
    "pool": Pool,
    "reduce": Reduce,
    "rescale": Rescale,
    "reshape": Reshape,
    "scan": Scan,
    "select": Select,
    "table": Table,
    "take": Take,
    "transpose": Transpose,
}

# The attributes that have another name in the file.
_STORED_NAMES = {"pad_value": "fill"}
_FIELD_NAMES = {stored: field for field, stored in _STORED_NAMES.items()}

_SOURCE = "source.onnx"
_MAX_BYTES = 1 << 32
_PARAMETERS = TypeAdapter(tuple[Parameter, ...])
_hints = cache(get_type_hints)


def dumps(model: Model) -> bytes:
    """The bytes of the model's file. Equal models give equal bytes."""
    members: dict[str, bytes] = {}
    document = {
        "format": "hwx",
        "version": model.format_version,
        "inputs": [port.as_dict() for port in model.inputs],
        "outputs": [port.as_dict() for port in model.outputs],
        "warnings": model.warnings,
        "account": asdict(model.error_report),
        "graph": _encode_graph(model.graph, members),
    }
    if model.states:
        document["states"] = [asdict(state) for state in model.states]
    if model.training:
        document["training"] = _encode_training(model.training, members)
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, data in {"model.json": json.dumps(document).encode(), **members}.items():
            entry = zipfile.ZipInfo(name)  # no date, no compression: both vary between machines
            entry.create_system = 3
            archive.writestr(entry, data)
    return buffer.getvalue()


def identity(model: Model) -> bytes:
    """A SHA-256 of a trainable model's phases and ONNX file. Training does not change it."""
    assert model.training
    members: dict[str, bytes] = {}
    phases = [_encode_phase(phase, members) for phase in model.training.phases.values()]
    parts = json.dumps(phases).encode(), *members.values(), model.training.source
    return hashlib.sha256(b"".join(parts)).digest()


def load(path: Path) -> Model:
    """Read a model. Shapes and ranges are inferred again, never taken from the file.

    The message of an `IRError` is a clause, to follow the file's name.
    """
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(entry.file_size for entry in archive.infolist()) > _MAX_BYTES:
                raise IRError("it unpacks to more than 4 GiB")
            document = json.loads(archive.read("model.json"))
            if document["format"] != "hwx":
                raise IRError("it is not an .hwx file")
            if document["version"] > VERSION:
                raise IRError(
                    f"it has format version {document['version']} and this hwexport reads up to "
                    f"{VERSION}; upgrade hwexport"
                )
            model = Model(
                _decode_graph(document["graph"], archive),
                tuple(map(_decode_port, document["inputs"])),
                tuple(map(_decode_port, document["outputs"])),
                tuple(map(str, document["warnings"])),
                TypeAdapter(ErrorReport).validate_python(document["account"]),
                TypeAdapter(tuple[State, ...]).validate_python(document.get("states", ())),
            )
            if "training" in document:
                training = _decode_training(document["training"], archive)
                model = replace(model, graph=training.inference_graph(), training=training)
        verify_interface(model, integer=True)  # the builder has checked each node
    except IRError:
        raise
    except (*DAMAGE, AttributeError) as error:
        raise IRError(f"it is damaged, or not an .hwx file ({error})") from None
    return model


def _encode_phase(phase: Phase, members: dict[str, bytes]) -> dict[str, Any]:
    return {
        "inputs": [port.as_dict() for port in phase.model.inputs],
        "outputs": [port.as_dict() for port in phase.model.outputs],
        "graph": _encode_graph(phase.model.graph, members),
        "reads": phase.reads,
        "writes": phase.writes,
    }


def _decode_phase(entry: dict[str, Any], archive: zipfile.ZipFile) -> Phase:
    model = Model(
        _decode_graph(entry["graph"], archive),
        tuple(map(_decode_port, entry["inputs"])),
        tuple(map(_decode_port, entry["outputs"])),
    )
    verify_interface(model, integer=True)
    return Phase(model, tuple(map(str, entry["reads"])), tuple(map(str, entry["writes"])))


def _encode_training(training: Training, members: dict[str, bytes]) -> dict[str, Any]:
    members[_SOURCE] = training.source
    return {
        **{name: _encode_phase(phase, members) for name, phase in training.phases.items()},
        "variables": [
            {"name": x.name, "lo": x.lo, "hi": x.hi, "codes": _encode(x.codes, members)}
            for x in training.variables
        ],
        "weights": [
            {"port": x.port.as_dict(), "variable": x.variable, "rate_factor": x.rate_factor}
            for x in training.weights
        ],
        "loss": training.loss,
        "classes": training.classes,
        "prediction": asdict(training.prediction),
        "rate": training.rate,
    }


def _decode_training(entry: dict[str, Any], archive: zipfile.ZipFile) -> Training:
    training = Training(
        _decode_phase(entry["infer"], archive),
        _decode_phase(entry["step"], archive),
        _decode_phase(entry["update"], archive),
        tuple(
            Variable(
                str(x["name"]), index(x["lo"]), index(x["hi"]), _decode(x["codes"], Array, archive)
            )
            for x in entry["variables"]
        ),
        tuple(
            TrainedTensor(_decode_port(x["port"]), str(x["variable"]), float(x["rate_factor"]))
            for x in entry["weights"]
        ),
        _decode(entry["loss"], Loss, archive),
        index(entry["classes"]),
        TypeAdapter(Prediction).validate_python(entry["prediction"]),
        float(entry["rate"]),
        archive.read(_SOURCE),
    )
    verify_training(training)
    return training


def _result_attributes(values: Sequence[Value]) -> list[dict[str, Any]]:
    """The attributes of the `result` entry for each of a node's results.

    In the file, every node has one value. That of a scan is the concatenation of its flattened
    results, and a `result` entry slices one of them out.
    """
    starts = itertools.accumulate((y.size for y in values), initial=0)
    return [{"start": start, "shape": list(y.shape)} for start, y in zip(starts, values)]


def _encode_graph(graph: Graph, members: dict[str, bytes]) -> dict[str, Any]:
    number = {x: position for position, x in enumerate(graph.inputs)}
    entries: list[dict[str, Any]] = []

    def add(op: str, inputs: list[int], attributes: dict[str, Any], node: Node) -> int:
        entries.append(
            {"op": op, "inputs": inputs, "attributes": attributes, "origin": node.origin}
        )
        return len(graph.inputs) + len(entries) - 1

    for node in graph.nodes:
        attributes = {
            _STORED_NAMES.get(key, key): _encode(item, members)
            for key, item in node.op.attributes.items()
        }
        own_number = add(node.op.name, [number[x] for x in node.inputs], attributes, node)
        if node.op.parameters:
            entries[-1]["parameters"] = list(map(asdict, node.op.parameters))
        if isinstance(node.op, MultiResultOp):
            slices = _result_attributes(node.outputs)
            for position, y in graph.used_outputs(node):
                number[y] = add("result", [own_number], slices[position], node)
        else:
            number[node.output] = own_number
    return {
        "inputs": [
            {"shape": x.shape, "lo": x.bounds.min, "hi": x.bounds.max} for x in graph.inputs
        ],
        "nodes": entries,
        "outputs": [number[y] for y in graph.outputs],
    }


def _encode(item: Any, members: dict[str, bytes]) -> Any:
    if isinstance(item, np.ndarray):
        magnitude = max(int(item.max()), ~int(item.min()))
        size = next(n for n in (1, 2, 4, 8) if magnitude < 1 << (8 * n - 1))
        buffer = io.BytesIO()
        np.save(buffer, item.astype(f"<i{size}", order="C"), allow_pickle=False)
        name = f"arrays/{len(members)}.npy"
        members[name] = buffer.getvalue()
        return {"array": name}
    if isinstance(item, Graph):
        return {"graph": _encode_graph(item, members)}
    if isinstance(item, WindowAxis):
        return {"slide": asdict(item)}
    if isinstance(item, tuple):
        return [_encode(part, members) for part in item]
    return item


def _decode_port(entry: dict[str, Any]) -> Port:
    shape = checked_shape(entry["shape"])
    axes = tuple(map(int, entry["axes"]))
    name = str(entry["name"]).encode().decode()
    dtype = np.dtype(str(entry["dtype"])).name
    scale: Any = tuple(entry["scale"]) if isinstance(entry["scale"], list) else entry["scale"]
    port = Port(name, dtype, shape, axes, scale, entry["zero_point"], entry["rounding"])
    if (noise := entry.get("noise")) is None:
        return port
    if noise not in get_args(Distribution) or port.is_per_channel or not 2**-32 <= scale <= 1:
        raise IRError(f"it is damaged: the noise port {name!r} has no valid format")
    return replace(port, noise=noise)


def _decode_graph(entry: dict[str, Any], archive: zipfile.ZipFile) -> Graph:
    inputs = []
    for item in entry["inputs"]:
        shape = checked_shape(item["shape"])
        if not is_input_range(index(item["lo"]), index(item["hi"])):
            raise IRError("an input's range is empty or wider than 32 bits")
        inputs.append(Value(shape, Bounds.of(item["lo"], item["hi"]).per_channel(shape)))
    builder = Builder(integer=True)
    values = dict(enumerate(inputs))
    multi_results: dict[int, tuple[Value, ...]] = {}
    for number, node in enumerate(entry["nodes"], len(inputs)):
        if node["op"] == "result":
            (source,) = node["inputs"]
            slices = _result_attributes(multi_results.get(source, ()))
            if node["attributes"] not in slices:
                raise IRError("a node reads a scan, and is not one of its results")
            values[number] = multi_results[source][slices.index(node["attributes"])]
            continue
        op = _decode_op(node, archive)
        operands = (values[source] for source in node["inputs"])
        results = builder.add_all(op, *operands, origin=tuple(map(str, node["origin"])))
        if isinstance(op, MultiResultOp):
            multi_results[number] = results
        else:
            (values[number],) = results
    return builder.finish(inputs, (values[number] for number in entry["outputs"]))


def _decode_op(node: dict[str, Any], archive: zipfile.ZipFile) -> Op:
    kind = PRIMITIVES[node["op"]]
    hints = _hints(kind)
    stored = {_FIELD_NAMES.get(key, key): item for key, item in node["attributes"].items()}
    attributes = {key: _decode(item, hints[key], archive) for key, item in stored.items()}
    if "parameters" in node:
        attributes["parameters"] = _PARAMETERS.validate_python(node["parameters"])
    return kind(**attributes)


def _decode(item: Any, hint: Any, archive: zipfile.ZipFile) -> Any:
    """An attribute from its JSON form. `hint` is the type of the operator's field."""
    match item:
        case {"array": name} if hint == Array:
            return read_member(archive, name).astype(np.int64, casting="safe")
        case {"graph": graph} if hint is Graph:
            return _decode_graph(graph, archive)
        case {"slide": fields} if hint is WindowAxis:
            return WindowAxis(
                **{key: _decode(number, int, archive) for key, number in fields.items()}
            )
        case list() if get_origin(hint) is tuple:
            return tuple(_decode(part, get_args(hint)[0], archive) for part in item)
        case bool() if hint is bool:
            return item
        case int() if hint in (int, float) and not isinstance(item, bool) and abs(item) < 1 << 63:
            return item
        case str() if get_origin(hint) is Literal and item in get_args(hint):
            return item
    raise IRError(f"it is damaged: an attribute cannot hold {item!r:.60}")
