"""Writes a strip as one function, in which a table tells the layers their turns."""

import numpy as np

from hwexport.kernels.codegen.index import Index, repeat
from hwexport.kernels.codegen.ir import Opcode
from hwexport.targets.c.cpus import Cpu
from hwexport.targets.c.routine import Routine
from hwexport.targets.c.strips.kernels import line_kernel
from hwexport.targets.c.strips.lines import LineLayer
from hwexport.targets.c.strips.planning import Strip
from hwexport.targets.c.strips.rings import LineRing, RingEmitter

_TURN = np.dtype("<u2")


def working_bytes(cpu: Cpu, layer: LineLayer) -> int | None:
    kernel = line_kernel(layer, cpu)
    return kernel.working_bytes if kernel else None


def write_strip(routine: Routine, strip: Strip) -> None:
    builder = routine.builder
    kernels = [kernel for x in strip.layers if (kernel := line_kernel(x, routine.cpu))]
    working = routine.scratch(max(kernel.working_bytes for kernel in kernels))
    rings = {}
    for layer in strip.layers[:-1]:
        y = layer.group.result
        start = routine.scratch(strip.rings[y] * layer.line_bytes)
        rings[y] = LineRing(start, strip.rings[y], layer.width * y.channels)
    emitters = [RingEmitter(layer.group, routine, rings) for layer in strip.layers]
    if not rings:
        with repeat(builder, strip.layers[0].lines) as line:
            kernels[0].write(emitters[0], line, working)
        return
    turns = routine.constant(np.array(strip.turns, _TURN))
    with repeat(builder, len(strip.turns)) as turn:
        number = routine.read(turns, turn * 2, _TURN, 0, len(kernels) - 1)
        for n, (kernel, emitter) in enumerate(zip(kernels, emitters)):
            with builder.when(builder.condition(Opcode.EQUAL, number.low, builder.constant(n))):
                line_number = routine.read(turns, turn * 2 + 1, _TURN, 0, kernel.layer.lines - 1)
                kernel.write(emitter, Index.of(line_number), working)
