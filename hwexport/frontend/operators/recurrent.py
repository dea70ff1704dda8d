"""LSTM, GRU and RNN. Each direction is a scan, and the input projections are computed before it."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from hwexport.frontend.call import Call, lowers
from hwexport.frontend.operators.activations import FUNCTIONS, named_function
from hwexport.frontend.products import weighted_sum
from hwexport.frontend.scans import in_step_order, scan
from hwexport.frontend.tensor import Tensor, Unsupported, concat, floats
from hwexport.ir.graph import Array

Activation = Callable[[Tensor], Tensor]
Dense = Callable[[Tensor, Tensor, Array], Tensor]
"""A dense layer, with the first arguments of `weighted_sum`."""

_GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}
_DEFAULT_ACTIVATIONS = {
    "LSTM": ["Sigmoid", "Tanh", "Tanh"],
    "GRU": ["Sigmoid", "Tanh"],
    "RNN": ["Tanh"],
}
_TABLE_ACTIVATIONS = "Elu", "HardSigmoid", "LeakyRelu", "Sigmoid", "Softplus", "Softsign", "Tanh"
_COMPOSED_ACTIVATIONS: dict[str, Any] = {
    "Affine": lambda x, alpha=1.0, beta=0.0: x.affine(alpha, beta),
    "Relu": lambda x: x.clip(lo=0),
    "ScaledTanh": lambda x, alpha=1.0, beta=1.0: named_function(x * beta, "Tanh") * alpha,
    "ThresholdedRelu": lambda x, alpha=1.0: (x - alpha).positive() * x,
}


def _activations(call: Call, directions: int) -> list[Activation]:
    """Each activation takes the next of the alphas and betas, if it has such a parameter."""
    defaults = _DEFAULT_ACTIVATIONS[call.type]
    names = [name.decode() for name in call.attribute("activations", [])] or defaults * directions
    if call.type == "RNN":  # its default names two, whatever the direction
        names = names[:directions]
    if len(names) != len(defaults) * directions:
        raise Unsupported(
            f"it needs {len(defaults) * directions} activations, and names {len(names)}"
        )
    given = {key: iter(call.attribute(f"activation_{key}", [])) for key in ("alpha", "beta")}
    known = {name.lower(): name for name in (*_TABLE_ACTIVATIONS, *_COMPOSED_ACTIVATIONS)}

    def activation(spelled: str) -> Activation:
        if not (name := known.get(spelled.lower())):
            raise Unsupported(f"its activation {spelled} is none of {sorted(known.values())}")
        function = _COMPOSED_ACTIVATIONS.get(name) or FUNCTIONS[name]
        _, *parameters = inspect.signature(function).parameters.values()
        settings = {p.name: next(given[p.name], p.default) for p in parameters}
        if name in _COMPOSED_ACTIVATIONS:
            return partial(function, **settings)
        return partial(named_function, name=name, **settings)

    return list(map(activation, names))


@dataclass(frozen=True)
class _RecurrentCell:
    """The cell of one direction. Gates are in ONNX's order, and each has its own product."""

    recurrence: Tensor
    biases: Array
    """The recurrent biases, as [gate, unit]."""
    activations: Sequence[Activation]
    limit: float
    dense: Dense

    def product(self, gate: int, h: Tensor) -> Tensor:
        weights = self.recurrence.array.reshape(len(self.biases), h.shape[-1], 1, -1)[gate]
        return self.dense(h, self.recurrence, weights).affine(1, self.biases[gate])

    def apply(self, function: int, x: Tensor) -> Tensor:
        clipped = x.clip(-self.limit, self.limit) if self.limit < np.inf else x
        return self.activations[function](clipped)

    def rnn(self, h: Tensor, x: Tensor) -> list[Tensor]:
        return [self.apply(0, x + self.product(0, h))]

    def gru(self, h: Tensor, *xs: Tensor, linear_before_reset: bool) -> list[Tensor]:
        update, reset = (self.apply(0, xs[gate] + self.product(gate, h)) for gate in (0, 1))
        past = reset * self.product(2, h) if linear_before_reset else self.product(2, reset * h)
        candidate = self.apply(1, xs[2] + past)
        return [candidate + update * (h - candidate)]

    def lstm(
        self, h: Tensor, c: Tensor, *xs: Tensor, peepholes: Array, coupled: bool
    ) -> list[Tensor]:
        def gate(index: int, cell: Tensor) -> Tensor:
            total = xs[index] + self.product(index, h)
            if peepholes[index].any():
                total += cell * peepholes[index]
            return self.apply(0, total)

        input_gate = gate(0, c)
        candidate = self.apply(1, xs[3] + self.product(3, h))
        c = (1 - input_gate if coupled else gate(2, c)) * c + input_gate * candidate
        return [gate(1, c) * self.activations[2](c), c]


def _weights(call: Call, index: int, role: str, shape: tuple[int, ...]) -> Tensor:
    """A constant input of this shape. Missing biases and peepholes are zeros."""
    if index > 2 and call.optional(index) is None:
        return call.tensor(np.zeros(shape))
    if (found := call.constant(index, role).shape) != shape:
        raise Unsupported(f"its input `{role}` has the shape {list(found)}, not {list(shape)}")
    return call[index]


