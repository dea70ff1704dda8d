"""Gives a network the ports of `--interface plain`: a sample is one beat, and the latency is fixed.

A register takes each sample as it comes, and timers release its results in the cycle in which the
schedule has them. The hardware is never behind its schedule. So if samples are an interval or more
apart, that register is free in time and the results are there.
"""

from typing import Any

import numpy as np
from amaranth import hdl

from hwexport.targets.hdl.dataflow.network import Network, NetworkBuilder, Release
from hwexport.targets.hdl.dataflow.stage import StreamType
from hwexport.targets.hdl.dataflow.stages.movement import Register
from hwexport.targets.hdl.devices.cost import Cost
from hwexport.targets.hdl.request import Request
from hwexport.targets.hdl.rtl.logic import Wire

_SHORTEST_TIMER = 16
"""A shorter delay is cheaper as a chain of flip-flops."""


def _whole(inner: StreamType) -> StreamType:
    size = inner.rows * inner.channels
    return StreamType(1, size, size, inner.bounds)


def _registered(builder: NetworkBuilder, stream: StreamType) -> StreamType:
    return builder.add(Register, [stream], _whole(stream), np.arange(stream.lanes))


def fit_plain_ports(network: Network, request: Request, interval: int) -> None:
    """Add the registers and adapters to a network that has not been scheduled yet."""
    front, back, last = (NetworkBuilder(request.fabric, interval) for _ in range(3))
    ports = list(map(_whole, network.inputs))
    for inner, port in zip(network.inputs, ports):
        network.views[inner] = front.recut(_registered(front, port), inner.channels, inner.lanes)
    for stage in front.network.stages:
        stage.label = "input"
    results = [back.recut(x, _whole(x).lanes, _whole(x).lanes) for x in network.outputs]
    network.inputs = ports
    network.outputs = [_registered(last, x) for x in results] if len(results) > 1 else results
    network.release = Release(last.network.stages)
    added = back.network.stages + last.network.stages
    network.stages = [*front.network.stages, *network.stages, *added]
    network.views |= front.network.views | back.network.views


def _delays(release: Release) -> list[int]:
    """A timer serves one sample at a time, so none is longer than the interval."""
    step = release.interval if release.interval >= _SHORTEST_TIMER else 1
    count, rest = divmod(release.latency - 1, step)
    return [*[step] * count, *([rest] if rest >= _SHORTEST_TIMER else [1] * rest), 1]


def timer_cost(network: Network) -> Cost:
    bits = [cycles.bit_length() for cycles in _delays(network.release)] if network.release else []
    return Cost(lut=sum(n + 3 for n in bits if n > 1), ff=sum(bits))


def release_pulse(m: Any, release: Release, taken: Wire) -> Wire:
    """`taken`, delayed by the latency."""
    for number, cycles in enumerate(_delays(release)):
        left = hdl.Signal(range(cycles + 1), name=f"release_timer{number}")
        if cycles == 1:
            m.d.sync += left.eq(taken)
        else:
            counted = hdl.Mux(left.any(), (left - 1)[: len(left)], 0)
            m.d.sync += left.eq(hdl.Mux(taken, cycles, counted))
        taken = left if cycles == 1 else left == 1
    return taken
