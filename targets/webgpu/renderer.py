"""Renders the kernel IR as WGSL. Every word is a `u32`, and every instruction a `let`."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from hwexport.kernels.codegen.ir import (
    QUAD,
    BasicType,
    BindingSlot,
    If,
    Instruction,
    Kernel,
    Loop,
    Opcode,
    Ref,
    Statement,
    instructions,
)
from hwexport.kernels.codegen.memory import Span

View = Literal["u32", "vec4u", "array<u32, 4>"]
"""The element type as which a kernel sees a binding.

WebGPU forbids a second view of a writable buffer, so one type must serve for words and quads. A
store to one component of a vector may write the whole vector, so words are stored only to arrays.
"""

_EXPRESSIONS = {
    Opcode.WORKGROUP_ID: "workgroup_id",
    Opcode.LOCAL_INDEX: "local_index",
    Opcode.ARGUMENT: "iteration",
    Opcode.ADD: "{0} + {1}",
    Opcode.MULTIPLY: "{0} * {1}",
    Opcode.DIVIDE_UNSIGNED: "{0} / {1}",
    Opcode.WIDE_MULTIPLY_SIGNED: "multiply_signed({0}, {1})",
    Opcode.WIDE_MULTIPLY_UNSIGNED: "multiply_unsigned({0}, {1})",
    Opcode.COMBINE: "vec4u({0}, {1}, {2}, {3})",
    Opcode.SHIFT_LEFT: "{0} << {1}",
    Opcode.SHIFT_RIGHT_SIGNED: "u32(i32({0}) >> {1})",
    Opcode.SHIFT_RIGHT_UNSIGNED: "{0} >> {1}",
    Opcode.AND: "{0} & {1}",
    Opcode.OR: "{0} | {1}",
    Opcode.XOR: "{0} ^ {1}",
    Opcode.MIN_SIGNED: "u32(min(i32({0}), i32({1})))",
    Opcode.MAX_SIGNED: "u32(max(i32({0}), i32({1})))",
    Opcode.MIN_UNSIGNED: "min({0}, {1})",
    Opcode.HIGHEST_BIT: "firstLeadingBit({0})",
    Opcode.DOT_SIGNED: "u32(dot4I8Packed({0}, {1}))",
    Opcode.EQUAL: "{0} == {1}",
    Opcode.NOT_EQUAL: "{0} != {1}",
    Opcode.LESS_SIGNED: "i32({0}) < i32({1})",
    Opcode.LESS_UNSIGNED: "{0} < {1}",
    Opcode.LOGICAL_AND: "{0} & {1}",
    Opcode.LOGICAL_OR: "{0} | {1}",
    Opcode.SELECT: "select({2}, {1}, {0})",
}
_SHIFTS = Opcode.SHIFT_LEFT, Opcode.SHIFT_RIGHT_SIGNED, Opcode.SHIFT_RIGHT_UNSIGNED
_BARRIERS = {"shared": "workgroupBarrier();", "binding": "storageBarrier();"}
_MAX_LINES = 4000
"""Every visitor waits for the driver, whose time grows faster than a function's length."""
_MAX_VARIABLES = 2048
"""WGSL guarantees a function only 8 KiB of variables."""

