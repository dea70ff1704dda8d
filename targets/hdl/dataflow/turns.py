"""Time-division multiplexing: the cycles in which a stage has a shared multiplier."""

from dataclasses import dataclass

import numpy as np

from hwexport.ir.graph import Array


@dataclass(frozen=True)
class Turn:
    """`length` cycles in every `period`, from cycle `start` on. They are called slots."""

    period: int
    start: int
    length: int

    def slots(self, cycles: Array) -> Array:
        """The number of the first slot at or after each cycle. Slot 0 is at `start`."""
        rounds, phases = np.divmod(cycles - self.start, self.period)
        return np.asarray(rounds * self.length + np.minimum(phases, self.length))

    def cycles(self, slots: Array) -> Array:
        rounds, places = np.divmod(slots, self.length)
        return np.asarray(self.start + rounds * self.period + places)
