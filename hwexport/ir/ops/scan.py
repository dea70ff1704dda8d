"""The IR's only loop. Both graphs use it."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from hwexport.ir.bounds import Bounds, IRError
from hwexport.ir.graph import Array, Graph, MultiResultOp, Node, Op, Shape, Value
from hwexport.ir.interpreter import run
from hwexport.ir.traits import Trait

MAX_STEPS = 1 << 16


@dataclass(frozen=True, eq=False)
class Scan(MultiResultOp):
    """Runs `body` `steps` times.

    The first `states` operands are loop-carried: after each step, the body's first outputs replace
    them. The other operands are sequences, and step t reads entry t of their first axis. Each
    output of the body gives one result: the final value for a state, and the values of all steps,
    stacked, for any other output.
    """

    traits = frozenset({Trait.LOOP})

    body: Graph
    steps: int
    states: int

    @property
    def weight_count(self) -> int:
        return sum(node.op.weight_count for node in self.body.nodes)

    @property
    def body_runs(self) -> int:
        """How often the body runs for one sample."""
        return self.steps

    def macs(self, node: Node) -> int:
        return self.body_runs * sum(inner.op.macs(inner) for inner in self.body.nodes)

    def _outer_shapes(self, values: tuple[Value, ...]) -> tuple[Shape, ...]:
        """The shapes of the body's inputs or outputs, as they are outside the loop."""
        return tuple(
            x.shape if index < self.states else (self.steps, *x.shape)
            for index, x in enumerate(values)
        )

    def infer_all(self, *shapes: Shape) -> tuple[Shape, ...]:
        body = self.body
        count = self.states
        if not 0 < self.steps <= MAX_STEPS:
            raise IRError(f"a loop takes 1 to {MAX_STEPS:,} steps, not {self.steps:,}")
        if any(node.op.has(Trait.LOOP) for node in body.nodes):
            raise IRError("it holds another loop or recurrent layer; unroll one of the two")
        if not (body.inputs and body.outputs and 0 <= count <= len(body.inputs)):
            raise IRError("a scan's body needs an input for each state, and an output")
        if not all(x.shape for x in (*body.inputs, *body.outputs)):
            raise IRError("the inputs and outputs of a scan's body need an axis")
        if [x.shape for x in body.inputs[:count]] != [y.shape for y in body.outputs[:count]]:
            raise IRError("a state changes its shape from step to step")
        if shapes != self._outer_shapes(body.inputs):
            raise IRError("the operands of a scan do not suit its body")
        return self._outer_shapes(body.outputs)

    def iterations(self, *arrays: Array) -> Iterator[tuple[list[Array], list[Array]]]:
        """The body's inputs and outputs at each step."""
        states = list(arrays[: self.states])
        for step in range(self.steps):
            inputs = states + [sequence[:, step] for sequence in arrays[self.states :]]
            outputs = run(self.body, inputs)
            yield inputs, outputs
            states = outputs[: self.states]

    def evaluate_all(self, *arrays: Array) -> tuple[Array, ...]:
        emitted = []
        for _, outputs in self.iterations(*arrays):
            emitted.append(outputs[self.states :])
        return *outputs[: self.states], *(np.stack(steps, 1) for steps in zip(*emitted))

    def prove_all(self, *operands: Value) -> tuple[Bounds, ...]:
        """By induction: the body keeps each state within the range that it is proved for."""
        body = self.body
        pairs = [*zip(operands, body.inputs), *zip(body.outputs[: self.states], body.inputs)]
        if not all(y.bounds.holds(x.bounds) for x, y in pairs):
            raise IRError("a value can leave the range that a scan's body is proved for")
        return tuple(y.bounds for y in body.outputs)

    def batched(self, count: int) -> Op:
        return BatchedScan(self.body, self.steps, self.states, count)


@dataclass(frozen=True, eq=False)
class BatchedScan(Scan):
    """`count` independent scans, along the first axis of each operand and result.

    Only `batched` makes one, inside a target. An `.hwx` file cannot hold it.
    """

    count: int

    @property
    def name(self) -> str:
        return "scan"

    @property
    def body_runs(self) -> int:
        return self.count * self.steps

    def infer_all(self, *shapes: Shape) -> tuple[Shape, ...]:
        if any(shape[:1] != (self.count,) for shape in shapes):
            raise IRError("an operand of a scan lacks its batch axis")
        results = super().infer_all(*(shape[1:] for shape in shapes))
        return tuple((self.count, *shape) for shape in results)

    def evaluate_all(self, *arrays: Array) -> tuple[Array, ...]:
        results = super().evaluate_all(*(x.reshape(-1, *x.shape[2:]) for x in arrays))
        return tuple(y.reshape(-1, self.count, *y.shape[1:]) for y in results)

    def batched(self, count: int) -> Op:
        raise IRError("a scan can have only one batch axis")
