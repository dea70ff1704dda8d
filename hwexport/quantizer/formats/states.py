"""The formats of the states that last from one sample to the next.

A state's input and output share one format, and so do the tensors that only move its elements from
one to the other. It is wide, since rounding errors add up from sample to sample.
"""

from hwexport.ir.graph import Graph, Value
from hwexport.ir.model import Model
from hwexport.ir.traits import Trait
from hwexport.quantizer.formats.chooser import FormatChooser
from hwexport.quantizer.formats.refusal import refusing
from hwexport.quantizer.formats.scans import pooled_format
from hwexport.quantizer.number_format import Format

_UNDECIDED = Format.of(1, 0, 0, 1)
"""A delay line gets the format of the tensor that it holds, which only lowering knows."""


def _moved_between(graph: Graph, before: Value, after: Value) -> list[Value]:
    moves = [node for node in graph.nodes if node.op.has(Trait.MOVEMENT)]
    onward = {before}
    back = {after}
    for node in moves:
        if onward.intersection(node.inputs):
            onward.add(node.output)
    for node in reversed(moves):
        if node.output in back:
            back.update(node.inputs)
    return list(onward & back)


def state_formats(chooser: FormatChooser, model: Model) -> dict[Value, Format]:
    """An integer state keeps its type's format, and one that a scan carries has its own."""
    fixed: dict[Value, Format] = {}
    for state in model.state_ports:
        port, before = model.input(state.input)
        if state.shift is not None:
            fixed[before] = _UNDECIDED
        elif port.dtype.startswith("float") and before not in chooser.fixed:
            _, after = model.output(state.output)
            to = chooser.settings.input_formats.get(port.name) or chooser.forced_format(before)
            with refusing([port.name]):
                to = to or pooled_format([chooser.statistics(before), chooser.statistics(after)])
            fixed[before] = to
            for x in after, *_moved_between(model.graph, before, after):
                if x not in model.graph.inputs and x not in chooser.fixed:
                    fixed.setdefault(x, to)
    return fixed
