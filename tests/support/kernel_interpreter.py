"""Runs the kernel IR in NumPy: a second consumer of it, which knows nothing of SPIR-V.

It follows `hwexport/kernels/codegen/ir.py`, with all optional features. The invocations of a
workgroup are the lanes of an array, as in vectorised C, and a uniform value has a single lane.
Scoping, array bounds, `varying_values` and the barriers around shared memory are checked too.
"""

import itertools
from collections import ChainMap

import numpy as np

from hwexport.ir import interpreter
from hwexport.kernels.codegen.ir import (
    DECLARATIONS,
    QUAD,
    SHARED_WORDS,
    BasicType,
    Fragment,
    If,
    Loop,
    Opcode,
    instructions,
    varying_values,
)
from hwexport.kernels.codegen.memory import ADDRESS_OFFSETS, ARGUMENT_BYTES, ITERATION_OFFSET
from hwexport.kernels.profiles import PROFILES
from hwexport.kernels.program import FusedGraph, build_program
from hwexport.targets.spirv.plan import Tuning

_DTYPES = {
    BasicType.WORD: np.uint32,
    BasicType.LONG: np.uint64,
    BasicType.FLOAT: np.float32,
    BasicType.DOUBLE: np.float64,
}
_ADDRESS_BITS = 40
"""The bits above these say which buffer an address is in."""
_NOBODY = -1
_SEVERAL = -2


def _word(*numbers):
    return np.array(numbers, np.uint32)


def _signed(x):
    return x.view(np.int32)


def _halves(product):
    return product.astype(np.uint32), (product >> 32).astype(np.uint32)


def _dot(a, b, dtype):
    left, right = (np.ascontiguousarray(x)[:, None] for x in (a, b))
    return (left.view(np.int8).astype(np.int64) * right.view(dtype)).sum(1).astype(np.uint32)


