"""Runs a graph in NumPy. On the integer graph, its results are what every target must match."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
from numpy.typing import DTypeLike

from hwexport.ir.graph import Array, Graph, Value
from hwexport.ir.model import Model

Observer = Callable[[Value, Array], None]

_CHUNK_ELEMENTS = 1 << 19
_MAX_CHUNK_ELEMENTS = 1 << 22


def chunks(graph: Graph, count: int) -> Iterator[slice]:
    """Split `count` samples into chunks, so that memory does not grow with their number.

    Small chunks stay in the cache. A model with many weights gets larger chunks, because each chunk
    reads all the weights.
    """
    largest = max(value.size for value in graph.values)
    weights = sum(node.op.weight_count for node in graph.nodes)
    step = max(1, min(max(weights // 2, _CHUNK_ELEMENTS), _MAX_CHUNK_ELEMENTS) // largest)
    return (slice(start, min(start + step, count)) for start in range(0, count, step))


def run(
    graph: Graph,
    inputs: Sequence[Array],
    observe: Observer | None = None,
    precision: DTypeLike = np.float64,
) -> list[Array]:
    """The outputs for inputs that hold samples on their first axis.

    `observe` sees every value as it is computed. `precision` is the type of float tensors.
    """
    parts = [
        _run_chunk(graph, [array[part] for array in inputs], observe, precision)
        for part in chunks(graph, len(inputs[0]))
    ]
    return [np.concatenate(column) for column in zip(*parts)]


def evaluate(model: Model, samples: Mapping[str, Array]) -> dict[str, Array]:
    """Run a float model. Samples and outputs are keyed by port name, and have the ONNX shapes."""
    outputs, _ = run_in_order(model, model.arrange(samples), initial_states(model))
    return model.restore(outputs)


def initial_states(model: Model) -> list[Array]:
    """The states before the first sample, each with a sample axis of length one."""
    values = model.graph.inputs[len(model.inputs) :]
    return [np.full((1, *x.shape), state.initial) for state, x in zip(model.states, values)]


def run_in_order(
    model: Model, inputs: Sequence[Array], states: Sequence[Array]
) -> tuple[list[Array], list[Array]]:
    """Run the samples one after another, and pass the states from each to the next.

    Returns the outputs of all samples, and the states after the last one.
    """
    if not model.states:
        return run(model.graph, inputs), []
    count = len(model.outputs)
    rows = []
    for index in range(len(inputs[0])):
        results = run(model.graph, [*(x[index : index + 1] for x in inputs), *states])
        rows.append(results[:count])
        states = results[count:]
    return [np.concatenate(column) for column in zip(*rows)], list(states)


def _run_chunk(
    graph: Graph, inputs: Sequence[Array], observe: Observer | None, precision: DTypeLike
) -> list[Array]:
    live: dict[Value, Array] = {}

    def define(value: Value, array: Array) -> None:
        dtype = np.int64 if value.proved else precision
        live[value] = np.broadcast_to(np.asarray(array, dtype), (len(inputs[0]), *value.shape))
        if observe:
            observe(value, live[value])

    for value, array in zip(graph.inputs, inputs):
        define(value, array)
    with np.errstate(all="ignore"):  # the quantizer checks for infinities itself
        for node in graph.nodes:
            results = node.op.evaluate_all(*(live[value] for value in node.inputs))
            for value, array in zip(node.outputs, results):
                define(value, array)
            for value in set(node.inputs):
                if graph.consumers[value][-1] is node and value not in graph.outputs:
                    del live[value]
    return [live[value] for value in graph.outputs]
