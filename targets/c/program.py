"""From an integer graph to C functions, the calls that run them, and their weights.

One `Library` can hold several graphs, which then share equal functions and constants.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from hwexport.errors import TargetError
from hwexport.ir.cost import macs
from hwexport.ir.graph import Graph, Value
from hwexport.ir.ops.movement import Reshape
from hwexport.ir.ops.reductions import Conv
from hwexport.ir.ops.scan import Scan
from hwexport.kernels.fusion import partition
from hwexport.kernels.groups import FusionGroup, view_source
from hwexport.progress import working
from hwexport.targets.c.channelwise import ChannelwiseKernel
from hwexport.targets.c.cpus import Cpu
from hwexport.targets.c.dense import write_convolution
from hwexport.targets.c.depthwise import DepthwiseKernel
from hwexport.targets.c.emitter import LaneEmitter
from hwexport.targets.c.gathers import write_runs
from hwexport.targets.c.matrices import write_matmul
from hwexport.targets.c.memory import ArenaPlan, overread
from hwexport.targets.c.narrowing import narrowed
from hwexport.targets.c.pointwise import write_copy, write_pointwise
from hwexport.targets.c.renderer import render
from hwexport.targets.c.routine import SCRATCH, Routine, tensor_bytes
from hwexport.targets.c.steps import CallLoop, FunctionCall, RunStep, TensorArgument
from hwexport.targets.c.strips.lines import LineLayer
from hwexport.targets.c.strips.planning import Strip, choose_strips
from hwexport.targets.c.strips.writer import working_bytes, write_strip

MAX_BYTES = (1 << 31) - 1


@dataclass(frozen=True)
class CompiledGraph:
    steps: Sequence[RunStep]
    inputs: Sequence[Value]
    outputs: Sequence[Value]
    """The stored tensors that hold the graph's inputs and outputs."""


def check_size(what: str, size: int) -> None:
    if size > MAX_BYTES:
        raise TargetError(
            f"The {what} need more than 2 GiB. Use a smaller --shape, or cut the model with "
            "--outputs."
        )


def _write_group(emitter: LaneEmitter) -> None:
    group = emitter.group
    op = group.window.op if group.window else None
    if group.matmul:
        write_matmul(emitter)
    elif op is None:
        if not write_runs(emitter):
            write_pointwise(emitter)
    elif isinstance(op, Conv) and not 1 < op.groups == len(op.weights) == group.source.channels:
        write_convolution(emitter)
    else:
        (DepthwiseKernel.of(emitter) or ChannelwiseKernel(emitter)).write()


