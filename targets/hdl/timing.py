"""The timing model, which gives the interval, the latency and the depth of every buffer.

It finds one schedule that repeats with the interval, and makes each buffer deep enough for it.
The hardware starts every job as soon as it can, so it is never behind that schedule. And since
no stage's choices depend on time, stalls can delay it but never lock it up.
"""

from dataclasses import dataclass, replace

import numpy as np

from hwexport.ir.graph import Array
from hwexport.targets.hdl.network import Network
from hwexport.targets.hdl.stage import Link, Stage
from hwexport.targets.hdl.stages.adapters import FIFO_LATENCY, Fifo
from hwexport.targets.hdl.stages.buffered import RELEASE_DELAY, WRITE_DELAY, Buffered

_ALWAYS = -(1 << 50)

Times = dict[Link, Array]
"""The cycle in which each beat of a sample is first offered. Constant streams have none."""


@dataclass(frozen=True)
class Timing:
    interval: int
    latency: int
    """Of a lone sample, if no full buffer holds a stage up: a lower bound."""


def _ready(stage: Stage, arrivals: list[Array | None]) -> Array:
    """The cycle from which each job has its inputs."""
    ready = np.full(stage.jobs.count, _ALWAYS)
    for times, needs in zip(arrivals, stage.jobs.needs):
        if times is not None:
            ready = np.maximum(ready, np.where(needs >= 0, times[needs], _ALWAYS))
    return np.asarray(ready + WRITE_DELAY * isinstance(stage, Buffered))


def _earliest(ready: Array, duration: int) -> Array:
    busy = np.arange(len(ready)) * duration
    return np.asarray(np.maximum.accumulate(ready - busy) + busy)


def _evenly(count: int, interval: int) -> Array:
    return np.arange(count) * interval // count


def _starts(stage: Stage, arrivals: list[Array | None], interval: int) -> Array:
    jobs, ready = stage.jobs, _ready(stage, arrivals)
    if stage.paced:
        even = _evenly(jobs.count, interval)
        return np.asarray(even + (ready - even).max())
    # The sample before this one may not be through yet.
    ready[0] = max(ready[0], _earliest(ready, jobs.duration)[-1] + jobs.duration - interval)
    return _earliest(ready, jobs.duration)


def _passed(events: Array, moments: Array, interval: int) -> Array:
    """How many of the repeating events are over at each moment, counted from the first one."""
    samples, within = np.divmod(moments - events[0], interval)
    return np.asarray(samples * len(events) + np.searchsorted(events - events[0], within, "right"))


def _backlog(stage: Stage, index: int, arrival: Array, starts: Array, interval: int) -> int:
    """The most beats of an input that have come and are not yet taken."""
    taken = np.zeros(len(arrival), np.int64)
    needs = stage.jobs.needs[index]
    taken[needs[needs >= 0]] = starts[needs >= 0]  # the last job that needs a beat takes it
    return int((np.arange(1, len(arrival) + 1) - _passed(taken, arrival - 1, interval)).max())


def _buffer_depth(stage: Buffered, arrival: Array, starts: Array, interval: int) -> int:
    jobs = stage.jobs
    assert jobs.keeps is not None
    ends = starts + jobs.duration - 1 + RELEASE_DELAY
    sample, job = np.divmod(_passed(ends, arrival, interval), jobs.count)
    held = np.arange(1, len(arrival) + 1) - (sample * len(arrival) + jobs.keeps[job])
    return 1 << max(int(held.max()) - 1, 1).bit_length()


def _offered(stage: Stage, starts: Array) -> Array:
    return np.asarray(starts[stage.jobs.emits] + stage.jobs.delays)


def schedule(network: Network) -> Timing:
    """Size the network's buffers, and add the FIFOs that it needs."""
    ports = (*network.inputs, *network.outputs)
    interval = max([stage.cycles for stage in network.stages] + [link.beats for link in ports])
    times: Times = {link: _evenly(link.beats, interval) for link in network.inputs}
    stages, network.stages = network.stages, []
    for stage in stages:
        arrivals = [times.get(network.wires(link)) for link in stage.inputs]
        if any(arrival is not None for arrival in arrivals):
            starts = _place(network, stage, arrivals, interval)
            times[stage.output] = _offered(stage, starts)
        network.stages.append(stage)
    return Timing(interval, _latency(network))


def _place(network: Network, stage: Stage, arrivals: list[Array | None], interval: int) -> Array:
    if isinstance(stage, Buffered):
        assert arrivals[0] is not None
        starts = _starts(stage, arrivals, interval)
        stage.depth = _buffer_depth(stage, arrivals[0], starts, interval)
        return starts
    queued: set[int] = set()
    while True:  # a FIFO takes time, which can make another input wait
        late = [
            a + FIFO_LATENCY if a is not None and n in queued else a for n, a in enumerate(arrivals)
        ]
        starts = _starts(stage, late, interval)
        depths = {
            n: _backlog(stage, n, a, starts, interval)
            for n, a in enumerate(arrivals)
            if a is not None
        }
        waiting = {n for n, depth in depths.items() if depth > 1}
        if waiting <= queued:
            break
        queued |= waiting
    for n in sorted(queued):
        link = stage.inputs[n]
        network.stages.append(Fifo(stage.label, [link], replace(link), max(depths[n], 2)))
        stage.inputs[n] = network.stages[-1].output
    return starts


def _latency(network: Network) -> int:
    times: Times = {link: np.arange(link.beats) for link in network.inputs}
    for stage in network.stages:
        ready = _ready(stage, [times[network.wires(link)] for link in stage.inputs])
        starts = _earliest(
            np.maximum(ready, 0 if stage.inputs else -stage.jobs.count - 8), stage.jobs.duration
        )
        times[stage.output] = _offered(stage, starts)
    return max(max(int(times[network.wires(link)][-1]), link.beats - 1) for link in network.outputs)
