"""The timing model's lone sample: when each step is taken in a pipeline that starts empty.

A step waits for its inputs, and for room behind it. Sweeping the stages forwards and backwards
until nothing moves gives the cycles of the hardware itself, full buffers included.
"""

import numpy as np

from hwexport.ir.graph import Array
from hwexport.targets.hdl.dataflow.network import Network
from hwexport.targets.hdl.dataflow.stage import Stage, StreamType

_HEAD_START = 7
"""The cycles that constants get before the first beat, as in the Verilator harness."""
_MOST_SWEEPS = 500
_MOST_WORK = 10**8


def _one_by_one(cycles: Array) -> Array:
    each = np.arange(len(cycles))
    return np.asarray(np.maximum.accumulate(cycles - each) + each)


class _Stream:
    def __init__(self, made: Array) -> None:
        self.made = made
        """When each beat would be offered if no beat before it were waiting."""
        self.taken: dict[object, Array] = {}
        """By each reader."""

    @property
    def gone(self) -> Array:
        return _one_by_one(np.maximum.reduce([self.made, *self.taken.values()]))

    @property
    def offered(self) -> Array:
        return np.asarray(np.maximum(self.made, np.append(self.made[0], self.gone[:-1] + 1)))


class _Runner:
    """One stage, with the order of all that its steps wait for worked out once."""

    def __init__(self, stage: Stage, inputs: list[_Stream], output: _Stream) -> None:
        self.stage = stage
        self.inputs = inputs
        self.output = output
        steps = stage.steps
        self.waiting = np.concatenate([[-1], *steps.needs, stage.holds])
        self.order = np.argsort(self.waiting, kind="stable")
        self.offers = stage.offers
        ordered = self.waiting[self.order]
        self.emits, *self.frees = (
            (wanted, np.searchsorted(ordered, wanted, "right") - 1)
            for wanted in (steps.emits, *steps.frees)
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
        stalls = np.maximum.accumulate((cycles - self.waiting)[self.order])
        made = self.emits[0] + stalls[self.emits[1]] + self.offers
        self.output.made = made if stage.latency else arrivals[0]  # a skid buffer adds no cycle
        for n, (x, (steps, places)) in enumerate(zip(self.inputs, self.frees)):
            taken = steps + stalls[places]
            if stage.depth:
                freed = taken[: max(len(taken) - stage.depth, 0)] + 1
                taken = offered[n].copy()
                taken[stage.depth :] = np.maximum(taken[stage.depth :], freed)
            x.taken[stage, n] = _one_by_one(taken)


def latency(network: Network, unhindered: bool = False) -> int:
    """From the first input beat to the last output beat. `unhindered` takes buffers as endless,
    which is quick, and never more."""
    streams: dict[StreamType, _Stream] = {}
    for link in network.inputs:
        streams[link] = _Stream(np.arange(link.beats))
    for stage in network.stages:
        streams[stage.output] = _Stream(np.full(stage.output.beats, -(1 << 50)))
    for link in network.outputs:  # what comes with no input waits for the host to begin
        streams[network.wires(link)].taken[link] = np.arange(link.beats)
    runners = []
    for stage in network.stages:
        inputs = [streams[network.wires(link)] for link in stage.inputs]
        runners.append(_Runner(stage, inputs, streams[stage.output]))
    beats = sum(len(x.made) for x in streams.values())
    state = None
    for _ in range(max(min(_MOST_SWEEPS, _MOST_WORK // (8 * beats)), 2)):
        for runner in runners if unhindered else [*runners, *reversed(runners)]:
            runner.update()
        before = state
        state = [int(np.maximum(x.gone, 0).sum()) for x in streams.values()]
        if unhindered or state == before:
            break
    ends = (max(streams[network.wires(x)].offered[-1], x.beats - 1) for x in network.outputs)
    # A first beat counts when it is taken, which is later than its offer if it is used in parts.
    return int(max(ends) - min((streams[x].gone[0] for x in network.inputs), default=0))
