"""The passes on the float graph: `PASSES` lists them in order, and `optimize` runs them.

Each pass keeps the model's meaning. The verifier runs after each one, on scan bodies too.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from hwexport.ir.bounds import IRError
from hwexport.ir.graph import Array, Graph
from hwexport.ir.model import Model
from hwexport.ir.verifier import verify
from hwexport.passes.branches import separate_branches
from hwexport.passes.dense import absorb_flatten
from hwexport.passes.folding import (
    eliminate_common_subexpressions,
    eliminate_weightless_subexpressions,
    fold_affine,
    fold_padding,
    forward_slices,
    hoist_elementwise,
)
from hwexport.passes.forests import fold_into_thresholds
from hwexport.passes.gates import split_gates
from hwexport.passes.idioms import rewrite_idioms
from hwexport.passes.layout import absorb_port_reshapes, choose_body_layout, choose_layout
from hwexport.passes.masks import saturate_masks
from hwexport.passes.pruning import remove_dead_channels
from hwexport.passes.scans import rewrite_bodies, slim_scans
from hwexport.passes.statistics import recognize_statistics
from hwexport.passes.tables import fuse_functions

Samples = Mapping[str, Array]
"""Keyed by input name, in the ONNX shapes. A pass checks on them what it cannot prove."""
EarlyRun = Literal["before samples", "before gradients"] | None


@dataclass(frozen=True)
class Pass:
    name: str
    run: Callable[[Model, Samples], Model]
    also: EarlyRun = None
    """An earlier point at which the compiler runs this pass too."""


def on_model(rewrite: Callable[[Model], Model], also: EarlyRun = None) -> Pass:
    """A pass that may change the ports."""
    return Pass(rewrite.__name__, lambda model, _: rewrite(model), also)


def on_graph(rewrite: Callable[[Graph], Graph], also: EarlyRun = None) -> Pass:
    """A pass that rewrites the body of each scan, and then the main graph."""

    def run(model: Model, _: Samples) -> Model:
        return replace(model, graph=rewrite(rewrite_bodies(model.graph, rewrite)))

    return Pass(rewrite.__name__, run, also)


def on_bodies(rewrite: Callable[[Graph], Graph], also: EarlyRun = None) -> Pass:
    """A pass that rewrites only the body of each scan."""

    def run(model: Model, _: Samples) -> Model:
        return replace(model, graph=rewrite_bodies(model.graph, rewrite))

    return Pass(rewrite.__name__, run, also)


def with_samples(rewrite: Callable[[Graph, Sequence[Array]], Graph], also: EarlyRun = None) -> Pass:
    """A pass that gets the main graph, and samples of its inputs."""

    def run(model: Model, samples: Samples) -> Model:
        return replace(model, graph=rewrite(model.graph, model.arrange(samples)))

    return Pass(rewrite.__name__, run, also)


PASSES = (
    on_model(fold_into_thresholds, also="before samples"),
    on_bodies(split_gates, also="before samples"),
    on_model(slim_scans, also="before samples"),
    on_graph(eliminate_common_subexpressions),
    on_graph(fold_padding),
    on_bodies(choose_body_layout),
    on_model(choose_layout),
    on_graph(forward_slices),
    on_graph(eliminate_common_subexpressions, also="before gradients"),
    on_graph(absorb_flatten),
    on_graph(hoist_elementwise),
    on_graph(fold_affine, also="before gradients"),
    on_graph(recognize_statistics, also="before gradients"),
    on_graph(rewrite_idioms, also="before gradients"),
    with_samples(saturate_masks, also="before gradients"),
    on_graph(fuse_functions, also="before gradients"),
    on_model(absorb_port_reshapes),
    with_samples(remove_dead_channels),
    on_model(separate_branches),
)

RELOADABLE_PASSES = tuple(
    on_graph(eliminate_weightless_subexpressions)
    if step.name == eliminate_common_subexpressions.__name__
    else step
    for step in PASSES
    if step.name != remove_dead_channels.__name__
)
"""These keep every weight, whatever its value is."""

BEFORE_SAMPLES = tuple(step for step in PASSES if step.also == "before samples")
"""These can drop an input, for which the user then need not give samples."""

BEFORE_GRADIENTS = tuple(step for step in PASSES if step.also == "before gradients")
"""These keep the ports as they are. A fused operator has a simpler gradient than its parts."""

AFTER_GRADIENTS = tuple(
    map(
        on_graph, (forward_slices, eliminate_weightless_subexpressions, fold_affine, fuse_functions)
    )
)
"""For a backward pass that is added after `PASSES`. These keep the ports as they are."""


def optimize(model: Model, samples: Samples, passes: Sequence[Pass] = PASSES) -> Model:
    """Run the passes in order, and verify the model after each. A failure names the pass."""
    if model.states:
        raise NotImplementedError("the passes do not handle a model with state")
    for step in passes:
        try:
            model = step.run(model, samples)
            verify(model, integer=False)
        except IRError as error:
            raise AssertionError(f"The pass {step.name} broke the graph: {error}") from error
        except Exception as error:
            error.add_note(f"Raised in the pass {step.name}.")
            raise
    return model
