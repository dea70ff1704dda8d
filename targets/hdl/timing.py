"""The timing model's steady state, which gives the interval and the depth of every buffer.

It finds one schedule that repeats with the interval, and makes each buffer deep enough for it.
The hardware takes every step as soon as it can, so it is never behind that schedule. And since
no stage's choices depend on time, stalls can delay it but never lock it up.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from hwexport.ir.graph import Array
from hwexport.targets.hdl.network import Network
from hwexport.targets.hdl.stage import Link, Stage
from hwexport.targets.hdl.stages.adapters import Skid
from hwexport.targets.hdl.stages.movement import Fifo, Register

Times = Callable[[Array], Array]
"""The cycle of each of some steps. They may lie in another sample."""
Waits = Sequence[tuple[Array, Array]]
"""Steps, and the cycles before which they cannot be taken."""


@dataclass(frozen=True)
class _Offer:
    """When the beats of a link come, and how long each can wait without holding its stage up."""

    arrivals: Array
    deadlines: Array


def _eager(waits: Waits, count: int, interval: int) -> Times:
    samples, steps = np.divmod(np.concatenate([s for s, _ in waits]), count)
    stalls = np.concatenate([t for _, t in waits]) - samples * interval - steps
    order = np.argsort(steps, kind="stable")
    # The sample before this one may not be through yet.
    stalls = np.maximum.accumulate(np.append(stalls.max() + count - interval, stalls[order]))
    steps = steps[order]

    def times(wanted: Array) -> Array:
        sample, step = np.divmod(wanted, count)
        return np.asarray(sample * interval + step + stalls[np.searchsorted(steps, step, "right")])

    return times


def _even(waits: Waits, count: int, interval: int) -> Times:
    def spread(steps: Array) -> Array:
        return np.asarray(steps * interval // count)

    offset = max(int((cycles - spread(steps)).max()) for steps, cycles in waits)
    return lambda wanted: spread(wanted) + offset


def _depth(arrivals: Array, freed: Array, interval: int) -> int:
    """The most beats that have come and whose room is not free again, which takes a cycle."""
    samples, within = np.divmod(arrivals - 1 - freed[0], interval)
    gone = samples * len(freed) + np.searchsorted(freed - freed[0], within, "right")
    return max(int((np.arange(1, len(arrivals) + 1) - gone).max()), 2)


def _next(arrivals: Array, interval: int) -> Array:
    return np.append(arrivals[1:], arrivals[0] + interval)


class _Scheduler:
    def __init__(self, network: Network, interval: int) -> None:
        self.network, self.interval = network, interval
        self.offers: dict[Link, _Offer] = {}
        """Constant streams have none: they are always there."""
        for link in network.inputs:
            arrivals = np.arange(link.beats) * interval // link.beats
            self.offers[link] = _Offer(arrivals, _next(arrivals, interval) - 1)

    def place(self, stage: Stage) -> None:
        found = {n: self.offers.get(self.network.wires(x)) for n, x in enumerate(stage.inputs)}
        if offers := {n: offer for n, offer in found.items() if offer}:
            times = self._buffered(stage, offers[0]) if stage.depth else self._direct(stage, offers)
            arrivals = times(stage.steps.emits) + stage.offers
            deadlines = np.minimum(_next(arrivals, self.interval) - 1, times(stage.holds))
            self.offers[stage.output] = _Offer(arrivals, deadlines)
        self.network.stages.append(stage)

    def _buffered(self, stage: Stage, offer: _Offer) -> Times:
        """It can pass bursts on, or even them out. Take whichever stores fewer bits."""
        (x,), y, steps = stage.inputs, stage.output, stage.steps
        waits, options = [(steps.needs[0], offer.arrivals + stage.write_delay)], []
        copies = sum(memory.copies for memory in stage.memories if memory.writable)
        for pace in _even, _eager:
            times = pace(waits, stage.step_count, self.interval)
            depth = _depth(offer.arrivals, times(steps.frees[0]), self.interval)
            burst = np.ptp(times(steps.emits) * (y.beats / self.interval) - np.arange(y.beats))
            options.append((depth * x.lanes * copies + 2 * burst * y.lanes, depth, times))
        _, stage.depth, times = min(options, key=lambda option: option[0])
        return times

    def _direct(self, stage: Stage, offers: dict[int, _Offer]) -> Times:
        """An input whose beats cannot wait gets a register, and one whose beats pile up a FIFO."""
        steps, before = stage.steps, dict[int, Stage]()
        while True:  # either takes time, which can make another input wait
            late = {n: x.latency + x.write_delay * bool(x.depth) for n, x in before.items()}
            arrivals = {n: x.arrivals + late.get(n, 0) for n, x in offers.items()}
            waits = [(steps.needs[n], cycles) for n, cycles in arrivals.items()]
            times, added = _eager(waits, stage.step_count, self.interval), dict[int, Stage]()
            for n in (n for n in offers if not isinstance(before.get(n), Fifo)):
                taken = times(steps.frees[n])
                if np.any(taken >= _next(arrivals[n], self.interval)):
                    added[n] = Fifo.before(stage, stage.inputs[n])
                elif n not in before and np.any(taken > offers[n].deadlines):
                    added[n] = Register.before(stage, stage.inputs[n])
            if not added:
                break
            before |= added
        for n, buffer in sorted(before.items()):
            if buffer.depth:
                reads = times(steps.needs[n]) - buffer.latency
                buffer.depth = _depth(offers[n].arrivals, reads, self.interval)
            self.network.insert(len(self.network.stages), buffer, stage)
            stage.inputs[n] = buffer.output
        return times


def schedule(network: Network) -> int:
    """Size the network's buffers, add the FIFOs that it needs, and give its interval."""
    ports = (*network.inputs, *network.outputs)
    interval = max([stage.cycles for stage in network.stages] + [link.beats for link in ports])
    stages, network.stages = network.stages, []
    scheduler = _Scheduler(network, interval)
    for stage in stages:
        scheduler.place(stage)
    return interval


def cut_ready_paths(network: Network) -> None:
    """Add a skid buffer wherever `ready` would pass more LUTs than the clock allows.

    A skid buffer takes no cycle and holds nothing up, so the schedule stands.
    """
    levels: dict[Link, list[int]] = defaultdict(list)
    for link in network.outputs:
        levels[network.wires(link)].append(1)
    for index, stage in reversed(list(enumerate(network.stages))):
        link, fabric = stage.output, stage.fabric
        after = max(levels[link], default=0) + (len(levels[link]) > 1)
        own = 1 + (stage.latency + len(stage.inputs) > fabric.family.lut_inputs)
        if after and after + own > fabric.ready_levels:
            stage.output, after = replace(link), 0
            network.insert(index + 1, Skid(stage.label, fabric, [stage.output], link), stage)
        for x in stage.inputs:
            levels[network.wires(x)].append(0 if stage.depth else after + own)
