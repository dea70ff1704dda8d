"""Loop-invariant code motion on the kernel IR."""

from collections.abc import Sequence
from dataclasses import replace

from hwexport.kernels.codegen.ir import If, Instruction, Kernel, Loop, Opcode, Ref, Statement

_PINNED = frozenset(
    {
        Opcode.VARIABLE,
        Opcode.LOAD,
        Opcode.STORE,
        Opcode.BARRIER,
        Opcode.SHUFFLE_XOR,
        Opcode.FRAGMENT_LOAD,
        Opcode.FRAGMENT_STORE,
        Opcode.FRAGMENT_MULTIPLY_ADD,
    }
)


def hoisted(kernel: Kernel) -> Kernel:
    """The kernel with each computation before the outermost loop in which it does not change."""
    body: list[Statement] = []
    _place(kernel.body, body, [], {})
    return replace(kernel, body=body)


def _place(
    statements: Sequence[Statement],
    block: list[Statement],
    before_loops: list[list[Statement]],
    depths: dict[Ref, int],
) -> None:
    """Append the statements to `block`, or to the block in which one of the open loops will lie.

    `depths` has the number of loops around each result. Nothing traps, so code can leave an `If`.
    """
    depth = len(before_loops)
    for statement in statements:
        if isinstance(statement, Instruction):
            least = depth
            if statement.opcode not in _PINNED:
                least = max((depths[operand] for operand in statement.operands), default=0)
            depths[statement.result] = least
            (block if least == depth else before_loops[least]).append(statement)
            continue
        body: list[Statement] = []
        if isinstance(statement, If):
            _place(statement.body, body, before_loops, depths)
            block.append(If(statement.condition, body))
        else:
            latch: list[Statement] = []
            _place(statement.body, body, [*before_loops, block], depths)
            _place(statement.latch, latch, [*before_loops, block], depths)
            block.append(Loop(statement.trip_count, body, latch, *statement[3:]))
