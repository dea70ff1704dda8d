"""The product of two run-time matrices: how it is folded, and its array of MACs."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hwexport.ir.factors import divisors
from hwexport.ir.graph import Node
from hwexport.ir.ops.reductions import MatMul
from hwexport.targets.hdl.dataflow.addressing import AddressGenerator, Track
from hwexport.targets.hdl.dataflow.stage import Stage, Steps
from hwexport.targets.hdl.dataflow.stages.accumulator import Accumulator
from hwexport.targets.hdl.rtl.datapath import Datapath, Num
from hwexport.targets.hdl.rtl.products import Terms, multiply


class MatrixFold(NamedTuple):
    """A step takes `terms` elements of a row of the first matrix, for `outputs` columns.

    What it needs of the second matrix is one run of elements: part of a row, or whole rows.
    """

    node: Node
    outputs: int
    terms: int

    @staticmethod
    def of(node: Node, pace: int) -> "MatrixFold":
        """The one with the fewest lanes that keeps the pace, or else the fastest."""
        assert isinstance(node.op, MatMul)
        height, width = node.inputs[1].shape[-2:]
        runs = [(1, n) for n in divisors(width)] + [(n, width) for n in divisors(height)[1:]]
        folds = [MatrixFold(node, *(run if node.op.transposed else run[::-1])) for run in runs]
        return next((fold for fold in folds if math.prod(fold.loops) <= pace), folds[-1])

    @property
    def size(self) -> int:
        return self.outputs * self.terms

    @property
    def transposed(self) -> bool:
        return isinstance(self.node.op, MatMul) and self.node.op.transposed

    @property
    def loops(self) -> tuple[int, int, int, int]:
        """Matrices, rows, and the turns of outputs and of terms."""
        a = self.node.inputs[0]
        y = self.node.output
        turns = y.channels // self.outputs, a.channels // self.terms
        return a.rows // a.shape[-2], a.shape[-2], *turns

    @property
    def second_walk(self) -> AddressGenerator | None:
        """Each matrix is read once for each row of the first, unless that is the order it has."""
        matrices, rows, across, down = self.loops
        if rows == 1 and (self.transposed or across == 1 or down == 1):
            return None
        start = np.arange(matrices) * across * down
        steps = (down, 1) if self.transposed else (1, across)
        read = Track({0: start, 2: np.arange(across) * steps[0], 3: np.arange(down) * steps[1]})
        return AddressGenerator(self.loops, read, read, Track({0: start}))


@dataclass(eq=False)
class MatrixProduct(Stage):
    """Each step takes a beat of both operands, which buffers give it as often as it needs them."""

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
        (a, b) = self.operands(dp)
        (_, outputs, terms) = self.fold

        def product(pair: tuple[Num, Num]) -> Terms:
            return multiply(dp, *pair, self.dsp)

        def total(n: int) -> Num:
            column = b[n * terms : (n + 1) * terms] if self.fold.transposed else b[n::outputs]
            found = Terms()
            for part in dp.each(list(zip(a, column)), product):
                found.extend(part)
            return found.total(dp)

        return self._accumulator.describe(dp, valid, dp.each(range(outputs), total))
