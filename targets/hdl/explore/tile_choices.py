"""Lists the tiles and adder graphs with which a convolution or a pool can meet an interval."""

from collections.abc import Iterator, Sequence
from functools import cache, lru_cache

import numpy as np

from hwexport.ir.factors import ceil_div
from hwexport.ir.graph import Graph, Node
from hwexport.ir.ops.reductions import Conv, Pool
from hwexport.ir.ops.window import Geometry
from hwexport.targets.hdl.dataflow.folds import LoopNest
from hwexport.targets.hdl.dataflow.loops import ScanLoop
from hwexport.targets.hdl.dataflow.lowering import TileChoice
from hwexport.targets.hdl.dataflow.tiles import tilings
from hwexport.targets.hdl.request import Request
from hwexport.targets.hdl.unrolled.layer import UnrolledLayer, fusable_rescale
from hwexport.targets.hdl.unrolled.size import MAX_OPERATIONS

_MAX_CYCLES = 32
"""With more cycles for a pixel, multipliers are always smaller than an adder graph."""
_FOLDING_KEYS = "output_lanes", "input_lanes", "weight_memory"

_layer = lru_cache(maxsize=1024)(UnrolledLayer)
"""A layer keeps its circuit, so all intervals of a search or a ladder share it."""


class TileChoices:
    def __init__(self, graph: Graph, loops: Sequence[ScanLoop], request: Request) -> None:
        self._graph = graph
        self._request = request
        self._in_loops = {node for loop in loops for node in loop.nodes}
        self.can_be_tiled = cache(self._can_be_tiled)
        self.choices = cache(self._choices)

    def _is_configured(self, node: Node) -> bool:
        """Whether the config asks for something that only a folded layer has."""
        chosen = self._request.chosen
        return chosen(node, "multipliers") == "dsp" or any(chosen(node, k) for k in _FOLDING_KEYS)

    def _can_be_tiled(self, node: Node) -> bool:
        op = node.op
        if node in self._in_loops or self._graph.has_parameters:
            return False
        if isinstance(op, Pool):
            return not LoopNest(node).is_global
        if not isinstance(op, Conv) or self._is_configured(node):
            return False
        return bool(np.count_nonzero(op.weights) <= MAX_OPERATIONS)

    def why_not_wide(self, node: Node) -> str | None:
        """Why the node takes a cycle for each row of its operands and its result, if it must."""
        if self._in_loops:
            return "the model has a recurrent loop"
        if self._graph.has_parameters:
            return "reloadable weights cannot be wired in"
        if not isinstance(node.op, Conv) or self.can_be_tiled(node):
            return None
        if self._is_configured(node):
            return "the config folds it"
        return f"an adder graph has at most {MAX_OPERATIONS:,} weights"

    def can_be_wide(self, node: Node) -> bool:
        return self.why_not_wide(node) is None

    def _layers(self, conv: Node, cycles: int) -> Iterator[UnrolledLayer]:
        """The graph that takes whole inputs, and the one with the narrowest digits."""
        fabric = self._request.fabric
        rescale = fusable_rescale(self._graph, conv)
        if rescale and (rescale in self._in_loops or self._is_configured(rescale)):
            rescale = None
        bits = _layer(conv, None, 1, fabric).operand.bits
        for digits in dict.fromkeys([1, ceil_div(bits, ceil_div(bits, cycles))]):
            for fused in dict.fromkeys([rescale, None]):
                if (layer := _layer(conv, fused, digits, fabric)).is_possible:
                    yield layer

    def _choices(self, node: Node, ii: int) -> list[TileChoice]:
        op = node.op
        if not self.can_be_tiled(node):
            return []
        assert isinstance(op, Conv | Pool)
        found = []
        is_needed = LoopNest(node).rows > ii  # multipliers take a cycle for each input pixel
        for tiling in tilings(Geometry.of(op.window, node.inputs[0].shape), ii):
            cycles = ii // tiling.tiles
            if isinstance(op, Pool) and self.can_be_wide(node):
                found.append(TileChoice(tiling))
            is_allowed = self.can_be_wide(node) or tiling.pixels == 1
            if isinstance(op, Conv) and (cycles <= _MAX_CYCLES or is_needed) and is_allowed:
                found += (TileChoice(tiling, layer) for layer in self._layers(node, cycles))
        return found