def _validity(call: Call, steps: int, batch: int) -> list[Tensor]:
    """A mask [step, batch, 1] of the steps within each sequence's length, or none if all are."""
    lengths = call.optional(4)
    if lengths is None or (lengths.is_constant and np.all(lengths.array >= steps)):
        return []
    return [(lengths.reshape((1, batch, 1)) - np.arange(steps).reshape(-1, 1, 1)).positive()]


def _direction(
    update: Callable[..., list[Tensor]],
    states: Sequence[Tensor],
    gates: Sequence[Tensor],
    valid: Sequence[Tensor],
    backwards: bool,
) -> list[Tensor]:
    """The outputs of all steps, and the final states. Past a sequence's end, states are kept."""

    def step(*inputs: Tensor) -> list[Tensor]:
        updated = update(*inputs[: len(states) + len(gates)])
        if valid:
            updated = [inputs[-1].select(new, old) for new, old in zip(updated, inputs)]
        return [*updated, updated[0]]

    *finals, y = scan(states, [*gates, *(in_step_order(x, backwards) for x in valid)], step)
    y = in_step_order(y, backwards)
    return [valid[0].select(y, y.like(0.0)) if valid else y, *finals]


@lowers(*_GATES)
def recurrent(call: Call) -> list[Tensor]:
    """With constant weights. See [recurrent networks](recurrent.md)."""
    return recurrent_layer(call, weighted_sum)


def recurrent_layer(call: Call, dense: Dense) -> list[Tensor]:
    if call[0].rank != 3:
        raise Unsupported(f"its input has the shape {list(call[0].shape)}, and needs three axes")
    batch_first = call.choice("layout", 0, (0, 1))
    direction = call.choice("direction", "forward", ("forward", "reverse", "bidirectional"))
    reversals = [False, True] if direction == "bidirectional" else [direction == "reverse"]
    x = call[0].move_axis(1, 0) if batch_first else call[0]
    (steps, batch, features) = x.shape
    count = len(reversals)
    gates = _GATES[call.type]
    units = call.attribute("hidden_size", call[2].shape[-1])
    w = _weights(call, 1, "W", (count, gates * units, features))
    r = _weights(call, 2, "R", (count, gates * units, units))
    biases = floats(_weights(call, 3, "B", (count, 2 * gates * units)).array)
    activations = _activations(call, count)
    limit = call.attribute("clip", np.inf)
    initial = []
    for index in (5, 6) if call.type == "LSTM" else (5,):
        given = call.optional(index)
        state = given.move_axis(1, 0) if given and batch_first else given
        if state and state.shape != (count, batch, units):
            raise Unsupported(f"its input {index} does not hold {count}x{batch}x{units} states")
        initial.append(state or call.tensor(np.zeros((count, batch, units)), x.dtype))

    results = []
    valid = _validity(call, steps, batch)
    for d, backwards in enumerate(reversals):
        input_biases, recurrent_biases = biases[d].reshape(2, gates, units)
        functions = activations[d * len(activations) // count :]
        recurrence = replace(r, data=r.array[d])
        cell = _RecurrentCell(recurrence, recurrent_biases, functions, limit, dense)
        source = in_step_order(x, backwards)
        matrices = w.array[d].reshape(gates, units, 1, features)
        projections = [
            dense(source, w, matrix) + bias for matrix, bias in zip(matrices, input_biases)
        ]
        states = [state.take(0, [d]).reshape((batch, units)) for state in initial]
        results.append(
            _direction(_update(call, cell, d, count), states, projections, valid, backwards)
        )
    y, *finals = (
        concat([part.reshape((*part.shape[:-2], 1, batch, units)) for part in parts], -3)
        for parts in zip(*results)
    )
    if batch_first:
        return [y.move_axis(2, 0), *(final.move_axis(1, 0) for final in finals)]
    return [y, *finals]


def _update(
    call: Call, cell: _RecurrentCell, direction: int, count: int
) -> Callable[..., list[Tensor]]:
    """The function from the states and one step's input projections to the next states."""
    if call.type == "RNN":
        return cell.rnn
    if call.type == "GRU":
        return partial(cell.gru, linear_before_reset=call.attribute("linear_before_reset", 0))
    peepholes = _weights(call, 7, "P", (count, 3 * cell.biases.shape[1])).array[direction]
    coupled = call.attribute("input_forget", 0)
    return partial(cell.lstm, peepholes=floats(peepholes).reshape(3, -1), coupled=coupled)


@lowers("ReverseSequence")
def reverse_sequence(call: Call) -> Tensor:
    """With constant lengths."""
    time = call.attribute("time_axis", 0)
    batch = call.attribute("batch_axis", 1)
    x = call[0]
    lengths = call.constant(1, "sequence_lens").astype(np.int64)
    each = np.arange(x.shape[time])
    orders = [np.where(each < length, length - 1 - each, each) for length in lengths]
    if np.all(lengths == lengths[0]):
        return x.take(time, orders[0])
    return concat([x.take(batch, [i]).take(time, order) for i, order in enumerate(orders)], batch)
