"""ONNX's Scan and Loop.

A body's tensors are of three kinds. Those that stay the same are computed ahead of the loop.
Counters, which follow from constants and the step's number, are worked out while compiling; they
give the trip count, and turn an indexed read into a sequence. The rest make up the scan.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import numpy as np
import onnx

from hwexport.frontend import nodes
from hwexport.frontend.call import Call, NameScope, lowers
from hwexport.frontend.evaluator import Evaluator
from hwexport.frontend.folding import initializers
from hwexport.frontend.onnxruntime import CannotRun
from hwexport.frontend.operators.gathers import gather_along
from hwexport.frontend.scans import scan, turned
from hwexport.frontend.tensor import Tensor, Unsupported
from hwexport.ir.graph import Array
from hwexport.ir.ops.scan import MAX_STEPS

_VARYING = (
    "its number of steps depends on the input, and must be static. Export the model with a fixed "
    "sequence length and no early exit"
)


class _Body:
    def __init__(self, call: Call) -> None:
        assert call.around
        graph: onnx.GraphProto = call.attribute("body")
        self.call = call
        self._inline = call.around.inline
        self._opsets = call.around.opsets
        self.inputs, self.outputs = ([x.name for x in xs] for xs in (graph.input, graph.output))
        self.fixed = {k: x for k, x in call.around.scope.items() if k not in self.inputs}
        self.fixed |= initializers(graph, call.builder)
        self.nodes = nodes.needed_nodes(graph.node, self.outputs, {*self.fixed, *self.inputs})
        self.states: NameScope = {}
        self.following: dict[str, str] = {}
        """For each carried input, the output that takes its place."""
        self.sequences: NameScope = {}

    def carry(self, names: Sequence[str], outputs: Sequence[str], starts: Sequence[Tensor]) -> None:
        """Exporters carry weights too, and hand them back unchanged."""
        copies = {n.output[0]: n.input[0] for n in self.nodes if n.op_type == "Identity"}
        for name, output, start in zip(names, outputs, starts, strict=True):
            source = output
            while source in copies:
                source = copies[source]
            if source == name:
                self.fixed[name] = start
            else:
                self.states[name] = start
                self.following[name] = output

    def _determined(self, given: Iterable[str]) -> tuple[set[str], list[onnx.NodeProto]]:
        """The tensors that follow from the given ones, and the nodes that make them."""
        known = set(given)
        found = []
        for node in self.nodes:
            if known.issuperset(nodes.reads(node)):
                known.update(node.output)
                found.append(node)
        return known, found

    def _drop(self, done: Sequence[onnx.NodeProto]) -> None:
        gone = set(map(id, done))
        self.nodes = [node for node in self.nodes if id(node) not in gone]

    def hoist(self) -> None:
        _, steady = self._determined(self.fixed)
        names = [name for node in steady for name in node.output if name]
        self._inline(steady, names, self.fixed, self.call.builder)
        self._drop(steady)

    def count(self, number: str, condition: str | None, limit: int) -> tuple[int, NameScope]:
        """Run the counters. Gives the number of steps, and the counters' final values."""
        constants = {k: x for k, x in self.fixed.items() if x.is_constant}
        counters = [name for name, x in self.states.items() if x.is_constant]
        while True:
            known, counting = self._determined({number, *constants, *counters})
            if (kept := [name for name in counters if self.following[name] in known]) == counters:
                break
            counters = kept
        if condition and condition not in known:
            raise Unsupported(_VARYING)
        read = {*self.outputs, *(name for node in counting for name in nodes.reads(node))}
        given = {k: constants[k] for k in read & constants.keys()}
        given |= {name: self.states.pop(name) for name in counters}
        values = {name: x.array.astype(x.dtype) for name, x in given.items()}
        made = [name for node in counting for name in node.output if name]
        values[number] = np.array(0, np.int64)
        evaluator = Evaluator(counting, values, made, self._opsets)
        history: dict[str, list[Array]] = {name: [] for name in (number, *counters, *made)}
        try:
            for step in range(min(limit, MAX_STEPS + 1)):
                values[number] = np.array(step, np.int64)
                now = values | dict(zip(made, map(np.asarray, evaluator.run(values))))
                for name, column in history.items():
                    column.append(now[name])
                values |= {name: now[self.following[name]] for name in counters}
                if condition and not now[condition]:
                    break
            stacks = {name: np.stack(column) for name, column in history.items()}
        except (CannotRun, ValueError) as error:
            raise Unsupported(f"its counters cannot be computed: {error}") from None
        for name, stack in stacks.items():
            if np.all(stack == stack[0]):
                self.fixed[name] = self.call.tensor(stack[0])
            else:
                self.sequences[name] = self.call.tensor(stack)
        self._drop(counting)
        return len(stacks[number]), {name: self.call.tensor(values[name]) for name in counters}

    def index(self, steps: int) -> None:
        """Turn each read of a fixed tensor at a counter's position into a sequence."""
        places = {name: x.array for name, x in self.sequences.items()}
        for name, x in self.fixed.items():
            if x.is_constant:
                places[name] = np.broadcast_to(x.array, (steps, *x.shape))
        done = []
        for node in self.nodes:
            read = _READS.get((nodes.domain_of(node.domain), node.op_type))
            if read and node.input[0] in self.fixed and {*node.input[1:]} <= {*places, ""}:
                call = Call(node, 0, [self.fixed[node.input[0]]], self.call.builder)
                if found := read(call, *map(places.get, node.input[1:])):
                    self.sequences[node.output[0]] = found
                    done.append(node)
        self._drop(done)

    def run(self, emitted: Sequence[str], steps: int) -> tuple[NameScope, list[Tensor]]:
        """The final value of each state, and the stack of each `emitted` tensor."""
        wanted = [*(self.following[name] for name in self.states), *emitted]
        read = dict.fromkeys([*wanted, *(name for n in self.nodes for name in nodes.reads(n))])
        sequences = {name: self.sequences[name] for name in read if name in self.sequences}
        constants = {}
        for name, x in ((name, self.fixed[name]) for name in read if name in self.fixed):
            if x.is_constant:
                constants[name] = x
            else:
                sequences[name] = x.expand((steps, *x.shape))

        def step(*inputs: Tensor) -> list[Tensor]:
            builder = inputs[0].builder
            scope = {name: replace(x, builder=builder) for name, x in constants.items()}
            scope |= zip([*self.states, *sequences], inputs)
            return self._inline(self.nodes, wanted, scope, builder)

        if not (self.states or sequences):
            return {}, [constants[name].expand((steps, *constants[name].shape)) for name in emitted]
        found = scan([*self.states.values()], [*sequences.values()], step, steps) if wanted else []
        return dict(zip(self.states, found)), found[len(self.states) :]


