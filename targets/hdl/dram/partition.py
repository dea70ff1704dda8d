"""Divides an integer graph into tasks: layers for the engine, functions, and port transfers."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from hwexport.ir.bounds import width
from hwexport.ir.cost import macs
from hwexport.ir.factors import divisors
from hwexport.ir.graph import Array, Builder, Graph, Node, Value, between
from hwexport.ir.ops.movement import Concat, Reshape, Take
from hwexport.ir.ops.pointwise import Constant, Rescale
from hwexport.ir.ops.reductions import Conv, Reduce
from hwexport.ir.ops.window import WindowAxis
from hwexport.targets.hdl.dram.layers import Layer, Sweep, copy_sweep, sweep_of
from hwexport.targets.hdl.dram.slicing import one_slice, slice_counts
from hwexport.targets.hdl.dram.tasks import FunctionTask, StoredTensor, Task, Transfer

_LARGE_SLICE = 1 << 12
"""A function is not extended if one step would then need a tensor of more elements than this."""
_LARGE_REDUCTION = 1 << 16
_MAX_PICKS = 2048
_MAX_RESCALED_BITS = 32
_FEW_CHANNELS = 4
_NEGLIGIBLE = 0.05


def _operand_bits(node: Node) -> int:
    """The lane width that a convolution needs."""
    op = node.op
    assert isinstance(op, Conv)
    x = node.inputs[0].bounds
    pad_value = int(op.pad_value)
    weights = width(min(int(op.weights.min()), -1), int(op.weights.max()))
    return max(width(min(x.min, pad_value), max(x.max, pad_value)), weights)


def lane_bits(graph: Graph) -> int:
    """8, unless wider convolutions hold more than a small share of the weights or of the MACs."""
    convs = [node for node in graph.nodes if isinstance(node.op, Conv)]
    wide = [node for node in convs if 8 < _operand_bits(node) <= 16]
    for measure in macs, lambda node: node.op.weight_count:
        if sum(map(measure, wide)) > _NEGLIGIBLE * sum(map(measure, convs)):
            return 16
    return 8


def _unfolded(x: Value, sweep: Sweep) -> tuple[Graph, Sweep]:
    """im2col along a line: the graph that does it, and the sweep of its result.

    An image has too few channels to fill the engine's lanes, and its patches have more.
    """
    g = sweep.geometry
    assert sweep.weights is not None
    builder = Builder(integer=True)
    line = Value((g.width, g.channels), x.bounds)
    before, after = (
        [builder.add(Constant(np.array(sweep.pad_value), (n, g.channels)))] if n else []
        for n in (g.x.before, g.x.after)
    )
    padded = builder.add(Concat(0), *before, line, *after) if before or after else line
    taps = builder.add(Take(0, g.x.taps(g.width).ravel() + g.x.before), padded)
    patches = builder.add(Reshape((g.out_width, g.x.kernel * g.channels)), taps)
    geometry = replace(g, width=g.out_width, channels=patches.channels, x=WindowAxis())
    weights = sweep.weights.reshape(len(sweep.weights), g.y.kernel, -1)
    return builder.finish([line], [patches]), replace(sweep, geometry=geometry, weights=weights)


def _in_two_steps(node: Node) -> list[Node]:
    """A reduction over a large image becomes one over lines and one over their results.

    The first can then run band by band.
    """
    op = node.op
    if not isinstance(op, Reduce) or op.axis == len(node.output.shape) - 1:
        return [node]
    (x,) = node.inputs
    length = x.shape[op.axis]
    lines = max(n for n in divisors(length) if n * n <= length)
    if lines == 1 or math.prod(x.shape[op.axis :]) <= _LARGE_REDUCTION:
        return [node]
    builder = Builder(integer=True)
    builder.origin = node.origin
    outer = *x.shape[: op.axis], lines
    inner = x.shape[op.axis + 1 :]
    folded = builder.add(Reshape((*outer, length // lines, *inner)), x)
    partial = builder.add(
        Reshape((*outer, *inner)), builder.add(Reduce(op.kind, op.axis + 1), folded)
    )
    return [*builder.producers.values(), replace(node, inputs=(partial,))]


def _picks(node: Node) -> tuple[Value, Array] | None:
    """For a gather of whole slices, such as the lines of an image: a slice, and which it copies."""
    op = node.op
    if not isinstance(op, Take) or op.axis == len(node.output.shape) - 1:
        return None
    (x,) = node.inputs
    starts = np.arange(math.prod(x.shape[: op.axis]))[:, None] * x.shape[op.axis]
    if starts.size * op.indices.size > _MAX_PICKS:
        return None
    return Value(x.shape[op.axis + 1 :], x.bounds), (starts + op.indices).ravel()


class _Partition:
    def __init__(self, graph: Graph, bits: int) -> None:
        self.graph = graph
        self.bits = bits
        self.tasks: list[Task] = []
        self._tensors = {x: StoredTensor.of(x) for x in graph.inputs}
        self._unreceived = {
            self._tensors[x]: Transfer("input", [], [self._tensors[x]], x.rows, port)
            for port, x in enumerate(graph.inputs)
        }
        self._unsent = dict(enumerate(graph.outputs))
        self._constants: set[Value] = set()
        self._waiting: dict[Value, tuple[Node, Sweep]] = {}
        """Sweeps that will be fused with the rescale that reads them."""
        self._open: dict[Value, Node] = {}
        """The results of the nodes that are being collected into a function."""
        self._counts: set[int] = set()
        for node in graph.nodes:
            self._visit(node)
        self._close()
        for y in graph.outputs:
            if y not in self._tensors:  # a constant
                self._function(between(graph.producers, graph.inputs[:1], [y]), 1)
        self._send()
        self.tasks += self._unreceived.values()

    def _append(self, task: Task) -> None:
        self.tasks += [self._unreceived.pop(x) for x in task.inputs if x in self._unreceived]
        self.tasks.append(task)

    def _send(self) -> None:
        for port, y in list(self._unsent.items()):
            if y in self._tensors:
                self._append(Transfer("output", [self._tensors[y]], [], y.rows, port))
                del self._unsent[port]

    def _results(self, values: Sequence[Value]) -> list[StoredTensor]:
        self._tensors |= {y: StoredTensor.of(y) for y in values}
        return [self._tensors[y] for y in values]

    def _visit(self, node: Node) -> None:
        if self._constants.issuperset(node.inputs):
            self._constants.update(node.outputs)
            return
        x = node.inputs[0]
        keeps_pixels = isinstance(node.op, Reshape) and x.channels == node.output.channels
        if keeps_pixels and x in self._tensors:
            self._tensors[node.output] = self._tensors[x]
        elif (sweep := sweep_of(node)) and self._admits(node, sweep):
            reader = self.graph.sole_consumer(node.output)
            if reader and self._fuses(reader) and self._waiting.keys().isdisjoint(reader.inputs):
                self._waiting[node.output] = node, sweep
            else:
                self._layer(node.label, x, sweep, node.output)
        elif not self._rescale(node):
            self._collect(node)
        self._send()

    def _admits(self, node: Node, sweep: Sweep) -> bool:
        """Whether the engine runs a sweep. If so, its input's range now includes the padding."""
        (x,) = node.inputs
        if isinstance(node.op, Conv) and _operand_bits(node) > self.bits:
            return False
        if isinstance(node.op, Reduce) and x in self._open and x.size <= _LARGE_SLICE:
            return False
        known = self._tensors.get(x) or StoredTensor.of(x)
        ends = known.lo, known.hi, known.lo if sweep.pad_value is None else sweep.pad_value
        if width(min(ends), max(ends)) > self.bits:
            return False
        if x in self._open:
            self._close()
        self._tensors[x].lo = min(ends)
        self._tensors[x].hi = max(ends)
        return True

    def _fuses(self, node: Node) -> bool:
        """Whether a node is a rescale that the engine's lanes can do."""
        op = node.op
        if not isinstance(op, Rescale) or len(node.inputs) > 2:
            return False
        y = node.output
        arrays = *op.multipliers, op.bias, op.shift, op.lo, op.hi
        return (
            all(math.prod(array.shape[:-1]) == 1 for array in arrays)
            and all(x.shape == y.shape and x not in self._constants for x in node.inputs)
            and sorted(x.bounds.bits for x in (*node.inputs, y))[-2] <= _MAX_RESCALED_BITS
        )

    def _rescale(self, node: Node) -> bool:
        """Make a layer of a rescale, with the sweep that waits for it or else with a copy."""
        for swept, x in enumerate(node.inputs):
            if x in self._waiting:
                source, sweep = self._waiting.pop(x)
                if not self._open.keys().isdisjoint(node.inputs):
                    self._close()
                self._layer(source.label, source.inputs[0], sweep, node.output, node, swept)
                return True
        if self._fuses(node) and self._open.keys().isdisjoint(node.inputs):
            for swept, x in enumerate(node.inputs):
                if self._tensors[x].planes(self.bits) == 1:
                    sweep = copy_sweep(x.rows, x.channels, x.bounds)
                    self._layer(node.label, x, sweep, node.output, node, swept)
                    return True
        return False

    def _layer(
        self,
        label: str,
        x: Value,
        sweep: Sweep,
        y: Value,
        rescale: Node | None = None,
        swept: int = 0,
    ) -> None:
        g = sweep.geometry
        source = self._tensors[x]
        is_image = sweep.kind == "dense" and g.channels <= _FEW_CHANNELS and g.x.kernel > 1
        is_alone = x in self.graph.inputs and self.graph.uses(x) == 1
        if is_image and is_alone and self._constants.isdisjoint(self.graph.outputs):
            transfer = self._unreceived[source]
            transfer.front, sweep = _unfolded(x, sweep)
            transfer.steps = g.images * g.height
            source.pixels = transfer.steps * g.out_width
            source.channels = sweep.geometry.channels
        addends = [z for n, z in enumerate(rescale.inputs if rescale else ()) if n != swept]
        inputs = [source, *(self._tensors[z] for z in addends)]
        steps = g.images * g.out_height
        fields = sweep, rescale, swept, self.bits
        self._append(Layer(label, inputs, self._results([y]), steps, *fields))

    def _slice_counts(self, node: Node) -> set[int]:
        constants = (self.graph.producers[x] for x in node.inputs if x in self._constants)
        return slice_counts(node).intersection(*map(self._slice_counts, constants))

    def _collect(self, node: Node) -> None:
        own = self._slice_counts(node)
        size = max(x.size for x in (*node.inputs, *node.outputs))
        stays_alone = own == {1} and size > _LARGE_SLICE and _picks(node) is not None
        if self._open:
            before = max(x.size for n in self._open.values() for x in (*n.inputs, *n.outputs))
            joined = max(before, size) // max(own & self._counts)
            apart = min(before // max(self._counts), size // max(own))
            if stays_alone or (joined > max(_LARGE_SLICE, 2 * apart) and own != self._counts):
                self._close()
        self._counts = own & self._counts if self._open else own
        self._open |= dict.fromkeys(node.outputs, node)
        if stays_alone:
            self._close()

    def _close(self) -> None:
        """End the function that is being collected."""
        graph = self.graph
        nodes = dict.fromkeys(self._open.values())
        results = [
            y
            for y in self._open
            if y in graph.outputs or any(reader not in nodes for reader in graph.consumers[y])
        ]
        self._open = {}
        if results:
            known = dict.fromkeys(x for node in nodes for x in node.inputs if x in self._tensors)
            self._function(between(graph.producers, known, results), max(self._counts))

    def _function(self, graph: Graph, count: int) -> None:
        inputs = [self._tensors[x] for x in graph.inputs]
        labels = (node.label for node in graph.nodes if not isinstance(node.op, Constant))
        outputs = self._results(graph.outputs)
        task = FunctionTask(
            next(labels, "constant"), inputs, outputs, count, one_slice(graph, count)
        )
        if count == len(graph.nodes) == 1 and (picks := _picks(graph.nodes[0])):
            part, indices = picks
            task = replace(
                task, steps=len(indices), graph=Graph((part,), (), (part,)), picks=indices
            )
        self._append(task)


def partition(graph: Graph, bits: int) -> list[Task]:
    """The tasks, in an order in which they can run. `bits` is the width of the engine's lanes."""
    nodes = tuple(part for node in graph.nodes for part in _in_two_steps(node))
    return _Partition(replace(graph, nodes=nodes), bits).tasks
