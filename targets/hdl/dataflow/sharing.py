"""Lets layers that leave a multiplier idle share one, by time-division multiplexing.

One counter runs from the first input beat on, and gives each layer fixed slots. A layer's timing
therefore depends on no other's, and the timing model stays exact.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from dataclasses import fields, replace

from amaranth import hdl

from hwexport.ir.bounds import width
from hwexport.ir.factors import ceil_div
from hwexport.targets.hdl.dataflow.network import Network
from hwexport.targets.hdl.dataflow.stage import Stage
from hwexport.targets.hdl.dataflow.stages.shared import OperandFetch, SharedProducts, shared_delay
from hwexport.targets.hdl.dataflow.stages.window import Convolution
from hwexport.targets.hdl.dataflow.turns import Turn
from hwexport.targets.hdl.devices.cost import Cost
from hwexport.targets.hdl.rtl.logic import Wire, at_least, fit, incremented, span
from hwexport.targets.hdl.rtl.products import suits_own_dsp

_MAX_PERIOD = 64
_MAX_SHARERS = 8
_MAX_STEPS = 1 << 18
"""The timing model lists every step of a layer that shares."""
_FIRST_SLOT = 1
"""The grants are registers, so the first comes a cycle after the first input beat."""


def _has_feedback(network: Network) -> bool:
    known = set(network.inputs)
    for stage in network.stages:
        if not known.issuperset(map(network.wires, stage.inputs)):
            return True
        known.add(stage.output)
    return False


def _can_share(layer: Convolution) -> bool:
    """Whether each lane takes one product a step, with weights from a ROM, in one plain DSP."""
    fabric = layer.fabric
    ranges = layer.operand_range, layer.weight_range
    return (
        layer.fold.taps * layer.fold.inputs == 1
        and (layer.fold.size == 1 or layer.dsps == layer.fold.size)
        and layer.addresses is not None
        and layer.trips.size > 1
        and layer.step_count <= _MAX_STEPS
        and suits_own_dsp(*ranges, fabric.family)
        and all(width(min(lo, -1), hi) <= min(fabric.family.dsp) for lo, hi in ranges)
        and shared_delay(fabric) <= fabric.logic_ns
    )


def _pools(needs: dict[Convolution, int], period: int) -> list[dict[Convolution, int]]:
    """Bin packing by first fit, the largest need first. Spare slots are then dealt out evenly."""
    pools: list[dict[Convolution, int]] = []
    for layer, need in sorted(needs.items(), key=lambda item: -item[1]):
        roomy = (x for x in pools if sum(x.values()) + need <= period and len(x) < _MAX_SHARERS)
        if (pool := next(roomy, None)) is None:
            pools.append(pool := {})
        pool[layer] = need
    for pool in pools:
        for layer in itertools.islice(itertools.cycle(pool), period - sum(pool.values())):
            pool[layer] += 1
    return [pool for pool in pools if len(pool) > 1]


def _split(layer: Convolution, turn: Turn, pool: int) -> list[Stage]:
    stream = OperandFetch.stream(layer)
    given = {x.name: getattr(layer, x.name) for x in fields(layer) if x.init}
    given["output"] = stream
    fetch = OperandFetch(**given)
    fetch.planned_turn = replace(turn, start=turn.start - fetch.latency)
    own = layer.accumulator("sum"), layer.operand_range, layer.weight_range
    is_first = turn.start == _FIRST_SLOT
    products = SharedProducts(
        layer.label, layer.fabric, [stream], layer.output, *own, pool, is_first
    )
    products.turn = turn
    return [fetch, products]


def share_multipliers(network: Network, prices: Cost, may_share: Callable[[Stage], bool]) -> None:
    """Share multipliers where that is cheaper and keeps the interval. It precedes `schedule`."""
    if not network.stages or _has_feedback(network):  # a loop's period would grow
        return
    ports = (x.beats for x in (*network.inputs, *network.outputs))
    interval = max(*ports, *(stage.cycles for stage in network.stages))
    period = next(n for n in range(_MAX_PERIOD, 0, -1) if interval % n == 0)
    needs = {
        layer: ceil_div(layer.step_count * period, interval)
        for layer in network.stages
        if type(layer) is Convolution and may_share(layer) and _can_share(layer)
    }
    for number, pool in enumerate(_pools(needs, period)):
        starts = itertools.accumulate(pool.values(), initial=_FIRST_SLOT)
        parts = {
            layer: _split(layer, Turn(period, start, length), number)
            for (layer, length), start in zip(pool.items(), starts)
        }
        before = Cost.total(layer.cost for layer in pool)
        after = Cost.total(stage.cost for pair in parts.values() for stage in pair)
        if after.dsp > before.dsp or after.price(prices) >= before.price(prices):
            continue
        for layer, pair in parts.items():
            index = network.stages.index(layer)
            network.stages[index : index + 1] = pair
            network.nodes |= dict.fromkeys(pair, network.nodes.pop(layer))


class SharedMultipliers(hdl.Elaboratable):
    """The slot counter, and the multipliers of stages that have been built.

    The counter starts when `offered` is first high.
    """

    def __init__(self, stages: Sequence[SharedProducts], offered: Wire) -> None:
        self.header = ["The multipliers that layers share, and the counter that gives them turns."]
        self._stages = stages
        self._offered = offered

    def elaborate(self, platform: object) -> hdl.Module:
        m = hdl.Module()
        (period,) = {stage.turn.period for stage in self._stages if stage.turn}
        started = hdl.Signal(name="started")
        running = hdl.Signal(name="running")
        slot = hdl.Signal(range(period), name="slot")
        m.d.comb += running.eq(started | self._offered)
        m.d.sync += started.eq(running)
        m.d.sync += slot.eq(hdl.Mux(running & (slot != period - 1), incremented(slot), 0))
        for stage in self._stages:
            assert stage.turn and stage.port
            first = stage.turn.start - _FIRST_SLOT
            inside = at_least(slot, first) & ~at_least(slot, first + stage.turn.length)
            m.d.sync += stage.port.granted.eq(running & inside)
        for pool in sorted({stage.pool for stage in self._stages}):
            ports = [x.port for x in self._stages if x.pool == pool and x.port]
            grants = [port.granted for port in ports]
            x = _chosen(m, grants, [port.x for port in ports], f"x{pool}")
            weight = _chosen(m, grants, [port.weight for port in ports], f"weight{pool}")
            product = hdl.Signal((x * weight).shape(), name=f"product{pool}")
            m.d.comb += product.eq(x * weight)
            m.d.comb += [port.product.eq(product) for port in ports]
        return m


def _chosen(m: hdl.Module, grants: Sequence[Wire], values: Sequence[Wire], name: str) -> Wire:
    """The value whose grant is high."""
    lo = min(-(1 << len(x) - 1) if x.shape().signed else 0 for x in values)
    hi = max((1 << len(x) - x.shape().signed) - 1 for x in values)
    chosen = hdl.Signal(span(lo, hi), name=name)
    masked = (hdl.Mux(grant, fit(x, chosen.shape()), 0) for grant, x in zip(grants, values))
    m.d.comb += chosen.eq(functools.reduce(operator.or_, masked))
    return chosen
