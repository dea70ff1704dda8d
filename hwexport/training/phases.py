"""Cuts a lowered step into the phases and the variables of a `Training`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from hwexport.ir.graph import Array, Builder, Graph, Node, Op, Value, between
from hwexport.ir.interpreter import run
from hwexport.ir.model import Model, Port
from hwexport.ir.names import distinct_name
from hwexport.ir.ops.movement import Reshape, Transpose, reshape
from hwexport.ir.ops.pointwise import Constant
from hwexport.ir.ops.reductions import MatMul
from hwexport.ir.training import Loss, Phase, TrainedTensor, Training, Variable, verify_training
from hwexport.ir.verifier import verify
from hwexport.quantizer.lowering.rescale import combine, integers
from hwexport.training.backward import StepGraph
from hwexport.training.counting import saturation_count
from hwexport.training.lowering import MAX_SUM, LoweredStep
from hwexport.training.rehearsal import Rehearsal
from hwexport.training.scalars import ranged
from hwexport.training.selection import TrainedChoice
from hwexport.training.update import (
    MAX_COUNT,
    MAX_VELOCITY,
    MasterFormat,
    UpdateBuilder,
    working_copy,
)

_Ports = Sequence[tuple[Port, Value]]
_Layout = tuple[Value, tuple[Op, ...]]
"""A tensor of weights, and the movements that are applied to it."""
_FEW_ROWS = 3
_LONG_SUM = 16
_SATURATED = Port("saturated", "int64", (1,), (0,))


def _phase(
    builder: Builder,
    inputs: _Ports,
    outputs: _Ports,
    reads: Mapping[str, Value],
    writes: Mapping[str, Value],
) -> Phase:
    """Variables that no result depends on are left out."""
    results = [*(y for _, y in outputs), *writes.values()]
    used = builder.finish((), results)
    reads = {name: x for name, x in reads.items() if used.uses(x)}

    def ports(own: _Ports, variables: Mapping[str, Value]) -> tuple[Port, ...]:
        taken = [port.name for port, _ in own]
        more = (
            Port(distinct_name(name, taken), "int64", x.shape, tuple(range(len(x.shape))))
            for name, x in variables.items()
        )
        return *(port for port, _ in own), *more

    graph = builder.finish([*(x for _, x in inputs), *reads.values()], results)
    model = Model(graph, ports(inputs, reads), ports(outputs, writes))
    verify(model, integer=True)
    return Phase(model, tuple(reads), tuple(writes))


def _is_thin(product: Node) -> bool:
    """Whether it has so few rows that vectors should run along its sums, not across its results."""
    rows, terms = product.inputs[0].shape[-2:]
    return rows <= _FEW_ROWS and terms >= _LONG_SUM


class _HoistedWeights:
    """Rebuilds a graph so that it reads each layout of its weights from a variable.

    The update then transposes them once for a batch. A product gets them in the order that
    targets read fastest.
    """

    def __init__(self, graph: Graph, weights: Sequence[Value]) -> None:
        self.builder = builder = Builder(integer=True)
        self.new = {x: x for x in graph.inputs}
        self.copies: list[tuple[_Layout, Value]] = []
        self._orders: list[Array] = []
        layouts: dict[Value, _Layout] = {w: (w, ()) for w in weights}
        for node in graph.nodes:
            builder.origin = node.origin
            op = node.op
            own = [layouts.get(x) for x in node.inputs]
            if isinstance(op, Reshape | Transpose) and own[0]:
                layouts[node.output] = own[0][0], (*own[0][1], op)
                continue
            if isinstance(op, MatMul) and own[1] and op.transposed != _is_thin(node):
                *batch, rows, columns = range(len(node.output.shape))
                own[1] = own[1][0], (*own[1][1], Transpose((*batch, columns, rows)))
                op = MatMul(not op.transposed)
            operands = [self._read(y) if y else self.new[x] for x, y in zip(node.inputs, own)]
            self.new |= zip(node.outputs, builder.add_all(op, *operands))

    def _read(self, layout: _Layout) -> Value:
        w, moves = layout
        order = np.arange(w.size).reshape(1, *w.shape)
        for op in moves:
            order = op.evaluate(order)
        shape = order.shape[1:]
        for ((source, _), copy), known in zip(self.copies, self._orders):
            if source is w and np.array_equal(known, order.ravel()):
                return reshape(self.builder, copy, shape)
        copy = ranged(shape, w.bounds.min, w.bounds.max)
        self.copies.append((layout, copy))
        self._orders.append(order.ravel())
        return copy


def _moved(builder: Builder, x: Value, moves: Sequence[Op]) -> Value:
    for op in moves:
        x = builder.add(op, x)
    return x


def _zeros(builder: Builder, x: Value) -> Value:
    return builder.add(Constant(integers(0), x.shape))


def training_of(
    step: StepGraph, lowered: LoweredStep, choice: TrainedChoice, loss: Loss, rehearsal: Rehearsal
) -> Training:
    inputs = lowered.inputs[: step.input_count]
    weights = lowered.inputs[step.input_count : -1]
    sums = lowered.sums
    results = [y for _, y in (*lowered.outputs, lowered.loss)]
    results += [lowered.saturated, *(x.after for x in sums)]
    given = [*(x for _, x in lowered.inputs), *(x.before for x in sums)]
    hoisted = _HoistedWeights(
        lowered.context.builder.finish(given, results), [w for _, w in weights]
    )
    new = hoisted.new

    update = UpdateBuilder(rehearsal.rate)
    builder = update.builder
    held = {"count": update.count}
    start: dict[str, Array] = {}
    updated = {"count": _zeros(builder, update.count)}
    summed = {}
    limits = [(update.count, MAX_COUNT)]
    trained = []
    for (port, w), gradient, total, factor in zip(weights, step.gradients, sums, rehearsal.factors):
        name = port.name
        builder.origin = (name,)
        to = MasterFormat(float(np.max(port.scale)), w.bounds.max)
        master = held[f"master/{name}"] = ranged(w.shape, -to.limit, to.limit)
        velocity = held[f"velocity/{name}"] = ranged(w.shape, -MAX_VELOCITY, MAX_VELOCITY)
        held[f"sum/{name}"] = total.before
        summed[f"sum/{name}"] = new[total.after]
        velocity = update.velocity(velocity, _moved(builder, total.before, gradient.moves))
        master = update.master(master, velocity, to, total.scale * factor)
        updated |= {f"master/{name}": master, f"velocity/{name}": velocity}
        updated[f"sum/{name}"] = _zeros(builder, total.before)
        limits += (total.before, MAX_SUM), (velocity, MAX_VELOCITY), (master, to.limit)
        codes = to.codes(port.arrange(choice.tensors[name].array.astype(float), w))
        start[f"master/{name}"] = codes[0, ...]
        working = working_copy(builder, master, to)
        own = [(moves, copy) for (source, moves), copy in hoisted.copies if source is w]
        for number, (moves, copy) in enumerate(own):
            key = f"weights{number}/{name}"
            held[key] = copy
            updated[key] = _moved(builder, working, moves)
            part = between(builder.producers, [master], [updated[key]])
            start[key] = run(part, [codes])[0][0, ...]
        trained.append(TrainedTensor(replace(port, scale=to.step), f"master/{name}", factor))
    saturated = saturation_count(builder, limits)

    hoisted.builder.origin = ("loss",)
    summed["count"] = combine(hoisted.builder, [(update.count, 1)], 1, hi=MAX_COUNT)
    reports = [(lowered.loss[0], new[lowered.loss[1]]), (_SATURATED, new[lowered.saturated])]
    variables = (
        Variable(name, x.bounds.min, x.bounds.max, start.get(name, np.zeros(x.shape, np.int64)))
        for name, x in held.items()
    )
    training = Training(
        _phase(hoisted.builder, inputs, [(p, new[y]) for p, y in lowered.outputs], held, {}),
        _phase(hoisted.builder, [*inputs, lowered.inputs[-1]], reports, held, summed),
        _phase(builder, [(update.port, update.rate)], [(_SATURATED, saturated)], held, updated),
        tuple(variables),
        tuple(trained),
        loss,
        step.classes,
        step.prediction,
        rehearsal.rate,
        choice.source.model.SerializeToString(deterministic=True),
    )
    verify_training(training)
    return training
