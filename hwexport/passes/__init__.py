"""Rewrites of the real graph. Each keeps its meaning, and the verifier checks each one's result."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from hwexport.ir.bounds import IRError
from hwexport.ir.graph import Graph
from hwexport.ir.model import Model
from hwexport.ir.verifier import verify
from hwexport.passes.dense import absorb_flatten
from hwexport.passes.folding import fold_affine, fold_padding, hoist_elementwise, share_duplicates
from hwexport.passes.idioms import rewrite_idioms
from hwexport.passes.layout import absorb_port_reshapes, choose_layout, with_plain_ends
from hwexport.passes.masks import tame_masks
from hwexport.passes.scans import rewrite_bodies, slim_scans
from hwexport.passes.statistics import recognize_statistics
from hwexport.passes.tables import fuse_functions


def _on_graph(rewrite: Callable[[Graph], Graph]) -> Callable[[Model], Model]:
    def run(model: Model) -> Model:
        return replace(model, graph=rewrite(model.graph))

    run.__name__ = rewrite.__name__
    return run


_BEFORE_LAYOUT = share_duplicates, fold_padding
_IDIOMS = fold_affine, recognize_statistics, rewrite_idioms, tame_masks, fuse_functions
_AFTER_LAYOUT = share_duplicates, absorb_flatten, hoist_elementwise, *_IDIOMS


def _optimize_bodies(graph: Graph) -> Graph:
    for step in *_BEFORE_LAYOUT, with_plain_ends, *_AFTER_LAYOUT:
        graph = rewrite_bodies(graph, step)
    return graph


PASSES = (
    slim_scans,
    *map(_on_graph, (_optimize_bodies, *_BEFORE_LAYOUT)),
    choose_layout,
    *map(_on_graph, _AFTER_LAYOUT),
    absorb_port_reshapes,
)


BEFORE_GRADIENTS = tuple(map(_on_graph, (share_duplicates, *_IDIOMS)))
"""They leave the ports alone. An idiom's gradient is simpler than those of its parts."""


def optimize(model: Model, passes: Sequence[Callable[[Model], Model]] = PASSES) -> Model:
    for step in passes:
        model = step(model)
        try:
            verify(model, integer=False)
        except IRError as error:
            raise AssertionError(f"{step.__name__} broke the graph: {error}") from error
    return model
