"""Picks one option for each piece of a design so that the total fits the part.

This is a multiple-choice knapsack problem, which is solved greedily, or else as an integer program.
"""

from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from functools import cached_property

import numpy as np

from hwexport.ir.graph import Array
from hwexport.targets.hdl.devices.cost import RESOURCES, Cost, base_prices
from hwexport.targets.hdl.devices.families import Family
from hwexport.targets.hdl.devices.parts import Part

USABLE = 0.8
"""The fraction of a part's LUTs and flip-flops that a design may use. The rest allows for the
estimate's error, for routing, and for the user's own logic."""
_GAP = 0.02
_MAX_NODES = 200
"""The solver is limited by its work and not by time, so that every machine gets the same plan."""


@dataclass(frozen=True)
class Budget:
    family: Family
    part: Part | None

    @cached_property
    def prices(self) -> Cost:
        return base_prices(self.family)

    @cached_property
    def limits(self) -> Cost:
        if (part := self.part) is None:
            return Cost(1e18, 1e18, 1e18, 1e18)
        return Cost(part.lut * USABLE, part.ff * USABLE, part.dsp, part.bram, part.huge)

    def used(self, cost: Cost) -> Cost:
        """`cost`, plus the LUTs that only feed flip-flops."""
        return cost + Cost(lut=cost.ff * self.family.cells_per_ff)

    def area(self, cost: Cost) -> float:
        """The size by which whole designs are compared, in LUTs.

        A DSP counts as 60 LUTs of six inputs. Flip-flops come free with LUTs, so they count little.
        """
        return self.used(cost).price(replace(self.prices, ff=0.02, dsp=self.prices.dsp * 4 / 3))

    def exceeded(self, cost: Cost) -> list[str]:
        """The resources of which `cost` needs more than the limit, the worst first."""
        excess = self._excess(self._row(cost))
        return [RESOURCES[n] for n in np.argsort(-excess, kind="stable") if excess[n] > 0]

    def _row(self, cost: Cost) -> Array:
        used = self.used(cost)
        return np.array([used.lut, used.ff, used.dsp, used.bram, used.huge])

    def _excess(self, rows: Array) -> Array:
        limits = np.array(astuple(self.limits))
        return np.asarray(np.maximum(rows - limits - 1e-6, 0) / np.maximum(limits, 1))

    def pick(self, pieces: Sequence[Sequence[tuple[Cost, float]]], fixed: Cost) -> list[int]:
        """The index of the chosen option for each piece. An option is a cost and a surcharge.

        It starts from the cheapest options. While a limit is exceeded, it makes the swap that
        removes the most excess for its price. The result may still not fit.
        """
        if not pieces:
            return []
        options = [option for piece in pieces for option in piece]
        rows = np.array([self._row(cost) for cost, _ in options])
        prices = np.array([cost.price(self.prices) + extra for cost, extra in options])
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
                solved = self._solved(rows, prices, owners, fixed)
                picked = picked if solved is None else solved
                break
            picked[owners[best]] = best
        return (picked - starts).tolist()  # type: ignore[no-any-return]

    def _solved(self, rows: Array, prices: Array, owners: Array, fixed: Cost) -> Array | None:
        """Options that fit, if any are found. Near several limits, no single swap may help."""
        room = np.array(astuple(self.limits)) - self._row(fixed)
        least = np.minimum.reduceat(rows, np.flatnonzero(np.diff(owners, prepend=-1))).sum(0)
        if np.any(least > room):
            return None
        from scipy import optimize, sparse  # imported late, because it loads slowly

        choices = sparse.csr_array((np.ones(len(owners)), (owners, np.arange(len(owners)))))
        found = optimize.milp(
            prices,
            integrality=1,
            bounds=(0, 1),
            constraints=[(rows.T, -np.inf, room), (choices, 1, 1)],
            options={"mip_rel_gap": _GAP, "node_limit": _MAX_NODES},
        )
        return None if found.x is None else np.flatnonzero(found.x > 0.5)
