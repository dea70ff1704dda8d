"""Finds the initializers that `--train` names, and makes them inputs of the model."""

from collections.abc import Collection, Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import Literal

import numpy as np
import onnx
from onnx import helper, numpy_helper

from hwexport.errors import InputError
from hwexport.frontend import nodes
from hwexport.frontend.patches import TRAINED
from hwexport.frontend.source import Source
from hwexport.ir.graph import Array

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
_QUANTIZERS = frozenset({"QuantizeLinear", "DequantizeLinear", "Quant", "IntQuant", "BipolarQuant"})
_CARRIERS = _QUANTIZERS | {
    *("Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze")
}
"""These can stand between an initializer and its layer."""
_RECURRENT = "GRU", "LSTM", "RNN"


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
        for field in (graph.initializer, graph.input):
            for item in [x for x in field if x.name in self.tensors]:
                field.remove(item)
        graph.input.extend(nodes.value_info(name, x.array) for name, x in self.tensors.items())
        index = _WeightIndex(graph)
        for node in graph.node:
            if node.op_type in _CONVOLUTIONS and index.root(node.input[1]) in self.tensors:
                node.attribute.append(helper.make_attribute(TRAINED, 1))
        return replace(self.source, model=model)


class _WeightIndex:
    """Follows operands back to the constants that they come from, and can separate those."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self.graph = graph
        self.producers = {name: node for node in graph.node for name in node.output}
        self.constants = {tensor.name: tensor for tensor in graph.initializer}
        for node in graph.node:
            if node.op_type == "Constant" and node.attribute[0].name == "value":
                self.constants[node.output[0]] = node.attribute[0].t

    def _is_stored_quantized(self, node: onnx.NodeProto) -> bool:
        is_blocked = any(x.name == "block_size" and x.i for x in node.attribute)
        is_constant = all(name in self.constants for name in node.input if name)
        return node.op_type == "DequantizeLinear" and is_constant and not is_blocked

    def chain(self, name: str) -> list[onnx.NodeProto]:
        """The nodes that carry a tensor to `name`, the last one first."""
        found = []
        while (node := self.producers.get(name)) and node.op_type in _CARRIERS:
            if self._is_stored_quantized(node):
                break
            found.append(node)
            name = node.input[0]
        return found

    def root(self, name: str) -> str:
        return str(chain[-1].input[0]) if (chain := self.chain(name)) else name

    def array(self, root: str) -> Array | None:
        """The floats of a constant. Integers that the file dequantizes count as those floats."""
        if root in self.constants:
            array = numpy_helper.to_array(self.constants[root])
            return array if array.dtype.kind == "f" and array.size else None
        node = self.producers.get(root)
        if not (node and self._is_stored_quantized(node)):
            return None
        codes, scale, *zero = (numpy_helper.to_array(self.constants[x]) for x in node.input if x)
        shape = [1] * codes.ndim
        if scale.size > 1:
            shape[next((x.i for x in node.attribute if x.name == "axis"), 1)] = -1
        centered = codes.astype(float) - sum(x.astype(float).reshape(shape) for x in zero)
        return np.asarray(centered * scale.reshape(shape), scale.dtype)

    def uses(self, name: str) -> Iterator[tuple[str, int]]:
        """The nodes, by their first result, and the operands in which a constant ends."""
        for node in self.graph.node:
            if name not in node.input:
                yield from [(node.output[0], -1)] * (name in nodes.reads(node))
            for slot in (slot for slot, x in enumerate(node.input) if x == name):
                if node.op_type in _CARRIERS and slot == 0:
                    yield from self.uses(node.output[0])
                else:
                    yield node.output[0], slot

    def _new_name(self, name: str) -> str:
        taken = {*self.producers, *self.constants, *(x.name for x in self.graph.input)}
        return next(x for n in range(1, len(taken) + 1) if (x := f"{name}_{n}") not in taken)

    def separate(self, reader: str, slot: int, array: Array) -> str:
        """Give one operand a copy of its constant, and of the nodes that carry it."""
        graph = self.graph
        operand = self.producers[reader].input[slot]
        own = name = self._new_name(self.root(operand))
        graph.initializer.append(numpy_helper.from_array(array, own))
        for node in map(deepcopy, reversed(self.chain(operand))):
            node.input[0] = name
            node.name = node.output[0] = name = self._new_name(node.output[0])
            position = next(n for n, x in enumerate(graph.node) if reader in x.output)
            graph.node.insert(position, node)
        self.producers[reader].input[slot] = name
        return own

    def make_initializer(self, root: str, array: Array) -> None:
        if node := self.producers.get(root):
            self.graph.node.remove(node)
            self.graph.initializer.append(numpy_helper.from_array(array, root))


@dataclass(frozen=True)
class _WeightUse:
    reader: str
    slot: int
    role: Role
    names: tuple[str, ...]
    """Those of its node, of the nodes before it in its layer, and last of the initializer."""


def _candidates(index: _WeightIndex, order: Sequence[onnx.NodeProto]) -> Iterator[_WeightUse]:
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
        elif node.op_type in _CARRIERS and node.input[0] in layers:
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
    order = replace(source, outputs=[output]).needed_nodes()
    found = list(_candidates(_WeightIndex(graph), order))
    recurrent = [nodes.label_of(node) for node in order if node.op_type in _RECURRENT]
    for pattern in patterns:
        if not any(_matches(pattern, x.names) for x in found):
            raise _no_match(pattern, list(dict.fromkeys(x.names[-2] for x in found)))
    chosen = [x for x in found if any(_matches(pattern, x.names) for pattern in patterns)]
    slots = {(x.reader, x.slot) for x in chosen}
    tensors = {}
    for x in chosen:
        index = _WeightIndex(graph)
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
    warnings = (
        f"--train leaves the weights of the recurrent layer {name!r} as they are."
        for name in recurrent
        if any(_matches(pattern, [name]) for pattern in patterns)
    )
    return TrainedChoice(source, tensors, tuple(warnings))


def _no_match(pattern: str, layers: Sequence[str]) -> InputError:
    kinds = "convolution, dense layer or normalisation with float or dequantized weights"
    if not layers:
        return InputError(f"--train has nothing to train: the model has no {kinds}.")
    near = get_close_matches(pattern, layers, cutoff=0.5)
    hint = f"Names like it are {near}, and the" if near else "The"
    return InputError(
        f"--train {pattern!r} matches no {kinds}. {hint} last such layer is {layers[-1]!r}. "
        "'*' trains them all."
    )
