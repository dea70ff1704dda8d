"""Finds the initializers that `--train` names, and makes them inputs of the model."""

from collections.abc import Collection, Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import Literal

import numpy as np
import onnx
from onnx import helper

from hwexport.errors import InputError
from hwexport.frontend import nodes
from hwexport.frontend.patches import TRAINED
from hwexport.frontend.source import Source
from hwexport.ir.graph import Array
from hwexport.training.frozen import frozen_layers, frozen_notes
from hwexport.training.initializers import CARRIERS, WeightIndex
from hwexport.training.qoperators import QOPERATORS, expand_qoperators

Role = Literal["weights", "gain", "bias"]

_CONVOLUTIONS = "Conv", "ConvTranspose"
_NORMALIZATIONS = "Batch", "Group", "Instance", "Layer", "RMS", "SimplifiedLayer"
_LAYERS: dict[str, dict[int, Role]] = {
    **{name: {1: "weights", 2: "bias"} for name in _CONVOLUTIONS},
    **{f"{name}Normalization": {1: "gain", 2: "bias"} for name in _NORMALIZATIONS},
    "Gemm": {0: "weights", 1: "weights", 2: "bias"},
    "MatMul": {0: "weights", 1: "weights"},
}
_AFTER_LAYERS: dict[str, Role] = {"Add": "bias", "Mul": "gain"}
"""Exporters write a layer's bias, and the gain of a normalisation, as nodes of their own."""


def _read_names(graph: onnx.GraphProto) -> set[str]:
    return {*(x.name for x in graph.output), *(x for node in graph.node for x in nodes.reads(node))}


def _remove_constants(graph: onnx.GraphProto, names: Collection[str]) -> None:
    """Older files list their initializers among the inputs too."""
    for field in (graph.initializer, graph.input):
        for item in [x for x in field if x.name in names]:
            field.remove(item)


@dataclass(frozen=True)
class ChosenTensor:
    array: Array
    role: Role


@dataclass(frozen=True)
class TrainedChoice:
    source: Source
    """The same function as the user's file, in which each of `tensors` is a float initializer."""
    tensors: dict[str, ChosenTensor]
    warnings: tuple[str, ...]

    def without(self, unreached: Sequence[str]) -> "TrainedChoice":
        tensors = {name: x for name, x in self.tensors.items() if name not in unreached}
        cause = f"no gradient reaches {list(unreached)} from the output"
        if not tensors:
            raise InputError(
                f"--train has nothing to train: {cause}. Name later layers, or an earlier tensor "
                "with --outputs."
            )
        warning = f"--train leaves some weights as they are, since {cause}."
        return replace(self, tensors=tensors, warnings=(*self.warnings, warning))

    def with_weight_inputs(self) -> Source:
        model = deepcopy(self.source.model)
        graph = model.graph
        _remove_constants(graph, self.tensors)
        graph.input.extend(nodes.value_info(name, x.array) for name, x in self.tensors.items())
        index = WeightIndex(graph)
        for node in graph.node:
            if node.op_type in _CONVOLUTIONS and index.root(node.input[1]) in self.tensors:
                node.attribute.append(helper.make_attribute(TRAINED, 1))
        return replace(self.source, model=model)


@dataclass(frozen=True)
class _WeightUse:
    reader: str
    slot: int
    role: Role
    names: tuple[str, ...]
    """Those of its node, of the nodes before it in its layer, and last of the initializer."""


def _candidates(index: WeightIndex, order: Sequence[onnx.NodeProto]) -> Iterator[_WeightUse]:
    layers: dict[str, tuple[str, ...]] = {}  # the tensors that a gain or a bias may follow
    for node in order:
        arrays = [index.array(index.root(name)) for name in node.input]
        names: tuple[str, ...] = (nodes.label_of(node),)
        roles: dict[int, Role] = {}
        if node.op_type in _LAYERS:
            roles = _LAYERS[node.op_type]
        elif node.op_type in _AFTER_LAYERS:
            for slot, other in (0, node.input[1]), (1, node.input[0]):
                array = arrays[slot]
                if array is not None and other in layers and _is_vector(array, layers[other]):
                    roles = {slot: _AFTER_LAYERS[node.op_type]}
                    names += layers[other]
        elif node.op_type in CARRIERS and node.input[0] in layers:
            layers[node.output[0]] = layers[node.input[0]]
        elif node.op_type == "Div" and arrays[1] is None:  # a normalisation that is written out
            layers[node.output[0]] = ()
        for slot, role in roles.items():
            array = arrays[slot] if slot < len(arrays) else None
            if array is None or (node.op_type == "Mul" and array.size == 1):
                continue
            layers[node.output[0]] = names
            yield _WeightUse(node.output[0], slot, role, (*names, index.root(node.input[slot])))


