"""The NumPy reference. On the integer graph, its bits are what both targets must return."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from hwexport.ir.graph import Array, Graph, Value

Observer = Callable[[Value, Array], None]

_CHUNK_ELEMENTS = 1 << 19


def chunks(graph: Graph, count: int) -> Iterator[slice]:
    """Split `count` samples so that memory does not grow with their number."""
    largest = max(value.size for value in graph.values)
    step = max(1, _CHUNK_ELEMENTS // largest)
    return (slice(start, min(start + step, count)) for start in range(0, count, step))


def run(graph: Graph, inputs: Sequence[Array], observe: Observer | None = None) -> list[Array]:
    """The outputs for inputs that hold samples on their first axis.

    `observe` sees every value as it is computed.
    """
    parts = [
        _run_chunk(graph, [array[part] for array in inputs], observe)
        for part in chunks(graph, len(inputs[0]))
    ]
    return [np.concatenate(column) for column in zip(*parts)]


def _run_chunk(graph: Graph, inputs: Sequence[Array], observe: Observer | None) -> list[Array]:
    live: dict[Value, Array] = {}

    def define(value: Value, array: Array) -> None:
        dtype = np.int64 if value.proved else np.float64
        live[value] = np.broadcast_to(np.asarray(array, dtype), (len(inputs[0]), *value.shape))
        if observe:
            observe(value, live[value])

    for value, array in zip(graph.inputs, inputs):
        define(value, array)
    with np.errstate(all="ignore"):  # infinities in the real graph are the quantizer's to judge
        for node in graph.nodes:
            define(node.output, node.op.evaluate(*(live[value] for value in node.inputs)))
            for value in set(node.inputs):
                if graph.consumers[value][-1] is node and value not in graph.outputs:
                    del live[value]
    return [live[value] for value in graph.outputs]
