"""Schedules a network's steady state, which gives its initiation interval and its buffer depths.

The scheduler finds one periodic schedule, and makes each buffer deep enough for it. The hardware
takes each step as early as it can, so it is never behind that schedule. No stage's behaviour
depends on timing, so stalls can delay the design but cannot deadlock it.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from hwexport.ir.graph import Array
from hwexport.targets.hdl.dataflow.network import LoopStages, Network, Release
from hwexport.targets.hdl.dataflow.stage import Stage, StreamType
from hwexport.targets.hdl.dataflow.stages.adapters import Skid
from hwexport.targets.hdl.dataflow.stages.movement import Fifo, Register
from hwexport.targets.hdl.rtl.datapath import enable_levels

Times = Callable[[Array], Array]
"""Maps step numbers to cycles. Steps beyond a sample's count belong to the next sample."""
Waits = Sequence[tuple[Array, Array]]
"""Pairs of steps and the earliest cycles in which they can run."""


@dataclass(frozen=True)
class _Offer:
    """When each beat of a stream arrives, and how long it can wait without stalling its source."""

    arrivals: Array
    deadlines: Array


_FIFO_CYCLES = 4
"""The longest latency of a FIFO."""
_MAX_ROUNDS = 50


def _eager(waits: Waits, count: int, interval: int) -> Times:
    """The as-soon-as-possible schedule of `count` steps."""
    samples, steps = np.divmod(np.concatenate([s for s, _ in waits]), count)
    stalls = np.concatenate([t for _, t in waits]) - samples * interval - steps
    order = np.argsort(steps, kind="stable")
    # The previous sample may still be in progress.
    stalls = np.maximum.accumulate(np.append(stalls.max() + count - interval, stalls[order]))
    steps = steps[order]

    def times(wanted: Array) -> Array:
        sample, step = np.divmod(wanted, count)
        return np.asarray(sample * interval + step + stalls[np.searchsorted(steps, step, "right")])

    return times


