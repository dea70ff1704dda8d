"""Lowers a whole model: its input ports, its nodes in order, and its output ports."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from hwexport.ir.bounds import Bounds, IRError
from hwexport.ir.graph import Array, Node, Value, between
from hwexport.ir.model import Model, Port, StatePorts
from hwexport.ir.traits import Trait
from hwexport.ir.verifier import verify
from hwexport.progress import working
from hwexport.quantizer.formats.need import OUTPUT
from hwexport.quantizer.formats.plan import FormatPlan
from hwexport.quantizer.formats.ports import InputFormat, narrowed_output_format
from hwexport.quantizer.formats.refusal import refusal
from hwexport.quantizer.lowering.context import LoweringContext
from hwexport.quantizer.lowering.linear import Term
from hwexport.quantizer.lowering.operators import lower_node
from hwexport.quantizer.lowering.result import LoweredModel, RoundedTensor
from hwexport.quantizer.lowering.scans import lower_scan
from hwexport.quantizer.lowering.states import lower_delay_line


def with_format(port: Port, term: Term) -> Port:
    zero = float(term.zero)
    scale = tuple(term.scale.tolist()) if term.scale.ndim else float(term.scale)
    return replace(port, scale=scale, zero_point=int(zero) if zero.is_integer() else zero)


def lower_input(
    context: LoweringContext, port: Port, x: Value, chosen: InputFormat, samples: Array
) -> tuple[Port, Value]:
    to = chosen.format
    value = Value(x.shape, Bounds.of(to.lo, to.hi).per_channel(x.shape))
    term = Term(value, to.scale, to.zero, chosen.exact)
    port = replace(with_format(port, term), rounding="sticky" if chosen.sticky else "even")
    context.add_input(x, term, port.encode(samples[: context.calibration.fit_count], value))
    if not chosen.exact:
        context.note_rounding(x, term, to)
    return port, value


def _lower_held(
    context: LoweringContext, float_model: Model, node: Node, state: StatePorts
) -> tuple[Port, Value]:
    """Lower the node that reads a delay line, and with it that input."""
    port, x = float_model.input(state.input)
    term = lower_delay_line(context, node, x, state.initial)
    port = with_format(port, term)
    samples = context.calibration.samples[float_model.graph.inputs.index(x)]
    context.add_input(x, term, port.encode(samples[: context.calibration.fit_count], term.value))
    return port, term.value


def _lower_output(context: LoweringContext, y: Value) -> Term:
    term = context.term(y, OUTPUT)
    if term.exact or y not in context.rounded:
        return term
    _, wide = context.rounded[y]
    scales = [part.scale for part in context.forms[y].terms]
    if to := narrowed_output_format(context.chooser, y, wide, term.value.bounds.bits, scales):
        term = context.in_format(context.forms[y], to)
        context.note_rounding(y, term, to)
    return term


def _integer_model(context: LoweringContext, plan: FormatPlan) -> Model:
    float_model = plan.float_model
    graph = float_model.graph
    ports = zip(float_model.inputs, graph.inputs, plan.inputs, context.calibration.samples)
    lines = float_model.delay_lines
    lowered = {port[1]: lower_input(context, *port) for port in ports if port[1] not in lines}
    with working("Quantizing", len(graph.nodes)) as advance:
        for node in graph.nodes:
            if node.op.has(Trait.LOOP):
                lower_scan(context, plan.scans, node)
            elif held := next((x for x in node.inputs if x in lines), None):
                lowered[held] = _lower_held(context, float_model, node, lines[held])
            else:
                lower_node(context, node)
            advance(1)
    inputs = [lowered[x] for x in graph.inputs]
    outputs = [_lower_output(context, y) for y in graph.outputs]
    return Model(
        context.builder.finish((value for _, value in inputs), (y.value for y in outputs)),
        tuple(port for port, _ in inputs),
        tuple(map(with_format, float_model.outputs, outputs)),
    )


def _rounded_tensors(context: LoweringContext) -> Iterator[RoundedTensor]:
    chooser = context.chooser
    weight_bits: dict[Value, dict[Node, int]] = defaultdict(dict)
    for node, (bits, end) in context.float_layers.items():
        weight_bits[end][node] = bits
    for x in (x for x in context.graph.values if x in context.rounded):
        term, to = context.rounded[x]
        if term := term or context.forms[x].as_term():
            names = chooser.layers.names[x]
            yield RoundedTensor(
                name=next((node.label for node in weight_bits[x]), None) or names[-1],
                onnx_names=names,
                tensor=x,
                term=term,
                format=to,
                weight_bits=weight_bits[x],
                has_forced_format=chooser.forced_format(x) is not None,
                has_forced_width=chooser.has_forced_width(x),
            )


def lower(plan: FormatPlan) -> LoweredModel:
    """Build and verify the integer model. Raises `Refusal` if a number fits no format."""
    context = LoweringContext(plan.chooser, plan.needs)
    try:
        model = _integer_model(context, plan)
    except IRError as error:
        raise refusal(error, context.builder.origin) from error
    return lowered_model(context, plan.float_model, model, tuple(to.crossed for to in plan.inputs))


def lowered_model(
    context: LoweringContext, float_model: Model, model: Model, crossed: tuple[tuple[int, ...], ...]
) -> LoweredModel:
    verify(model, integer=True)
    layers = tuple(_rounded_tensors(context))
    codes = [layer.term.value for layer in layers]
    return LoweredModel(
        model=model,
        float_model=float_model,
        layers=layers,
        layer_graph=between(context.builder.producers, model.graph.inputs, codes),
        exact=frozenset(x for x, form in context.forms.items() if form.exact),
        has_rounded_weights=bool(context.float_layers),
        crossed_features=crossed,
        used_statistics=context.chooser.used_statistics,
        calibration=context.calibration,
        settings=context.settings,
        output_requirements=context.chooser.outputs,
    )
