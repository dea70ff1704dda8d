"""An adder graph embedded in a folded stage, for a layer that finishes a pixel every cycle."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from hwexport.ir.graph import Array
from hwexport.targets.hdl.adders.building import CircuitBuilder
from hwexport.targets.hdl.adders.circuit import Circuit
from hwexport.targets.hdl.adders.matrices import DEFAULT_DEPTH_PENALTY, ConstantMatrix
from hwexport.targets.hdl.adders.pipeline import Pipeline, Pipeliner, costs_by_layer
from hwexport.targets.hdl.adders.sums import bits_of, new_input
from hwexport.targets.hdl.devices.cost import Cost
from hwexport.targets.hdl.devices.families import Fabric
from hwexport.targets.hdl.rtl.csd import csd_digit_counts
from hwexport.targets.hdl.rtl.datapath import Datapath, Num
from hwexport.targets.hdl.rtl.logic import fit, span
from hwexport.targets.hdl.rtl.products import Range


class PipelinedCircuit(NamedTuple):
    circuit: Circuit
    pipeline: Pipeline
    results: list[Num]
    cost: Cost


def pipelined(circuit: Circuit, results: list[Num]) -> PipelinedCircuit:
    limit = circuit.fabric.logic_ns
    timing = Pipeliner(circuit, [bit for y in results for bit in bits_of(y)])
    pipeline = timing.cut(timing.stages_for(limit), limit)
    cost = Cost.total(costs_by_layer(circuit, pipeline).values())
    return PipelinedCircuit(circuit, pipeline, results, cost)


@lru_cache(maxsize=256)
def _solved(
    weights: tuple[tuple[int, ...], ...], ranges: tuple[Range, ...], fabric: Fabric
) -> PipelinedCircuit:
    circuit = Circuit(fabric)
    xs = [new_input(circuit, *span) for span in ranges]
    sums = ConstantMatrix(np.array(weights), ranges, fabric, DEFAULT_DEPTH_PENALTY).times(
        circuit, xs
    )
    return pipelined(circuit, [total.number(circuit) for total in sums])


def adder_graph_products(dp: Datapath, xs: Sequence[Num], weights: Array) -> list[Num]:
    """`xs @ weights`, as a pipelined adder graph."""
    xs = dp.registered(xs)
    rows = tuple(map(tuple, weights.tolist()))
    ranges = tuple((x.lo, x.hi) for x in xs)
    return embed(dp, xs, max(x.level for x in xs), _solved(rows, ranges, dp.fabric))


def embed(dp: Datapath, xs: Sequence[Num], first: int, solved: PipelinedCircuit) -> list[Num]:
    """The circuit's results for the inputs `xs`, which come from the registers of level `first`."""
    circuit, pipeline, results, cost = solved
    last = pipeline.stages - 1
    logic = dp.logic
    dp.resources.add(lut=cost.lut, ff=cost.ff)
    dp.slowest = max(dp.slowest, pipeline.slowest)
    wires = [None] * len(results)
    if logic:
        builder = CircuitBuilder(
            circuit,
            pipeline,
            logic,
            lambda wire, n, name: logic.register(wire, dp.moves[first + n], name),
            {},
        )
        builder.build([x.wire for x in xs])
        wires = [fit(builder.gather(bits_of(y), last), span(y.lo, y.hi)) for y in results]
    return [
        dp.number(
            y.lo, y.hi, w, logic.numbered("dot") if logic else "", first + last, pipeline.slowest
        )
        for y, w in zip(results, wires)
    ]


def approximate_products(dp: Datapath, xs: Sequence[Num], weights: Array) -> list[Num]:
    """Estimates the resources of `adder_graph_products` without searching for a graph."""
    bits = int(csd_digit_counts(weights).sum(1) @ np.array([x.bits for x in xs]))
    dp.resources.add(lut=bits * (0.6 if dp.fabric.family.fuses_counters else 1), ff=bits * 0.4)
    peak = int(np.abs(weights).sum(0).max()) * max(max(-x.lo, x.hi) for x in xs)
    return [Num(-peak, peak, None, max(x.level for x in xs) + 1)] * weights.shape[1]
