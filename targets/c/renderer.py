"""Translates the kernel IR to the body of a C function.

A value that is the same in all lanes is a `uint32_t`, whose arithmetic wraps, and any other is a
`vec`. `include/scalars.h` and `include/vectors.h` have the functions that the code calls.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hwexport.kernels.codegen.ir import (
    BasicType,
    If,
    Instruction,
    Kernel,
    Loop,
    MemoryPlace,
    Opcode,
    Ref,
    Statement,
    instructions,
    varying_values,
)

_OPERATORS = {
    Opcode.ADD: ("+", "add"),
    Opcode.MULTIPLY: ("*", "mul"),
    Opcode.AND: ("&", "and"),
    Opcode.OR: ("|", "or"),
    Opcode.XOR: ("^", "xor"),
    Opcode.LOGICAL_AND: ("&", "and"),
    Opcode.LOGICAL_OR: ("|", "or"),
    Opcode.DIVIDE_UNSIGNED: ("/", "divide"),
}
_FUNCTIONS = {
    Opcode.SHIFT_LEFT: "shl",
    Opcode.SHIFT_RIGHT_SIGNED: "sra",
    Opcode.SHIFT_RIGHT_UNSIGNED: "srl",
    Opcode.MIN_SIGNED: "min",
    Opcode.MAX_SIGNED: "max",
    Opcode.MIN_UNSIGNED: "min_u",
    Opcode.HIGHEST_BIT: "highest_bit",
    Opcode.EQUAL: "equal",
    Opcode.NOT_EQUAL: "not_equal",
    Opcode.LESS_SIGNED: "less",
    Opcode.LESS_UNSIGNED: "less_u",
    Opcode.SELECT: "select",
}
_HIGH_WORDS = {Opcode.WIDE_MULTIPLY_SIGNED: "mulhi", Opcode.WIDE_MULTIPLY_UNSIGNED: "mulhi_u"}
_SIZES = {"u8": 1, "i8": 1, "u16": 2, "i16": 2, "i8x2": 2, "i32": 4}
_INDENT = "    "


class FunctionBody(NamedTuple):
    text: str
    read: frozenset[str]
    written: frozenset[str]
    """The names of the buffers that the text uses."""


def _counter(loop: Loop) -> Instruction:
    """The load with which a loop's body begins."""
    first = loop.body[0]
    assert isinstance(first, Instruction) and first.opcode is Opcode.LOAD
    return first


def _loops(body: Sequence[Statement]) -> Iterator[Loop]:
    for statement in body:
        if isinstance(statement, Loop):
            yield statement
        if not isinstance(statement, Instruction):
            yield from _loops(statement.body)


def _live(kernel: Kernel) -> set[Ref]:
    """Dead code elimination, since compilers warn of an unused variable."""
    counters = {_counter(loop).result for loop in _loops(kernel.body)}
    needs: dict[Ref, list[Ref]] = {}
    pending = []
    for x, conditions in instructions(kernel.body):
        needs[x.result] = [] if x.result in counters else [*x.operands, *conditions]
        if x.opcode is Opcode.STORE:
            needs[x.operands[0]].append(x.result)
        elif x.opcode in (Opcode.WRITE, Opcode.CALL):
            pending.append(x.result)
    live = set()
    while pending:
        if (ref := pending.pop()) not in live:
            live.add(ref)
            pending += needs[ref]
    return live


