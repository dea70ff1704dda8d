"""A random model under construction, in which onnxruntime runs each node as it is added.

So a rule needs no shape arithmetic, can read the range of its operands, and may try anything: what
onnxruntime rejects is undone.
"""

import math
import random

import numpy as np
import onnx
from onnx import helper

from hwexport.frontend.nodes import reads
from tests.support.builder import Net, oracle

SAMPLES = 12
SIZES = 1, 1, 2, 2, 3, 3, 4, 5, 6, 7, 8, 9, 13, 16, 17, 33


class Discard(Exception):
    """The step is not valid, or of no use."""


class Tensor(str):
    """A name with its values, as [sample, *shape]."""

    def __new__(cls, name, data):
        self = super().__new__(cls, name)
        self.data = data
        self.shape = data.shape[1:]
        self.dtype = data.dtype
        self.rank, self.size = len(self.shape), math.prod(self.shape)
        return self

    @property
    def peak(self):
        return float(np.abs(self.data.astype(np.float64)).max()) or 1.0


def value_info(name, data):
    element = helper.np_dtype_to_tensor_dtype(data.dtype)
    return helper.make_tensor_value_info(name, element, data.shape[1:])


class Draft(Net):
    def __init__(self, seed, largest):
        """No tensor has more than `largest` elements."""
        self.r = random.Random(seed)
        self.largest = largest
        self.tensors = {}
        super().__init__(f"hunt{seed}", self.pick(9, 10, 11, 13, 13, 17, 18, 19, 20, 21, 23, 23))
        self.extreme = self.odds(0.25)

    def pick(self, *items):
        return self.r.choice(items)

    def odds(self, share=0.5):
        return self.r.random() < share

    def each(self, count, *items):
        return [self.pick(*items) for _ in range(count)]

    def axis(self, x):
        if not x.rank:
            raise Discard
        return self.r.randrange(-x.rank * (self.opset >= 11), x.rank)

    def axes(self, x):
        if not x.rank:
            raise Discard
        chosen = self.r.sample(range(x.rank), self.r.randint(1, x.rank))
        return [a - x.rank * (self.opset >= 11 and self.odds()) for a in chosen]

    def narrower(self, shape):
        """A shape that broadcasts to `shape`."""
        return [self.pick(1, n, n) for n in shape][self.r.randint(0, len(shape)) * self.odds() :]

    def numbers(self, *shape, size=1.0):
        """Weights as training leaves them, and in an extreme model, as it should not."""
        w = self.rng.uniform(-1, 1, shape)
        rows = (*shape[:1], *[1] * len(shape[1:]))
        plain = "plain", "plain", "plain", "sparse", "ternary", "positive"
        match self.pick(*plain, *("rows", "outlier", "dead", "scaled", "alike") * self.extreme):
            case "sparse":
                w = w * (self.rng.random(shape) < 0.3)
            case "ternary":
                w = np.rint(w)
            case "positive":
                w = np.abs(w)
            case "rows":
                w = w * 10 ** self.rng.uniform(-4, 3, rows)
            case "outlier":
                w = w * np.where(self.rng.random(shape) < 0.05, 1000, 1)
            case "dead":
                w = w * self.rng.choice([0, 1e-30, 1, 1], rows)
            case "scaled":
                w = w * self.pick(1e-6, 1e-3, 1e3, 1e6)
            case "alike":
                w = np.full(shape, self.pick(-1.0, 0.0, 1.0))
        return np.asarray(w * size)

    def weights(self, *shape, fan_in=None):
        return self.numbers(*shape, size=np.sqrt(3 / (fan_in or math.prod(shape[1:]))))

    def source(self, shape=None, dtype=None, kind=None):
        """A new input. Floats can be of a `kind` that sensors and tables give."""
        while shape is None or math.prod(shape) > self.largest:
            rank = self.pick(1, 2, 2, 3, 3, 4, 4, 4, 4, 5)
            shape = [self.pick(1, 1, 1, 2, 3), *self.each(rank - 1, *SIZES)]
        dtype = np.dtype(dtype or self.pick(*["f4"] * 12, "u1", "i1", "i2", "i4", "i8", "?"))
        size = SAMPLES, *shape
        if dtype.kind == "f":
            lo, hi = self.pick((-1, 1), (-1, 1), (0, 1), (-3, 0.5), (2, 3), (0, 255), (-0.01, 0.01))
            data = self.rng.uniform(lo, hi, size)
            data = np.rint(4 * data) / 4 if hi >= 1 and self.odds(0.2) else data
            match kind or self.pick(*["plain"] * 9, "offset", "units", "tails"):
                case "offset":
                    data = self.rng.normal(self.pick(273, 101325), 2, size)
                case "units":
                    data = data * 10 ** self.rng.uniform(-3, 4, shape[-1:])
                case "tails":
                    data = self.rng.standard_t(2, size) * hi
                case "flags":
                    data = self.rng.random(size) < 0.7
        else:
            reach = 1 if dtype.kind == "b" else min(self.pick(3, 100, 255), np.iinfo(dtype).max)
            data = self.rng.randint(-reach * (dtype.kind == "i"), reach + 1, size)
        x = Tensor(f"x{len(self.inputs)}", data.astype(dtype))
        self.inputs.append(value_info(x, x.data))
        self.tensors[x] = x
        return x

    def partner(self, x):
        """An operand for `x`: an earlier tensor, a new input or a constant."""

        def fits(y):
            pairs = zip(x.shape[::-1], y.shape[::-1])
            return y.dtype == x.dtype and all(a == b or 1 in (a, b) for a, b in pairs)

        if self.odds(0.55):
            return self.pick(*filter(fits, self.tensors.values()))
        if self.odds(0.3) and len(self.inputs) < 3:
            return self.source(self.narrower(x.shape), x.dtype)
        if x.dtype.kind == "f":
            return self.const(self.numbers(*self.narrower(x.shape), size=x.peak), x.dtype)
        return self.const(self.rng.choice(x.data.ravel(), self.narrower(x.shape)), x.dtype)

    def twin(self, x):
        """A tensor of the same shape and type, which may be `x`."""
        return self.pick(
            *(y for y in self.tensors.values() if (y.shape, y.dtype) == (x.shape, x.dtype))
        )

    def cast(self, x, dtype):
        if x.dtype == dtype:
            return x
        return self.op("Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def ranked(self, x, rank):
        """`x`, reshaped if it has another rank."""
        if x.rank == rank:
            return x
        shape = []
        rest = x.size
        for axis in range(rank - 1):
            divisors = [n for n in range(1, rest + 1) if rest % n == 0 and n * n <= 2 * rest]
            shape.append(1 if not axis and self.odds(0.8) else self.pick(*divisors))
            rest //= shape[-1]
        return self.op("Reshape", x, self.ints(*shape, rest))

    def within(self, x, lo, hi):
        """`x`, scaled and shifted if its values leave a range."""
        least = float(x.data.min())
        most = float(x.data.max())
        if lo <= least and most <= hi:
            return x
        gain = min((hi - lo) / (most - least or 1), 1)
        return self.op("Add", self.op("Mul", x, gain), lo - least * gain)

    def op(self, op_type, *inputs, results=None, domain="", function=None, **settings):
        """A setting becomes an attribute or an input, or is left out, as the opset has it.

        `function` is the node's body, if onnxruntime does not know the operator.
        """
        inputs = list(inputs)
        settings = {k: v for k, v in settings.items() if v is not None}
        if not domain and onnx.defs.has(op_type):
            if not onnx.defs.has(op_type, self.opset):
                raise Discard
            schema = onnx.defs.get_schema(op_type, self.opset)
            for place, formal in enumerate(schema.inputs):
                if formal.name in settings:
                    item = np.asarray(settings[formal.name])
                    inputs += [""] * (place - len(inputs))
                    inputs.append(self.const(item, "f4" if item.dtype.kind == "f" else item.dtype))
            settings = {k: v for k, v in settings.items() if k in schema.attributes}
        super().op(op_type, *inputs, results=results, domain=domain, **settings)
        node = self.nodes[-1]
        if function:
            function.name = op_type
            function.domain = domain
            function.overload = node.overload = node.name
            self.functions.append(function)
        made = self._evaluate(node, [function] if function else [])
        return made if results else made[0]

    def _evaluate(self, node, functions):
        alone = Net(opset=self.opset)
        needs = reads(node)
        feeds = {name: self.tensors[name].data for name in needs if name in self.tensors}
        feeds = feeds or {"x0": self.tensors["x0"].data}
        alone.nodes = [node]
        alone.functions = functions
        alone.inputs = [value_info(*item) for item in feeds.items()]
        alone.constants = [c for c in self.constants if c.name in needs]
        try:
            results = oracle(alone.model(list(node.output)), feeds)
        except Exception as error:  # onnxruntime's have no common base
            raise Discard(error) from None
        made = [Tensor(*item) for item in results.items()]
        for y in made:
            if not 0 < y.size <= self.largest or y.rank > 6 or not 1e-9 < y.peak < 1e9:
                raise Discard
            self.tensors[y] = y
        return made

    def attempt(self, rule, x):
        """The rule's result, or None if the model is as it was."""
        parts = self.inputs, self.nodes, self.constants, self.functions
        lengths = list(map(len, parts))
        tensors = dict(self.tensors)
        try:
            y = rule(self, x)
            if y in tensors or (np.all(y.data == y.data[0]) and self.odds(0.95)):
                raise Discard
        except Discard:
            for part, length in zip(parts, lengths):
                del part[length:]
            self.tensors = tensors
            return None
        return y
