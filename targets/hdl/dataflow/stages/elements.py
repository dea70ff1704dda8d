"""The arithmetic of each pointwise primitive, for both folded and unrolled designs.

A rule gets one list of lanes for each operand, all as long as the result, and returns the result's
lanes. A new pointwise primitive needs one rule here, and no other change to the HDL target.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, assert_never

import numpy as np

from hwexport.ir.bounds import Bounds
from hwexport.ir.graph import Array, Node
from hwexport.ir.ops.pointwise import Binary, BitLength, Constant, Lookup, Rescale, Select, Table
from hwexport.ir.rules import Rules
from hwexport.targets.hdl.dataflow.stages.rescale import rescale
from hwexport.targets.hdl.rtl import arithmetic as arith
from hwexport.targets.hdl.rtl.datapath import Datapath, Num
from hwexport.targets.hdl.rtl.loading import rom_of
from hwexport.targets.hdl.rtl.products import multiply


class ConstantSource(Protocol):
    """Supplies a node's constants: from ROMs in a folded stage, and as literals when unrolled."""

    def fetch(
        self, role: str, array: Array, beside: Sequence[Num], declared: Bounds | None = None
    ) -> list[Num]:
        """Each lane's element of `array`, in time to meet `beside`. `role` names the ROM.

        An array with a `declared` range is loaded at run time.
        """

    def row(self, rows: Array, indices: Sequence[Num], declared: Bounds | None) -> list[Num]:
        """Each lane's element of `rows[index]`. The index is clamped to the table."""


@dataclass(frozen=True)
class LaneContext:
    """What a rule builds with."""

    dp: Datapath
    constants: ConstantSource
    dsp: bool
    """Whether products may use DSPs."""


Operands = Sequence[list[Num]]

POINTWISE_RULES = Rules[Callable[[LaneContext, Node, Operands], list[Num]]]("Pointwise hardware")


@POINTWISE_RULES.rule(Constant)
def _constant(context: LaneContext, node: Node, operands: Operands) -> list[Num]:
    assert isinstance(node.op, Constant)
    return context.constants.fetch("data", node.op.data, [], node.op.declared_range("data"))


@POINTWISE_RULES.rule(Lookup)
def _lookup(context: LaneContext, node: Node, operands: Operands) -> list[Num]:
    assert isinstance(node.op, Lookup)
    return context.constants.row(node.op.rows, operands[0], node.op.declared_range("rows"))


@POINTWISE_RULES.rule(Rescale)
def _rescale(context: LaneContext, node: Node, operands: Operands) -> list[Num]:
    return rescale(context.dp, node, operands, context.constants.fetch, context.dsp)


@POINTWISE_RULES.rule(BitLength)
def _bit_length(context: LaneContext, node: Node, operands: Operands) -> list[Num]:
    return [arith.bit_length(context.dp, x) for x in operands[0]]


@POINTWISE_RULES.rule(Select)
def _select(context: LaneContext, node: Node, operands: Operands) -> list[Num]:
    return [arith.choose(context.dp, condition, a, b) for condition, a, b in zip(*operands)]


@POINTWISE_RULES.rule(Binary)
def _binary(context: LaneContext, node: Node, operands: Operands) -> list[Num]:
    assert isinstance(node.op, Binary)
    dp = context.dp
    bounds = node.output.bounds
    pairs = zip(*operands)
    match node.op.kind:
        case "multiply":
            return [multiply(dp, a, b, context.dsp).total(dp) for a, b in pairs]
        case "shift":
            return [arith.shift_right(dp, a, b, bounds.min, bounds.max) for a, b in pairs]
        case "min" | "max":
            return [arith.min_or_max(dp, a, b, greater=node.op.kind == "max") for a, b in pairs]
        case unknown:
            assert_never(unknown)


@POINTWISE_RULES.rule(Table)
def _table(context: LaneContext, node: Node, operands: Operands) -> list[Num]:
    """With a `shift`, the operand's low bits interpolate linearly between two entries."""
    op = node.op
    assert isinstance(op, Table)
    dp = context.dp
    ends = dp.constant(op.start), dp.constant(op.end)
    offsets = [
        arith.add(dp, arith.clamp(dp, x, *ends), dp.constant(-op.start)) for x in operands[0]
    ]
    columns = np.stack([op.entries, op.slopes] if op.shift else [op.entries], 1)
    declared = op.declared_range("entries")
    if declared and op.shift:
        span = declared.max - declared.min
        declared = Bounds.of([declared.min, -span], [declared.max, span])
    rows = dp.look_up(
        "entries", rom_of(columns, declared), [arith.floor_shift(dp, x, op.shift) for x in offsets]
    )
    if not op.shift:
        return [entry for (entry,) in rows]
    results = []
    for x, (entry, slope) in zip(offsets, rows):
        rise = multiply(dp, slope, arith.low_bits(dp, x, op.shift), context.dsp)
        rise.plus.append(dp.constant(1) << op.shift - 1)
        results.append(arith.add(dp, entry, arith.floor_shift(dp, rise.total(dp), op.shift)))
    return results
