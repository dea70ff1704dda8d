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
from hwexport.targets.hdl.dataflow.network import LoopStages, Network
from hwexport.targets.hdl.dataflow.stage import Stage, StreamType
from hwexport.targets.hdl.dataflow.stages.adapters import Skid
from hwexport.targets.hdl.dataflow.stages.movement import Fifo, Register

Times = Callable[[Array], Array]
"""The cycle of each of some steps. They may lie in another sample."""
Waits = Sequence[tuple[Array, Array]]
"""Steps, and the cycles before which they cannot be taken."""


@dataclass(frozen=True)
class _Offer:
    """When the beats of a link come, and how long each can wait without holding its stage up."""

    arrivals: Array
    deadlines: Array


_FIFO_CYCLES = 4
"""The most that a beat takes through a FIFO."""
_MOST_ROUNDS = 50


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
        self.network = network
        self.interval = interval
        self.offers: dict[StreamType, _Offer] = {}
        """Constant streams have none: they are always there."""
        for link in network.inputs:
            arrivals = np.arange(link.beats) * interval // link.beats
            self.offers[link] = _Offer(arrivals, _next(arrivals, interval) - 1)

    def place(self, stage: Stage, hurried: bool = False) -> None:
        found = {n: self.offers.get(self.network.wires(x)) for n, x in enumerate(stage.inputs)}
        if offers := {n: offer for n, offer in found.items() if offer}:
            if stage.depth:
                self._offer(stage, self._buffered(stage, offers[0], hurried))
            else:
                self._offer(stage, self._direct(stage, offers))
        self.network.stages.append(stage)

    def _offer(self, stage: Stage, times: Times) -> None:
        arrivals = times(stage.steps.emits) + stage.offers
        deadlines = np.minimum(_next(arrivals, self.interval) - 1, times(stage.holds))
        self.offers[stage.output] = _Offer(arrivals, deadlines)

    def _starts(self, cell: LoopStages) -> Array:
        """For each step of a loop, a cycle by which all that it needs from outside has come."""
        starts = np.zeros(cell.turns, np.int64)
        for stage in cell.stages:
            for link in stage.inputs:
                if offer := self.offers.get(self.network.wires(link)):
                    parts = 1 if stage in cell.returns else cell.turns
                    starts = np.maximum(
                        starts, offer.arrivals.reshape(parts, -1)[:, -1] + _FIFO_CYCLES
                    )
        return starts

    def place_cell(self, cell: LoopStages) -> int:
        """Place its stages as if each state came back in time. Gives the period for that."""
        starts = [(np.arange(cell.turns) * cell.period, self._starts(cell))]
        paces = {}
        for stage in cell.stages:
            if stage in cell.returns:
                first = self.offers.get(self.network.wires(stage.inputs[0]))
                paces[stage] = self._direct(stage, {0: first} if first else {}, starts)
                self._offer(stage, paces[stage])
            if stage in cell.returns or stage in cell.returns.values():
                self.network.stages.append(stage)
            else:
                self.place(stage, hurried=True)
        period = cell.busiest + 1
        for feedback, backlog in cell.returns.items():
            if offer := self.offers.get(self.network.wires(backlog.inputs[0])):
                given = paces[feedback](feedback.steps.emits)
                delay = backlog.write_delay + backlog.latency
                period = max(period, int((offer.arrivals - given).max()) + delay)
                reads = given[feedback.beats :] - backlog.latency
                backlog.depth = _depth(offer.arrivals, reads[backlog.steps.frees[0]], self.interval)
        return period

    def _buffered(self, stage: Stage, offer: _Offer, hurried: bool) -> Times:
        """It passes bursts on, or unless `hurried` evens them out, whichever stores fewer bits."""
        (x,) = stage.inputs
        y = stage.output
        steps = stage.steps
        waits = [(steps.needs[0], offer.arrivals + stage.write_delay)]
        options = []
        copies = sum(memory.copies for memory in stage.memories if memory.writable)
        for pace in [_eager] if hurried else [_even, _eager]:
            times = pace(waits, stage.step_count, self.interval)
            depth = _depth(offer.arrivals, times(steps.frees[0]), self.interval)
            burst = np.ptp(times(steps.emits) * (y.beats / self.interval) - np.arange(y.beats))
            options.append((depth * x.lanes * copies + 2 * burst * y.lanes, depth, times))
        _, stage.depth, times = min(options, key=lambda option: option[0])
        return times

    def _direct(self, stage: Stage, offers: dict[int, _Offer], others: Waits = ()) -> Times:
        """An input whose beats cannot wait gets a register, and one whose beats pile up a FIFO."""
        steps = stage.steps
        before = dict[int, Stage]()
        while True:  # either takes time, which can make another input wait
            late = {n: x.latency + x.write_delay * bool(x.depth) for n, x in before.items()}
            arrivals = {n: x.arrivals + late.get(n, 0) for n, x in offers.items()}
            waits = [(steps.needs[n], cycles) for n, cycles in arrivals.items()]
            times = _eager([*waits, *others], stage.step_count, self.interval)
            added = dict[int, Stage]()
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


