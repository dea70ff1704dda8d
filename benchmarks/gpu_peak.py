"""Measures a device's peak rate of multiply-adds, which Vulkan does not report.

Each kernel does nothing but one kind of product, on registers, in independent chains.
"""

import time
from contextlib import closing
from functools import partial

from hwexport.kernels.codegen.builder import KernelBuilder
from hwexport.kernels.codegen.index import repeat
from hwexport.kernels.codegen.ir import BasicType, Fragment, Opcode, Pointer
from hwexport.kernels.codegen.memory import ARGUMENT_BYTES, BoundMemory, Span
from hwexport.kernels.dispatches import MAX_WORKGROUPS
from hwexport.kernels.plans import WEIGHTS_FILE, Binding, PortRegion
from hwexport.kernels.storage import Packing
from hwexport.targets.spirv.opcodes import FEATURES
from hwexport.targets.spirv.plan import Dispatch, Plan
from hwexport.targets.spirv.renderer import render
from hwexport.targets.spirv.vulkan.runtime import Runtime

_INVOCATIONS = 128
_CHAINS = 12
_MATRIX_CHAINS = 4
_UNROLLED = 8
_ITERATIONS = 256
_ENOUGH_MS = 20


def _loop(builder, starts, kind, step):
    """`step` gives each chain's next value, from its own and its neighbour's."""
    variables = [builder.variable(x, kind) for x in starts]
    with repeat(builder, _ITERATIONS):
        values = [builder.load(x, kind) for x in variables]
        for _ in range(_UNROLLED):
            values = [step(*pair) for pair in zip(values, [*values[1:], values[0]])]
        for variable, value in zip(variables, values):
            builder.store(variable, value)
    return [builder.load(x, kind) for x in variables]


def _operands(memory):
    """Loaded at run time, so that no compiler can fold them."""
    return [memory.load("arena", memory.invocation + i) for i in range(_CHAINS + 1)]


def _integers(opcode, lanes, builder, memory):
    """Like the next two, returns the words to store, and the products in a workgroup's step."""
    weight, *starts = _operands(memory)

    def step(total, x):
        return builder.emit(Opcode.ADD, total, builder.emit(opcode, weight, x))

    return _loop(builder, starts, BasicType.WORD, step), _INVOCATIONS * _CHAINS * lanes


def _floats(kind, lanes, builder, memory):
    weight, *starts = (builder.emit(Opcode.TO_FLOAT, x, type=kind) for x in _operands(memory))

    def step(total, x):
        return builder.emit(Opcode.FMA, weight, x, total, type=kind)

    pattern = BasicType.LONG if kind is BasicType.DOUBLE else BasicType.WORD
    words = [
        builder.emit(Opcode.BITCAST, x, type=pattern) for x in _loop(builder, starts, kind, step)
    ]
    if pattern is BasicType.LONG:
        words = [builder.emit(Opcode.RESIZE, x) for x in words]
    return words, _INVOCATIONS * _CHAINS * lanes


def _matrices(shape, builder, memory):
    size = shape.m * shape.n
    pointer = builder.uses(Pointer("shared", BasicType.WORD))
    shared = builder.declare(Opcode.SHARED, pointer, max(_MATRIX_CHAINS * size, _INVOCATIONS))
    kind = builder.uses(Fragment("sum", 32, shape.m, shape.n))
    left = builder.constant(3, builder.uses(Fragment("left", 8, shape.m, shape.k)))
    right = builder.constant(5, builder.uses(Fragment("right", 8, shape.k, shape.n)))

    def step(total, _):
        return builder.emit(Opcode.FRAGMENT_MULTIPLY_ADD, left, right, total, type=kind)

    starts = [builder.constant(i, kind) for i in range(_MATRIX_CHAINS)]
    for i, total in enumerate(_loop(builder, starts, kind, step)):
        place = builder.emit(Opcode.ELEMENT, shared, builder.constant(i * size), type=pointer)
        row_major = builder.constant(0), builder.constant(shape.n)
        builder.emit(Opcode.FRAGMENT_STORE, place, total, *row_major, type=BasicType.VOID)
    builder.barrier("shared")
    word = builder.load(
        builder.emit(Opcode.ELEMENT, shared, memory.invocation.value().low, type=pointer)
    )
    return [word], _INVOCATIONS // shape.subgroup * _MATRIX_CHAINS * size * shape.k


def kinds(device):
    """The products that the device has. A double holds two products of bytes, as in `cpu`."""
    found = {}
    if device.traits.matrix and device.kind != "cpu":  # an emulation folds the constant product
        found["cooperative matrices"] = partial(_matrices, device.traits.matrix)
    if "shaderIntegerDotProduct" in device.features:
        found["signed dot products"] = partial(_integers, Opcode.DOT_SIGNED, 4)
        found["mixed dot products"] = partial(_integers, Opcode.DOT_MIXED, 4)
    found["32-bit integers"] = partial(_integers, Opcode.MULTIPLY, 1)
    found["floats"] = partial(_floats, BasicType.FLOAT, 1)
    if device.features >= {"shaderFloat64", "shaderInt64"}:  # last, since it can be refused
        found["pairs in doubles"] = partial(_floats, BasicType.DOUBLE, 2)
    return found


def _milliseconds(runtime):
    """The least of a few runs, on the device's clock if it has one."""
    timer = runtime.timer()
    times = []
    for _ in range(4):
        start = time.perf_counter()
        on_device = timer().sum() if timer else runtime.submit()
        times.append(on_device or 1e3 * (time.perf_counter() - start))
    return min(times)


def rate(device, body):
    """In MACs a second. The grid grows until it keeps the device busy."""
    words = 4 * _INVOCATIONS
    builder = KernelBuilder(_INVOCATIONS)
    memory = BoundMemory(builder, [Span("arena", 0, words)], False)
    (total, *others), products = body(builder, memory)
    for word in others:
        total = builder.emit(Opcode.XOR, total, word)
    memory.store(memory.invocation + words // 2, total)
    shader = render(builder.finish(ARGUMENT_BYTES))
    features = sorted(name for x in shader.capabilities for name in FEATURES.get(x, ()))
    files = {WEIGHTS_FILE: bytes(4), "kernels/peak.spv": shader.code}
    zeros = PortRegion(offset_words=0, packing=Packing(words, 1, 32, False))
    workgroups = 4
    while True:
        dispatch = Dispatch(
            file="peak.spv",
            groups=(workgroups, 1, 1),
            bindings=(Binding(buffer="arena", offset=0, bytes=4 * words),),
            subgroup_size=device.traits.matrix.subgroup
            if "cooperativeMatrix" in features
            else None,
            layers=[],
            macs=workgroups * products * _UNROLLED * _ITERATIONS,
        )
        plan = Plan(
            profile="gpu",
            traits=device.traits,
            device_addresses=False,
            features=features,
            arena_bytes=4 * words,
            weights_bytes=4,
            inputs=[zeros],
            outputs=[],
            dispatches=[dispatch],
        )
        with closing(Runtime(files.__getitem__, plan, device, cached=False)) as runtime:
            ms = _milliseconds(runtime)
        if ms > _ENOUGH_MS or workgroups == MAX_WORKGROUPS:
            return dispatch.macs / ms * 1e3
        workgroups = min(int(workgroups * max(_ENOUGH_MS / ms, 2)), MAX_WORKGROUPS)
