"""A simple bound on what a design may cost, which knows nothing of the planner.

Each node needs a lane for each of its operations in a cycle, and may have `SPARE` times as many.
It may also hold all of its operands, its result and its constants.
"""

import math

import numpy as np

from hwexport.ir.cost import macs
from hwexport.ir.ops.pointwise import Binary, Lookup, Rescale, Table
from hwexport.ir.ops.reductions import Pool
from hwexport.ir.ops.scan import Scan

SPARE = 4
CONTROL_LUTS = 250
DSP_BITS = 15
"""The narrowest DSPs multiply this many bits of each factor, besides the signs."""


def _arrays(op):
    items = (x for own in op.attributes.values() for x in (own if type(own) is tuple else [own]))
    return [np.asarray(x) for x in items if isinstance(x, np.ndarray | np.integer)]


def _bits(array):
    return int(np.abs(array).max()).bit_length() + 1


def _products(node):
    """The widths of the factors of each product in one operation."""
    op = node.op
    operands = [x.bounds.bits for x in node.inputs]
    if isinstance(op, Rescale):
        return list(zip(operands, map(_bits, op.multipliers)))
    if isinstance(op, Table):
        return [(node.output.bounds.bits + 1, op.shift)]
    if macs(node) or (isinstance(op, Binary) and op.kind == "multiply"):
        return [(*operands, *map(_bits, _arrays(op)))[:2]]
    return []


def bound(graph, interval):
    """The most LUTs and the most DSPs."""
    luts = dsps = 0
    for node in graph.nodes:
        op = node.op
        if isinstance(op, Scan):  # its stages wait for each other, so each has to be quicker
            own = bound(op.body, max(interval // op.steps // (8 * len(op.body.nodes) + 1), 1))
            luts += own[0] + sum(x.size * x.bounds.bits for x in (*node.inputs, *node.outputs))
            dsps += own[1]
            continue
        values = *node.inputs, node.output
        taps = math.prod(axis.kernel for axis in op.window) if isinstance(op, Pool) else 1
        work = max(macs(node), node.output.size * taps, *(x.size for x in values))
        lanes = SPARE * math.ceil(work / interval)
        products = _products(node)
        stored = sum(x.size * _bits(x) for x in _arrays(op))
        lane = 3 * max(x.bounds.bits for x in values) + sum(a * b for a, b in products)
        lane += stored / 8 if isinstance(op, Table | Lookup) else 0
        luts += (
            CONTROL_LUTS + lanes * lane + (stored + sum(x.size * x.bounds.bits for x in values)) / 2
        )
        dsps += lanes * sum(math.ceil(a / DSP_BITS) * math.ceil(b / DSP_BITS) for a, b in products)
    ports = *graph.inputs, *graph.outputs
    return luts + sum(CONTROL_LUTS + x.size * x.bounds.bits for x in ports), dsps


def check_cost(graph, design, asked):
    """A design is judged at the interval that was asked for, unless it was made to be quicker."""
    is_forced = asked.get("latency") or any(
        key.endswith("lanes") for table in asked.get("layers", {}).values() for key in table
    )
    interval = 1 if is_forced else asked.get("ii") or design["ii_cycles"]
    luts, dsps = bound(graph, interval)
    found = design["estimate"]
    assert found["dsp"] <= dsps, f"the plan is absurd: {found['dsp']} DSPs, of at most {dsps}"
    assert found["lut"] <= luts, f"the plan is absurd: {found['lut']} LUTs, of at most {luts:.0f}"
