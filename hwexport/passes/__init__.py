"""Rewrites of the float graph. Each keeps its meaning, and the verifier checks its result."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from hwexport.ir.bounds import IRError
from hwexport.ir.graph import Array, Graph
from hwexport.ir.model import Model
from hwexport.ir.verifier import verify
from hwexport.passes.dense import absorb_flatten
from hwexport.passes.folding import (
    eliminate_common_subexpressions,
    fold_affine,
    fold_padding,
    hoist_elementwise,
)
from hwexport.passes.idioms import rewrite_idioms
from hwexport.passes.layout import absorb_port_reshapes, choose_layout, with_plain_ends
from hwexport.passes.masks import tame_masks
from hwexport.passes.pruning import remove_dead_channels
from hwexport.passes.scans import rewrite_bodies, slim_scans
from hwexport.passes.statistics import recognize_statistics
from hwexport.passes.tables import fuse_functions

Samples = Mapping[str, Array]
"""By input name, in the ONNX shapes. A pass checks on them what it cannot prove."""


@dataclass(frozen=True)
class Pass:
    name: str
    run: Callable[[Model, Samples], Model]


def _on_model(rewrite: Callable[[Model], Model]) -> Pass:
    return Pass(rewrite.__name__, lambda model, _: rewrite(model))


def _on_graph(rewrite: Callable[[Graph], Graph]) -> Pass:
    """It rewrites the body of each scan too."""

    def run(model: Model, _: Samples) -> Model:
        return replace(model, graph=rewrite(rewrite_bodies(model.graph, rewrite)))

    return Pass(rewrite.__name__, run)


def _with_samples(rewrite: Callable[[Graph, Sequence[Array]], Graph]) -> Pass:
    def run(model: Model, samples: Samples) -> Model:
        return replace(model, graph=rewrite(model.graph, model.arrange(samples)))

    return Pass(rewrite.__name__, run)


def choose_body_layouts(model: Model) -> Model:
    return replace(model, graph=rewrite_bodies(model.graph, with_plain_ends))


_IDIOMS = (
    _on_graph(fold_affine),
    _on_graph(recognize_statistics),
    _on_graph(rewrite_idioms),
    _with_samples(tame_masks),
    _on_graph(fuse_functions),
)

PASSES = (
    _on_model(slim_scans),
    _on_graph(eliminate_common_subexpressions),
    _on_graph(fold_padding),
    _on_model(choose_body_layouts),
    _on_model(choose_layout),
    _on_graph(eliminate_common_subexpressions),
    _on_graph(absorb_flatten),
    _on_graph(hoist_elementwise),
    *_IDIOMS,
    _on_model(absorb_port_reshapes),
    _with_samples(remove_dead_channels),
)

BEFORE_GRADIENTS = _on_graph(eliminate_common_subexpressions), *_IDIOMS
"""They leave the ports alone. An idiom's gradient is simpler than those of its parts."""


def optimize(model: Model, samples: Samples, passes: Sequence[Pass] = PASSES) -> Model:
    for step in passes:
        model = step.run(model, samples)
        try:
            verify(model, integer=False)
        except IRError as error:
            raise AssertionError(f"{step.name} broke the graph: {error}") from error
    return model
