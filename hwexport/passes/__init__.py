"""Rewrites of the real graph. Each keeps its meaning, and the verifier checks each one's result."""

from collections.abc import Callable
from dataclasses import replace

from hwexport.ir.bounds import IRError
from hwexport.ir.graph import Graph
from hwexport.ir.model import Model
from hwexport.ir.verifier import verify
from hwexport.passes.dense import absorb_flatten
from hwexport.passes.folding import fold_affine, fold_padding, hoist_elementwise, share_duplicates
from hwexport.passes.idioms import rewrite_idioms
from hwexport.passes.layout import absorb_port_reshapes, choose_layout
from hwexport.passes.tables import fuse_functions


def _on_graph(rewrite: Callable[[Graph], Graph]) -> Callable[[Model], Model]:
    def run(model: Model) -> Model:
        return replace(model, graph=rewrite(model.graph))

    run.__name__ = rewrite.__name__
    return run


PASSES = (
    _on_graph(share_duplicates),
    _on_graph(fold_padding),
    choose_layout,
    _on_graph(absorb_flatten),
    _on_graph(hoist_elementwise),
    _on_graph(fold_affine),
    _on_graph(rewrite_idioms),
    _on_graph(fuse_functions),
    absorb_port_reshapes,
)


def optimize(model: Model) -> Model:
    for step in PASSES:
        model = step(model)
        try:
            verify(model, integer=False)
        except IRError as error:
            raise AssertionError(f"{step.__name__} broke the graph: {error}") from error
    return model
