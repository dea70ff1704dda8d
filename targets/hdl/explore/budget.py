"""Spends a part's resources: picks one of several ways to build each piece, so that all fit."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass
from functools import cached_property

import numpy as np

from hwexport.ir.graph import Array
from hwexport.targets.hdl.devices.cost import RESOURCES, Cost, usual_prices
from hwexport.targets.hdl.devices.families import Family
from hwexport.targets.hdl.devices.parts import Part

USABLE = 0.8
"""The share of a part's LUTs and flip-flops that is planned on. The rest is for the error of the
estimate, for routing, and for the user's own logic."""


@dataclass(frozen=True)
class Budget:
    family: Family
    part: Part | None

    @cached_property
    def prices(self) -> Cost:
        return usual_prices(self.family)

    @cached_property
    def limits(self) -> Cost:
        if self.part is None:
            return Cost(1e18, 1e18, 1e18, 1e18)
        return Cost(self.part.lut * USABLE, self.part.ff * USABLE, self.part.dsp, self.part.bram)

    def used(self, cost: Cost) -> Cost:
        return cost + Cost(lut=cost.ff * self.family.cells_per_ff)

    def short(self, cost: Cost) -> list[str]:
        """The resources that run out, the worst first."""
        excess = self._excess(self._row(cost))
        return [RESOURCES[n] for n in np.argsort(-excess, kind="stable") if excess[n] > 0]

    def _row(self, cost: Cost) -> Array:
        used = self.used(cost)
        return np.array([used.lut, used.ff, used.dsp, used.bram])

    def _excess(self, rows: Array) -> Array:
        limits = np.array(astuple(self.limits))
        return np.asarray(np.maximum(rows - limits - 1e-6, 0) / np.maximum(limits, 1))

    def pick(self, pieces: Sequence[Sequence[tuple[Cost, float]]], fixed: Cost) -> list[int]:
        """For each piece, the index of a way to build it, from their costs and surcharges.

        It starts from the cheapest, and while something is short makes the change that helps
        most for its price. The result need not fit.
        """
        if not pieces:
            return []
        ways = [way for piece in pieces for way in piece]
        rows = np.array([self._row(cost) for cost, _ in ways])
        prices = np.array([cost.price(self.prices) + extra for cost, extra in ways])
        owners = np.repeat(np.arange(len(pieces)), [len(piece) for piece in pieces])
        starts = np.searchsorted(owners, np.arange(len(pieces)))
        picked: Array = starts + [np.argmin(own) for own in np.split(prices, starts[1:])]
        while True:
            used = rows[picked].sum(0) + self._row(fixed)
            excess = self._excess(used).sum()
            if not excess:
                break
            gains = excess - self._excess(used - rows[picked][owners] + rows).sum(1)
            best = int(np.argmax(gains / np.maximum(prices - prices[picked][owners], 1)))
            if gains[best] < 1e-9:
                break
            picked[owners[best]] = best
        return (picked - starts).tolist()  # type: ignore[no-any-return]
