"""Writes the files of a C export."""

import hashlib
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from hwexport.bundle.checkpoint import checkpoint_bytes
from hwexport.bundle.manifest import JsonObject
from hwexport.ir.cost import macs
from hwexport.ir.factors import ceil_div
from hwexport.ir.graph import Array
from hwexport.ir.model import Model
from hwexport.ir.names import distinct_identifiers, identifier
from hwexport.ir.stimuli import stimuli
from hwexport.kernels.states import kernel_graph
from hwexport.targets.base import Exported, ReferenceRunner
from hwexport.targets.c.cpus import Cpu
from hwexport.targets.c.figures import WEIGHTS_FILE, CFigures, StepFigures, source_files, stem
from hwexport.targets.c.memory import alignment, plan_arena
from hwexport.targets.c.ports import PortCode
from hwexport.targets.c.program import Library, check_size, statements
from hwexport.targets.c.steps import FunctionCall, RunStep
from hwexport.targets.c.templating import filled
from hwexport.targets.c.training import PlacedGraph, TrainingCode

_MARK_BYTES = 8
"""Reloadable weights begin with a hash of the code, and their arena with a pointer to them."""
_MOST_SAMPLES = 3
_TEST_ELEMENTS = 1 << 15
_TEST_MACS = 1 << 28
"""The self-test may have to fit a microcontroller, so a large model has fewer samples."""


def _listed(numbers: Sequence[str], per_line: int) -> str:
    starts = range(0, len(numbers), per_line)
    return "\n".join(",".join(numbers[n : n + per_line]) + "," for n in starts)


