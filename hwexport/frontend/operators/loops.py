"""ONNX's Scan and Loop.

The tensors of a body fall into three classes:

- Loop invariants are hoisted out of the loop.
- Induction variables depend only on constants and the iteration number, and are evaluated at
  compile time. They give the trip count, and turn an indexed read into a sequence.
- All others make up the `Scan` node.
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
from hwexport.frontend.scans import in_step_order, scan
from hwexport.frontend.tensor import Tensor, Unsupported
from hwexport.ir.graph import Array
from hwexport.ir.ops.scan import MAX_STEPS

_DYNAMIC_TRIP_COUNT = (
    "its number of steps depends on the input, and must be static. Export the model with a fixed "
    "sequence length and no early exit"
)


class _Body:
    """A loop's body. Each of `hoist`, `count` and `index` removes some of its `nodes`."""

    def __init__(self, call: Call) -> None:
        assert call.context
        graph: onnx.GraphProto = call.attribute("body")
        self.call = call
        self._inline = call.context.inline
        self._opsets = call.context.opsets
        self.inputs, self.outputs = ([x.name for x in xs] for xs in (graph.input, graph.output))
        self.invariants = {k: x for k, x in call.context.scope.items() if k not in self.inputs}
        self.invariants |= initializers(graph, call.builder)
        self.nodes = nodes.needed_nodes(graph.node, self.outputs, {*self.invariants, *self.inputs})
        self.states: NameScope = {}
        self.next_value: dict[str, str] = {}
        """For each loop-carried input, the output that holds its next value."""
        self.sequences: NameScope = {}

    def carry(self, names: Sequence[str], outputs: Sequence[str], starts: Sequence[Tensor]) -> None:
        """Declare the loop-carried inputs. One that is passed on unchanged is an invariant."""
        copies = {n.output[0]: n.input[0] for n in self.nodes if n.op_type == "Identity"}
        for name, output, start in zip(names, outputs, starts, strict=True):
            source = output
            while source in copies:
                source = copies[source]
            if source == name:
                self.invariants[name] = start
            else:
                self.states[name] = start
                self.next_value[name] = output

    def _determined(self, given: Iterable[str]) -> tuple[set[str], list[onnx.NodeProto]]:
        """The tensors that depend only on the given ones, and the nodes that compute them."""
        known = set(given)
        found = []
        for node in self.nodes:
            if known.issuperset(nodes.reads(node)):
                known.update(node.output)
                found.append(node)
        return known, found

    def _outer_operands(self, name: str) -> list[Tensor]:
        """The invariants and initial states that a tensor depends on, over any number of steps."""
        sources = {output: nodes.reads(node) for node in self.nodes for output in node.output}
        sources |= {state: [output] for state, output in self.next_value.items()}
        reached = {name: None}
        pending = [name]
        while pending:
            new = [source for source in sources.get(pending.pop(), ()) if source not in reached]
            reached |= dict.fromkeys(new)
            pending += new
        return [x for key, x in (self.invariants | self.states).items() if key in reached]

    def _drop(self, done: Sequence[onnx.NodeProto]) -> None:
        dropped = set(map(id, done))
        self.nodes = [node for node in self.nodes if id(node) not in dropped]

    def hoist(self) -> None:
        _, invariant_nodes = self._determined(self.invariants)
        names = [name for node in invariant_nodes for name in node.output if name]
        self._inline(invariant_nodes, names, self.invariants, self.call.builder)
        self._drop(invariant_nodes)

    def count(self, iteration: str, condition: str | None, limit: int) -> tuple[int, NameScope]:
        """Evaluate the induction variables. Returns the trip count and their final values."""
        constants = {k: x for k, x in self.invariants.items() if x.is_constant}
        induction = [name for name, x in self.states.items() if x.is_constant]
        while True:
            known, induction_nodes = self._determined({iteration, *constants, *induction})
            kept = [name for name in induction if self.next_value[name] in known]
            if kept == induction:
                break
            induction = kept
        if condition and condition not in known:
            raise Unsupported(_DYNAMIC_TRIP_COUNT, self._outer_operands(condition))
        read = {*self.outputs, *(name for node in induction_nodes for name in nodes.reads(node))}
        given = {k: constants[k] for k in read & constants.keys()}
        given |= {name: self.states.pop(name) for name in induction}
        values = {name: x.array.astype(x.dtype) for name, x in given.items()}
        made = [name for node in induction_nodes for name in node.output if name]
        values[iteration] = np.array(0, np.int64)
        evaluator = Evaluator(induction_nodes, values, made, self._opsets)
        history: dict[str, list[Array]] = {name: [] for name in (iteration, *induction, *made)}
        try:
            for step in range(min(limit, MAX_STEPS + 1)):
                values[iteration] = np.array(step, np.int64)
                now = values | dict(zip(made, map(np.asarray, evaluator.run(values))))
                for name, column in history.items():
                    column.append(now[name])
                values |= {name: now[self.next_value[name]] for name in induction}
                if condition and not now[condition]:
                    break
            stacks = {name: np.stack(column) for name, column in history.items()}
        except (CannotRun, ValueError) as error:
            raise Unsupported(f"its counters cannot be computed: {error}") from None
        for name, stack in stacks.items():
            if np.all(stack == stack[0]):
                self.invariants[name] = self.call.tensor(stack[0])
            else:
                self.sequences[name] = self.call.tensor(stack)
        self._drop(induction_nodes)
        return len(stacks[iteration]), {name: self.call.tensor(values[name]) for name in induction}

    def index(self, steps: int) -> None:
        """Turn each Gather or Slice of an invariant at an induction variable into a sequence."""
        positions = {name: x.array for name, x in self.sequences.items()}
        for name, x in self.invariants.items():
            if x.is_constant:
                positions[name] = np.broadcast_to(x.array, (steps, *x.shape))
        done = []
        for node in self.nodes:
            read = _READS.get((nodes.domain_of(node.domain), node.op_type))
            if read and node.input[0] in self.invariants and {*node.input[1:]} <= {*positions, ""}:
                call = Call(node, 0, [self.invariants[node.input[0]]], self.call.builder)
                if found := read(call, *map(positions.get, node.input[1:])):
                    self.sequences[node.output[0]] = found
                    done.append(node)
        self._drop(done)

    def run(self, emitted: Sequence[str], steps: int) -> tuple[NameScope, list[Tensor]]:
        """The final value of each state, and the stack of each `emitted` tensor."""
        wanted = [*(self.next_value[name] for name in self.states), *emitted]
        read = dict.fromkeys([*wanted, *(name for n in self.nodes for name in nodes.reads(n))])
        sequences = {name: self.sequences[name] for name in read if name in self.sequences}
        constants = {}
        for name, x in ((name, self.invariants[name]) for name in read if name in self.invariants):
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
    """The slices of all steps, stacked. None if they vary in size or move along several axes."""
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
    (iteration, condition_in, *carried) = body.inputs
    (condition_out, *results) = body.outputs
    trip_limit = call.optional(0)
    enters = call.optional(1)
    starts = [call[2 + index] for index in range(len(carried))]
    if not all(x.is_constant for x in (trip_limit, enters) if x):
        raise Unsupported(_DYNAMIC_TRIP_COUNT, [x for x in (trip_limit, enters) if x])
    limit = int(trip_limit.array.item()) if trip_limit else MAX_STEPS + 1
    if limit < 1 or (enters and not enters.array.item()):
        if any(call.outputs[len(carried) :]):
            raise Unsupported("it takes no step, so its scan outputs are empty")
        return starts
    body.invariants[condition_in] = call.tensor(True)
    body.carry(carried, results[: len(carried)], starts)
    body.hoist()
    steps, counted = body.count(iteration, condition_out if enters else None, limit)
    if steps > MAX_STEPS:
        raise Unsupported(f"it takes more than {MAX_STEPS:,} steps; give it a smaller trip count")
    body.index(steps)
    finals, stacks = body.run(results[len(carried) :], steps)
    return [*((body.invariants | counted | finals)[name] for name in carried), *stacks]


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
    body.sequences = {
        name: in_step_order(x.move_axis(axis, 0), backwards) for name, x, (axis, backwards) in given
    }
    if len(lengths := {x.shape[0] for x in body.sequences.values()}) != 1:
        raise Unsupported(f"its sequences have the lengths {sorted(lengths)}, and need one")
    body.carry(body.inputs[:count], body.outputs[:count], call.inputs[:count])
    body.hoist()
    finals, stacks = body.run(emitted, lengths.pop())
    stacked = zip(stacks, layout("output", len(emitted)), strict=True)
    return [
        *((body.invariants | finals)[name] for name in body.inputs[:count]),
        *(in_step_order(y, backwards).move_axis(0, axis) for y, (axis, backwards) in stacked),
    ]
