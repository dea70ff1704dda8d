"""Cuts a failing case down, for as long as it fails in the same way."""

from dataclasses import replace

import onnx

from tests.hunt.cases import cut
from tests.hunt.checks import Failure, check
from tests.support.builder import oracle


def _smaller(case):
    """One output in place of all, then an input in place of some nodes, then an option less."""
    graph = case.model.graph
    probe = onnx.ModelProto.FromString(case.model.SerializeToString())
    names = [y for node in graph.node for y in node.output]
    outputs = [y.name for y in graph.output]
    del probe.graph.output[:]
    probe.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, names))
    values = oracle(probe, case.samples) | case.samples
    live = [name for name in names if (values[name] != values[name][0]).any()]
    for name in (name for name in live if [name] != outputs):
        yield cut(case.model, values, [name], case.choices)
    for name in (name for name in outputs if len(outputs) > 2):
        yield cut(case.model, values, [y for y in outputs if y != name], case.choices)
    for name in (name for name in reversed(live) if name not in outputs):
        if len(
            (part := cut(case.model, values, outputs, case.choices, [name])).model.graph.node
        ) < len(graph.node):
            yield part
    for command in case.choices.keys() & {"quantize", "verilog"}:
        for key in case.choices[command].keys() - {"bits"}:
            fewer = {k: v for k, v in case.choices[command].items() if k != key}
            yield replace(case, choices=case.choices | {command: fewer})


def shrink(case, failure, folder):
    """The smallest case found, and its failure."""
    for part in _smaller(case):
        try:
            check(part, folder, last=failure.stage)
        except Failure as other:
            if (other.stage, other.kind) == (failure.stage, failure.kind):
                return shrink(part, other, folder)
    wanted = {
        "quantize",
        "grad",
        "repeats",
        "reloadable",
        failure.stage,
        *["stalls"] * (failure.stage == "verilog"),
    }
    return replace(case, choices={k: v for k, v in case.choices.items() if k in wanted}), failure
