"""Prepares a phase of training for a target that keeps the variables in its arena."""

from dataclasses import dataclass

from hwexport.ir.graph import Graph, Node, Value
from hwexport.ir.training import Phase, Training
from hwexport.kernels.states import copy_as


@dataclass(frozen=True)
class PhaseGraph:
    """Each variable is read and written as a tensor of its own, with the variable's range."""

    graph: Graph
    reads: dict[str, Value]
    writes: dict[str, Value]
    input_count: int
    output_count: int
    """Of the ports, which come before the variables."""

    @staticmethod
    def of(training: Training, phase: Phase) -> "PhaseGraph":
        graph = phase.model.graph
        likes = {
            x.name: Value(x.codes.shape, x.bounds.per_channel(x.codes.shape))
            for x in training.variables
        }
        reads = phase.read_values
        widenings = []
        for name, x in phase.read_values.items():
            if (x.bounds.min, x.bounds.max) != (likes[name].bounds.min, likes[name].bounds.max):
                reads[name] = likes[name]
                copy = copy_as(graph, likes[name], x)
                widenings.append(Node(copy.op, copy.inputs, (x,), (name,)))
        copies = {name: copy_as(graph, y, likes[name]) for name, y in phase.written_values.items()}
        writes = {name: node.output for name, node in copies.items()}
        ports = graph.inputs[: len(phase.inputs)], graph.outputs[: len(phase.outputs)]
        whole = Graph(
            (*ports[0], *reads.values()),
            (*widenings, *graph.nodes, *copies.values()),
            (*ports[1], *writes.values()),
        )
        return PhaseGraph(whole, reads, writes, *map(len, ports))
