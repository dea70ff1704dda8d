"""Gives a network the ports of `--interface plain`: a sample is one beat, and nothing can stall.

A register takes each sample as it comes. The schedule has that register free again one interval
later, and the hardware is never behind its schedule. So samples that are an interval or more apart
are never lost.
"""

import numpy as np

from hwexport.targets.hdl.dataflow.network import Network, NetworkBuilder
from hwexport.targets.hdl.dataflow.stage import StreamType
from hwexport.targets.hdl.dataflow.stages.movement import Register, Shuffle
from hwexport.targets.hdl.request import Request


def _whole(inner: StreamType) -> StreamType:
    size = inner.rows * inner.channels
    return StreamType(1, size, size, inner.bounds)


def fit_plain_ports(network: Network, request: Request, interval: int) -> None:
    """Add the registers and adapters to a network that has not been scheduled yet."""
    driven = set(network.inputs)
    for stage in network.stages:
        if driven.intersection(map(network.wires, stage.inputs)):
            driven.add(stage.output)
    is_driven = [network.wires(inner) in driven for inner in network.outputs]
    front = NetworkBuilder(request.fabric, interval)
    back = NetworkBuilder(request.fabric, interval)
    ports = list(map(_whole, network.inputs))
    held = [front.add(Register, [x], _whole(x), np.arange(x.lanes)) for x in ports]
    for inner, stream in zip(network.inputs, held):
        network.views[inner] = front.recut(stream, inner.channels, inner.lanes)
    results = []
    for inner, follows_inputs in zip(network.outputs, is_driven):
        size = _whole(inner).lanes
        stream = back.recut(inner, size, size)
        if not follows_inputs:  # a constant is given once for each sample
            stream = back.add(Shuffle, [stream, held[0]], _whole(inner), np.arange(size))
        results.append(stream)
    for stage in front.network.stages:
        stage.label = "input"
    network.inputs = ports
    network.outputs = results
    network.stages = [*front.network.stages, *network.stages, *back.network.stages]
    network.views |= front.network.views | back.network.views