_PURE = {
    Opcode.DOT_SIGNED: lambda a, b: _dot(a, b, np.int8),
    Opcode.DOT_MIXED: lambda a, b: _dot(a, b, np.uint8),
    Opcode.FMA: lambda a, b, c: a * b + c,
    Opcode.COMBINE: lambda *words: words,
    Opcode.FRAGMENT_MULTIPLY_ADD: lambda a, b, total: (a @ b + total).astype(np.int32),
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


class _SharedMemory:
    """Between two barriers, a word that one invocation stores must be touched by no other."""

    def __init__(self, length):
        assert length <= SHARED_WORDS
        self.words = np.random.default_rng(0).integers(0, 1 << 32, length, np.uint32)
        self.barrier()

    def barrier(self):
        self._writers, self._readers = np.full((2, len(self.words)), _NOBODY)

    def _check(self, earlier, index, who):
        assert np.all((earlier[index] == _NOBODY) | (earlier[index] == who)), "a data race"

    def load(self, index, who):
        index, who = np.broadcast_arrays(index, who)
        self._check(self._writers, index, who)
        before = self._readers[index]
        self._readers[index] = who
        is_alone = ((before == _NOBODY) | (before == who)) & (self._readers[index] == who)
        self._readers[index[~is_alone]] = _SEVERAL

    def store(self, index, who, words):
        self._check(self._readers, index, who)
        self._check(self._writers, index, who)
        self._writers[index] = who
        self._check(self._writers, index, who)
        self.words[index] = words


class InterpretedKernel:
    """Pass this class to `build_program` as the renderer."""

    slow_to_compile = False

    def __init__(self, kernel):
        self.kernel = kernel
        self.varying = varying_values(kernel)
        self.declarations = {
            x.result: x for x, _ in instructions(kernel.body) if x.opcode in DECLARATIONS
        }

    def run_workgroup(self, workgroup_id, buffers, bindings, arguments, subgroup):
        self.workgroup_id = workgroup_id
        self.buffers = buffers
        self.bindings = bindings
        self.arguments = arguments
        self.subgroup = subgroup
        self.lanes = np.arange(self.kernel.workgroup_size, dtype=np.uint32)
        arrays = [x for x in self.declarations.values() if x.opcode is Opcode.SHARED]
        (self.shared,) = [_SharedMemory(x.attribute) for x in arrays] or [None]
        self._run(self.kernel.body, ChainMap(), np.ones(len(self.lanes), bool))

    def _run(self, body, values, active):
        for statement in body:
            if isinstance(statement, If):
                if (taken := active & values[statement.condition]).any():
                    self._run(statement.body, values.new_child(), taken)
            elif isinstance(statement, Loop):
                for remaining in reversed(range(statement.trip_count)):
                    inner = values.new_child()
                    self._run([*statement.body, *statement.latch], inner, active)
                    assert np.all((inner[statement.condition] == (remaining > 0)) | ~active)
            elif statement.opcode not in DECLARATIONS:
                operands = [self._value(ref, values) for ref in statement.operands]
                result = self._execute(statement, operands, active)
                if isinstance(result, np.ndarray) and statement.result not in self.varying:
                    assert len(result) == 1 or result.ndim > 1, f"{statement} is not uniform"
                values[statement.result] = result

    def _value(self, ref, values):
        declaration = self.declarations.get(ref)
        if declaration is None:
            return values[ref]
        type = declaration.type
        if declaration.opcode is Opcode.SHARED:
            return self.shared
        if declaration.opcode is Opcode.BINDING:
            array = self.bindings[declaration.attribute.number].view()
            array.flags.writeable = declaration.attribute.writable
            if type.element is BasicType.WORD_QUAD:
                return array[: len(array) // QUAD * QUAD].reshape(-1, QUAD)
            return array
        if isinstance(type, Fragment):
            return np.full((1, type.rows, type.columns), declaration.attribute, np.int32)
        dtype = np.dtype(_DTYPES[type])
        return np.array([declaration.attribute], f"u{dtype.itemsize}").view(dtype)

    def _view(self, address, element):
        """An array, and the index in it of each invocation's address."""
        name = list(ADDRESS_OFFSETS)[int(address[0]) >> _ADDRESS_BITS]
        dtype = np.dtype(_DTYPES[element])
        words = self.buffers[name]
        first, rest = divmod(address & (1 << _ADDRESS_BITS) - 1, dtype.itemsize)
        assert not rest.any(), "a misaligned address"
        whole = len(words) - len(words) % (dtype.itemsize // 4)
        return words[:whole].view(dtype), first

    def _fragment_words(self, index, shape, bits, layout, pitch):
        """The shared words of each subgroup's fragment, and who counts as touching them."""
        starts = np.broadcast_to(index, self.lanes.shape).reshape(-1, self.subgroup)
        assert np.all(starts == starts[:, :1])
        lines, length = shape[::-1] if layout else shape
        within = np.arange(lines)[:, None] * pitch + np.arange(length * bits // 32)
        words = starts[:, :1, None] + within
        return words, np.broadcast_to(self.lanes[:: self.subgroup, None, None], words.shape)

    def _execute(self, instruction, operands, active):
        """A variable is a list of one value. An element is a pair of an array and an index."""
        type = instruction.type
        match instruction.opcode, operands:
            case Opcode.WORKGROUP_ID, []:
                return tuple(map(_word, self.workgroup_id))
            case Opcode.LOCAL_INDEX, []:
                return self.lanes
            case Opcode.SUBGROUP_SIZE, []:
                return _word(self.subgroup)
            case Opcode.SUBGROUP_ID, []:
                return self.lanes // self.subgroup
            case Opcode.SUBGROUP_LANE, []:
                return self.lanes % self.subgroup
            case Opcode.SHUFFLE_XOR, [word, mask]:
                assert active.all() and mask < self.subgroup
                return word if word.size == 1 else word[self.lanes ^ mask]
            case Opcode.ARGUMENT, []:
                return self.arguments[instruction.attribute // 8, None].astype(_DTYPES[type])
            case Opcode.RESIZE, [x]:
                return x.astype(_DTYPES[type])
            case Opcode.TO_FLOAT, [word]:
                return _signed(word).astype(_DTYPES[type])
            case Opcode.BITCAST, [x]:
                return x.view(_DTYPES[type])
            case Opcode.VIEW, [address]:
                return self._view(address, type.element)
            case Opcode.ELEMENT, [(array, first), index] if type.space == "address":
                return array, first + index
            case Opcode.LOAD, [(_SharedMemory() as shared, index)]:
                shared.load(np.broadcast_to(index, active.shape)[active], self.lanes[active])
                return shared.words[index if index.size == 1 else index * active]
            case Opcode.STORE, [(_SharedMemory() as shared, index), word]:
                index, word, _ = np.broadcast_arrays(index, word, active)
                shared.store(index[active], self.lanes[active], word[active])
            case Opcode.FRAGMENT_LOAD, [(shared, index), layout, pitch]:
                shape = type.rows, type.columns
                words, who = self._fragment_words(index, shape, type.bits, layout, pitch)
                shared.load(words, who)
                found = shared.words[words].view(f"i{type.bits // 8}").astype(np.int64)
                return found.swapaxes(1, 2) if layout else found
            case Opcode.FRAGMENT_STORE, [(shared, index), sums, layout, pitch]:
                words, who = self._fragment_words(index, sums.shape[1:], 32, layout, pitch)
                shared.store(words, who, sums.swapaxes(1, 2) if layout else sums)
            case Opcode.EXTRACT, [words]:
                return words[instruction.attribute]
            case Opcode.VARIABLE, [initial]:
                return [initial]
            case Opcode.ELEMENT, [array, index]:
                return array, index
            case Opcode.LOAD, [[value]]:
                return value
            case Opcode.LOAD, [(array, index)]:
                found = array[index if active.all() or index.size == 1 else index * active]
                return tuple(found.T) if type is BasicType.WORD_QUAD else found
            case Opcode.STORE, [[old] as variable, value]:
                variable[0] = value if active.all() else np.where(active, value, old)
            case Opcode.STORE, [(array, index), value]:
                words = value if isinstance(value, tuple) else (value,)
                index, _, *words = np.broadcast_arrays(index, active, *words)
                array.reshape(len(array), -1)[index[active]] = np.stack(words, 1)[active]
            case Opcode.BARRIER, []:
                assert active.all()  # the lanes run in lockstep, so there is nothing to wait for
                if self.shared and instruction.attribute == "shared":
                    self.shared.barrier()
            case opcode, _:
                return _PURE[opcode](*operands)


def run_program(program, inputs, subgroup=8):
    """The outputs, as [row, channel], of a program of `InterpretedKernel`s for one sample."""
    arena = np.random.default_rng(0).integers(0, 256, 4 * program.words["arena"], np.uint8)
    buffers = {"arena": arena.view("<u4"), "weights": np.frombuffer(program.weights, "<u4")}
    for port, codes in zip(program.inputs, inputs, strict=True):
        cells = port.packing.view(arena, port.offset_words)
        rows = codes.reshape(port.packing.rows, -1)
        padded = np.pad(rows, ((0, 0), (0, -rows.shape[1] % port.packing.lanes)))
        cells[:] = padded.reshape(cells.shape)
    arguments = np.zeros(ARGUMENT_BYTES // 8, np.uint64)
    for number, offset in enumerate(ADDRESS_OFFSETS.values()):
        arguments[offset // 8] = number << _ADDRESS_BITS
    for repetition, run in itertools.groupby(program.launches, lambda launch: launch.repetition):
        iterations = range(repetition.count if repetition else 1)
        for iteration, launch in itertools.product(iterations, list(run)):
            arguments[ITERATION_OFFSET // 8] = iteration
            bindings = [buffers[name][start:stop] for name, start, stop in launch.bindings]
            for workgroup_id in np.ndindex(launch.workgroups):
                launch.code.run_workgroup(workgroup_id, buffers, bindings, arguments, subgroup)
    views = (
        (port.packing, port.packing.view(arena, port.offset_words)) for port in program.outputs
    )
    return [cells.reshape(packing.rows, -1)[:, : packing.channels] for packing, cells in views]


def check_interpreted(graph, profile=PROFILES["portable"], tuning=None):
    """Compare the interpreted kernels with the reference on one sample. Returns the program."""
    tuning = tuning or Tuning()
    choices = tuning.schedules, tuning.dispatch_cost, tuning.scans, tuning.fusions
    program = build_program(FusedGraph.of(graph), profile, InterpretedKernel, *choices)
    generator = np.random.default_rng(0)
    inputs = [
        generator.integers(x.bounds.lo, x.bounds.hi, (1, *x.shape), endpoint=True)
        for x in graph.inputs
    ]
    outputs = run_program(program, inputs, profile.traits.subgroup or 8)
    for found, expected in zip(outputs, interpreter.run(graph, inputs), strict=True):
        np.testing.assert_array_equal(found.ravel(), expected.ravel())
    return program
