"""Keeps a model's states inside a folded design.

The history of a causal window stays in that window's line buffer, if time is the outermost axis of
the stream. Any other state returns from its output to its input through a FIFO.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from hwexport.ir.graph import Graph, Node, Value
from hwexport.ir.ops.movement import Concat, Take
from hwexport.ir.ops.reductions import Conv, Pool
from hwexport.ir.ops.window import WindowAxis, is_padded
from hwexport.targets.hdl.dataflow.addressing import EndlessAxis
from hwexport.targets.hdl.dataflow.network import Network, NetworkBuilder
from hwexport.targets.hdl.dataflow.stages.movement import Fifo
from hwexport.targets.hdl.dataflow.stages.preset import Preset
from hwexport.targets.hdl.devices.families import Fabric


def _outermost(x: Value) -> int:
    """The first axis with several positions."""
    return next(axis for axis, n in enumerate(x.shape) if n > 1)


def _endless_window(node: Node, frame: Value, length: int, initial: int) -> Node | None:
    """`node` on the frame alone, if it is a window that can keep so long a history itself."""
    op = node.op
    if not isinstance(op, Conv | Pool):
        return None
    index = _outermost(node.inputs[0]) - (len(frame.shape) - 1 - len(op.window))
    if not 0 <= index < len(op.window) or any(x != WindowAxis() for x in op.window[:index]):
        return None
    own = op.window[index]
    if own.before or own.after or length >= own.span:
        return None
    if is_padded(op.window) and op.pad_value != initial:
        return None
    endless = EndlessAxis(own.kernel, own.stride, own.dilation, length)
    window = *op.window[:index], endless, *op.window[index + 1 :]
    return replace(node, op=replace(op, window=window, pad_value=initial), inputs=(frame,))


def _line_buffer(graph: Graph, x: Value, y: Value, initial: int) -> dict[Node, Node | None]:
    """The nodes to replace or drop so that the state from `x` to `y` needs no stages of its own."""
    joined = graph.sole_consumer(x)
    kept = graph.producers.get(y)
    if not (joined and isinstance(joined.op, Concat) and joined.inputs[:-1] == (x,)):
        return {}
    if not (kept and isinstance(kept.op, Take) and kept.inputs == joined.outputs):
        return {}
    latest = np.arange(joined.output.shape[joined.op.axis])[-x.shape[joined.op.axis] :]
    if kept.op.axis != joined.op.axis or not np.array_equal(kept.op.indices, latest):
        return {}
    axis = joined.op.axis
    if graph.uses(y) > 1 or joined.output in graph.outputs or axis != _outermost(joined.output):
        return {}
    readers = (node for node in graph.consumers[joined.output] if node is not kept)
    frame = joined.inputs[1]
    windows = {node: _endless_window(node, frame, x.shape[axis], initial) for node in readers}
    return windows | {joined: None, kept: None} if all(windows.values()) else {}


def with_line_buffers(graph: Graph, initials: Sequence[int]) -> tuple[Graph, list[int]]:
    """The graph without the histories that windows keep, and the other states' initial codes."""
    if not initials:
        return graph, []
    count = len(initials)
    changes: dict[Node, Node | None] = {}
    others = []
    for x, y, initial in zip(graph.inputs[-count:], graph.outputs[-count:], initials):
        if found := _line_buffer(graph, x, y, initial):
            changes |= found
        else:
            others.append((x, y, initial))
    return Graph(
        (*graph.inputs[:-count], *(x for x, _, _ in others)),
        tuple(filter(None, (changes.get(node, node) for node in graph.nodes))),
        (*graph.outputs[:-count], *(y for _, y, _ in others)),
    ), [initial for _, _, initial in others]


def recurrent_values(graph: Graph, count: int) -> set[Value]:
    """The values on the paths from any of the last `count` inputs to that state's own output."""
    found = set[Value]()
    for x, y in zip(graph.inputs[::-1][:count], graph.outputs[::-1]):
        onward = {x}
        back = {y}
        for node in graph.nodes:
            if onward.intersection(node.inputs):
                onward.update(node.outputs)
        for node in reversed(graph.nodes):
            if back.intersection(node.outputs):
                back.update(node.inputs)
        found |= onward & back
    return found


def close_states(network: Network, initials: Sequence[int], fabric: Fabric, interval: int) -> None:
    """Join the last outputs to the last inputs, in a network that has not been scheduled yet."""
    for initial in reversed(initials):
        before = network.inputs.pop()
        after = network.outputs.pop()
        back = NetworkBuilder(fabric, interval)
        returning = back.recut(after, before.channels, before.lanes)
        preset = Preset("state", fabric, [returning], before, initial)
        store = Fifo.before(preset, returning)
        preset.inputs = [store.output]
        for stage in back.network.stages:
            stage.label = preset.label
        network.states[preset] = store
        network.stages = [store, preset, *network.stages, *back.network.stages]
        network.views |= back.network.views
