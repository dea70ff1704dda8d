"""The steps that `--train` takes in place of the ordinary quantizer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from hwexport.frontend.source import Source
from hwexport.ir.graph import Array, Graph, Node, Value
from hwexport.ir.model import Model
from hwexport.ir.ops.pointwise import Constant
from hwexport.ir.training import Loss
from hwexport.progress import working
from hwexport.quantizer.calibration.statistics import Calibration
from hwexport.quantizer.formats.outputs import OutputRequirements
from hwexport.quantizer.lowering.graph import lowered_model
from hwexport.quantizer.lowering.result import LoweredModel
from hwexport.quantizer.settings import Settings
from hwexport.training.backward import (
    StepGraph,
    UnreachedWeights,
    dependents,
    loss_output,
    step_graph,
)
from hwexport.training.formats import step_chooser
from hwexport.training.lowering import LoweredStep, lower_step
from hwexport.training.phases import training_of
from hwexport.training.rehearsal import rehearse
from hwexport.training.selection import TrainedChoice, choose_tensors

_PASS_SAMPLES = 4


@dataclass(frozen=True)
class TrainingRequest:
    patterns: Sequence[str]
    loss: Loss
    label_range: tuple[float, float] | None = None


def _with_constants(graph: Graph, count: int, arrays: Mapping[Value, Array]) -> Graph:
    """The graph from its first `count` inputs. The values in `arrays` become constants."""
    constants = (Node(Constant(array, x.shape), (), (x,), ()) for x, array in arrays.items())
    return Graph(graph.inputs[:count], (*constants, *graph.nodes), graph.outputs)


def _as_inference(
    step: StepGraph,
    lowered: LoweredStep,
    choice: TrainedChoice,
    model: Model,
    inputs: Sequence[Array],
) -> LoweredModel:
    """What the error analysis needs: the forward pass alone, with the weights as they start."""
    count = step.input_count
    context = lowered.context
    forward = step.forward
    reals = {}
    codes = {}
    for (port, w), x in zip(lowered.inputs[count:], step.weight_values):
        reals[x] = port.arrange(choice.tensors[port.name].array.astype(float), x)[0]
        codes[w] = port.encode(reals[x][None], w)[0].astype(np.int64)
    graph = _with_constants(forward.graph, count, reals)
    float_model = Model(graph, forward.inputs[:count], forward.outputs)
    for w, array in codes.items():
        context.builder.producers = {
            w: Node(Constant(array, w.shape), (), (w,), ()),
            **context.builder.producers,
        }
    shown = dependents(graph, graph.inputs)
    context.rounded = {x: found for x, found in context.rounded.items() if x in shown}
    calibration = Calibration(graph, inputs, context.calibration.from_user)
    return replace(
        lowered_model(context, float_model, model, ((),) * count),
        has_rounded_weights=True,
        calibration=calibration,
        output_requirements=OutputRequirements(float_model, calibration),
    )


def _differentiated(
    choice: TrainedChoice, loss: Loss, samples: Mapping[str, Array]
) -> tuple[TrainedChoice, StepGraph]:
    opened = choice.with_weight_inputs().imported()
    count = min(len(next(iter(samples.values()))), _PASS_SAMPLES)
    few = {port.name: np.zeros((count, *port.shape)) for port in opened.inputs}
    few |= {name: x[:count] for name, x in samples.items()}
    few |= {name: np.stack([x.array] * count) for name, x in choice.tensors.items()}
    try:
        if unused := choice.tensors.keys() - {port.name for port in opened.inputs}:
            raise UnreachedWeights(sorted(unused))
        return choice, step_graph(opened, choice.tensors, loss, few)
    except UnreachedWeights as unreached:
        return _differentiated(choice.without(unreached.names), loss, samples)


def quantize_trainable(
    source: Source,
    imported: Model,
    request: TrainingRequest,
    samples: Mapping[str, Array],
    from_user: bool,
    settings: Settings,
) -> tuple[LoweredModel, int]:
    """The model, and how many of the `samples` calibrated it.

    `imported` is the float model of `source`, and `samples` are by input name.
    """
    with working("Differentiating"):
        choice = choose_tensors(source, request.patterns, loss_output(imported).name)
        choice, step = _differentiated(choice, request.loss, samples)
        step = replace(step, label_range=request.label_range)
        ports = zip(step.model.inputs[: step.input_count], step.model.graph.inputs)
        inputs = [port.arrange(samples[port.name], x) for port, x in ports]
        rehearsal = rehearse(step, inputs, choice.tensors)
    calibration = Calibration(step.model.graph, rehearsal.samples, from_user)
    chooser = step_chooser(step, calibration, settings, rehearsal.growth)
    lowered = lower_step(step, chooser, rehearsal.error_size)
    training = training_of(step, lowered, choice, request.loss, rehearsal)
    infer = training.infer
    model = Model(
        training.inference_graph(), infer.inputs, infer.outputs, choice.warnings, training=training
    )
    return _as_inference(step, lowered, choice, model, inputs), rehearsal.used
