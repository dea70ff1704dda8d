"""Computes a network's latency: the cycles that one sample takes through an empty pipeline.

A step waits for its inputs and for room at its output. Sweeping the stages forwards and backwards
to a fixed point gives the hardware's exact cycles, including back-pressure from full buffers.
"""

from dataclasses import replace

import numpy as np

from hwexport.ir.graph import Array
from hwexport.targets.hdl.dataflow.network import Network
from hwexport.targets.hdl.dataflow.stage import Stage, StreamType
from hwexport.targets.hdl.dataflow.stages.adapters import Skid

_HEAD_START = 7
"""The cycles that constant streams run before the first input beat, as in the benches."""
_MAX_SWEEPS = 500
_MAX_WORK = 10**8


def _serialized(cycles: Array) -> Array:
    """Delay events as little as possible so that they are in order, at most one a cycle."""
    each = np.arange(len(cycles))
    return np.asarray(np.maximum.accumulate(cycles - each) + each)


class _StreamTimes:
    def __init__(self, made: Array, recovery: int = 0) -> None:
        self.recovery = recovery
        self.made = made
        """When each beat would be offered if no beat before it were waiting."""
        self.taken: dict[object, Array] = {}
        """For each reader, the cycle in which it takes each beat."""

    @property
    def gone(self) -> Array:
        return _serialized(np.maximum.reduce([self.made, *self.taken.values()]))

    @property
    def offered(self) -> Array:
        free = np.append(self.made[0], self.gone[:-1] + 1 + self.recovery)
        return np.asarray(np.maximum(self.made, free))


def _vacating_steps(stage: Stage, frees: Array) -> Array:
    """For each input beat, the step that frees its slot in the buffer. It is negative if none must.

    A window that starts in the padding holds slots from the reset on, as if for an earlier sample.
    """
    samples, beats = np.divmod(np.arange(len(frees)) - stage.depth, len(frees))
    return np.asarray(frees[beats] + samples * stage.step_count)


class _StageTimes:
    """The timing of one stage. The events that its steps wait for are sorted once, up front."""

    def __init__(self, stage: Stage, inputs: list[_StreamTimes], output: _StreamTimes) -> None:
        self.stage = stage
        self.inputs = inputs
        self.output = output
        steps = stage.steps
        self.waiting = np.concatenate([[-1], *steps.needs, stage.holds])
        self.order = np.argsort(self.waiting, kind="stable")
        self.offers = stage.offers
        ordered = self.waiting[self.order]
        frees = [_vacating_steps(stage, x) for x in steps.frees] if stage.depth else steps.frees
        self.emits, *self.frees = (
            (wanted, np.searchsorted(ordered, wanted, "right") - 1)
            for wanted in (steps.emits, *frees)
        )

    def update(self) -> None:
        stage = self.stage
        offered = [x.offered for x in self.inputs]
        if stage.depth:
            stored = np.maximum(offered[0], self.inputs[0].taken.get((stage, 0), offered[0]))
            arrivals = [stored + stage.write_delay]
        else:
            arrivals = offered
        cycles = np.concatenate([[-_HEAD_START - 1], *arrivals, self.output.gone])
        if stage.turn:  # its steps count slots, of which none comes before the first input beat
            cycles = np.append(-1, stage.turn.slots(cycles[1:]))
        in_cycles = stage.turn.cycles if stage.turn else np.asarray
        stalls = np.maximum.accumulate((cycles - self.waiting)[self.order])
        made = in_cycles(self.emits[0] + stalls[self.emits[1]]) + self.offers
        self.output.made = made if stage.latency else arrivals[0]  # a skid buffer adds no cycle
        for n, (x, (steps, places)) in enumerate(zip(self.inputs, self.frees)):
            taken = in_cycles(steps + stalls[places])
            if stage.depth:
                taken = np.where(steps < 0, offered[n], np.maximum(offered[n], taken + 1))
            x.taken[stage, n] = _serialized(taken)


def latency(network: Network, unbounded: bool = False) -> int:
    """The cycles from the first input beat to the last output beat.

    `unbounded` ignores back-pressure, which is quick and gives a lower bound.
    """
    times: dict[StreamType, _StreamTimes] = {}
    for stream in network.inputs:
        times[stream] = _StreamTimes(np.arange(stream.beats))
    for stage in network.stages:
        times[stage.output] = _StreamTimes(np.full(stage.output.beats, -(1 << 50)), stage.recovery)
    for stream in network.outputs:  # even a constant output waits for the host to start reading
        times[network.wires(stream)].taken[stream] = np.arange(stream.beats)
    stages = []
    for stage in network.stages:
        inputs = [times[network.wires(stream)] for stream in stage.inputs]
        output = times[stage.output]
        if stage.registers_ready:
            inner = replace(stage.output)
            times[inner] = _StreamTimes(output.made)
            skid = Skid(stage.label, stage.fabric, [inner], stage.output)
            stages.append(_StageTimes(stage, inputs, times[inner]))
            stages.append(_StageTimes(skid, [times[inner]], output))
        else:
            stages.append(_StageTimes(stage, inputs, output))
    beats = sum(len(x.made) for x in times.values())
    state = None
    for _ in range(max(min(_MAX_SWEEPS, _MAX_WORK // (8 * beats)), 2)):
        for stage_times in stages if unbounded else [*stages, *reversed(stages)]:
            stage_times.update()
        before = state
        state = [int(np.maximum(x.gone, 0).sum()) for x in times.values()]
        if unbounded or state == before:
            break
    ends = (max(times[network.wires(x)].offered[-1], x.beats - 1) for x in network.outputs)
    # Count from when the first beat is taken. A beat that is used in parts is offered earlier.
    return int(max(ends) - min((times[x].gone[0] for x in network.inputs), default=0))