def _is_vector(array: Array, layer: Collection[str]) -> bool:
    """A matrix would be a mask or a table of positions. A lone number needs a layer before it."""
    return array.size == max(array.shape, default=1) and (array.size > 1 or bool(layer))


def _matches(pattern: str, names: Sequence[str]) -> bool:
    return any(name == pattern or fnmatchcase(name, pattern) for name in names)


def choose_tensors(source: Source, patterns: Sequence[str], output: str) -> TrainedChoice:
    """The weights, gains and biases of the matching layers before `output`.

    Layers that share an initializer go on sharing it if all are trained. Exporters also merge
    arrays that merely are equal, such as untrained gains, so those are separated.
    """
    source = replace(source, model=deepcopy(source.model))
    graph = source.model.graph
    part = replace(source, outputs=[output])
    read_before = _read_names(graph)

    def is_named(node: onnx.NodeProto) -> bool:
        return any(_matches(pattern, [nodes.label_of(node)]) for pattern in patterns)

    expand_qoperators(graph, filter(is_named, part.needed_nodes()))
    order = part.needed_nodes()
    found = list(_candidates(WeightIndex(graph), order))
    frozen = frozen_layers(source.model, order, {(x.reader, x.slot) for x in found})
    for pattern in patterns:
        if not any(_matches(pattern, x.names) for x in found):
            named = [x for x in frozen if _matches(pattern, x.names)]
            raise _no_match(pattern, _layer_names(found, order), frozen_notes(named))
    chosen = [x for x in found if any(_matches(pattern, x.names) for pattern in patterns)]
    slots = {(x.reader, x.slot) for x in chosen}
    tensors = {}
    for x in chosen:
        index = WeightIndex(graph)
        name = index.root(index.producers[x.reader].input[x.slot])
        array = index.array(name)
        assert array is not None
        if not np.isfinite(array).all():
            raise InputError(f"--train cannot train {name!r}, which holds NaN or infinity.")
        uses = set(index.uses(name))
        if len(uses) > 1 and (not uses <= slots or np.all(array == array.flat[0])):
            name = index.separate(x.reader, x.slot, array)
        else:
            index.make_initializer(name, array)
        tensors[name] = ChosenTensor(array, x.role)
    replaced = read_before - _read_names(graph)  # such as the integers of dequantized weights
    _remove_constants(graph, replaced & {x.name for x in graph.initializer})
    named = [x for x in frozen if any(_matches(pattern, x.names) for pattern in patterns)]
    return TrainedChoice(source, tensors, frozen_notes(named))


def _layer_names(found: Sequence[_WeightUse], order: Sequence[onnx.NodeProto]) -> list[str]:
    own = {x.names[-2] for x in found}
    labels = (
        nodes.label_of(x) for x in order if x.op_type in QOPERATORS or nodes.label_of(x) in own
    )
    return list(labels)


def _no_match(pattern: str, layers: Sequence[str], frozen: Sequence[str]) -> InputError:
    if frozen:
        others = (
            f"Name another layer, such as {layers[-1]!r}."
            if layers
            else "Export a model with a dense layer or a convolution."
        )
        return InputError(
            f"--train {pattern!r} matches nothing that it can train. {' '.join(frozen)} {others}"
        )
    kinds = "convolution, dense layer or normalisation with weights of its own"
    if not layers:
        return InputError(f"--train has nothing to train: the model has no {kinds}.")
    near = get_close_matches(pattern, layers, cutoff=0.5)
    hint = f"Names like it are {near}, and the" if near else "The"
    return InputError(
        f"--train {pattern!r} matches no {kinds}. {hint} last such layer is {layers[-1]!r}. "
        "'*' trains them all."
    )