class Library:
    """The functions and the weights of an export. `reserved` bytes of the weights stay zero."""

    def __init__(self, cpu: Cpu, reserved: int = 0) -> None:
        self.cpu = cpu
        self._names: dict[str, str] = {}
        self._offsets: dict[Hashable, int] = {}
        self._weights = bytearray(reserved)
        self._aliases: dict[Value, Value] = {}

    @property
    def functions(self) -> list[str]:
        return [f"HW_KERNEL void {name}{text}" for text, name in self._names.items()]

    @property
    def weights(self) -> bytes:
        size = len(self._weights) + overread(self.cpu)
        return bytes(self._weights.ljust(size + -size % 8, b"\0"))

    def compile(self, graph: Graph) -> CompiledGraph:
        outputs = [view_source(graph, y) for y in graph.outputs]
        groups = partition(graph)
        scratch = partial(working_bytes, self.cpu)
        parts = choose_strips(groups, outputs, scratch) if self.cpu.small_memory else groups
        steps: list[RunStep] = []
        with working("Writing kernels", len(parts)) as advance:
            for part in parts:
                steps += (
                    [self._strip(part)] if isinstance(part, Strip) else self._steps(part, outputs)
                )
                advance(1)
        check_size("weights", len(self._weights))
        return CompiledGraph(steps, graph.inputs, outputs)

    def copy(self, to: Value, source: Value, label: str) -> FunctionCall:
        """If one is a sequence of the other, each iteration of a loop takes its next entry."""
        routine = Routine(self.cpu)
        count = min(to.size, source.size)
        write_copy(routine, to, source, count)
        strides = {x: tensor_bytes(x) // x.size * count for x in (to, source) if x.size > count}
        return self._call(routine, label, strides)

    def _steps(self, group: FusionGroup, outputs: Sequence[Value]) -> Sequence[RunStep]:
        if group.scan:
            return self._scan(group)
        only_reshapes = all(isinstance(node.op, Reshape) for node in group.nodes)
        if only_reshapes and group.result not in outputs:
            (source,) = group.reads
            self._aliases[group.result] = self._aliases.get(source, source)
            return []
        layer = LineLayer.of(group) if self.cpu.small_memory else None
        if layer and working_bytes(self.cpu, layer) is not None:
            return [self._strip(Strip([layer]))]
        routine = Routine(self.cpu)
        _write_group(LaneEmitter(group, routine))
        return [replace(self._call(routine, group.label), macs=sum(map(macs, group.nodes)))]

    def _strip(self, strip: Strip) -> FunctionCall:
        routine = Routine(self.cpu)
        write_strip(routine, strip)
        groups = [layer.group for layer in strip.layers]
        label = " to ".join(dict.fromkeys((groups[0].label, groups[-1].label)))
        leads: dict[Value, int] = {}
        for x in strip.operands:  # several can be views of one tensor
            stored = self._aliases.get(x, x)
            leads[stored] = max(leads.get(stored, 0), strip.leads.get(x, MAX_BYTES))
        work = sum(macs(node) for group in groups for node in group.nodes)
        return replace(self._call(routine, label), macs=work, leads=leads)

    def _scan(self, group: FusionGroup) -> list[RunStep]:
        """Next states pass through the scan's results, since one can be another's old value."""
        node = group.scan
        assert node and isinstance(node.op, Scan)
        body = node.op.body
        count = node.op.states
        label = node.label
        operands = [view_source(group.graph, x) for x in node.inputs]
        outputs = [view_source(body, y) for y in body.outputs]
        fetches = [self.copy(to, x, label) for to, x in zip(body.inputs, operands)]
        calls = fetches[count:]
        for inner in partition(body):
            calls += (x for x in self._steps(inner, outputs) if isinstance(x, FunctionCall))
        for index, (to, y) in enumerate(zip(node.outputs, outputs)):
            if index < count or to in group.scan_results:
                calls.append(self.copy(to, y, label))
        calls += (self.copy(to, y, label) for to, y in zip(body.inputs[:count], node.outputs))
        return [*fetches[:count], CallLoop(node.op.steps, calls, label, macs(node))]

    def constant(self, key: Hashable, data: bytes) -> int:
        if key not in self._offsets:
            self._weights += bytes(-len(self._weights) % (4 * self.cpu.lanes))
            self._offsets[key] = len(self._weights)
            self._weights += data
        return self._offsets[key]

    def _call(
        self, routine: Routine, label: str, strides: Mapping[Value, int] | None = None
    ) -> FunctionCall:
        kernel = routine.builder.finish(0)
        body = render(narrowed(kernel) if self.cpu.narrows else kernel)
        used = body.read | body.written
        tensors = {
            name: TensorArgument(
                self._aliases.get(x, x), name in body.written, (strides or {}).get(x, 0)
            )
            for name, x in routine.tensors.items()
            if name in used
        }
        constants = {name: x for name, x in routine.constants.items() if name in used}
        parameters = [f"{'const ' * (not x.is_written)}uint8_t *{n}" for n, x in tensors.items()]
        parameters += (f"const uint8_t *HW_RESTRICT {name}" for name in constants)
        parameters += [f"uint8_t *HW_RESTRICT {SCRATCH}"] * (SCRATCH in used)
        text = f"({', '.join(parameters)})\n{{\n{body.text}\n}}\n"
        name = self._names.setdefault(text, f"hw_kernel_{len(self._names)}")
        offsets = [self.constant(*constant) for constant in constants.values()]
        scratch_bytes = routine.scratch_bytes * (SCRATCH in used)
        return FunctionCall(name, list(tensors.values()), offsets, scratch_bytes, label)


def statements(step: RunStep, plan: ArenaPlan) -> list[str]:
    """The C of a step, where `arena` and `weights` are pointers to bytes."""

    def statement(call: FunctionCall) -> str:
        arguments = [
            f"arena + {plan.offsets[x.value]}" + (f" + step * {x.stride}" if x.stride else "")
            for x in call.tensors
        ]
        arguments += (f"weights + {offset}" for offset in call.constants)
        arguments += [f"arena + {plan.offsets[step]}"] if call.scratch_bytes else []
        return f"{call.function}({', '.join(arguments)});"

    if isinstance(step, FunctionCall):
        return [statement(step)]
    inner = (f"    {statement(call)}" for call in step.calls)
    return [f"for (size_t step = 0; step < {step.count}; step++) {{", *inner, "}"]
