"""Trains random models. The step must follow the file's loss, and each target get its bits."""

import itertools
import random

import numpy as np

import hwexport
from hwexport.bundle.folder import read_hwx
from hwexport.errors import InputError, Refusal
from hwexport.frontend.importer import import_model
from hwexport.frontend.source import Source
from hwexport.ir import hwx
from hwexport.ir.interpreter import evaluate, run
from hwexport.ir.ops.floating import Map, Round
from hwexport.ir.stimuli import stimuli
from tests.hunt.cases import draw
from tests.support.builder import oracle
from tests.support.training import (
    gradient_errors,
    predicted,
    saved,
    squared_error,
    trainable,
)

EVERY = 10
_LAYERS = "Conv", "ConvTranspose", "Gemm", "MatMul", "BatchNormalization", "LayerNormalization"
_FAIR_REFUSALS = "--train", "--input-format"
_SAMPLES = 4


def _is_layer(node):
    return node.op_type in _LAYERS


def _case(number):
    """The first case in this number's block of seeds that has a layer before a float output."""
    for seed in itertools.count(10**6 + 100 * number):
        case = draw(seed)
        if any(map(_is_layer, case.model.graph.node)):
            for name, y in oracle(case.model, case.samples).items():
                before = Source(case.model, outputs=[name]).needed_nodes()
                if y.dtype.kind == "f" and y.std() > 0 and any(map(_is_layer, before)):
                    return case, name


def _rounds(graph):
    """Finite differences cannot judge a gradient that passes straight through a rounding."""
    bodies = (node.op.body for node in graph.all_nodes() if isinstance(node.op, Map))
    ops = (node.op for part in (graph, *bodies) for node in part.all_nodes())
    return any(isinstance(op, Round) for op in ops)


def _check_ranges(phase):
    def within(x, array):
        assert ((x.bounds.lo <= array) & (array <= x.bounds.hi)).all(), "a value leaves its range"

    run(phase.model.graph, stimuli(phase.model, 5), within)


def _check_gradients(model, samples, expected):
    """Where the inference is good and the loss is smooth, the gradients must be good too."""

    def in_doubles(proto, samples):  # in float32, a small change is lost beside a large offset
        return evaluate(import_model(proto, outputs=[model.training.prediction.output]), samples)

    rng = np.random.default_rng(0)
    spread = expected.std()
    labels = expected + spread * rng.normal(0.3, 0.5, expected.shape)
    if not np.abs(predicted(model, samples) - expected).max() < spread / 16:
        return False
    sides = (
        gradient_errors(model, samples, labels, squared_error, 1, (0, step), in_doubles)
        for step in (2e-3, -2e-3)
    )
    (ours, after), (_, before) = (np.hstack(list(side.values())) for side in sides)
    true = (after + before) / 2
    size = np.linalg.norm(true)
    if not np.linalg.norm(after - before) < size / 10:
        return False
    error = np.linalg.norm(ours - true) / size
    assert error < 0.3, f"the gradients err by {error:.2g} of their size"
    return True


def check(number, folder, only=None):
    """Returns what was checked."""
    case, output = _case(number)
    path = saved(case.model, folder)
    try:
        model = trainable(path, case.samples, outputs=[output])
    except (InputError, Refusal) as error:
        if not any(text in str(error) for text in _FAIR_REFUSALS):
            raise
        return ["untrainable"]
    (stored := folder / "trainable.hwx").write_bytes(hwx.dumps(model))
    model = read_hwx(stored)
    for phase in model.training.phases.values():
        _check_ranges(phase)
    done = ["trained"]
    samples = {name: x[:_SAMPLES] for name, x in case.samples.items()}
    is_plain = not any(port.noise for port in model.inputs)
    if is_plain and not _rounds(import_model(case.model, outputs=[output]).graph):
        done += ["gradients"] * _check_gradients(model, samples, oracle(path, samples)[output])
    if only != "reference":
        export = hwexport.c if only or random.Random(number).random() < 0.5 else hwexport.spirv
        export(stored, folder / "trainable")
        assert hwexport.verify(folder / "trainable")["passed"], "a target trains to other bits"
    return done
