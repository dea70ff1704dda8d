"""Collects calibration samples for a scan's body: the body's inputs at each step of the scan."""

from collections.abc import Sequence

import numpy as np

from hwexport.ir.graph import Array, Graph, Node, between
from hwexport.ir.interpreter import chunks, run
from hwexport.ir.ops.scan import Scan

_KEPT_ELEMENTS = 1 << 22


def step_samples(graph: Graph, node: Node, samples: Sequence[Array]) -> list[Array]:
    """Run `graph` on `samples`, and return the inputs of the body of the scan `node`, shuffled.

    If all steps would take more than 2^22 elements, a random subset is kept, together with the
    steps at which an input or output of the body has its minimum or maximum.
    """
    op = node.op
    count = len(samples[0])
    generator = np.random.default_rng(0)
    assert isinstance(op, Scan)
    before = between(graph.producers, graph.inputs, node.inputs)
    given = [samples[graph.inputs.index(x)] for x in before.inputs]
    fraction = _KEPT_ELEMENTS / (count * op.steps * sum(x.size for x in op.body.inputs))
    kept = list[list[Array]]()
    extremes = dict[tuple[int, int], tuple[float, list[Array]]]()
    for part in chunks(graph, count):
        for inputs, outputs in op.iterations(*run(before, [array[part] for array in given])):
            picked = generator.random(len(inputs[0])) < fraction
            kept.append([array[picked] for array in inputs])
            if fraction >= 1:
                continue
            for index, array in enumerate((*inputs, *outputs)):
                for sign in -1, 1:
                    peaks = np.nan_to_num(sign * array).reshape(len(array), -1).max(1)
                    if (index, sign) not in extremes or peaks.max() > extremes[index, sign][0]:
                        extremes[index, sign] = peaks.max(), [x[[peaks.argmax()]] for x in inputs]
    columns = [np.concatenate(xs) for xs in zip(*kept, *(xs for _, xs in extremes.values()))]
    order = generator.permutation(len(columns[0]))
    return [column[order] for column in columns]
