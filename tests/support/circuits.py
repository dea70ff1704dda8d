"""Evaluates the adders and counters of a circuit in NumPy, bit by bit."""

import numpy as np

from hwexport.ir.bounds import width
from hwexport.targets.hdl.adders.sums import bits_of
from hwexport.targets.hdl.rtl.datapath import Num


def inputs_of(circuit, ranges):
    return [Num(lo, hi, circuit.cell("input", (), width(lo, hi))) for lo, hi in ranges]


class Evaluated:
    """`samples` is [sample, input]."""

    def __init__(self, circuit, samples):
        self.nets = np.zeros((len(circuit.drivers), len(samples)), np.int64)
        columns = iter(samples.T)
        for cell in circuit.cells:
            if cell.kind == "count":
                for net, index, truth in zip(cell.nets, cell.operands, cell.detail, strict=True):
                    self.nets[net] = truth >> self.unsigned(index) & 1
                continue
            value = (
                next(columns) if cell.kind == "input" else sum(map(self.unsigned, cell.operands))
            )
            if cell.kind == "table":
                value = np.array(cell.detail)[value]
            self.nets[cell.nets] = value >> np.arange(len(cell.nets))[:, None] & 1

    def bits(self, row):
        row = np.array(row, np.int64)
        return self.nets[row >> 1] ^ (row & 1)[:, None]

    def unsigned(self, row):
        return (self.bits(row) << np.arange(len(row))[:, None]).sum(0)

    def number(self, x):
        return self.unsigned(bits_of(x, 64))
