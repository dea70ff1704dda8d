"""Compiles the phases of a trainable model. Their one arena starts with the variables."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from hwexport.bundle.checkpoint import checkpoint_bytes
from hwexport.ir import hwx
from hwexport.ir.factors import ceil_div
from hwexport.ir.graph import Value
from hwexport.ir.model import Model
from hwexport.ir.names import identifier
from hwexport.ir.training import Phase, Training
from hwexport.kernels.phases import PhaseGraph
from hwexport.targets.c.figures import TrainingOffsets
from hwexport.targets.c.memory import ArenaPlan, alignment, plan_arena
from hwexport.targets.c.ports import PortCode, double_literal
from hwexport.targets.c.program import CompiledGraph, Library, statements
from hwexport.targets.c.steps import RunStep

_COUNTER_BYTES = 8
"""The arena begins with the count of saturations."""


@dataclass(frozen=True)
class PlacedGraph:
    """`graph` has only the ports as its inputs and outputs."""

    graph: CompiledGraph
    plan: ArenaPlan


def _last_touching(steps: Sequence[RunStep], x: Value | None) -> int:
    return max((index for index, step in enumerate(steps) if x in step.values), default=-1)


def _place_phase(
    training: Training, phase: Phase, library: Library, offsets: Mapping[str, int], start: int
) -> PlacedGraph:
    """A new value is written straight over its variable, if nothing reads the old one by then.

    Otherwise it is copied there as early as can be, so that few variables are held twice.
    """
    prepared = PhaseGraph.of(training, phase)
    compiled = library.compile(prepared.graph)
    steps = list(compiled.steps)
    pinned = {x: offsets[name] for name, x in prepared.reads.items()}
    for name, y in prepared.writes.items():
        made = next(index for index, step in enumerate(steps) if y in step.values)
        read = _last_touching(steps, prepared.reads.get(name))
        if read < made:
            pinned[y] = offsets[name]
        else:
            variable = replace(y)
            pinned[variable] = offsets[name]
            steps.insert(read + 1, library.copy(variable, y, name))
    inputs = compiled.inputs[: prepared.input_count]
    outputs = compiled.outputs[: prepared.output_count]
    plan = plan_arena(steps, inputs, outputs, (), library.cpu, start, pinned)
    return PlacedGraph(CompiledGraph(steps, inputs, outputs), plan)


class TrainingCode:
    def __init__(self, model: Model, library: Library) -> None:
        assert model.training
        self._model = model
        self._training = training = model.training
        self._library = library
        unit = alignment(library.cpu)
        self._offsets: dict[str, int] = {}
        end = ceil_div(_COUNTER_BYTES, unit) * unit
        for x in training.variables:
            self._offsets[x.name] = end
            end += ceil_div(x.nbytes, unit) * unit
        self.infer, self._step, self._update = (
            _place_phase(training, phase, library, self._offsets, end)
            for phase in (training.infer, training.step, training.update)
        )

    @property
    def arena_bytes(self) -> int:
        return max(x.plan.size for x in (self.infer, self._step, self._update))

    def _ports(self, phase: Phase, placed: PlacedGraph, names: Sequence[str]) -> list[PortCode]:
        ports = *phase.inputs, *phase.outputs
        graph = phase.model.graph
        values = *graph.inputs[: len(phase.inputs)], *graph.outputs[: len(phase.outputs)]
        places = *placed.graph.inputs, *placed.graph.outputs
        found = []
        for port, x, place, name in zip(ports, values, places, names, strict=True):
            numbers = PortCode.numbers_of(port, x, False, self._library, port)
            found.append(PortCode(port, x, name, placed.plan.offsets[place], numbers))
        return found

    def template_values(self, input_names: Sequence[str]) -> dict[str, Any]:
        """For `templates/training.*`. It adds the variables' initial codes to the weights."""
        training = self._training
        names = *input_names, "labels", "loss", "saturated"
        *inputs, labels, loss, saturated = self._ports(training.step, self._step, names)
        assert 0 <= loss.port.zero_point <= loss.value.bounds.min, "-1 must stand for a refusal"
        if training.classes:
            labels = replace(labels, port=replace(labels.port, dtype="int32"))
        rate, saturated_update = self._ports(training.update, self._update, ("rate", "saturated"))
        variables = []
        for x in training.variables:
            data = x.codes.astype(x.bounds.dtype).tobytes()
            initial = self._library.constant(("variable", x.name), data) if x.codes.any() else None
            variables.append((x, self._offsets[x.name], initial))
        ends = np.array([labels.value.bounds.min - 0.5, labels.value.bounds.max + 0.5])
        return {
            "inputs": inputs,
            "labels": labels,
            "label_limits": list(map(double_literal, labels.port.real(ends).tolist())),
            "classes": training.classes,
            "loss": loss,
            "rate": rate,
            "default_rate": training.rate,
            "phases": {
                "step": (self._calls(self._step), saturated),
                "update": (self._calls(self._update), saturated_update),
            },
            "variables": variables,
            "identity": list(hwx.identity(self._model)),
            "checkpoint_bytes": checkpoint_bytes(training),
        }

    @staticmethod
    def _calls(placed: PlacedGraph) -> list[tuple[str, list[str]]]:
        return [(identifier(x.label), statements(x, placed.plan)) for x in placed.graph.steps]

    @property
    def offsets(self) -> TrainingOffsets:
        step = self._step
        return TrainingOffsets(
            variables=list(self._offsets.values()),
            step_ports=[step.plan.offsets[x] for x in (*step.graph.inputs, *step.graph.outputs)],
        )
