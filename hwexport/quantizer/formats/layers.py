"""Groups the nodes of a float graph into layers, and finds the tensors that hold masks.

A layer is a convolution with the bias, batch norm, residual add and clamp that follow it. The
integer graph rounds once, at the end of the layer.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from hwexport.ir.graph import Array, Graph, Node, Value
from hwexport.ir.model import Model
from hwexport.ir.ops.floating import Affine, Arithmetic, Clip, Round, Softmax
from hwexport.ir.ops.forest import Forest
from hwexport.ir.ops.movement import Concat
from hwexport.ir.ops.pointwise import Constant, Select
from hwexport.ir.ops.reductions import Conv, Pool, Reduce
from hwexport.ir.traits import Trait
from hwexport.quantizer.formats.spectra import spectrum_widths

_MASK_MAGNITUDE = 1000
"""A constant at least this large may be an attention mask."""


@dataclass(frozen=True)
class LayerStructure:
    names: Mapping[Value, tuple[str, ...]]
    """The ONNX names by which a `LayerRule` reaches each tensor: all those of its layer."""
    fused_addends: frozenset[Value]
    """The tensors that enter an addition without being rounded first."""
    accumulators: frozenset[Value]
    """A layer's sums before any clamp. They can take either sign, whatever calibration saw."""
    masked: frozenset[Value]
    """The tensors that may hold a mask's huge constant beside ordinary values."""
    spectra: Mapping[Value, int]
    """The least width of each tensor around a Fourier transform."""


def is_add(node: Node) -> bool:
    return isinstance(node.op, Arithmetic) and node.op.kind == "add"


def reaches_rounding(graph: Graph, x: Value) -> bool:
    """Whether the model itself rounds or compares `x` before any weights are applied to it."""
    pending = [x]
    seen = {x}
    while pending:
        for node in graph.consumers[pending.pop()]:
            if isinstance(node.op, Round | Forest):
                return True
            op = node.op
            weightless = op.has(Trait.MOVEMENT) or isinstance(op, Affine | Clip | Arithmetic)
            if weightless and node.output not in seen:
                seen.add(node.output)
                pending.append(node.output)
    return False


def mask_entries(array: Array) -> Array:
    """True where an array holds a mask: huge negative values, far from all its other values."""
    least = array.min(where=np.isfinite(array), initial=0)
    masked = array <= least / 4
    has_gap = least <= -10 * _MASK_MAGNITUDE and np.all(masked | (np.abs(array) < -least / 64))
    return np.asarray(masked & has_gap & ~masked.all())


def _passes_masks(node: Node) -> bool:
    """Whether a mask's constant in an operand is still huge in the result."""
    op = node.op
    if isinstance(op, Softmax):
        return op.log
    return op.has(Trait.MOVEMENT) or isinstance(op, Select | Affine | Clip | Pool) or is_add(node)


def _masked_tensors(graph: Graph, samples: Sequence[Array]) -> frozenset[Value]:
    found = {x for x, array in zip(graph.inputs, samples) if mask_entries(array[:256]).any()}
    for node in graph.nodes:
        op = node.op
        constants = [op.data] if isinstance(op, Constant) else []
        constants += op.arrays.values() if isinstance(op, Affine) else []
        huge = any(c.min() <= -_MASK_MAGNITUDE or c.max() >= _MASK_MAGNITUDE for c in constants)
        if huge or (_passes_masks(node) and found.intersection(node.inputs)):
            found.add(node.output)
    return frozenset(found)


def _selects_elements(node: Node) -> bool:
    """Whether the result holds elements of a single operand, and so belongs to its layer."""
    if isinstance(node.op, Pool | Reduce):
        return node.op.kind == "max"
    return node.op.has(Trait.MOVEMENT) and not isinstance(node.op, Concat)


def find_layers(model: Model, samples: Sequence[Array]) -> LayerStructure:
    graph = model.graph
    names: dict[Value, tuple[str, ...]] = {x: (p.name,) for p, x in zip(model.inputs, graph.inputs)}
    depths: dict[Value, int] = defaultdict(int)  # the most convolutions on a path from an input
    fused_addends: set[Value] = set()
    unrounded: set[Value] = set()  # a convolution's sums, up to the end of its layer
    clamped: set[Value] = set()
    held = set(model.delay_lines)
    for node in graph.nodes:
        op = node.op
        depth = max((depths[x] for x in node.inputs), default=0)
        depths.update(dict.fromkeys(node.outputs, depth))
        y = node.outputs[0]
        same_layer: Sequence[Value] = ()  # any other operator starts a layer
        if isinstance(op, Conv | Forest):
            depths[y] += 1
            unrounded.add(y)
        elif is_add(node):
            # Only the deepest accumulator is fused: an earlier one would have to be stored wide.
            private = [x for x in node.inputs if graph.uses(x) == 1 and x not in clamped]
            sums = sorted((x for x in private if x in unrounded), key=depths.__getitem__)
            same_layer = [x for x in private if x not in sums[:-1]]
            fused_addends.update(same_layer)
            if sums:
                unrounded.add(y)
        elif isinstance(op, Affine | Clip):
            same_layer = node.inputs
            if node.inputs[0] in unrounded:
                unrounded.add(y)
            if isinstance(op, Clip) or node.inputs[0] in clamped:
                clamped.add(y)
        elif _selects_elements(node):
            same_layer = node.inputs
        inherited = (name for x in same_layer for name in names[x])
        unique = tuple(dict.fromkeys((*inherited, *node.origin)))
        if held.intersection(node.inputs):  # a delay line is in the layer whose result it holds
            unique = next(names[x] for x in node.inputs if x not in held)
        names.update(dict.fromkeys(node.outputs, unique))
    return LayerStructure(
        names,
        frozenset(fused_addends),
        frozenset(unrounded - clamped),
        _masked_tensors(graph, samples),
        spectrum_widths(graph),
    )
