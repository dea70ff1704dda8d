"""The engine's array: each column multiplies a word of inputs by its own word of weights.

Both are unsigned. The columns come in tiles of two where one DSP can hold two products.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from amaranth import hdl

from hwexport.targets.hdl.devices.cost import Cost
from hwexport.targets.hdl.devices.families import Fabric
from hwexport.targets.hdl.dram.engine import SharedEngine
from hwexport.targets.hdl.dram.gateware.wires import SharedModule
from hwexport.targets.hdl.rtl import arithmetic as arith
from hwexport.targets.hdl.rtl.datapath import Datapath, Num
from hwexport.targets.hdl.rtl.logic import Wire, fit, split
from hwexport.targets.hdl.rtl.products import multiply


def _partial_product(digit: Wire, x: Wire, triple: Wire) -> Wire:
    return hdl.Mux(digit[1], hdl.Mux(digit[0], triple, x.shift_left(1)), hdl.Mux(digit[0], x, 0))


def _in_luts(dp: Datapath, weight: Num, x: Num, triple: Num) -> Num:
    """Radix 4, with 3x given. On 6-input LUTs, each partial product shares its adder's LUTs."""
    fabric = dp.fabric
    total = dp.constant(0)
    for place in range(0, weight.bits, 2):
        level = max(dp.level_for([total], fabric.adder_delay(triple.bits + 2)), x.level)
        digit = arith.low_bits(dp, arith.floor_shift(dp, dp.at(weight, level), place), 2)
        is_fused = place > 0 and fabric.family.fuses_counters
        row = dp.apply(
            _partial_product,
            [digit, dp.at(x, level), dp.at(triple, level)],
            0,
            triple.hi,
            0 if is_fused else fabric.delays.lut,
            "partial_product",
            lut=triple.bits * (0.6 if is_fused else 1 if fabric.family.fuses_counters else 2),
        )
        total = arith.add(dp, total, row << place)
    return arith.within(dp, total, 0, weight.hi * x.hi)


@dataclass(frozen=True)
class ColumnTile:
    engine: SharedEngine
    fabric: Fabric
    in_dsps: int
    """How many of its lanes multiply in DSPs."""

    @property
    def columns(self) -> int:
        return 2 if 3 * self.engine.bits < self.fabric.family.dsp[0] else 1

    @property
    def count(self) -> int:
        return self.engine.columns // self.columns

    def _products(self, dp: Datapath, x: Num, weights: Sequence[Num]) -> list[Num]:
        bits = self.engine.bits
        if len(weights) == 1:
            return [multiply(dp, weights[0], x, dsp=True).total(dp)]
        hi = x.hi << 2 * bits | x.hi
        both = dp.apply(lambda a, b: hdl.Cat(a, hdl.C(0, bits), b), weights, 0, hi, 0, "weights")
        word = multiply(dp, both, x, dsp=True).total(dp)
        parts = arith.low_bits(dp, word, 2 * bits), arith.floor_shift(dp, word, 2 * bits)
        return [arith.within(dp, part, 0, x.hi**2) for part in parts]

    def _describe(
        self, dp: Datapath, x_word: Wire, triple_word: Wire, weight_words: Sequence[Wire]
    ) -> tuple[list[list[Num]], list[Num]]:
        """Each column's products and its sum. The weights come at level 0, the inputs at 1."""
        lanes = self.engine.lanes
        bits = self.engine.bits
        hi = (1 << bits) - 1

        def numbers(word: Wire, hi: int, name: str, level: int) -> list[Num]:
            wires = split(word, hdl.unsigned(hi.bit_length())) if dp.logic else [None] * lanes
            return [dp.number(0, hi, x, f"{name}{n}", level) for n, x in enumerate(wires)]

        weights = (numbers(word, hi, f"weight{n}_", 0) for n, word in enumerate(weight_words))
        operands = zip(numbers(x_word, hi, "x", 1), numbers(triple_word, 3 * hi, "triple", 1))
        by_lane = []
        for lane, ((x, triple), *own) in enumerate(zip(operands, *weights)):
            own = [dp.at(weight, 1) for weight in own]
            if lane < self.in_dsps:
                by_lane.append(self._products(dp, x, own))
            else:
                by_lane.append([_in_luts(dp, weight, x, triple) for weight in own])
        level = dp.level_for([x for own in by_lane for x in own], float("inf"))
        products = [[dp.at(x, level) for x in column] for column in zip(*by_lane)]
        return products, dp.registered([arith.total(dp, column) for column in products])

    @cached_property
    def _dry_run(self) -> tuple[Datapath, int, int]:
        dp = Datapath(self.fabric)
        products, sums = self._describe(dp, None, None, [None] * self.columns)
        return dp, products[0][0].level, sums[0].level

    @property
    def cost(self) -> Cost:
        return Cost.of(self._dry_run[0].resources.amounts, self.fabric.family)

    @property
    def slowest(self) -> float:
        return self._dry_run[0].slowest

    @property
    def product_level(self) -> int:
        return self._dry_run[1]

    @property
    def sum_level(self) -> int:
        return self._dry_run[2]

    def module(self, name: str, gives_products: bool) -> SharedModule:
        """Depthwise layers use the products of the first columns, and not their sums."""
        engine = self.engine
        module = SharedModule(
            name,
            [
                f"{self.columns} column(s) of the engine, each of {engine.lanes} multipliers, "
                f"of which {self.in_dsps} are in DSPs. triple is 3 * x.",
                f"x comes 1 cycle after the weights, the products {self.product_level}, "
                f"and the sums {self.sum_level}.",
            ],
        )
        x = module.input("x", engine.word_bits)
        triple = module.input("triple", engine.lanes * (engine.bits + 2))
        weights = [module.input(f"weights{n}", engine.word_bits) for n in range(self.columns)]
        products, sums = self._describe(Datapath(self.fabric, module), x, triple, weights)
        assert sums[0].level == self.sum_level
        for n, (own, total) in enumerate(zip(products, sums)):
            module.output(f"sum{n}", total.wire)
            for lane, product in enumerate(own[: engine.columns * gives_products]):
                module.output(
                    f"product{n}_{lane}", fit(product.wire, hdl.unsigned(2 * engine.bits))
                )
        return module
