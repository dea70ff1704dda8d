"""Searches for the initiation interval that suits a multiplier count, a part or a latency."""

import math
from collections import Counter
from collections.abc import Callable

import numpy as np

from hwexport.ir.cost import macs
from hwexport.ir.factors import ceil_div
from hwexport.ir.graph import Graph, Node, Value
from hwexport.ir.ops.movement import Take
from hwexport.ir.ops.reductions import Conv
from hwexport.targets.hdl.dataflow.latency import latency
from hwexport.targets.hdl.dataflow.network import Network
from hwexport.targets.hdl.dataflow.port_widths import element_shape, port_beats
from hwexport.targets.hdl.dataflow.states import recurrent_values
from hwexport.targets.hdl.explore.designer import Design, Designer, Intervals
from hwexport.targets.hdl.request import Request
from hwexport.targets.hdl.unrolled.size import least_luts

DEFAULT_MULTIPLIERS = 64
MAX_MULTIPLIERS = 1 << 15
MAX_BEAT_BITS = (1 << 16) - 1
"""The widest signal that Amaranth can write."""
_DEFAULT_LANES = 16
_WIDE_ROW = 256
_LOOP_TRIES = 3
_TIGHTER_WORK = 5 * 10**5
"""A limit on the total beats of the designs that `cheapest` tries."""
_TIGHTER_TRIES = 24
_GUESSES_PER_TRY = 3
_SHORT_INTERVAL = 64
_HOPELESS = 1.15
"""A guess that is this many times the best design's area cannot be due to the guess's error."""
_ADAPTER_LUTS = 100
"""A guess also has adapters between layers that a design may not need."""
_RECURRENCE_TRIES = 8
_RELAXING_WORK = 3 * 10**6
"""A limit on the total beats of the designs that `_relaxed` tries, which keeps it to seconds."""