_MULTIPLY_UNSIGNED = """\
// The low and the high word of a product, from the products of 16-bit halves.
fn multiply_unsigned(a: u32, b: u32) -> vec2u {
  let low = (a & 0xffffu) * (b & 0xffffu);
  let middle = (a >> 16u) * (b & 0xffffu) + (low >> 16u);
  let other = (a & 0xffffu) * (b >> 16u) + (middle & 0xffffu);
  return vec2u(a * b, (a >> 16u) * (b >> 16u) + (middle >> 16u) + (other >> 16u));
}
"""
_MULTIPLY_SIGNED = """\
// The low and the high word of a product, from the products of 16-bit halves.
fn multiply_signed(a: u32, b: u32) -> vec2u {
  let low = (a & 0xffffu) * (b & 0xffffu);
  let middle = (i32(a) >> 16u) * i32(b & 0xffffu) + i32(low >> 16u);
  let other = i32(a & 0xffffu) * (i32(b) >> 16u) + (middle & 0xffff);
  let high = (i32(a) >> 16u) * (i32(b) >> 16u) + (middle >> 16u) + (other >> 16u);
  return vec2u(a * b, u32(high));
}
"""
_SUPPORT = {
    Opcode.ARGUMENT: "@group(1) @binding(0) var<uniform> iteration: u32;\n",
    Opcode.WIDE_MULTIPLY_UNSIGNED: _MULTIPLY_UNSIGNED,
    Opcode.WIDE_MULTIPLY_SIGNED: _MULTIPLY_SIGNED,
}
_ENTRY = """\
@compute @workgroup_size({size})
fn main(
  @builtin(workgroup_id) workgroup_id: vec3u,
  @builtin(local_invocation_index) local_index: u32,
) {{"""


@dataclass(frozen=True)
class WgslKernel:
    views: Mapping[int, View]
    """By the number of the binding."""
    text: str
    """All but the declarations of the bindings."""
    slow_to_compile: bool

    def source(self, bindings: Sequence[Span]) -> str:
        """One dispatch cannot bind a buffer both ways, so the arena is always writable."""
        access = {"arena": "read_write", "weights": "read"}
        lines = [
            f"@group(0) @binding({number}) var<storage, {access[bindings[number].buffer]}> "
            f"buffer{number}: array<{view}>;  // {bindings[number].buffer}"
            for number, view in sorted(self.views.items())
        ]
        return "\n".join([*lines, self.text])


def render(kernel: Kernel) -> WgslKernel:
    writer = _WgslWriter(kernel)
    writer.block(kernel.body)
    used = Counter(x.opcode for x in writer.definitions.values())
    support = [text for opcode, text in _SUPPORT.items() if opcode in used]
    entry = _ENTRY.format(size=kernel.workgroup_size)
    text = "\n".join([*writer.shared, "", *support, entry, *writer.lines, "}\n"])
    is_large = len(writer.lines) > _MAX_LINES or used[Opcode.VARIABLE] > _MAX_VARIABLES
    return WgslKernel(writer.views, text, is_large)


def _counter(loop: Loop) -> Ref:
    return next(x.operands[0] for x, _ in instructions(loop.latch) if x.opcode is Opcode.STORE)


