"""Collects calibration samples for a scan's body: the body's inputs at each step of the scan."""

from collections.abc import Sequence

import numpy as np

from hwexport.ir.graph import Array, Graph, Node, between
from hwexport.ir.interpreter import chunks, run
from hwexport.ir.ops.scan import Scan

_KEPT_ELEMENTS = 1 << 22


class _StepCollector:
    """A random subset of one scan's steps, and those at which a tensor has an extreme."""

    def __init__(self, op: Scan, count: int) -> None:
        self._op = op
        self._generator = np.random.default_rng(0)
        self._fraction = _KEPT_ELEMENTS / (count * op.steps * sum(x.size for x in op.body.inputs))
        self._kept = list[list[Array]]()
        self._extremes = dict[tuple[int, int], tuple[float, list[Array]]]()

    def add(self, operands: Sequence[Array]) -> None:
        extremes = self._extremes
        for inputs, outputs in self._op.iterations(*operands):
            picked = self._generator.random(len(inputs[0])) < self._fraction
            self._kept.append([array[picked] for array in inputs])
            if self._fraction >= 1:
                continue
            for index, array in enumerate((*inputs, *outputs)):
                for sign in -1, 1:
                    peaks = np.nan_to_num(sign * array).reshape(len(array), -1).max(1)
                    if (index, sign) not in extremes or peaks.max() > extremes[index, sign][0]:
                        extremes[index, sign] = peaks.max(), [x[[peaks.argmax()]] for x in inputs]

    def shuffled(self) -> list[Array]:
        rows = *self._kept, *(xs for _, xs in self._extremes.values())
        columns = [np.concatenate(xs) for xs in zip(*rows)]
        order = self._generator.permutation(len(columns[0]))
        return [column[order] for column in columns]


def step_samples(
    graph: Graph, nodes: Sequence[Node], samples: Sequence[Array]
) -> dict[Node, list[Array]]:
    """Run `graph` once on `samples`, and return the body's inputs for each scan among `nodes`.

    If all steps would take more than 2^22 elements, a random subset is kept, together with the
    steps at which an input or output of the body has its minimum or maximum.
    """
    count = len(samples[0])
    scans = {node: _StepCollector(node.op, count) for node in nodes if isinstance(node.op, Scan)}
    if not scans:
        return {}
    before = between(graph.producers, graph.inputs, [x for node in scans for x in node.inputs])
    given = [samples[graph.inputs.index(x)] for x in before.inputs]
    for part in chunks(graph, count):
        operands = dict(zip(before.outputs, run(before, [array[part] for array in given])))
        for node, steps in scans.items():
            steps.add([operands[x] for x in node.inputs])
    return {node: scans.pop(node).shuffled() for node in list(scans)}
