"""Pipelines a circuit by minimum-area retiming: the fewest registers that meet a delay limit."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hwexport.targets.hdl.adders.circuit import Bit, Circuit
from hwexport.targets.hdl.devices.cost import Cost

_SPLIT_LUT = 6
"""The price, in flip-flops, of the LUT that a counter needs if its output is registered."""
_OUTPUTS = -1


@dataclass(frozen=True)
class Pipeline:
    """Each cell's stage. A bit made in stage s and read in stage t passes t - s registers."""

    stages: int
    stage_of: dict[int, int]
    """For each live cell, in topological order."""
    last_read: dict[int, int]
    """The last stage that reads each net. Outputs are read in the final stage."""
    slowest: float
    """The longest path within a stage, in nanoseconds."""


class Pipeliner:
    """Finds pipelines for the cells that `outputs` depend on. Each `limit` is in nanoseconds."""

    def __init__(self, circuit: Circuit, outputs: Sequence[Bit]) -> None:
        self.circuit = circuit
        self.cells = circuit.live(outputs)
        self._readers: dict[int, set[int]] = defaultdict(set)
        self._sources: dict[int, list[int]] = {}
        self._sinks: dict[int, list[int]] = {cell: [] for cell in self.cells}
        for cell in self.cells:
            nets = {bit >> 1 for row in circuit.cells[cell].operands for bit in row} - {0}
            self._sources[cell] = sorted({circuit.drivers[net] for net in nets})
            for net in nets:
                self._readers[net].add(cell)
            for source in self._sources[cell]:
                self._sinks[source].append(cell)
        for bit in outputs:
            if bit > 1:
                self._readers[bit >> 1].add(_OUTPUTS)
        self._delay = {cell: circuit.cells[cell].delay for cell in self.cells}
        self.longest_cell = max(self._delay.values(), default=0)

    def _earliest(self, limit: float, backwards: bool = False) -> dict[int, int]:
        """Each cell's ASAP stage. With `backwards`, its ALAP stage, counted from the outputs."""
        before = self._sinks if backwards else self._sources
        found = dict[int, tuple[int, float]]()
        for cell in reversed(self.cells) if backwards else self.cells:
            stage, time = max((found[other] for other in before[cell]), default=(0, 0))
            time += self._delay[cell]
            found[cell] = (stage, time) if time <= limit + 1e-9 else (stage + 1, self._delay[cell])
        return {cell: stage for cell, (stage, _) in found.items()}

    def stages_for(self, limit: float) -> int:
        return 1 + max(self._earliest(max(limit, self.longest_cell)).values(), default=0)

    def limit_for(self, stages: int) -> float:
        """The least delay limit that `stages` stages can meet, to within 1%."""
        lo = self.longest_cell
        hi = sum(self._delay.values())
        while hi - lo > 0.01 * hi:
            middle = (lo * hi) ** 0.5
            lo, hi = (lo, middle) if self.stages_for(middle) <= stages else (middle, hi)
        return hi

    def cut(self, stages: int, limit: float) -> Pipeline:
        limit = max(limit, self.longest_cell)
        first = self._earliest(limit)
        last = {cell: stages - 1 - n for cell, n in self._earliest(limit, backwards=True).items()}
        last |= {cell: 0 for cell in self.cells if self.circuit.cells[cell].kind == "input"}
        stage_of = first | self._fewest_registers(first, last, stages, limit)
        reads = stage_of | {_OUTPUTS: stages - 1}
        times = dict[int, float]()
        for cell in self.cells:
            same = (times[x] for x in self._sources[cell] if stage_of[x] == stage_of[cell])
            times[cell] = self._delay[cell] + max(same, default=0)
        last_read = {
            net: max(map(reads.__getitem__, cells)) for net, cells in self._readers.items()
        }
        return Pipeline(stages, stage_of, last_read, max(times.values(), default=0))

    def _constraints(
        self, first: dict[int, int], last: dict[int, int], limit: float
    ) -> list[tuple[int, int, int]]:
        """Constraints (a, b, n): cell b must be at least n stages after cell a."""
        gaps = []
        paths = dict[int, dict[int, float]]()
        for cell in self.cells:
            movable = first[cell] < last[cell]
            longest = dict[int, float]()
            for source in self._sources[cell]:
                if first[cell] < last[source]:
                    gaps.append((source, cell, 0))
                for start, time in paths[source].items():
                    if last[start] >= first[cell] and time > longest.get(start, -1):
                        longest[start] = time
            paths[cell] = {cell: self._delay[cell]} if movable else {}
            for start, time in longest.items():
                if time + self._delay[cell] > limit + 1e-9:
                    gaps.append((start, cell, 1))
                else:
                    paths[cell][start] = time + self._delay[cell]
        return gaps

    def _fewest_registers(
        self, first: dict[int, int], last: dict[int, int], stages: int, limit: float
    ) -> dict[int, int]:
        """Solve a linear program of difference constraints, whose optimum is integral."""
        if first == last:
            return {}
        from scipy import optimize, sparse

        column = {cell: index for index, cell in enumerate([*self.cells, _OUTPUTS])}
        bounds = [(first[cell], last[cell]) for cell in self.cells] + [(stages - 1, stages - 1)]
        gaps = [(column[a], column[b], gap) for a, b, gap in self._constraints(first, last, limit)]
        bundles: dict[tuple[int, frozenset[int]], int] = defaultdict(int)
        for net, readers in self._readers.items():
            weight = 1 + _SPLIT_LUT * self.circuit.is_virtual(2 * net)
            bundles[self.circuit.drivers[net], frozenset(readers)] += weight
        costs = [0] * len(bounds)
        for (driver, cells), weight in bundles.items():
            costs[column[driver]] -= weight
            ends = [column[cell] for cell in sorted(cells)]
            earliest = max(bounds[end][0] for end in ends)
            ends = [end for end in ends if bounds[end][1] > earliest]
            if len(ends) == 1 and bounds[ends[0]][0] == earliest:
                costs[ends[0]] += weight
            elif ends:  # a variable for the stage of the last reader
                gaps += [(end, len(costs), 0) for end in ends]
                costs.append(weight)
                bounds.append((earliest, stages - 1))
        earlier, later, least = np.array(gaps, int).reshape(-1, 3).T
        rows = np.tile(np.arange(len(gaps)), 2)
        signs = np.repeat([1, -1], len(gaps))
        matrix = sparse.csr_array(
            (signs, (rows, np.append(earlier, later))), (len(gaps), len(costs))
        )
        # Ties go to the earliest stages. That optimum is unique, whatever the solver's version.
        weights = np.array(costs) * (len(costs) + 1) + 1
        solved = optimize.linprog(weights, matrix, -least, bounds=bounds, method="highs-ds")
        assert solved.success, solved.message
        return dict(zip(self.cells, np.rint(solved.x).astype(int).tolist()))


def costs_by_layer(circuit: Circuit, pipeline: Pipeline) -> dict[str, Cost]:
    costs: dict[str, Cost] = defaultdict(Cost)
    for index, stage in pipeline.stage_of.items():
        cell = circuit.cells[index]
        waits = [pipeline.last_read.get(net, stage) - stage for net in cell.nets]
        counter_luts = sum(map(bool, waits)) if cell.kind == "count" else 0
        held = cell.detail.flip_flops if cell.kind == "state" else 0
        costs[cell.layer] += Cost(cell.luts + counter_luts, sum(waits) + held, cell.dsps)
    return dict(costs)
