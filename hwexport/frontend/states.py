"""`--state`: pairs an input of the imported model with the output that feeds it."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from hwexport.errors import InputError
from hwexport.ir.graph import Array
from hwexport.ir.interpreter import evaluate
from hwexport.ir.model import Model, Port, StatePorts


def _lengths(port: Port) -> list[int]:
    return [n for n in port.shape if n > 1]


def with_states(model: Model, pairs: Mapping[str, str]) -> Model:
    """`pairs` has an output's name for each input's. Both stay ports until quantization ends."""
    inputs = {port.name: port for port in model.inputs if not port.noise}
    outputs = {port.name: port for port in model.outputs}
    for first, second in pairs.items():
        option = f"--state {first}={second}"
        if first not in inputs:
            raise InputError(f"{option} names the input {first!r}, but they are {list(inputs)}.")
        if second not in outputs:
            raise InputError(f"{option} names the output {second!r}, but they are {list(outputs)}.")
        if second in model.padded_axes:
            raise InputError(f"{option} cannot work: the output's length depends on the data.")
        if _lengths(inputs[first]) != _lengths(outputs[second]):
            raise InputError(
                f"{option} cannot work: the input has the shape {list(inputs[first].shape)}, and "
                f"the output {list(outputs[second].shape)}. A cache must keep its length, so end "
                "it with a Slice that drops its oldest entries."
            )
    if pairs and len(pairs) == len(model.inputs):
        raise InputError("--state leaves the model no input. At least one must stay a port.")
    alone = outputs.keys() <= set(pairs.values())
    states = (StatePorts(first, second, is_port=alone) for first, second in pairs.items())
    return replace(model, state_ports=tuple(states))


def evaluate_fed_back(model: Model, samples: Mapping[str, Array]) -> dict[str, Array]:
    """Run a float model on the samples in order, and feed each state's output to its input."""
    shapes = {port.name: (1, *port.shape) for port in model.inputs}
    states = {x.input: np.full(shapes[x.input], x.initial) for x in model.state_ports}
    rows = []
    for index in range(len(next(iter(samples.values())))):
        row = evaluate(model, {k: x[index : index + 1] for k, x in samples.items()} | states)
        states = {x.input: row[x.output].reshape(shapes[x.input]) for x in model.state_ports}
        rows.append(row)
    return {name: np.concatenate([row[name] for row in rows]) for name in rows[0]}
