"""The samples that calibrate a scan's body: its inputs at the steps of whole sequences."""

from collections.abc import Sequence

import numpy as np

from hwexport.ir.graph import Array, Graph, Node, between
from hwexport.ir.interpreter import chunks, run
from hwexport.ir.ops.scan import Scan

_KEPT_ELEMENTS = 1 << 22


def step_samples(graph: Graph, node: Node, samples: Sequence[Array]) -> list[Array]:
    """All steps, or else a random share of them and those at which a value is at its extremes."""
    op = node.op
    count = len(samples[0])
    generator = np.random.default_rng(0)
    assert isinstance(op, Scan)
    before = between(graph.producers, graph.inputs, node.inputs)
    given = [samples[graph.inputs.index(x)] for x in before.inputs]
    share = _KEPT_ELEMENTS / (count * op.steps * sum(x.size for x in op.body.inputs))
    kept = list[list[Array]]()
    extremes = dict[tuple[int, int], tuple[float, list[Array]]]()
    for part in chunks(graph, count):
        for inputs, outputs in op.iterations(*run(before, [array[part] for array in given])):
            picked = generator.random(len(inputs[0])) < share
            kept.append([array[picked] for array in inputs])
            for index, array in enumerate((*inputs, *outputs) if share < 1 else ()):
                for sign in -1, 1:
                    peaks = np.nan_to_num(sign * array).reshape(len(array), -1).max(1)
                    if (index, sign) not in extremes or peaks.max() > extremes[index, sign][0]:
                        extremes[index, sign] = peaks.max(), [x[[peaks.argmax()]] for x in inputs]
    columns = [np.concatenate(xs) for xs in zip(*kept, *(xs for _, xs in extremes.values()))]
    order = generator.permutation(len(columns[0]))
    return [column[order] for column in columns]