def least_good(good: Callable[[int], bool], lo: int, hi: int, within: float = 0) -> int:
    """Bisect for the least `good` number from `lo` to `hi`, to a relative tolerance of `within`.

    Returns `hi` if none is good. Large numbers are tried first, since slow designs are quick to
    plan.
    """
    lo -= 1
    while hi - lo > max(within * hi, 1):
        middle = min(max(math.isqrt(max(lo, 1) * hi), hi // 8, lo + 1), hi - 1)
        lo, hi = (lo, middle) if good(middle) else (middle, hi)
    return hi


def _row_bits(node: Node) -> int:
    """The bits of the widest row that a gather of channels reads or writes, and 0 for any other."""
    if not isinstance(node.op, Take) or node.op.axis < len(node.output.shape) - 1:
        return 0
    return max(x.channels * x.bounds.bits for x in (*node.inputs, node.output))


def _serial_cycles(node: Node) -> int:
    """The cycles in which a wide, irregular gather of channels, as in trees, needs only a memory.

    Any faster, and it holds its whole row in registers. The result is 0 for other nodes.
    """
    if not _row_bits(node):
        return 0
    assert isinstance(node.op, Take)
    values = node.inputs[0], node.output
    is_wide = max(x.channels for x in values) > _WIDE_ROW
    return max(x.size for x in values) if is_wide and np.diff(node.op.indices, 2).any() else 0


def _work(design: Design) -> int:
    """A measure of the time that it takes to plan a design."""
    return sum(x.output.beats + 2000 for x in design.network.stages) + 1


def _round_below(interval: int) -> int:
    """The next lower interval of a fixed series: all up to 64, and then eight in each octave."""
    step = 1 if interval <= _SHORT_INTERVAL else 1 << (interval - 1).bit_length() - 4
    return (interval - 1) // step * step


def widest_stream(network: Network) -> tuple[str, int]:
    """Its layer, and its bits. In a port, each code takes a power of two."""
    ports = (*network.inputs, *network.outputs)
    widths = [("the ports", x.lanes * element_shape(x.bounds).width) for x in ports]
    widths += ((stage.label, stage.output.width) for stage in network.stages)
    return max(widths, key=lambda pair: pair[1])


class IntervalSearch(Designer):
    def __init__(self, graph: Graph, request: Request) -> None:
        super().__init__(graph, request)
        values = self.graph.values
        self.tallest = max(values, key=lambda x: x.rows)
        narrow = (n for n in self.nodes if not self.tiles.can_be_wide(n))
        self.by_row = max(
            ((x, n) for n in narrow for x in (*n.inputs, n.output)),
            key=lambda pair: pair[0].rows,
            default=None,
        )
        """The tallest tensor of a node that takes one row a cycle at most, and that node."""
        self.bulkiest = max(values, key=lambda x: x.size * x.bounds.bits)
        self.serial = {
            node: max(node.inputs[0].size, node.output.size)
            for node in self.nodes
            if _row_bits(node) > MAX_BEAT_BITS
        }
        """The gathers whose row is too wide for one beat, and the cycles that each so takes."""
        self.largest = max(x.size for x in values)
        work = (layer.geometry.pixels * layer.extents.size for layer in self.layers.values())
        self.slowest = max([self.largest, *work, *map(macs, self.nodes)])
        """The interval beyond which the design gets no smaller."""
        step_iis = (loop.interval_for(self.slowest // loop.steps) for loop in self.loops)
        self.slowest = max([self.slowest, *step_iis])
        self._designs: dict[int, Design] = {}
        self._cheapest: dict[int, Design] = {}

    def at(self, interval: int) -> Design:
        if interval not in self._designs:
            self._designs[interval] = self._with_recurrences(interval)
        return self._designs[interval]

    def _with_recurrences(self, interval: int) -> Design:
        """A state must go round its layers within the interval, so those may have to be faster."""
        tried = [self._nearest(interval, {})]
        if not self.states:
            return tried[0]
        hurried = recurrent_values(self.graph, len(self.states))
        hurried.update(node.output for loop in self.loops for node in loop.nodes)
        others = {x: ii for x, ii in self.uniform(interval).items() if x not in hurried}
        work = sum(macs(node) for node in self.nodes if node.output in hurried)
        floor = ceil_div(work, MAX_MULTIPLIERS) or 1
        inner = interval
        while tried[-1].interval > interval and inner > floor and len(tried) < _RECURRENCE_TRIES:
            share = min(interval / tried[-1].interval, 1 - 0.07 * len(tried))
            inner = max(int(inner * share), floor)
            tried.append(self._nearest(inner, others))
        return min(tried, key=lambda x: max(x.interval, interval))

    def _nearest(self, interval: int, others: Intervals) -> Design:
        """The cheapest design that meets the interval, or else the fastest.

        A loop's period is known only once it is scheduled, so its stages are sped up or slowed down
        until it just meets the interval. The layers in `others` have their own intervals.
        """
        tried: dict[tuple[int, ...], Design] = {}
        floors = [
            ceil_div(sum(map(macs, x.nodes)), x.steps * MAX_MULTIPLIERS) or 1 for x in self.loops
        ]
        step_iis = tuple(max(x.step_ii_for(interval), n) for x, n in zip(self.loops, floors))
        while step_iis not in tried:
            tried[step_iis] = design = self.design({**self.uniform(interval, step_iis), **others})
            if len(tried) >= _LOOP_TRIES and any(x.interval <= interval for x in tried.values()):
                break
            changed = []
            for loop, loop_stages, step_ii, floor in zip(
                self.loops, design.network.loops, step_iis, floors
            ):
                spare = (interval // loop.steps - loop_stages.period) // loop.reductions
                if spare < 0:
                    most = step_ii if len(tried) < _LOOP_TRIES else step_ii * 3 // 4
                    step_ii = min(min(step_ii, loop_stages.busiest) + spare, most)
                elif len(tried) < _LOOP_TRIES:
                    step_ii += spare
                changed.append(max(step_ii, floor))
            step_iis = tuple(changed)
        return min(tried.values(), key=lambda x: (max(x.interval, interval), *self._rank(x)))

    def cheapest(self, interval: int) -> Design:
        """The smallest design that works, of those for this interval and for some shorter ones.

        Lanes come in whole numbers and buffers follow from them, so a shorter interval can give a
        smaller design. The search ends when the guesses for a whole octave are clearly larger.
        """
        if interval in self._cheapest:
            return self._cheapest[interval]
        best = self.at(interval)
        floor = self.lower_bound()
        tries = min(_TIGHTER_WORK // _work(best), _TIGHTER_TRIES)
        if self.loops or self.states:  # each of their designs is a search already
            tries = min(tries, 2)

        def rank(design: Design) -> tuple[bool, bool, float]:
            return design.interval > interval, not self.fits(design), self.budget.area(design.cost)

        hopeful = ii = min(interval, best.interval + 1, self.slowest + 1)
        for _ in range(_GUESSES_PER_TRY * tries):
            ii = _round_below(ii)
            if ii < max(floor, hopeful // 2) or not tries:
                break
            guess = self.budget.area(self.guess(self.uniform(ii)))
            if guess <= _HOPELESS * rank(best)[-1] + _ADAPTER_LUTS:
                tries -= 1
                best = min(best, self.at(ii), key=rank)
                hopeful = ii = min(ii, self.at(ii).interval + 1)
        self._cheapest[interval] = best
        return best

    def fits(self, design: Design) -> bool:
        is_writable = widest_stream(design.network)[1] <= MAX_BEAT_BITS
        return is_writable and not self.budget.exceeded(design.cost)

    def price(self, design: Design) -> float:
        return design.cost.price(self.budget.prices)

    def _rank(self, design: Design) -> tuple[bool, float]:
        return not self.fits(design), self.price(design)

    def _with_multipliers(self, count: int, least: int) -> int:
        """The shortest interval, from `least` on, that needs no more multipliers than given."""
        count = max(count, 2 * sum(n in self.layers or macs(n) > 0 for n in self.nodes))

        def affordable(interval: int) -> bool:
            return self.multipliers(self.uniform(interval)) <= count

        if affordable(least) or not affordable(self.slowest):  # a config can fix the lanes
            return least
        return least_good(affordable, least, self.slowest)

    def default(self) -> int:
        """The interval for a request with no speed and no part."""
        gathers = *map(_serial_cycles, self.nodes), *self.serial.values()
        ports = port_beats(self.source_graph, self.request)
        least = max(self.tallest.rows, self.largest // _DEFAULT_LANES, ports, *gathers)
        interval = self._with_multipliers(DEFAULT_MULTIPLIERS, least)
        if self.loops or self.states:
            return self.design(self.uniform(interval)).interval
        return interval

    @property
    def widest_beats(self) -> int:
        """The beats that the bulkiest tensor takes, if each is as wide as a signal can be."""
        return ceil_div(self.bulkiest.size * self.bulkiest.bounds.bits, MAX_BEAT_BITS)

    def lower_bound(self, least: int = 1) -> int:
        """A lower bound on the interval: a shorter one needs more multipliers than can fit."""
        luts = sum(map(self._least_luts, self.nodes)) / max(sum(map(macs, self.nodes)), 1)
        lanes = 4 * self.budget.limits.dsp + self.budget.limits.lut / max(luts, 0.1)
        rows = self.by_row[0].rows if self.by_row else 1
        ports = port_beats(self.source_graph, self.request)
        least = max(least, rows, ports, self.widest_beats, *self.serial.values())
        return self._with_multipliers(int(min(lanes, MAX_MULTIPLIERS)), least)

    def _least_luts(self, node: Node) -> float:
        """The fewest LUTs that could do a node's MACs in one cycle."""
        if isinstance(node.op, Conv) and self.tiles.can_be_tiled(node):
            return least_luts(self.graph, node)
        return macs(node) * max(self.partial_products[node] / 2, 1)

    def fastest(self) -> int:
        """The shortest interval whose design fits, or `slowest` if none does."""

        def seems_to_fit(interval: int) -> bool:
            return not self.budget.exceeded(self.guess(self.uniform(interval)))

        least = self.lower_bound()
        interval = least_good(seems_to_fit, least, max(self.slowest, least), 0.02)
        growth = 1.03
        while not self.fits(self.at(interval)) and interval < self.slowest:
            interval = min(math.ceil(interval * growth), self.slowest)
            growth = growth**2
        # `guess` overestimates sparse weights, so try whole designs at shorter intervals too.
        if (sooner := interval * 5 // 6) >= least and self.fits(self.at(sooner)):
            interval = least_good(lambda n: self.fits(self.at(n)), least, sooner, 0.04)
        exact = self.at(interval).interval
        return exact if least <= exact < interval and self.fits(self.at(exact)) else interval

    def for_latency(self, interval: int, limit: int) -> list[Design]:
        """Search for a latency of at most `limit`, and return all designs that were tried.

        All layers are sped up until the limit is met. Then those with slack are slowed down again.
        """
        floor = self.lower_bound()
        ii = interval
        tried = [self.at(interval)]
        while ii > floor and self.fits(tried[-1]) and tried[-1].latency > limit:
            ii = max(ii * 2 // 3, floor)
            tried.append(self.at(ii))
        # A faster start leaves slack in the cheap layers, which lets the costly ones be slower.
        starts = dict.fromkeys([ii, max(ii // 2, floor)] if self.fits(tried[-1]) else [ii])
        soon = (n for n in starts if self.at(n).latency <= limit)
        return tried + [self._relaxed(self.at(n), interval, limit) for n in soon]

    def _relaxed(self, design: Design, interval: int, limit: int) -> Design:
        """Slow layers down, the costliest first, as long as the latency stays within `limit`."""
        intervals = dict(design.intervals)
        prices = Counter[Value]()
        tries = _RELAXING_WORK // _work(design)
        for stage, node in design.network.nodes.items():
            prices[node.output] += round(stage.cost.price(self.budget.prices))
        for x in sorted(intervals, key=lambda x: -prices[x]):
            slower = interval
            while slower > 1.1 * intervals[x] and tries >= 0:
                trial = self.design({**intervals, x: slower})
                tries -= 1
                better = self._rank(trial) <= self._rank(design)
                better &= trial.interval <= max(interval, design.interval)
                # The lower bound is quick, and spares most trials the exact latency.
                better = better and latency(trial.network, unbounded=True) <= limit
                if better and trial.latency <= limit:
                    intervals[x] = slower
                    design = trial
                slower = math.isqrt(slower * intervals[x])
        return design