def _place_all(network: Network) -> tuple[int, list[int]]:
    """The interval, and the period that each loop turns out to need."""
    ports = (*network.inputs, *network.outputs)
    interval = max([stage.cycles for stage in network.stages] + [link.beats for link in ports])
    stages = network.stages
    network.stages = []
    scheduler = _Scheduler(network, interval)
    periods = []
    cells = {stage: cell for cell in network.cells for stage in cell.stages}
    for stage in stages:
        if stage not in cells:
            scheduler.place(stage)
        elif stage is cells[stage].stages[0]:
            periods.append(scheduler.place_cell(cells[stage]))
    return interval, periods


def schedule(network: Network) -> int:
    """Size the network's buffers, add the FIFOs that it needs, and give its interval.

    A loop's period decides which buffers it gets, and they take time, so that takes a few rounds.
    """
    inputs = {stage: tuple(stage.inputs) for stage in network.stages}
    nodes = dict(network.nodes)
    periods = [cell.busiest + 1 for cell in network.cells]
    for attempt in range(_MOST_ROUNDS):
        for cell, period in zip(network.cells, periods):
            for feedback in cell.returns:
                feedback.set_period(period)
        interval, needed = _place_all(network)
        needed = needed if attempt < 2 else list(map(max, needed, periods))
        if needed == periods:
            return interval
        periods = needed
        network.stages = list(inputs)
        network.nodes = dict(nodes)
        for stage, links in inputs.items():
            stage.inputs = list(links)
    raise AssertionError("a stage of a loop waits for a later step")


def cut_ready_paths(network: Network) -> None:
    """Add a skid buffer wherever `ready` would pass more LUTs than the clock allows.

    A skid buffer takes no cycle and holds nothing up, so the schedule stands.
    """
    levels: dict[StreamType, list[int]] = defaultdict(list)
    for link in network.outputs:
        levels[network.wires(link)].append(1)
    for backlog in (x for cell in network.cells for x in cell.returns.values()):
        levels[network.wires(backlog.inputs[0])].append(0)  # it comes before its source
    for index, stage in reversed(list(enumerate(network.stages))):
        link = stage.output
        fabric = stage.fabric
        after = max(levels[link], default=0) + (len(levels[link]) > 1)
        own = 1 + (stage.latency + len(stage.inputs) > fabric.family.lut_inputs)
        if after and after + own > fabric.ready_levels:
            stage.output = replace(link)
            after = 0
            network.insert(index + 1, Skid(stage.label, fabric, [stage.output], link), stage)
        for x in stage.inputs:
            levels[network.wires(x)].append(0 if stage.depth else after + own)