def _gathered(call: Call, indices: Array) -> Tensor:
    axis = call[0].axis(call.attribute("axis", 0))
    return gather_along(call[0], call.tensor(indices), axis).move_axis(axis, 0)


def _sliced(
    call: Call, starts: Array, ends: Array, axes: Array | None = None, strides: Array | None = None
) -> Tensor | None:
    """Unless it moves along several axes, or changes its size."""
    x = call[0]
    moving = {}
    if axes is not None and np.any(axes != axes[0]):
        return None
    for at, axis in enumerate(map(x.axis, range(starts.shape[1]) if axes is None else axes[0])):
        length = x.shape[axis]
        each = itertools.repeat(1) if strides is None else strides[:, at]
        spans = zip(np.maximum(starts[:, at], -length), ends[:, at], each)
        picks = [range(length)[start:end:stride] for start, end, stride in spans]
        if len(set(map(len, picks))) > 1 or not picks[0]:
            return None
        if len(set(picks)) > 1:
            moving[axis] = np.array(picks)
        else:
            x = x.take(axis, picks[0])
    if len(moving) > 1:
        return None
    for axis, positions in moving.items():
        return gather_along(x, call.tensor(positions), axis).move_axis(axis, 0)
    return x.expand((len(starts), *x.shape))


_READS: dict[tuple[str, str], Callable[..., Tensor | None]] = {
    ("", "Gather"): _gathered,
    ("", "Slice"): _sliced,
}


@lowers("Loop")
def loop(call: Call) -> list[Tensor]:
    """With a static number of steps. See [loops](recurrent.md#scan-and-loop)."""
    body = _Body(call)
    (number, going, *carried) = body.inputs
    (again, *results) = body.outputs
    most = call.optional(0)
    first = call.optional(1)
    starts = [*map(call.__getitem__, range(2, 2 + len(carried)))]
    if not all(x.is_constant for x in (most, first) if x):
        raise Unsupported(_VARYING)
    limit = int(most.array.item()) if most else MAX_STEPS + 1
    if limit < 1 or (first and not first.array.item()):
        if any(call.outputs[len(carried) :]):
            raise Unsupported("it takes no step, so its scan outputs are empty")
        return starts
    body.fixed[going] = call.tensor(True)
    body.carry(carried, results[: len(carried)], starts)
    body.hoist()
    steps, counted = body.count(number, again if first else None, limit)
    if steps > MAX_STEPS:
        raise Unsupported(f"it takes more than {MAX_STEPS:,} steps; give it a smaller trip count")
    body.index(steps)
    finals, stacks = body.run(results[len(carried) :], steps)
    return [*((body.fixed | counted | finals)[name] for name in carried), *stacks]


@lowers("Scan")
def scan_(call: Call) -> list[Tensor]:
    """From opset 9 on."""
    body = _Body(call)
    if call.version < 9:
        raise Unsupported("it has the form of opset 8; export the model for opset 9 or newer")
    count = len(body.inputs) - call.attribute("num_scan_inputs")

    def layout(side: str, length: int) -> Iterable[tuple[int, int]]:
        keys = f"scan_{side}_axes", f"scan_{side}_directions"
        return zip(*(call.attribute(key, [0] * length) for key in keys), strict=True)

    names = body.inputs[count:]
    emitted = body.outputs[count:]
    given = zip(names, call.inputs[count:], layout("input", len(names)), strict=True)
    body.sequences = {name: turned(x.move_axis(axis, 0), way) for name, x, (axis, way) in given}
    if len(lengths := {x.shape[0] for x in body.sequences.values()}) != 1:
        raise Unsupported(f"its sequences have the lengths {sorted(lengths)}, and need one")
    body.carry(body.inputs[:count], body.outputs[:count], call.inputs[:count])
    body.hoist()
    finals, stacks = body.run(emitted, lengths.pop())
    stacked = zip(stacks, layout("output", len(emitted)), strict=True)
    return [
        *((body.fixed | finals)[name] for name in body.inputs[:count]),
        *(turned(y, way).move_axis(0, axis) for y, (axis, way) in stacked),
    ]