class _Printer:
    def __init__(self, kernel: Kernel) -> None:
        self._live = _live(kernel)
        self._varying = varying_values(kernel)
        self._made = {x.result: x for x, _ in instructions(kernel.body)}
        self._texts: dict[Ref, str] = {}
        self._variables = 0
        self.read: set[str] = set()
        self.written: set[str] = set()

    def _name(self, ref: Ref) -> str:
        self._variables += 1
        self._texts[ref] = f"v{self._variables}"
        return self._texts[ref]

    def _vector(self, ref: Ref) -> str:
        """A condition is 0 or 1 in a scalar, and no bits or all bits in a lane."""
        text = self._texts[ref]
        if ref in self._varying:
            return text
        return f"v_splat({'0u - ' * (self._made[ref].type is BasicType.BOOL)}{text})"

    def _call(self, name: str, operands: Sequence[Ref]) -> str:
        if self._varying.isdisjoint(operands):
            return f"hw_{name}({', '.join(self._texts[x] for x in operands)})"
        return f"v_{name}({', '.join(map(self._vector, operands))})"

    def _address(self, access: MemoryPlace, terms: Sequence[Ref]) -> tuple[str, str | None]:
        """A pointer, and each lane's distance from it unless their elements are adjacent."""
        pairs = list(zip(terms, access.factors))
        varying = [(x, k) for x, k in pairs if x in self._varying]
        steps = [(self._made[x].opcode, k) for x, k in varying]
        if steps in ([], [(Opcode.LOCAL_INDEX, _SIZES[access.kind])]):
            parts = [
                f"hw_index({self._texts[x]}) * {k}" for x, k in pairs if x not in self._varying
            ]
            parts += [str(access.offset)] if access.offset else []
            return f"{access.buffer} + ({' + '.join(parts)})" if parts else access.buffer, None
        total = f"v_splat({access.offset % 2**32}u)"
        for x, k in pairs:
            total = f"v_add({total}, v_mul({self._vector(x)}, v_splat({k % 2**32}u)))"
        return access.buffer, f"v_min_u({total}, v_splat({access.last}u))"

    def _read(self, x: Instruction) -> str:
        access = x.attribute
        assert isinstance(access, MemoryPlace)
        self.read.add(access.buffer)
        pointer, distances = self._address(access, x.operands)
        if distances:
            return f"v_gather_{access.kind}({pointer}, {distances})"
        return f"{'v' if x.result in self._varying else 'hw'}_load_{access.kind}({pointer})"

    def _write(self, x: Instruction) -> str:
        access = x.attribute
        assert isinstance(access, MemoryPlace)
        self.written.add(access.buffer)
        word, *terms = x.operands
        pointer, distances = self._address(access, terms)
        size = _SIZES[access.kind]
        if distances:
            return (
                f"v_scatter({pointer}, {distances}, {self._vector(word)}, {size}, {access.lanes})"
            )
        if x.result in self._varying:
            return f"v_store_{8 * size}({pointer}, {self._vector(word)}, {access.lanes})"
        return f"hw_store_{8 * size}({pointer}, {self._texts[word]})"

    def _procedure(self, x: Instruction) -> str:
        assert isinstance(x.attribute, tuple)
        name, accesses = x.attribute
        self.written.add(accesses[0].buffer)
        self.read.update(access.buffer for access in accesses)
        operands = iter(x.operands)
        pointers = [self._address(at, [next(operands) for _ in at.factors])[0] for at in accesses]
        return f"hw_{name}({', '.join([*pointers, *(self._texts[word] for word in operands)])})"

    def _expression(self, x: Instruction) -> str:
        is_vector = x.result in self._varying
        if x.opcode in _OPERATORS:
            symbol, name = _OPERATORS[x.opcode]
            if is_vector:
                return self._call(name, x.operands)
            return f" {symbol} ".join(self._texts[operand] for operand in x.operands)
        match x.opcode:
            case Opcode.READ:
                return self._read(x)
            case Opcode.INTRINSIC:
                return self._call(str(x.attribute), x.operands)
            case Opcode.ACROSS_LANES:
                return f"v_{x.attribute}_across({self._vector(x.operands[0])})"
            case Opcode.VARIABLE | Opcode.LOAD:
                return self._vector(x.operands[0]) if is_vector else self._texts[x.operands[0]]
            case Opcode.EXTRACT:
                product = self._made[x.operands[0]]
                return self._call(_HIGH_WORDS[product.opcode] if x.attribute else "mul", product[3])
        return self._call(_FUNCTIONS[x.opcode], x.operands)

    def _statement(self, x: Instruction) -> str | None:
        if x.opcode is Opcode.CONSTANT:
            self._texts[x.result] = f"{x.attribute}u"
        elif x.opcode is Opcode.LOCAL_INDEX:
            self._texts[x.result] = "v_lane()"
        elif x.opcode is Opcode.WRITE:
            return f"{self._write(x)};"
        elif x.opcode is Opcode.CALL:
            return f"{self._procedure(x)};"
        elif x.opcode is Opcode.STORE:
            variable, word = x.operands
            value = self._vector(word) if variable in self._varying else self._texts[word]
            return f"{self._texts[variable]} = {value};"
        elif x.opcode not in _HIGH_WORDS:  # their `EXTRACT`s compute the words
            value = self._expression(x)
            kind = "vec" if x.result in self._varying else "uint32_t"
            return f"{kind} {self._name(x.result)} = {value};"
        return None

    def block(self, body: Sequence[Statement]) -> list[str]:
        lines = []
        for statement in body:
            if isinstance(statement, Instruction):
                if statement.result in self._live and (line := self._statement(statement)):
                    lines.append(line)
            elif isinstance(statement, If):
                assert statement.condition not in self._varying, "lanes cannot branch"
                if inner := self.block(statement.body):
                    lines += [f"if ({self._texts[statement.condition]}) {{", *inner, "}"]
            else:
                i = self._name(_counter(statement).result)
                if inner := self.block(statement.body[1:]):
                    header = f"for (uint32_t {i} = 0; {i} < {statement.trip_count}u; {i}++) {{"
                    lines += [header, *inner, "}"]
        return [_INDENT + line for line in lines]


def render(kernel: Kernel) -> FunctionBody:
    printer = _Printer(kernel)
    text = "\n".join(printer.block(kernel.body))
    return FunctionBody(text, frozenset(printer.read), frozenset(printer.written))
