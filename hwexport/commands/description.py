"""What `inspect`, `quantize` and the export commands say about a model, as typed data."""

import math
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, Self

from pydantic import BaseModel, Field

from hwexport.bundle.manifest import Manifest, PortFormat
from hwexport.bundle.results import Result, VerifyResult
from hwexport.errors import Problem
from hwexport.ir.cost import bit_operations, macs, weight_width
from hwexport.ir.error_report import ErrorReport
from hwexport.ir.graph import Node, Value
from hwexport.ir.model import Model, Port
from hwexport.ir.ops.movement import Reshape
from hwexport.ir.ops.scan import Scan
from hwexport.ir.training import Training
from hwexport.kernels.training_costs import activation_bytes, products


class PortDescription(PortFormat):
    format: str


class NodeDescription(BaseModel):
    names: list[str]
    primitive: str
    shape: list[int]
    format: str
    weight_bits: int | None
    macs: int


class StateDescription(BaseModel):
    name: str
    elements: int
    format: str


class TrainedDescription(BaseModel):
    name: str
    shape: list[int]
    rate_factor: float


class TrainingDescription(BaseModel):
    """A step takes one sample. Memory is for any target, with each code in 1, 2, 4 or 8 bytes."""

    loss: str
    rate: float
    tensors: list[TrainedDescription]
    weights: int
    step_macs: int
    variable_bytes: int
    """The weights, their master copies and velocities, and the sums of their gradients."""
    step_activation_bytes: int
    inference_activation_bytes: int

    @classmethod
    def of(cls, training: Training) -> Self:
        tensors = [
            TrainedDescription(
                name=x.port.name, shape=list(x.port.shape), rate_factor=x.rate_factor
            )
            for x in training.weights
        ]
        return cls(
            loss=training.loss,
            rate=training.rate,
            tensors=tensors,
            weights=sum(math.prod(x.shape) for x in tensors),
            step_macs=products(training.step),
            variable_bytes=sum(x.nbytes for x in training.variables),
            step_activation_bytes=activation_bytes(training.step),
            inference_activation_bytes=activation_bytes(training.infer),
        )


def _ports(ports: Sequence[Port], values: Sequence[Value]) -> list[PortDescription]:
    return [PortDescription.of(port, x, format=str(x.bounds)) for port, x in zip(ports, values)]


class ModelDescription(Result):
    """Each command sets those of the optional fields that apply to it."""

    output: str | None = None
    target: str | None = None
    top: str | None = None
    inputs: list[PortDescription]
    outputs: list[PortDescription]
    states: list[StateDescription] | None = None
    training: TrainingDescription | None = None
    macs: int
    weights: int
    bit_operations: int
    error_report: ErrorReport = Field(exclude=True)
    manifest: Manifest[Any] | None = Field(default=None, exclude=True)
    warnings: list[str]
    cross_validated_sqnr_db: float | None = None
    nodes: list[NodeDescription] | None = None
    unsupported: list[Problem] | None = None
    ir: str | None = None
    notes: list[str] | None = None
    config: str | None = None
    verify: VerifyResult | None = None

    @classmethod
    def of(cls, model: Model) -> Self:
        graph = model.graph
        found = cls(
            inputs=_ports(model.inputs, graph.inputs),
            outputs=_ports(model.outputs, graph.outputs),
            macs=sum(map(macs, graph.nodes)),
            weights=sum(node.op.weight_count for node in graph.nodes),
            bit_operations=bit_operations(graph),
            error_report=model.error_report,
            warnings=list(model.warnings),
        )
        if model.training:
            found.training = TrainingDescription.of(model.training)
            found.macs = products(model.training.infer)
            found.weights += found.training.weights
        if model.states:
            found.states = [
                StateDescription(name=state.name, elements=x.size, format=str(x.bounds))
                for state, x in zip(model.states, graph.inputs[len(model.inputs) :])
            ]
        return found

    @property
    def failed(self) -> bool:
        return self.verify is not None and self.verify.failed

    def as_dict(self) -> dict[str, Any]:
        """The error report and the manifest's figures are spread over the top level."""
        accuracy = asdict(self.error_report)
        accuracy["outputs"] = list(accuracy["outputs"])
        found = super().as_dict() | {"layers": list(accuracy.pop("layers")), "accuracy": accuracy}
        if self.manifest:
            figures = self.manifest.design
            found |= figures.model_dump(exclude_unset=True, exclude_none=True, by_alias=True)
        return found


class RefusalDescription(Result):
    """What `inspect` gives for a model that cannot be compiled."""

    unsupported: list[Problem]
    cut: list[str]
    """The outputs of the largest part that can be compiled."""
    error: str


def list_nodes(model: Model) -> list[NodeDescription]:
    """A scan is listed as the nodes of its body, each with the steps as its first axis."""
    found = []
    for node in model.graph.nodes:
        op = node.op
        found += _entries(op.body.nodes, op.steps) if isinstance(op, Scan) else _entries([node])
    return found


def _entries(nodes: Sequence[Node], steps: int | None = None) -> list[NodeDescription]:
    return [
        NodeDescription(
            names=list(node.origin),
            primitive=f"scan: {node.op.name}" if steps else node.op.name,
            shape=[steps, *node.output.shape] if steps else list(node.output.shape),
            format=str(node.output.bounds),
            weight_bits=weight_width(node) or None,
            macs=macs(node) * (steps or 1),
        )
        for node in nodes
        if not isinstance(node.op, Reshape)
    ]
