"""Finds the states that a host feeds back from an output to an input, and samples for them."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np

from hwexport.ir.factors import ceil_div
from hwexport.ir.graph import Array, Graph, Node, Value, between
from hwexport.ir.interpreter import run
from hwexport.ir.model import Model
from hwexport.ir.ops.movement import Concat
from hwexport.ir.ops.scan import Scan
from hwexport.ir.traits import Trait

ScanState = tuple[Node, int]
"""A scan, and the index of one of its states."""

_STREAMED_STEPS = 1024
_MAX_EVALUATIONS = 150_000
"""The limit on node evaluations, summed over all frames of a simulated stream."""
_MIN_FRAMES = 8
_GIVEN_EVERY = 7
"""Every seventh sample keeps the state that it came with."""


@dataclass(frozen=True)
class StateLoop:
    """Scan states that a host feeds back, and the tensors between them and their ports."""

    states: frozenset[ScanState]
    values: frozenset[Value]


def _from_input(graph: Graph, x: Value) -> set[Value]:
    """The tensors from an input port to `x`, if only data movement lies between them."""
    path = {x}
    while node := graph.producers.get(x):
        if not node.op.has(Trait.MOVEMENT) or len(node.inputs) > 1:
            return set()
        path.add(x := node.inputs[0])
    return path


def _to_outputs(graph: Graph, x: Value) -> set[Value]:
    """The tensors from `x` to the output ports that it reaches by data movement alone."""
    moves = (node for node in graph.consumers[x] if node.op.has(Trait.MOVEMENT))
    onward = {y for node in moves for y in _to_outputs(graph, node.output)}
    return onward | {x} if onward or x in graph.outputs else set()


def state_loops(graph: Graph) -> list[StateLoop]:
    """States that share a port, as stacked layers or two directions do, are in one loop."""
    found: list[StateLoop] = []
    for node in graph.nodes:
        if not isinstance(node.op, Scan):
            continue
        for index, result in graph.used_outputs(node):
            before = _from_input(graph, node.inputs[index]) if index < node.op.states else set()
            if before and (after := _to_outputs(graph, result)):
                joined = [other for other in found if other.values & (before | after)]
                states = frozenset([(node, index)]).union(*(other.states for other in joined))
                values = frozenset(before | after).union(*(other.values for other in joined))
                found = [other for other in found if other not in joined]
                found.append(StateLoop(states, values))
    return found


def _feedback(model: Model) -> dict[int, int]:
    """For each input that holds a state, the output that a host would feed to it."""
    graph = model.graph
    pairs = {}
    for loop in state_loops(graph):
        inputs = [index for index, x in enumerate(graph.inputs) if x in loop.values]
        outputs = [index for index, y in enumerate(graph.outputs) if y in loop.values]
        ends = [graph.inputs[i] for i in inputs] + [graph.outputs[i] for i in outputs]
        if len(ends) == 2 and ends[0].size == ends[1].size:
            pairs[inputs[0]] = outputs[0]
    input_names, output_names = ([p.name for p in side] for side in (model.inputs, model.outputs))
    for state in (state for state in model.state_ports if state.input in input_names):
        pairs[input_names.index(state.input)] = output_names.index(state.output)
    return pairs


def _frame_steps(graph: Graph, states: Collection[int]) -> int:
    """The fewest positions that a sample adds to a history or a cache, or 1 for any other state."""
    return (
        min(
            node.output.shape[node.op.axis] - x.shape[node.op.axis]
            if (node := next(iter(graph.consumers[x]), None)) and isinstance(node.op, Concat)
            else 1
            for x in (graph.inputs[index] for index in states)
        )
        or 1
    )


def with_streamed_states(
    model: Model, samples: Sequence[Array], from_user: bool
) -> tuple[list[Array], list[Array]]:
    """Replace state inputs that are noise, or the same in all samples, by realistic states.

    The samples are run in order as the frames of a stream, repeatedly if they are few. A state that
    builds up slowly would otherwise overflow its format. The first result has states from all
    rounds. In the second, each sample has the state that it met in the first round.
    """
    pairs = {
        index: output
        for index, output in _feedback(model).items()
        if not from_user or np.all(samples[index] == samples[index][0])
    }
    if len(pairs) in (0, len(samples)):  # with no other input there are no frames
        return list(samples), list(samples)
    graph = model.graph
    count = len(samples[0])
    found, first = list(samples), list(samples)
    ends = [graph.outputs[output] for output in pairs.values()]
    update = replace(between(graph.producers, graph.inputs, ends), inputs=graph.inputs)
    scans = [node.op for node in update.nodes if isinstance(node.op, Scan)]
    evaluations = len(update.nodes) + sum(op.steps * len(op.body.nodes) for op in scans)
    steps = min((op.steps for op in scans), default=0) or _frame_steps(update, pairs)
    wanted = max(ceil_div(_STREAMED_STEPS, steps), count)
    length = min(wanted, max(_MAX_EVALUATIONS // evaluations, _MIN_FRAMES))
    # If one stream through all samples would take too long, several run side by side.
    segment = ceil_div(count, ceil_div(count, length))
    starts = np.arange(0, count, segment)
    repeats = ceil_div(length, segment)
    states = {index: samples[index][starts] for index in pairs}
    if not from_user:
        states = {index: np.zeros_like(state) for index, state in states.items()}
    for index in pairs:
        found[index] = samples[index].astype(np.float64)
        first[index] = found[index].copy()
    for repeat, offset in np.ndindex(repeats, segment):
        frames = (starts + offset) % count
        taken = (frames % repeats == repeat) & (frames % _GIVEN_EVERY > 0)
        for index, state in states.items():
            found[index][frames[taken]] = state[taken]
            if repeat == 0:
                first[index][frames] = state
        inputs = [states.get(i, array[frames]) for i, array in enumerate(samples)]
        for (index, output), y in zip(pairs.items(), run(update, inputs)):
            state = model.outputs[output].restore(np.nan_to_num(y))
            states[index] = model.inputs[index].arrange(state, graph.inputs[index])
    return found, first
