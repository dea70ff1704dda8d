"""Gives each random ONNX node a noise input, and rewrites a model so that onnxruntime reads it too.

The rewritten nodes are plain ONNX of any opset. They share no code with the lowerings, so the check
against onnxruntime covers the draws as well as the rest of the model.
"""

import graphlib
from collections.abc import Collection, Iterable
from copy import copy

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from hwexport.frontend import nodes
from hwexport.frontend.limits import MAX_NESTING

NOISE_ATTRIBUTE = "hwexport_noise"
"""The attribute of a random node that holds the name of its noise port."""
WEIGHT_BITS = 20
"""Multinomial rounds each probability down to this many fractional bits."""
MAX_CLASS_BITS = 16

_RANDOM = (
    "Bernoulli",
    "Multinomial",
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
)
_PARAMETERS = "high", "low", "mean", "scale"
_CAST_LIKE_OPSET = 15


def random_nodes(body: Iterable[onnx.NodeProto]) -> list[onnx.NodeProto]:
    """The random nodes, also of branches and loops."""
    found = (node for node in nodes.every_node(body) if node.op_type in _RANDOM)
    return [node for node in found if not nodes.domain_of(node.domain)]


def _random_functions(model: onnx.ModelProto) -> list[tuple[str, str]]:
    """The functions that draw, even through calls. Empty if they nest too deeply to import."""
    bodies: dict[tuple[str, str], list[onnx.NodeProto]] = {}
    for function in model.functions:
        bodies.setdefault((function.domain, function.name), []).extend(function.node)
    calls = {
        key: {(node.domain, node.op_type) for node in nodes.every_node(body)} & bodies.keys()
        for key, body in bodies.items()
    }
    depths: dict[tuple[str, str], int] = {}
    try:
        for key in graphlib.TopologicalSorter(calls).static_order():
            below = [depths[callee] for callee in calls[key] if callee in depths]
            if below or random_nodes(bodies[key]):
                depths[key] = 1 + max(below, default=0)
    except graphlib.CycleError:
        return []
    return list(depths) if max(depths.values(), default=0) <= MAX_NESTING else []


def _with_functions_inlined(model: onnx.ModelProto) -> onnx.ModelProto:
    """Inline the functions that draw, since each call needs noise of its own."""
    if not (chosen := _random_functions(model)):
        return model
    from onnx.inliner import inline_selected_functions

    try:
        return inline_selected_functions(model, chosen)
    except (RuntimeError, ValueError, onnx.checker.ValidationError):
        return model  # the importer refuses a random node that has no port


def with_noise_names(model: onnx.ModelProto) -> onnx.ModelProto:
    """The model with a `NOISE_ATTRIBUTE` on each random node: `NODE_noise`, made unique."""
    model = _with_functions_inlined(model)
    if not random_nodes(model.graph.node):
        return model
    named = copy(model)
    graph = named.graph
    taken = {item.name for item in (*graph.input, *graph.initializer)}
    taken.update(name for node in nodes.every_node(graph.node) for name in node.output)
    for node in random_nodes(graph.node):
        name = stem = f"{nodes.label_of(node)}_noise"
        number = 1
        while name in taken:
            number += 1
            name = f"{stem}{number}"
        taken.add(name)
        node.attribute.append(helper.make_attribute(NOISE_ATTRIBUTE, name))
    return named


class _Replacement:
    """The nodes that compute one random node's result from its noise input."""

    def __init__(self, node: onnx.NodeProto, noise: str, opset: int) -> None:
        self.node = node
        self.noise = noise
        self.opset = opset
        self.attributes = {x.name: helper.get_attribute_value(x) for x in node.attribute}
        self.nodes: list[onnx.NodeProto] = []

    def add(self, op_type: str, *inputs: str, **attributes: object) -> str:
        name = f"{self.noise}/{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, inputs, [name], name, **attributes))  # type: ignore[arg-type]
        return name

    def constant(self, data: object, dtype: str = "float32") -> str:
        return self.add("Constant", value=numpy_helper.from_array(np.array(data, dtype)))

    def operand(self) -> str:
        return self.add("Cast", self.node.input[0], to=TensorProto.FLOAT)

    def affine(self, scale: float, offset: float) -> str:
        scaled = self.add("Mul", self.noise, self.constant(scale))
        return self.add("Add", scaled, self.constant(offset))

    def category(self) -> str:
        """The first class whose cumulative weight is above the noise's share of the total."""
        shares = self.add("Softmax", self.operand(), axis=1)
        weights = self.add("Floor", self.add("Mul", shares, self.constant(2**WEIGHT_BITS)))
        sums = self.add("Reshape", weights, self.constant([0, 1, -1], "int64"))
        pair = self.constant([[[1, 1]]])
        for bit in range(MAX_CLASS_BITS):  # a prefix sum by doubling, as CumSum needs opset 11
            sums = self.add("Conv", sums, pair, dilations=[1 << bit], pads=[1 << bit, 0])
        noise = self.add("Reshape", self.noise, self.constant([0, -1, 1], "int64"))
        level = self.add("Mul", noise, self.add("GlobalMaxPool", sums))
        above = self.add("Cast", self.add("Greater", sums, level), to=TensorProto.FLOAT)
        return self.add("ArgMax", above, axis=2, keepdims=0)

    def build(self) -> list[onnx.NodeProto]:
        get = self.attributes.get
        kind = self.node.op_type
        if kind == "Multinomial":
            result = self.category()
        elif kind == "Bernoulli":
            result = self.add("Less", self.noise, self.operand())
        elif "Normal" in kind:
            result = self.affine(get("scale", 1), get("mean", 0))
        else:
            result = self.affine(get("high", 1) - get("low", 0), get("low", 0))
        if kind == "Multinomial":
            self.add("Cast", result, to=get("dtype", TensorProto.INT32))
        elif self.node.input and "dtype" not in self.attributes and self.opset >= _CAST_LIKE_OPSET:
            self.add("CastLike", result, self.node.input[0])
        else:
            self.add("Cast", result, to=get("dtype", TensorProto.FLOAT))
        self.nodes[-1].output[0] = self.node.output[0]
        return self.nodes


def reading_noise(
    body: Iterable[onnx.NodeProto], ports: Collection[str], opset: int
) -> list[onnx.NodeProto]:
    """The nodes of `with_noise_names`, with each random one replaced by a function of its port.

    A random node that has none of `ports` affects no output, and stays.
    """
    found = []
    for node in body:
        if not random_nodes([node]):
            found.append(node)
            continue
        changed = copy(node)
        for graph in (item.g for item in changed.attribute if item.HasField("g")):
            inner = [copy(x) for x in reading_noise(graph.node, ports, opset)]
            del graph.node[:]
            graph.node.extend(inner)
        is_named = node.attribute and node.attribute[-1].name == NOISE_ATTRIBUTE
        noise = changed.attribute.pop().s.decode() if is_named else ""
        if noise in ports:
            found += _Replacement(changed, noise, opset).build()
            continue
        for index in reversed(range(len(changed.attribute))):
            if changed.attribute[index].name in _PARAMETERS:  # a bad one aborts onnxruntime
                del changed.attribute[index]
        found.append(changed)
    return found
