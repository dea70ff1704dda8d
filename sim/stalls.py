"""Plans random stalls and a reset for a simulation. Both benches follow the same plan."""

from dataclasses import dataclass, replace

import numpy as np

from hwexport.ir.graph import Array
from hwexport.sim.ports import WAKING_CYCLES

_LONGEST = 1 << 22
"""A limit on an episode's length in cycles, which keeps the plan for a slow design small."""


@dataclass(frozen=True)
class Stalls:
    pauses: Array
    """Whether to stall, as [cycle, port] with the inputs first. The pattern repeats."""
    reset_at: int = 0
    """The cycles of traffic after which the core is reset and the run restarts. 0 means never."""
    reset_for: int = 0


def _bursts(generator: np.random.Generator, cycles: int) -> Array:
    odds = np.repeat(generator.choice([0, 0.1, 0.5, 0.9, 1], cycles), generator.integers(1, 17))
    return np.asarray(generator.random(cycles) < odds[:cycles])


def plan_stalls(seed: int, ports: int, samples: int, interval: int, latency: int) -> Stalls:
    """With seed 0 nothing stalls. Otherwise the plan is these episodes in random order.

    Each port stalls alone in bursts, and once for so long that the core fills up or drains. In one
    episode all ports stall at random, and in one none does.
    """
    if not seed:
        return Stalls(np.zeros((1, ports), bool))
    generator = np.random.default_rng(seed)
    filled = min(interval + latency, _LONGEST)
    length = min((samples * interval + latency) // (2 * ports + 2) + 2, _LONGEST)
    episodes = [np.stack([_bursts(generator, 2 * length) for _ in range(ports)], 1)]
    episodes.append(np.zeros((length, ports), bool))
    for alone in np.eye(ports, dtype=bool):
        episodes.append(_bursts(generator, length)[:, None] & alone)
        episodes.append((np.arange(filled + length // 2) < filled)[:, None] & alone)
    pauses = np.concatenate([episodes[i] for i in generator.permutation(len(episodes))])
    return Stalls(pauses, int(generator.integers(2, filled + 2)), int(generator.integers(1, 4)))


def paced(stalls: Stalls, interval: int) -> Stalls:
    """Add the pauses that keep the samples of a core with no handshake `interval` cycles apart."""
    wanted = np.flatnonzero(~stalls.pauses[:, 0])
    pauses = np.ones((len(stalls.pauses) - 1 + interval, 1), bool)
    at = 0
    while at < len(wanted):
        pauses[wanted[at]] = False
        at = int(np.searchsorted(wanted, wanted[at] + interval))
    if stalls.reset_at:
        after = stalls.reset_at + WAKING_CYCLES + 1
        pauses = np.tile(pauses, (after // len(pauses) + 2, 1))
        pauses[stalls.reset_at : after] = True
    return replace(stalls, pauses=pauses)
