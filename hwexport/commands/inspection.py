"""`inspect`: describes an ONNX file, an `.hwx` file or an export folder."""

from pathlib import Path

from hwexport.bundle.folder import MODEL
from hwexport.bundle.manifest import read_typed_manifest
from hwexport.commands.description import ModelDescription, RefusalDescription, list_nodes
from hwexport.commands.loading import Given, add_manifest, load, refuse_model_options
from hwexport.config.options import ModelOptions
from hwexport.errors import Refusal
from hwexport.ir.text import format_graph
from hwexport.targets.table import gather_options, target_of


def _describe_model(path: Path, ir: bool, given: Given) -> ModelDescription:
    model, description, _ = load(path, gather_options(ModelOptions, given), given)
    description.nodes = list_nodes(model)
    description.unsupported = []
    if ir:
        description.ir = format_graph(model.graph)
    return description


def _describe_export(path: Path, ir: bool, given: Given) -> ModelDescription:
    refuse_model_options(path, given)
    target = target_of(path)
    manifest = read_typed_manifest(path, target.figures)
    description = _describe_model(path / MODEL, ir, given)
    add_manifest(description, target, manifest)
    description.top = manifest.top
    return description


def inspect(path: Path, ir: bool, given: Given) -> ModelDescription | RefusalDescription:
    if path.is_dir():
        return _describe_export(path, ir, given)
    try:
        return _describe_model(path, ir, given)
    except Refusal as refusal:
        return RefusalDescription(unsupported=refusal.problems, cut=refusal.cut, error=str(refusal))