def _test_vectors(model: Model) -> list[Array]:
    elements = sum(x.size for x in model.port_values)
    work = sum(map(macs, model.graph.nodes)) + 1
    count = min(_TEST_ELEMENTS // elements, _TEST_MACS // work, _MOST_SAMPLES)
    inputs = stimuli(model, max(count, 2 if model.states else 1))
    return [*inputs, *ReferenceRunner(model).run(inputs)]


def _code_bytes(functions: Iterable[str]) -> int:
    """A line through the sizes of clang's builds. `./dev bench microcontroller` shows its error."""
    return 2048 + 8 * sum(function.count(";") for function in functions)


def _weights_file(mark: bytes, weights: bytes) -> bytes:
    """It ends in a checksum, since a damaged shift or index could make a run leave the arena."""
    content = mark + weights[len(mark) :]
    return content + zlib.crc32(content).to_bytes(4, "little")


def _step_figures(steps: Iterable[RunStep]) -> list[StepFigures]:
    return [
        StepFigures(
            function=x.function if isinstance(x, FunctionCall) else "loop",
            layer=x.label,
            macs=x.macs,
        )
        for x in steps
    ]


def _place_graph(model: Model, library: Library, reserved: int) -> PlacedGraph:
    graph = library.compile(kernel_graph(model))
    inputs = graph.inputs[: len(model.inputs)]
    outputs = graph.outputs[: len(model.outputs)]
    states = graph.inputs[len(inputs) :]
    updates = zip(states, graph.outputs[len(outputs) :], model.states)
    steps = [*graph.steps, *(library.copy(to, y, state.name) for to, y, state in updates)]
    plan = plan_arena(steps, inputs, outputs, states, library.cpu, reserved)
    return PlacedGraph(replace(graph, steps=steps), plan)


def export_c(model: Model, cpu: Cpu, name: str) -> Exported[CFigures]:
    reloadable = model.graph.has_parameters
    reserved = _MARK_BYTES * reloadable
    library = Library(cpu, reserved)
    training = TrainingCode(model, library) if model.training else None
    placed = training.infer if training else _place_graph(model, library, reserved)
    plan = placed.plan
    steps = placed.graph.steps
    inputs = placed.graph.inputs[: len(model.inputs)]
    outputs = placed.graph.outputs[: len(model.outputs)]
    states = placed.graph.inputs[len(inputs) :]
    size = training.arena_bytes if training else plan.size
    arena_bytes = ceil_div(size, alignment(cpu)) * alignment(cpu)
    check_size("activations", arena_bytes)

    names = [
        x
        for side in (model.inputs, model.outputs)
        for x in distinct_identifiers(p.name for p in side)
    ]
    ports = [
        PortCode(
            port,
            x,
            label,
            plan.offsets[place],
            PortCode.numbers_of(port, x, reloadable, library, n),
        )
        for n, (port, x, place, label) in enumerate(
            zip((*model.inputs, *model.outputs), model.port_values, (*inputs, *outputs), names)
        )
    ]
    training_values = training and training.template_values(names[: len(inputs)])
    sides = ("input", ports[: len(inputs)]), ("output", ports[len(inputs) :])
    parameters = [f"const {x.value_type} *in_{x.identifier}" for x in sides[0][1]]
    parameters += (f"{x.value_type} *out_{x.identifier}" for x in sides[1][1])
    calls = [statements(step, plan) for step in steps]
    code = repr((library.functions, calls, [x.numbers for x in ports]))
    mark = hashlib.sha256(code.encode()).digest()[:reserved]
    weights = _weights_file(mark, library.weights) if reloadable else library.weights
    sources = source_files(name, reloadable)
    values: dict[str, Any] = {
        "name": name,
        "NAME": name.upper(),
        "stem": stem(name),
        "cpu": cpu,
        "optimisation": cpu.optimisation,
        "sources": sources,
        "reloadable": reloadable,
        "mark": list(mark),
        "alignment": alignment(cpu),
        "arena_bytes": arena_bytes,
        "weights_bytes": len(weights),
        "functions": library.functions,
        "steps": [(identifier(step.label), lines) for step, lines in zip(steps, calls)],
        "sides": sides,
        "training": training_values,
        "inputs": sides[0][1],
        "outputs": sides[1][1],
        "infer_parameters": ", ".join(["void *arena", *parameters]),
        "states": [
            {
                "count": x.size,
                "type": f"{x.bounds.dtype.name}_t",
                "initial": state.initial,
                "offset": plan.offsets[x],
            }
            for x, state in zip(states, model.states)
        ],
    }
    vectors = _test_vectors(model)
    texts = {
        f"src/{stem(name)}.h": filled("model.h", **values),
        f"src/{stem(name)}_ops.h": filled("ops.h", **values),
        sources[0]: filled("model.c", **values),
        "CMakeLists.txt": filled("CMakeLists.txt", **values),
        "host/example.c": filled("example.c", **values),
        "host/self_test.c": filled(
            "self_test.c",
            samples=len(vectors[0]),
            vectors=[
                (x, _listed(list(map(str, y.ravel().tolist())), 24)) for x, y in zip(ports, vectors)
            ],
            **values,
        ),
    }
    if not reloadable:
        words = list(map(hex, np.frombuffer(weights, "<u8").tolist()))
        texts[sources[1]] = filled("weights.c", words=_listed(words, 5), **values)
    files = {path: text.encode() for path, text in texts.items()}
    if reloadable:
        files[WEIGHTS_FILE] = weights
    figures = CFigures(
        cpu=cpu.name,
        name=name,
        reloadable=reloadable,
        macs=sum(map(macs, model.graph.nodes)),
        weights_bytes=len(weights),
        code_bytes=_code_bytes(library.functions) if cpu.small_memory else None,
        arena_bytes=arena_bytes,
        steps=_step_figures(steps),
        training_offsets=training.offsets if training else None,
        checkpoint_bytes=checkpoint_bytes(model.training) if model.training else None,
    )
    packings: list[JsonObject] = [{"offset_bytes": x.offset, "type": x.code_type} for x in ports]
    return Exported(files, figures, packings, filled("guide.md", **values))
