"""Code that differs only in its constants can be compiled once, with those as parameters.

Layers of one shape give such code: they differ in where their tensors lie, and in their scales.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

from hwexport.kernels.codegen.ir import (
    DECLARATIONS,
    BasicType,
    If,
    Instruction,
    Opcode,
    Ref,
    Statement,
    instructions,
)

_TAKE_PARAMETERS = frozenset(
    {
        Opcode.ADD,
        Opcode.MULTIPLY,
        Opcode.WIDE_MULTIPLY_SIGNED,
        Opcode.WIDE_MULTIPLY_UNSIGNED,
        Opcode.SHIFT_LEFT,
        Opcode.SHIFT_RIGHT_SIGNED,
        Opcode.SHIFT_RIGHT_UNSIGNED,
        Opcode.AND,
        Opcode.MIN_SIGNED,
        Opcode.MAX_SIGNED,
        Opcode.MIN_UNSIGNED,
        Opcode.LESS_SIGNED,
        Opcode.LESS_UNSIGNED,
        Opcode.SELECT,
        Opcode.VARIABLE,
    }
)
"""An `ELEMENT` is not among them: a driver merges loads only if it knows their distances."""


class Template(NamedTuple):
    shape: Hashable
    """Equal for all code that can share one copy."""
    constants: tuple[int, ...]
    """The operands that could be parameters, in program order."""


def _is_open(user: Instruction, declared: Instruction | None) -> bool:
    is_word = declared and declared.opcode is Opcode.CONSTANT and declared.type is BasicType.WORD
    return bool(is_word) and user.opcode in _TAKE_PARAMETERS


def declarations(body: Sequence[Statement]) -> dict[Ref, Instruction]:
    return {x.result: x for x, _ in instructions(body) if x.opcode in DECLARATIONS}


def template(body: Sequence[Statement], declared: Mapping[Ref, Instruction]) -> Template:
    """A result from before the body stands for itself, and one from within it for its place."""
    places: dict[Ref, int] = {}
    constants = []

    def operand(user: Instruction, ref: Ref) -> Hashable:
        source = declared.get(ref)
        if source is None:
            return places.get(ref, -ref)
        if _is_open(user, source):
            constants.append(source.attribute)
            return None
        return source.opcode, source.type, source.attribute

    def shapes(statements: Sequence[Statement]) -> Iterator[Hashable]:
        for x in statements:
            if isinstance(x, If):
                yield places.get(x.condition, -x.condition), tuple(shapes(x.body))
            elif not isinstance(x, Instruction):
                yield x.trip_count, x.unroll, tuple(shapes([*x.body, *x.latch]))
            elif x.opcode not in DECLARATIONS:
                places[x.result] = len(places)
                yield x.opcode, x.type, x.attribute, *[operand(x, ref) for ref in x.operands]

    shape = tuple(shapes(body))
    return Template(shape, tuple(constants))  # type: ignore[arg-type]


def parameters(copies: Sequence[Template]) -> list[tuple[int, ...]]:
    """The values that each parameter has in the copies. Constants that vary alike share one."""
    columns = zip(*(copy.constants for copy in copies))
    return list(dict.fromkeys(column for column in columns if len(set(column)) > 1))


def parameterized(
    body: Sequence[Statement],
    declared: Mapping[Ref, Instruction],
    copies: Sequence[Template],
    values: Sequence[Ref],
) -> list[Statement]:
    """The body of one of the copies, with `values` in the place of their `parameters`."""
    by_column = dict(zip(parameters(copies), values, strict=True))
    columns = zip(*(copy.constants for copy in copies))

    def substituted(x: Instruction) -> Instruction:
        operands = [
            by_column.get(next(columns), ref) if _is_open(x, declared.get(ref)) else ref
            for ref in x.operands
        ]
        return x._replace(operands=tuple(operands))

    return _rewritten(body, substituted)


def _rewritten(
    body: Sequence[Statement], rewrite: Callable[[Instruction], Instruction]
) -> list[Statement]:
    found: list[Statement] = []
    for x in body:
        if isinstance(x, Instruction):
            found.append(rewrite(x))
        elif isinstance(x, If):
            found.append(x._replace(body=_rewritten(x.body, rewrite)))
        else:
            inner = _rewritten(x.body, rewrite)
            found.append(x._replace(body=inner, latch=_rewritten(x.latch, rewrite)))
    return found