class _WgslWriter:
    def __init__(self, kernel: Kernel) -> None:
        self.definitions = {x.result: x for x, _ in instructions(kernel.body)}
        self.views = self._views()
        self.lines: list[str] = []
        self.shared: list[str] = []
        self._names: dict[Ref, str] = {}
        self._depth = 1

    def _slot(self, pointer: Ref) -> int | None:
        """The binding that a pointer leads into, if any."""
        x = self.definitions[pointer]
        slot = self.definitions[x.operands[0]].attribute if x.opcode is Opcode.ELEMENT else None
        return slot.number if isinstance(slot, BindingSlot) else None

    def _is_quad(self, access: Instruction) -> bool:
        value = access if access.opcode is Opcode.LOAD else self.definitions[access.operands[1]]
        return value.type is BasicType.WORD_QUAD

    def _views(self) -> dict[int, View]:
        kinds: dict[int, set[tuple[Opcode, bool]]] = {}
        for x in self.definitions.values():
            is_access = x.opcode in (Opcode.LOAD, Opcode.STORE)
            if is_access and (slot := self._slot(x.operands[0])) is not None:
                kinds.setdefault(slot, set()).add((x.opcode, self._is_quad(x)))
        views: dict[int, View] = {}
        for slot, accesses in kinds.items():
            if not any(is_quad for _, is_quad in accesses):
                views[slot] = "u32"
            else:
                views[slot] = "array<u32, 4>" if (Opcode.STORE, False) in accesses else "vec4u"
        return views

    def _line(self, text: str) -> None:
        self.lines.append("  " * self._depth + text)

    def _nested(self, opening: str, body: Sequence[Statement]) -> None:
        self._line(opening + " {")
        self._depth += 1
        self.block(body)
        self._depth -= 1
        self._line("}")

    def block(self, body: Sequence[Statement]) -> None:
        counters = {_counter(loop) for loop in body if isinstance(loop, Loop)}
        for statement in body:
            if isinstance(statement, Instruction):
                if statement.result not in counters:  # its loop declares it
                    self._instruction(statement)
            elif isinstance(statement, If):
                self._nested(f"if {self._names[statement.condition]}", statement.body)
            else:
                self._loop(statement)

    def _loop(self, loop: Loop) -> None:
        """Browsers guard each loop against running forever, unless it is a plain `for`."""
        counter = _counter(loop)
        name = self._names[counter] = f"n{counter}"  # `i32` would hide the type
        self._nested(f"for (var {name} = 0u; {name} < {loop.trip_count}u; {name}++)", loop.body)

    def _bind(self, x: Instruction, expression: str, keyword: str = "let") -> None:
        self._names[x.result] = f"v{x.result}"
        self._line(f"{keyword} v{x.result} = {expression};")

    def _instruction(self, x: Instruction) -> None:
        match x.opcode:
            case Opcode.DECLARE | Opcode.BINDING | Opcode.ELEMENT:
                pass  # each load and store spells out its element
            case Opcode.CONSTANT:
                self._names[x.result] = f"{x.attribute}u"
            case Opcode.SHARED:
                self.shared.append(f"var<workgroup> scratch: array<u32, {x.attribute}>;")
            case Opcode.VARIABLE:
                self._bind(x, self._names[x.operands[0]], "var")
            case Opcode.EXTRACT:
                assert isinstance(x.attribute, int)
                self._names[x.result] = f"{self._names[x.operands[0]]}.{'xyzw'[x.attribute]}"
            case Opcode.LOAD:
                parts = self._places(x)
                self._bind(x, f"vec4u({', '.join(parts)})" if parts[1:] else parts[0])
            case Opcode.STORE:
                parts = self._places(x)
                value = self._names[x.operands[1]]
                for place, component in zip(parts, (".x", ".y", ".z", ".w") if parts[1:] else [""]):
                    self._line(f"{place} = {value}{component};")
            case Opcode.BARRIER:
                self._line(_BARRIERS[str(x.attribute)])
            case _:
                self._bind(x, _EXPRESSIONS[x.opcode].format(*self._operands(x)))

    def _operands(self, x: Instruction) -> list[str]:
        """WGSL refuses constant expressions that overflow or shift too far. The IR allows both."""
        names = [self._names[operand] for operand in x.operands]
        constants = [self.definitions[y].opcode is Opcode.CONSTANT for y in x.operands]
        if x.opcode in _SHIFTS and constants[1]:
            names[1] = f"{int(names[1].removesuffix('u')) % 32}u"
        if constants and all(constants):
            self._line(f"var c{x.result} = {names[0]};")
            names[0] = f"c{x.result}"
        return names

    def _places(self, access: Instruction) -> list[str]:
        """What a load or a store refers to. A quad in an array of words has four places."""
        pointer = self.definitions[access.operands[0]]
        if pointer.opcode is Opcode.VARIABLE:
            return [self._names[pointer.result]]
        index = self._names[pointer.operands[1]]
        if (slot := self._slot(pointer.result)) is None:
            return [f"scratch[{index}]"]
        view = self.views[slot]
        if not self._is_quad(access) and view != "u32":
            return [f"buffer{slot}[{index} >> 2u][{index} & 3u]"]
        if view == "array<u32, 4>":
            return [f"buffer{slot}[{index}][{word}]" for word in range(QUAD)]
        return [f"buffer{slot}[{index}]"]
