"""Runs the kernel IR in NumPy: a second consumer of it, which knows nothing of SPIR-V.

It follows `hwexport/kernels/codegen/ir.py`, without the optional features. The invocations of a
workgroup are the lanes of an array, as in vectorised C, and a uniform value has a single lane.
Scoping, array bounds and `varying_values` are checked on the way.
"""

import itertools
from collections import ChainMap

import numpy as np

from hwexport.kernels.codegen.ir import DECLARATIONS, If, Loop, Opcode, instructions, varying_values
from hwexport.kernels.codegen.memory import ARGUMENT_BYTES, ITERATION_OFFSET


def _word(*numbers):
    return np.array(numbers, np.uint32)


def _signed(x):
    return x.view(np.int32)


def _halves(product):
    return product.astype(np.uint32), (product >> 32).astype(np.uint32)


_PURE = {
    Opcode.ADD: np.add,
    Opcode.MULTIPLY: np.multiply,
    Opcode.DIVIDE_UNSIGNED: np.floor_divide,
    Opcode.WIDE_MULTIPLY_SIGNED: lambda a, b: _halves(_signed(a).astype(np.int64) * _signed(b)),
    Opcode.WIDE_MULTIPLY_UNSIGNED: lambda a, b: _halves(a.astype(np.uint64) * b),
    Opcode.SHIFT_LEFT: np.left_shift,
    Opcode.SHIFT_RIGHT_SIGNED: lambda a, n: (_signed(a) >> _signed(n & 31)).view(np.uint32),
    Opcode.SHIFT_RIGHT_UNSIGNED: np.right_shift,
    Opcode.AND: np.bitwise_and,
    Opcode.OR: np.bitwise_or,
    Opcode.XOR: np.bitwise_xor,
    Opcode.MIN_SIGNED: lambda a, b: np.where(_signed(a) < _signed(b), a, b),
    Opcode.MAX_SIGNED: lambda a, b: np.where(_signed(a) < _signed(b), b, a),
    Opcode.MIN_UNSIGNED: np.minimum,
    Opcode.HIGHEST_BIT: lambda a: (np.frexp(a)[1] - 1).astype(np.uint32),
    Opcode.EQUAL: np.equal,
    Opcode.NOT_EQUAL: np.not_equal,
    Opcode.LESS_SIGNED: lambda a, b: _signed(a) < _signed(b),
    Opcode.LESS_UNSIGNED: np.less,
    Opcode.LOGICAL_AND: np.logical_and,
    Opcode.LOGICAL_OR: np.logical_or,
    Opcode.SELECT: np.where,
}


class InterpretedKernel:
    """Pass this class to `build_program` as the renderer."""

    slow_to_compile = False

    def __init__(self, kernel):
        self.kernel = kernel
        self.varying = varying_values(kernel)
        self.declarations = {
            x.result: x for x, _ in instructions(kernel.body) if x.opcode in DECLARATIONS
        }

    def run_workgroup(self, workgroup_id, bindings, arguments):
        self.workgroup_id = workgroup_id
        self.bindings = bindings
        self.arguments = arguments
        everyone = np.ones(self.kernel.workgroup_size, bool)
        self._run(self.kernel.body, ChainMap(), everyone)

    def _run(self, body, values, active):
        for statement in body:
            if isinstance(statement, If):
                if (taken := active & values[statement.condition]).any():
                    self._run(statement.body, values.new_child(), taken)
            elif isinstance(statement, Loop):
                for remaining in reversed(range(statement.trip_count)):
                    inner = values.new_child()
                    self._run([*statement.body, *statement.latch], inner, active)
                    assert inner[statement.condition].item() == (remaining > 0)
            elif statement.opcode not in DECLARATIONS:
                operands = [self._value(ref, values) for ref in statement.operands]
                result = self._execute(statement, operands, active)
                if isinstance(result, np.ndarray) and statement.result not in self.varying:
                    assert result.size == 1, f"{statement} is not uniform"
                values[statement.result] = result

    def _value(self, ref, values):
        declaration = self.declarations.get(ref)
        if declaration is None:
            return values[ref]
        if declaration.opcode is Opcode.CONSTANT:
            return _word(declaration.attribute)
        assert declaration.opcode is Opcode.BINDING
        return self.bindings[declaration.attribute.number]

    def _execute(self, instruction, operands, active):
        """A variable is a list of one value. An element is a pair of an array and an index."""
        match instruction.opcode, operands:
            case Opcode.WORKGROUP_ID, []:
                return tuple(map(_word, self.workgroup_id))
            case Opcode.LOCAL_INDEX, []:
                return np.arange(len(active), dtype=np.uint32)
            case Opcode.ARGUMENT, []:
                return _word(self.arguments[instruction.attribute // 4])
            case Opcode.EXTRACT, [words]:
                return words[instruction.attribute]
            case Opcode.VARIABLE, [initial]:
                return [initial]
            case Opcode.ELEMENT, [array, index]:
                return array, index
            case Opcode.LOAD, [[value]]:
                return value
            case Opcode.LOAD, [(array, index)]:
                return array[index if active.all() or index.size == 1 else index * active]
            case Opcode.STORE, [[old] as variable, value]:
                variable[0] = value if active.all() else np.where(active, value, old)
            case Opcode.STORE, [(array, index), value]:
                index, value, _ = np.broadcast_arrays(index, value, active)
                array[index[active]] = value[active]
            case Opcode.BARRIER, []:
                assert active.all()  # the lanes run in lockstep, so there is nothing to wait for
            case opcode, _:
                return _PURE[opcode](*operands)


def run_program(program, inputs):
    """The outputs, as [row, channel], of a program of `InterpretedKernel`s for one sample."""
    arena = np.random.default_rng(0).integers(0, 256, 4 * program.words["arena"], np.uint8)
    buffers = {"arena": arena.view("<u4"), "weights": np.frombuffer(program.weights, "<u4")}
    for port, codes in zip(program.inputs, inputs, strict=True):
        cells = port.packing.view(arena, port.offset_words)
        rows = codes.reshape(port.packing.rows, -1)
        padded = np.pad(rows, ((0, 0), (0, -rows.shape[1] % port.packing.lanes)))
        cells[:] = padded.reshape(cells.shape)
    arguments = np.zeros(ARGUMENT_BYTES // 4, np.uint32)
    for repetition, run in itertools.groupby(program.launches, lambda launch: launch.repetition):
        iterations = range(repetition.count if repetition else 1)
        for iteration, launch in itertools.product(iterations, list(run)):
            arguments[ITERATION_OFFSET // 4] = iteration
            bindings = [buffers[name][start:stop] for name, start, stop in launch.bindings]
            for workgroup_id in np.ndindex(launch.workgroups):
                launch.code.run_workgroup(workgroup_id, bindings, arguments)
    views = (
        (port.packing, port.packing.view(arena, port.offset_words)) for port in program.outputs
    )
    return [cells.reshape(packing.rows, -1)[:, : packing.channels] for packing, cells in views]
