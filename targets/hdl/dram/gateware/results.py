"""What follows each column of the array: its accumulators, and the rescale of their results.

The stages count from the column's sum or products:

0. Take the weights' offset out of each term.
1. Accumulate, and collect the addend's planes.
2. Choose the operands: the sum and its factor, and in a later cycle the addend and its own.
3. Multiply, add to the bias, and then shift, round and clamp.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from amaranth import hdl

from hwexport.ir.bounds import width
from hwexport.targets.hdl.devices.cost import Cost
from hwexport.targets.hdl.devices.families import Fabric
from hwexport.targets.hdl.dram.engine import SharedEngine
from hwexport.targets.hdl.dram.gateware.wires import SharedModule
from hwexport.targets.hdl.dram.layers import Range
from hwexport.targets.hdl.rtl import arithmetic as arith
from hwexport.targets.hdl.rtl.datapath import Datapath, Num
from hwexport.targets.hdl.rtl.logic import Wire, fit, span
from hwexport.targets.hdl.rtl.products import multiply

OPERAND_STAGE = 2
_FINISHING = "shift", "even", "lo", "hi"


@dataclass(frozen=True)
class ResultLane:
    engine: SharedEngine
    fabric: Fabric
    dsp: bool

    def _range(self, *keys: str) -> Range:
        own = [self.engine.ranges[key] for key in keys[: 1 + (self.engine.addend_planes > 0)]]
        return min(lo for lo, _ in own), max(hi for _, hi in own)

    @property
    def _has_maximum(self) -> bool:
        return any(layer.sweep.kind == "max" for layer in self.engine.layers)

    def _product(self, dp: Datapath, value: Wire, factor: Wire) -> tuple[Num, int]:
        a = dp.number(*self._range("sum", "addend"), value, "value")
        b = dp.number(*self._range("factor", "addend_factor"), factor, "factor")
        (product,), level = dp.results([multiply(dp, a, b, self.dsp).total(dp)])
        return arith.materialize(dp, product), level

    def _result(self, dp: Datapath, wire: Wire, constants: Mapping[str, Wire]) -> tuple[Num, int]:
        ranges = self.engine.ranges

        def constant(key: str, beside: Num) -> Num:
            """One that holds for the whole layer needs no registers to keep up."""
            level = 0 if key in self.engine.streamed else beside.level
            return dp.number(*ranges[key], constants.get(key), key, level)

        total = dp.number(*ranges["total"], wire, "total")
        shift = constant("shift", total)
        lo, hi = ranges["quotient"]
        quotient = arith.shift_right(dp, total, shift, lo, hi)
        if ranges["even"][1]:

            def is_tie(even: Wire, x: Wire, amount: Wire) -> Wire:
                bits = fit(x, hdl.unsigned(shift.hi))
                return even & ~hdl.Cat(bit & (amount > n) for n, bit in enumerate(bits)).any()

            delay = self.fabric.delays.lut
            operands = [constant("even", total), total, shift]
            tie = dp.apply(is_tie, operands, 0, 1, 3 * delay, "tie", gate=shift.hi)
            quotient = dp.apply(
                lambda x, clears: fit(hdl.Cat(x[0] & ~clears, x[1:]), x.shape()),
                [quotient, tie],
                lo & ~1,
                hi,
                delay,
                "rounded",
                gate=1,
            )
        (quotient,) = dp.registered([quotient])
        clamped = arith.clamp(dp, quotient, constant("lo", quotient), constant("hi", quotient))
        (result,), level = dp.results([clamped])
        return result, level

    @cached_property
    def _dry_run(self) -> tuple[Datapath, int, int]:
        engine = self.engine
        dp = Datapath(self.fabric)
        levels = self._product(dp, None, None)[1], self._result(dp, None, {})[1]
        sums = width(*engine.ranges["sum"])
        total = width(*engine.ranges["total"])
        operands = width(*self._range("sum", "addend"))
        operands += width(*self._range("factor", "addend_factor"))
        terms = sums + (engine.slide - 1) * (2 * engine.bits + 1)
        adders = sums + (engine.slide - 1) * width(*engine.partial_range) + total
        dp.resources.add(
            lut=terms + 2 * adders + operands + 2 * engine.bits * self._has_maximum,
            ff=terms + adders + operands + sum(engine.streamed.values()),
        )
        dp.resources.add(ff=(2 + engine.addend_planes) * engine.bits)
        return dp, *levels

    @property
    def cost(self) -> Cost:
        return Cost.of(self._dry_run[0].resources.amounts, self.fabric.family)

    @property
    def slowest(self) -> float:
        adder = self.fabric.adder_delay(width(*self.engine.ranges["total"]))
        return max(self._dry_run[0].slowest, self.fabric.delays.lut + adder)

    @property
    def total_stage(self) -> int:
        """The stage in which the product is added."""
        return OPERAND_STAGE + 1 + self._dry_run[1]

    @property
    def result_stage(self) -> int:
        return self.total_stage + 1 + self._dry_run[2]

    def _accumulated(self, module: SharedModule, x: Wire) -> Wire:
        engine = self.engine
        bits = engine.bits
        wide = 2 * bits + engine.lanes.bit_length()
        dense = module.input("dense", 1)
        chain = module.input("chain", engine.slide)
        adds = module.input("adds", 1)
        first = module.input("first", 1)
        products = [module.input(f"product{n}", 2 * bits) for n in range(engine.slide)]
        products[0] = hdl.Mux(dense, module.input("sum", wide), products[0])
        surplus = [hdl.Mux(dense, module.input("x_sum", wide - bits), x), *[x] * (engine.slide - 1)]
        passed = hdl.C(0, 1)
        lower = passed
        for n in reversed(range(engine.slide)):
            upper = products[n][bits - 1 :] - surplus[n]
            term = module.register(
                hdl.Cat(products[n][: bits - 1], upper).as_signed(), 1, f"term{n}"
            )
            shape = span(*(engine.partial_range if n else engine.ranges["sum"]))
            total = hdl.Signal(shape, name=f"accumulator{n}", reset_less=True)
            start = hdl.Mux(first, hdl.Mux(chain[n], passed, 0), total)
            module.load(total, start + term, adds)
            passed = total
            lower = total if n == engine.pair_width else lower
        if engine.pair_width:
            passed = hdl.Mux(module.input("is_lower", 1), lower, passed)
        if not self._has_maximum:
            return passed
        candidate = module.register(x, 1, "candidate")
        greatest = hdl.Signal(bits, name="greatest", reset_less=True)
        module.load(greatest, candidate, adds & (first | (candidate > greatest)))
        return hdl.Mux(module.input("maximum", 1), greatest, passed)

    def _addend(self, module: SharedModule, x: Wire) -> Wire:
        loads = module.input("plane", self.engine.addend_planes)
        plane = module.register(x, 1, "addend_plane")
        return hdl.Cat(
            module.register(hdl.Mux(load, plane, 0), load | loads[0], f"addend{n}")
            for n, load in enumerate(loads)
        )

    def _constants(self, module: SharedModule) -> dict[str, Wire]:
        """A group's constants are taken over stage by stage, as its first result comes near."""
        engine = self.engine
        loads = {key: module.input(f"takes_{key}", 1) for key in ("factor", "bias", "shift")}
        loads |= {"addend_factor": loads["factor"]} | dict.fromkeys(_FINISHING, loads["shift"])
        constants = {}
        for key, load in loads.items():
            given = module.input(f"next_{key}", span(*engine.ranges[key]))
            constants[key] = module.register(given, load, key) if key in engine.streamed else given
        return constants

    def module(self, name: str) -> SharedModule:
        engine = self.engine
        module = SharedModule(
            name,
            [
                "The accumulators and the rescale of one output channel of the engine.",
                f"A result comes {self.result_stage} cycles after its last term or addend.",
            ],
        )
        x = module.input("x", engine.bits)
        constants = self._constants(module)
        value = self._accumulated(module, x)
        factor = constants["factor"]
        if engine.addend_planes:
            is_addend = module.input("is_addend", 1)
            value = hdl.Mux(is_addend, self._addend(module, x), value)
            factor = hdl.Mux(is_addend, constants["addend_factor"], factor)
        operands = module.register(value, 1, "value"), module.register(factor, 1, "chosen_factor")
        product, _ = self._product(Datapath(self.fabric, module), *operands)
        total = hdl.Signal(span(*engine.ranges["total"]), name="total", reset_less=True)
        start = hdl.Mux(module.input("restarts", 1), constants["bias"], total)
        module.load(total, start + product.wire, module.input("totals", 1))
        result, level = self._result(Datapath(self.fabric, module), total, constants)
        assert self.total_stage + 1 + level == self.result_stage
        module.output("result", fit(result.wire, hdl.unsigned(engine.result_planes * engine.bits)))
        return module
