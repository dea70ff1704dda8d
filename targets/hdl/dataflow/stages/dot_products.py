"""The multipliers of a convolution: each output lane's sum of operands times weights."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from hwexport.ir.bounds import width
from hwexport.targets.hdl.rtl.cascades import Cascades
from hwexport.targets.hdl.rtl.datapath import Datapath, Num, R, T
from hwexport.targets.hdl.rtl.distributed import Pairs, suits_pairs
from hwexport.targets.hdl.rtl.products import SharedDsp, Terms, in_fabric, multiply, suits_own_dsp

SPARSE_BITS = 3
"""With weights this narrow, many lanes hold only zeros, and each lane is built for its own."""
_BUNDLE = 6
"""LUT products are built this many at a time, since two or three of them may share a LUT."""

Weights = Sequence[Sequence[Num]]
"""Indexed by operand, then output lane."""


def _own(dp: Datapath, weight: Num) -> Num:
    """A copy with registers of its own, and its declared shape."""
    return dp.number(weight.lo, weight.hi, weight.wire, weight.name, weight.level, weight.time)


@dataclass(frozen=True)
class LaneProducts:
    """The first `in_dsps` operands are multiplied in DSPs, and the rest in LUTs."""

    dsp: SharedDsp
    packs: Sequence[range]
    """The output lanes that share each DSP. Only the last pack can be smaller."""
    in_dsps: int
    uniform: bool
    """Whether all weights have one range, so that a dry run needs to price only one lane."""

    def each(self, dp: Datapath, items: Sequence[T], make: Callable[[T], R]) -> list[R]:
        return dp.each(items, make) if self.uniform else list(map(make, items))

    def sums(self, dp: Datapath, xs: Sequence[Num], weights: Weights, first: int) -> list[Num]:
        """The sum of each lane, with the offsets of `SharedDsp.multiply`.

        The lanes are named from `first` on.
        """
        level = max(dp.level_for(xs, dp.fabric.adder_delay(8)), 1)
        xs = [dp.at(x, level) for x in xs]
        full = [pack for pack in self.packs if len(pack) == len(self.packs[0])]

        def equal_packs(packs: Sequence[range]) -> list[Num]:
            count = len(packs[0])
            alone = count == 1 and self.uniform
            narrow = alone and not suits_own_dsp(self.dsp.x, self.dsp.weights, dp.fabric.family)
            split = 0 if narrow else self.in_dsps
            dp.prefix = f"out{first + packs[0].start}_"
            in_dsps = self._in_dsps(dp, xs[:split], count, level)
            in_luts = self._in_luts(dp, xs[split:])

            def pack_sums(pack: range) -> list[Num]:
                dp.prefix = f"out{first + pack.start}_"
                found = in_dsps([own[pack.start : pack.stop] for own in weights[:split]])
                totals = []
                for lane, terms in zip(pack, found):
                    dp.prefix = f"out{first + lane}_"
                    terms.extend(in_luts([own[lane] for own in weights[split:]]))
                    totals.append(terms.total(dp))
                return totals

            return [x for part in self.each(dp, packs, pack_sums) for x in part]

        return [x for packs in (full, self.packs[len(full) :]) if packs for x in equal_packs(packs)]

    def _in_dsps(
        self, dp: Datapath, xs: Sequence[Num], count: int, level: int
    ) -> Callable[[Weights], list[Terms]]:
        """Build what all packs of `count` lanes share. The result builds one pack's terms."""
        cascades = Cascades(self.dsp, count, len(xs), dp.fabric)
        if self.uniform and cascades.runs:
            staggered = cascades.staggered(dp, xs, level)
            return lambda weights: [
                Terms(list(lane)) for lane in zip(*cascades.sums(dp, staggered, weights, level))
            ]

        def separately(weights: Weights) -> list[Terms]:
            def products(n: int) -> list[Terms]:
                if count == 1:
                    return [multiply(dp, xs[n], _own(dp, weights[n][0]), dsp=True)]
                return [Terms([p]) for p in self.dsp.multiply(dp, xs[n], weights[n])]

            sums = [Terms() for _ in range(count)]
            for parts in self.each(dp, range(len(xs)), products):
                for terms, part in zip(sums, parts):
                    terms.extend(part)
            return sums

        return separately

    def _in_luts(self, dp: Datapath, xs: Sequence[Num]) -> Callable[[Sequence[Num]], Terms]:
        """Build what all lanes share. The result builds one lane's terms from its weights."""
        dense = self.uniform and width(*self.dsp.weights) > SPARSE_BITS
        if dense and suits_pairs(self.dsp.x, len(xs), dp.fabric.family):
            pairs = Pairs.of(dp, xs)
            return lambda weights: pairs.times(dp, [_own(dp, weight) for weight in weights])

        def bundle(weights: Sequence[Num], start: int) -> Terms:
            indices = range(start, min(start + _BUNDLE, len(xs)))
            return in_fabric(dp, [(xs[n], _own(dp, weights[n])) for n in indices])

        def separately(weights: Sequence[Num]) -> Terms:
            starts = range(0, len(xs) - _BUNDLE + 1, _BUNDLE)
            terms = Terms()
            for part in self.each(dp, starts, partial(bundle, weights)):
                terms.extend(part)
            terms.extend(bundle(weights, len(starts) * _BUNDLE))
            return terms

        return separately
