"""Keeps a model's states in the arena.

To the kernels, a state is one more input and one more output. After the last dispatch, the host
records a copy from the output to the input, so a state never leaves the device.
"""

import numpy as np

from hwexport.errors import InputError
from hwexport.ir.graph import Graph, Node, Value
from hwexport.ir.model import Model
from hwexport.ir.ops.pointwise import Rescale
from hwexport.kernels.groups import view_source


def check_batch(model: Model, batch: int) -> None:
    if model.states and batch > 1:
        raise InputError(
            f"--batch {batch} would compute samples side by side, but each needs the state "
            f"{model.states[0].name!r} from the one before. Leave --batch out. For more work in a "
            "run, give the model longer frames with --shape or --dim."
        )


def copy_as(graph: Graph, y: Value, like: Value) -> Node:
    one, zero, lo, hi = (np.array(n, np.int64) for n in (1, 0, like.bounds.min, like.bounds.max))
    maker = graph.producers.get(y)
    origin = maker.origin if maker else ("state",)
    return Node(Rescale((one,), zero, zero, lo, hi), (y,), (Value(y.shape, like.bounds),), origin)


def kernel_graph(model: Model) -> Graph:
    """The graph in which each next state is a tensor of its own, packed as the state's input is.

    A port that shows a state's input gets a copy too, since the host reads it after the update.
    """
    graph = model.graph
    if not model.states:
        return graph
    count = len(model.outputs)
    states = graph.inputs[len(model.inputs) :]
    ports = enumerate(graph.outputs[:count])
    likes = {index: y for index, y in ports if view_source(graph, y) in states}
    likes |= enumerate(states, count)
    copies = {index: copy_as(graph, graph.outputs[index], like) for index, like in likes.items()}
    outputs = (copies[n].output if n in copies else y for n, y in enumerate(graph.outputs))
    return Graph(graph.inputs, (*graph.nodes, *copies.values()), tuple(outputs))
