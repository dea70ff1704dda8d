"""The product of two run-time matrices: its folding, and its multiply-accumulate array."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hwexport.ir.factors import divisors
from hwexport.ir.graph import Node
from hwexport.ir.ops.reductions import MatMul
from hwexport.targets.hdl.dataflow.addressing import AddressGenerator, InductionVariable
from hwexport.targets.hdl.dataflow.stage import Stage, Steps
from hwexport.targets.hdl.dataflow.stages.accumulator import Accumulator
from hwexport.targets.hdl.dataflow.stages.pointwise import PointwiseStage
from hwexport.targets.hdl.rtl.datapath import Datapath, Num
from hwexport.targets.hdl.rtl.logic import Wire
from hwexport.targets.hdl.rtl.products import Terms, multiply


class MatrixFold(NamedTuple):
    """A step multiplies `terms` elements of a row of the first matrix with `outputs` columns.

    The elements that it needs of the second matrix are contiguous: part of a row, or whole rows.
    """

    node: Node
    outputs: int
    terms: int

    @staticmethod
    def of(node: Node, ii: int) -> "MatrixFold":
        """The folding with the fewest lanes that takes at most `ii` cycles, or else the fastest."""
        assert isinstance(node.op, MatMul)
        height, width = node.inputs[1].shape[-2:]
        runs = [(1, n) for n in divisors(width)] + [(n, width) for n in divisors(height)[1:]]
        folds = [MatrixFold(node, *(run if node.op.transposed else run[::-1])) for run in runs]
        return next((fold for fold in folds if math.prod(fold.loops) <= ii), folds[-1])

    @property
    def size(self) -> int:
        return self.outputs * self.terms

    @property
    def transposed(self) -> bool:
        return isinstance(self.node.op, MatMul) and self.node.op.transposed

    @property
    def loops(self) -> tuple[int, int, int, int]:
        """The trip counts over matrices, rows, outputs and terms."""
        a = self.node.inputs[0]
        y = self.node.output
        trips = y.channels // self.outputs, a.channels // self.terms
        return a.rows // a.shape[-2], a.shape[-2], *trips

    @property
    def second_addresses(self) -> AddressGenerator | None:
        """Reads the second matrix once per row of the first. None if it arrives in that order."""
        matrices, rows, across, down = self.loops
        if rows == 1 and (self.transposed or across == 1 or down == 1):
            return None
        start = np.arange(matrices) * across * down
        steps = (down, 1) if self.transposed else (1, across)
        read = InductionVariable(
            {0: start, 2: np.arange(across) * steps[0], 3: np.arange(down) * steps[1]}
        )
        return AddressGenerator(self.loops, read, read, InductionVariable({0: start}))


def _dot(dp: Datapath, row: list[Num], column: list[Num], dsp: bool) -> Num:
    found = Terms()
    for part in dp.each(list(zip(row, column)), lambda pair: multiply(dp, *pair, dsp)):
        found.extend(part)
    return found.total(dp)


@dataclass(eq=False)
class MatrixProduct(Stage):
    """Each step takes a beat of both operands, which `Reorder` stages replay as often as needed.

    The latency is that of the multipliers and the adder tree, plus the `Accumulator`, which also
    sets the behaviour under back-pressure.
    """

    fold: MatrixFold
    dsp: bool

    @property
    def kind(self) -> str:
        return "matmul"

    @property
    def multipliers(self) -> int:
        return self.fold.size

    @property
    def _accumulator(self) -> Accumulator:
        return Accumulator("sum", self.fold.loops[3], self.fold.outputs, self.output)

    def list_steps(self) -> Steps:
        each = [np.arange(self.step_count)] * 2
        return Steps(each, each, self._accumulator.emits())

    def describe(self, dp: Datapath) -> int:
        valid = self.joined(dp)
        a, b = self.operands(dp)
        _, outputs, terms = self.fold

        def total(n: int) -> Num:
            column = b[n * terms : (n + 1) * terms] if self.fold.transposed else b[n::outputs]
            return _dot(dp, a, column, self.dsp)

        return self._accumulator.describe(dp, valid, dp.each(range(outputs), total))


class MatrixRows(PointwiseStage):
    """Multiplies several rows of the first matrix in each cycle, or several pairs of matrices.

    A beat of the second operand is one or more whole matrices, and is held for all their rows.
    """

    @property
    def multipliers(self) -> int:
        return self.output.lanes * self.node.inputs[0].channels

    def compute(self, dp: Datapath, taken: Wire) -> list[Num]:
        assert isinstance(self.node.op, MatMul)
        first, second = (np.array(lanes, object) for lanes in self.operands(dp))
        b = second.reshape(-1, *self.node.inputs[1].shape[-2:])
        columns = b if self.node.op.transposed else b.swapaxes(1, 2)
        rows = first.reshape(len(b), -1, columns.shape[2])
        pairs = [
            (row, column)
            for own, others in zip(rows.tolist(), columns.tolist())
            for row in own
            for column in others
        ]
        return dp.each(pairs, lambda pair: _dot(dp, *pair, self.dsp))
