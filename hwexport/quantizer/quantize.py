"""One quantization, from the inputs' formats to the outputs'."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import numpy as np

from hwexport.errors import Problem, Refusal
from hwexport.ir.bounds import IRError, RangeError
from hwexport.ir.graph import Array, Node, Value
from hwexport.ir.model import Model
from hwexport.ir.ops.scan import Scan
from hwexport.ir.verifier import verify
from hwexport.progress import working
from hwexport.quantizer.calibration import Calibration
from hwexport.quantizer.context import LoweringContext
from hwexport.quantizer.demands import OUTPUT
from hwexport.quantizer.functions import resolution
from hwexport.quantizer.lowering import LOWERINGS
from hwexport.quantizer.ports import lower_input, lower_output, with_format
from hwexport.quantizer.scans import Scans
from hwexport.quantizer.settings import Settings


@contextmanager
def _refusing(context: LoweringContext) -> Iterator[None]:
    """Numbers that no format can hold are reported like any unsupported node."""
    try:
        with np.errstate(all="ignore"):
            yield
    except IRError as error:
        hint = "; give a wide integer input's true width with --input-format, or try fewer --bits"
        cause = f"{error}{hint if isinstance(error, RangeError) else ''}"
        names = context.builder.origin
        raise Refusal([Problem(names[0] if names else "", "arithmetic", cause)], []) from error


def _collect_demands(context: LoweringContext) -> None:
    def step_for(node: Node) -> float:
        context.builder.origin = node.origin
        return resolution(context, node)

    context.demands.collect(step_for)


def _lower(context: LoweringContext, node: Node) -> None:
    context.builder.origin = node.origin
    y = node.output
    context.forms[y] = LOWERINGS[node.op](context, node)
    if y in context.fixed:  # rounded once, for all its readers
        context.forms[y] = context.term(y, OUTPUT).linear()


def _lower_body(cell: LoweringContext) -> None:
    _collect_demands(cell)
    for node in cell.graph.nodes:
        _lower(cell, node)


def quantize(
    real: Model,
    calibration: Calibration,
    settings: Settings,
    steps: Mapping[Value, Array] | None = None,
) -> tuple[Model, LoweringContext]:
    """The integer model, and the record of how it was made. `steps` widens some tensors."""
    context = LoweringContext(real, calibration, settings, steps)
    graph = real.graph

    with _refusing(context), working("Quantizing", len(graph.nodes)) as advance:
        scans = Scans(context, real)
        _collect_demands(context)
        inputs = [lower_input(context, port, x) for port, x in zip(real.inputs, graph.inputs)]
        for (port, term), x, samples in zip(inputs, graph.inputs, calibration.samples):
            context.forms[x] = term.linear()
            codes = port.encode(samples[: calibration.kept], term.value)
            context.traces[term.value] = codes.astype(term.value.bounds.dtype)
        for node in graph.nodes:
            if isinstance(node.op, Scan):
                scans.lower(node, _lower_body)
            else:
                _lower(context, node)
            advance(1)
        outputs = [lower_output(context, y) for y in graph.outputs]
    model = Model(
        context.builder.finish((x.value for _, x in inputs), (y.value for y in outputs)),
        tuple(port for port, _ in inputs),
        tuple(map(with_format, real.outputs, outputs)),
    )
    verify(model, integer=True)
    return model, context