def _even(waits: Waits, count: int, interval: int) -> Times:
    """The earliest schedule that spreads `count` steps evenly over the interval."""

    def spread(steps: Array) -> Array:
        return np.asarray(steps * interval // count)

    offset = max(int((cycles - spread(steps)).max()) for steps, cycles in waits)
    return lambda wanted: spread(wanted) + offset


def _in_turn(
    policy: Callable[[Waits, int, int], Times], stage: Stage, waits: Waits, interval: int
) -> Times:
    """The stage's schedule by `policy`, which counts slots for cycles if the stage has a turn."""
    if not (turn := stage.planned_turn):
        return policy(waits, stage.step_count, interval)
    in_slots = [(steps, turn.slots(cycles)) for steps, cycles in waits]
    slots = policy(in_slots, stage.step_count, interval // turn.period * turn.length)
    return lambda wanted: turn.cycles(slots(wanted))


def _depth(arrivals: Array, freed: Array, interval: int) -> int:
    """The peak number of beats in a buffer. A slot is free one cycle after its last read."""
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
        """Constant streams have no entry, since they are always available."""
        for stream in network.inputs:
            arrivals = np.arange(stream.beats) * interval // stream.beats
            self.offers[stream] = _Offer(arrivals, _next(arrivals, interval) - 1)

    def place(self, stage: Stage, in_loop: bool = False) -> None:
        found = {n: self.offers.get(self.network.wires(x)) for n, x in enumerate(stage.inputs)}
        if offers := {n: offer for n, offer in found.items() if offer}:
            if stage.depth:
                self._offer(stage, self._buffered(stage, offers[0], in_loop))
            else:
                self._offer(stage, self._direct(stage, offers))
        self.network.stages.append(stage)

    def _offer(self, stage: Stage, times: Times) -> None:
        arrivals = times(stage.steps.emits) + stage.offers
        vacated = _next(arrivals, self.interval) - 1 - stage.recovery
        deadlines = np.minimum(vacated, times(stage.holds))
        self.offers[stage.output] = _Offer(arrivals, deadlines)

    def place_release(self, release: Release) -> None:
        """Make the outputs wait for the last of them, and set the latency."""

        def arrivals(streams: Sequence[StreamType]) -> set[int]:
            offers = (self.offers.get(self.network.wires(x)) for x in streams)
            return {int(offer.arrivals[0]) for offer in offers if offer} or {1}

        early = arrivals([stage.inputs[0] for stage in release.registers])
        start = np.array([max(early) + _FIFO_CYCLES * (len(early) > 1)])
        for stage in release.registers:
            if offer := self.offers.get(self.network.wires(stage.inputs[0])):
                self._offer(stage, self._direct(stage, {0: offer}, [(np.zeros(1, int), start)]))
            self.network.stages.append(stage)
        (release.latency,) = arrivals(self.network.outputs)
        release.interval = self.interval

    def place_state(self, preset: Stage, starts: Array) -> None:
        """Schedule a state as if it returned in time."""
        self._offer(preset, _eager([(np.arange(len(starts)), starts)], len(starts), self.interval))
        self.network.stages.append(preset)

    def size_store(self, preset: Stage, starts: Array) -> Array:
        """Size a state's FIFO, and return when the preset can have each beat of it.

        The FIFO holds a whole state at least, since the next sample may never come.
        """
        store = self.network.states[preset]
        store.depth = len(starts) + 1
        if not (offer := self.offers.get(self.network.wires(store.inputs[0]))):
            return starts
        steps = self.offers[preset.output].arrivals - preset.offers
        reads = steps + self.interval - store.latency
        store.depth = max(store.depth, _depth(offer.arrivals, reads, self.interval))
        return np.asarray(offer.arrivals + store.write_delay + store.latency - self.interval)

    def _starts(self, loop: LoopStages) -> Array:
        """For each iteration, a cycle by which all of its inputs from outside have arrived."""
        starts = np.zeros(loop.trip_count, np.int64)
        for stage in loop.stages:
            for stream in stage.inputs:
                if offer := self.offers.get(self.network.wires(stream)):
                    parts = 1 if stage in loop.returns else loop.trip_count
                    starts = np.maximum(
                        starts, offer.arrivals.reshape(parts, -1)[:, -1] + _FIFO_CYCLES
                    )
        return starts

    def place_loop(self, loop: LoopStages) -> int:
        """Schedule a loop as if each state returned in time, and return the period that needs."""
        starts = [(np.arange(loop.trip_count) * loop.period, self._starts(loop))]
        step_times = {}
        for stage in loop.stages:
            if stage in loop.returns:
                first = self.offers.get(self.network.wires(stage.inputs[0]))
                step_times[stage] = self._direct(stage, {0: first} if first else {}, starts)
                self._offer(stage, step_times[stage])
            if stage in loop.returns or stage in loop.returns.values():
                self.network.stages.append(stage)
            else:
                self.place(stage, in_loop=True)
        period = loop.busiest + 1
        for feedback, backlog in loop.returns.items():
            if offer := self.offers.get(self.network.wires(backlog.inputs[0])):
                given = step_times[feedback](feedback.steps.emits)
                delay = backlog.write_delay + backlog.latency
                period = max(period, int((offer.arrivals - given).max()) + delay)
                reads = given[feedback.beats :] - backlog.latency
                backlog.depth = _depth(offer.arrivals, reads[backlog.steps.frees[0]], self.interval)
        return period

    def _buffered(self, stage: Stage, offer: _Offer, in_loop: bool) -> Times:
        """Schedule a stage that has an input buffer, and set the buffer's depth.

        The stage passes bursts on or evens them out, whichever stores fewer elements. In a feedback
        loop it always passes them on.
        """
        (x,) = stage.inputs
        y = stage.output
        steps = stage.steps
        waits = [(steps.needs[0], offer.arrivals + stage.write_delay)]
        options = []
        copies = sum(memory.copies for memory in stage.memories if memory.writable)
        for policy in [_eager] if in_loop else [_even, _eager]:
            times = _in_turn(policy, stage, waits, self.interval)
            depth = _depth(offer.arrivals, times(steps.frees[0]), self.interval)
            burst = np.ptp(times(steps.emits) * (y.beats / self.interval) - np.arange(y.beats))
            options.append((depth * x.lanes * copies + 2 * burst * y.lanes, depth, times))
        _, stage.depth, times = min(options, key=lambda option: option[0])
        return times

    def _direct(self, stage: Stage, offers: dict[int, _Offer], others: Waits = ()) -> Times:
        """Schedule a stage with no input buffer.

        An input whose source would be stalled gets a register, and one whose beats pile up gets a
        FIFO.
        """
        steps = stage.steps
        before = dict[int, Stage]()
        while True:  # a new register or FIFO adds latency, which can make another input wait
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


@dataclass
class _StateTimes:
    """The schedule of the states that return, which `schedule` improves round by round."""

    starts: dict[Stage, Array]
    """For each `Preset`, the cycle of each step."""
    hurried: set[Stage]
    """The stages between states, which pass bursts on."""
    least: int = 1
    """A lower bound on the interval."""
    needed: dict[Stage, Array] = field(default_factory=dict)
    """The earliest `starts` at which the sample before has returned each beat."""


def _between_states(network: Network) -> set[Stage]:
    onward = {preset.output for preset in network.states}
    back = {network.wires(store.inputs[0]) for store in network.states.values()}
    for stage in network.stages:
        if onward.intersection(map(network.wires, stage.inputs)):
            onward.add(stage.output)
    for stage in reversed(network.stages):
        if stage.output in back:
            back.update(map(network.wires, stage.inputs))
    return {stage for stage in network.stages if stage.output in onward & back}


def _place_all(network: Network, states: _StateTimes) -> tuple[int, list[int]]:
    """Schedule all stages. Returns the interval, and the period that each loop needs."""
    ports = (*network.inputs, *network.outputs)
    interval = max([stage.cycles for stage in network.stages] + [stream.beats for stream in ports])
    interval = max(interval, states.least)
    stages = network.stages
    network.stages = []
    scheduler = _Scheduler(network, interval)
    periods = []
    loops = {stage: loop for loop in network.loops for stage in loop.stages}
    release = network.release
    for stage in (x for x in stages if not (release and x in release.registers)):
        if stage in network.states:
            scheduler.place_state(stage, states.starts[stage])
        elif stage not in loops and stage not in network.states.values():
            scheduler.place(stage, stage in states.hurried or bool(release))
        elif stage not in loops:
            network.stages.append(stage)
        elif stage is loops[stage].stages[0]:
            periods.append(scheduler.place_loop(loops[stage]))
    if release:
        scheduler.place_release(release)
    states.needed = {x: scheduler.size_store(x, starts) for x, starts in states.starts.items()}
    return interval, periods


def schedule(network: Network) -> int:
    """Size the network's buffers, add the FIFOs that it needs, and return its interval.

    A state that returns too late is read later, which can delay it again. If that does not settle,
    the interval grows by the delay. This is Bellman-Ford's search for a positive cycle.
    """
    restore = _restorer(network)
    earliest = {preset: np.arange(preset.output.beats) for preset in network.states}
    states = _StateTimes(earliest, _between_states(network))
    rounds = 0
    while True:
        interval = _schedule_loops(network, states, restore)
        late = max((int((states.needed[x] - t).max()) for x, t in states.starts.items()), default=0)
        if late <= 0:
            return interval
        states.starts = {x: np.maximum(t, states.needed[x]) for x, t in states.starts.items()}
        rounds += 1
        if rounds > len(earliest) + 1:
            states.least = interval + late
            states.starts = earliest
            rounds = 0
        restore()


def _restorer(network: Network) -> Callable[[], None]:
    """A function that removes the buffers which are added to the network from now on."""
    inputs = {stage: tuple(stage.inputs) for stage in network.stages}
    nodes = dict(network.nodes)

    def restore() -> None:
        network.stages = list(inputs)
        network.nodes = dict(nodes)
        for stage, streams in inputs.items():
            stage.inputs = list(streams)

    return restore


def _schedule_loops(network: Network, states: _StateTimes, restore: Callable[[], None]) -> int:
    """A loop's period decides its buffers, whose latency changes the period, so this iterates."""
    periods = [loop.busiest + 1 for loop in network.loops]
    for attempt in range(_MAX_ROUNDS):
        for loop, period in zip(network.loops, periods):
            for feedback in loop.returns:
                feedback.set_period(period)
        interval, needed = _place_all(network, states)
        needed = needed if attempt < 2 else list(map(max, needed, periods))
        if needed == periods:
            return interval
        periods = needed
        restore()
    raise AssertionError("a stage of a loop waits for a later step")


def cut_ready_paths(network: Network) -> None:
    """Add a skid buffer wherever `ready` would pass more LUTs than the clock allows.

    A stage whose own enables are too slow gets the buffer inside it, and registers them. A skid
    buffer adds no latency and no stalls, so the schedule stays valid.
    """
    levels: dict[StreamType, list[int]] = defaultdict(list)
    for stream in network.outputs:
        levels[network.wires(stream)].append(1)
    backlogs = (x for loop in network.loops for x in loop.returns.values())
    for backlog in *backlogs, *network.states.values():
        levels[network.wires(backlog.inputs[0])].append(0)  # it precedes its source in the list
    for index, stage in reversed(list(enumerate(network.stages))):
        stream = stage.output
        fabric = stage.fabric
        after = max(levels[stream], default=0) + (len(levels[stream]) > 1)
        loads = stage.estimate.resources.amounts["ff"]
        own = enable_levels(fabric, stage.latency, len(stage.inputs), loads)
        if stage.recovery:
            after = 0
            own = 1
        elif own > max(fabric.ready_levels, 1):
            stage.register_ready()
            after = 0
            own = len(stage.inputs) > 1 or any(x.beats < stream.beats for x in stage.inputs)
        elif after and after + own > fabric.ready_levels:
            stage.output = replace(stream)
            after = 0
            network.insert(index + 1, Skid(stage.label, fabric, [stage.output], stream), stage)
        if stage.turn:  # it ends its source's pipeline, whose enables need only two more inputs
            own = fabric.family.lut_inputs < 6
        for x in stage.inputs:
            levels[network.wires(x)].append(0 if stage.depth else after + own)
