"""Keeps a model's states in the arena.

To the kernels, a state is one more input and one more output. After the last dispatch, the host
records a copy from the output to the input, so a state never leaves the device.
"""

from dataclasses import replace

import numpy as np

from hwexport.errors import InputError
from hwexport.ir.graph import Graph, Node, Value
from hwexport.ir.model import Model
from hwexport.ir.ops.pointwise import Rescale
from hwexport.targets.spirv.plan import Plan


def check_batch(model: Model, batch: int) -> None:
    if model.states and batch > 1:
        raise InputError(
            f"--batch {batch} would compute samples side by side, but each needs the state "
            f"{model.states[0].name!r} from the one before. Leave --batch out. For more work in a "
            "run, give the model longer frames with --shape or --dim."
        )


def kernel_graph(model: Model) -> Graph:
    """The graph in which each next state is a tensor of its own, packed as the state's input is."""
    graph = model.graph
    count = len(model.outputs)
    copies = []
    for state, x, y in zip(model.states, graph.inputs[len(model.inputs) :], graph.outputs[count:]):
        one, zero, lo, hi = (np.array(n, np.int64) for n in (1, 0, x.bounds.min, x.bounds.max))
        maker = graph.producers.get(y)
        origin = maker.origin if maker else (state.name,)
        copy = Rescale((one,), zero, zero, lo, hi)
        copies.append(Node(copy, (y,), (Value(x.shape, x.bounds),), origin))
    if not copies:
        return graph
    outputs = *graph.outputs[:count], *(node.output for node in copies)
    return replace(graph, nodes=(*graph.nodes, *copies), outputs=outputs)


def with_states(plan: Plan, model: Model) -> Plan:
    if not model.states:
        return plan
    return plan.model_copy(update={"states": [state.initial for state in model.states]})
