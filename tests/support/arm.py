"""Checks Arm exports in the emulator, and draws image networks that suit strips.

`python -m tests.support.arm KIND FIRST COUNT` checks many seeds of `networks`, `graphs` or `hunt`.
"""

import logging
import random
import sys
import tempfile
from pathlib import Path

import numpy as np

import hwexport
from hwexport.bundle.folder import read_hwx
from hwexport.ir.bounds import Bounds, IRError
from hwexport.ir.graph import Builder, Value
from hwexport.ir.ops.movement import Concat, Take
from hwexport.ir.ops.pointwise import Rescale
from hwexport.ir.ops.reductions import Conv, Pool
from hwexport.ir.ops.window import WindowAxis
from tests.support.random_graphs import random_graph
from tests.support.random_scans import random_scan
from tests.support.targets import save_graph

ARM = "cortex-m4", "neon"
_RANGES = (0, 255), (0, 255), (-128, 127), (-128, 127), (0, 15), (-4096, 4095), (0, 65535)


class Network:
    """Layers whose results spread over their range, so that a wrong operand shows."""

    def __init__(self, seed, shape, limits=(0, 255)):
        self.r = random.Random(seed)
        self.arrays = np.random.default_rng(seed)
        self.b = Builder(integer=True)
        self.input = Value(shape, Bounds.of(*limits).per_channel(shape))
        self._codes = {self.input: self.arrays.integers(*limits, (2, *shape), endpoint=True)}

    def add(self, op, *operands):
        y = self.b.add(op, *operands)
        self._codes[y] = op.evaluate(*(self._codes[x] for x in operands))
        return y

    def scaled(self, *operands, limits=(0, 255)):
        total = sum(self._codes[x] for x in operands).reshape(-1, operands[0].channels)
        lo, hi = limits
        shift = np.ceil(np.log2(np.maximum(np.ptp(total, 0) / (hi - lo), 1))).astype(np.int64)
        bias = ((lo + hi) // 2 << shift) - total.mean(0).astype(np.int64)
        ones = tuple(np.array(1) for _ in operands)
        return self.add(Rescale(ones, bias, shift, np.array(lo), np.array(hi)), *operands)

    def conv(self, x, outputs, window, groups=1, pad_value=0, bits=8):
        shape = outputs, np.prod([axis.kernel for axis in window], dtype=int), x.channels // groups
        weights = self.arrays.integers(-(1 << bits - 1), 1 << bits - 1, shape)
        return self.add(Conv(weights, window, groups, pad_value), x)

    def finish(self, *outputs):
        return self.b.finish([self.input], outputs)


def same(kernel, stride=1):
    return (WindowAxis(kernel, stride, 1, kernel // 2, kernel // 2),) * 2


def _axis(r):
    kernel = r.choice([1, 1, 2, 3, 3, 3, 5])
    pads = r.choice([(0, 0), (kernel // 2,) * 2, (kernel // 2,) * 2, (0, 1), (3, 2)])
    return WindowAxis(kernel, r.choice([1, 1, 1, 2, 3]), r.choice([1, 1, 1, 2]), *pads)


def _layer(n, x, earlier):
    r = n.r
    window = tuple(_axis(r) for _ in range(r.choice([2, 2, 2, 2, 2, 1, 0])))
    pad_value = r.choice([0, x.bounds.min, r.randint(x.bounds.min, x.bounds.max)])
    limits = r.choice(_RANGES)
    twins = [other for other in earlier if other.shape == x.shape]
    match r.choice(["conv", "conv", "conv", "depthwise", "pool", "residual", "concat", "flip"]):
        case "conv":
            groups = r.choice([1, 1, 1, 1, np.gcd(x.channels, 2).item()])
            outputs = groups * r.choice([1, 3, 4, 8, 12, 16, 24])
            y = n.conv(x, outputs, window, groups, pad_value, r.choice([8] * 9 + [12]))
        case "depthwise":
            y = n.conv(x, x.channels * r.choice([1, 1, 1, 2]), window, x.channels, pad_value)
        case "pool":
            y = n.add(Pool(r.choice(["max", "sum"]), window, pad_value), x)
        case "residual":
            y = n.conv(x, x.channels, same(3), r.choice([1, x.channels]), pad_value)
            return n.scaled(y, r.choice(twins), limits=limits)
        case "concat":
            return n.add(Concat(3), x, r.choice(twins))
        case _:  # an operand that is not read line by line
            flipped = n.add(Take(1, np.arange(x.shape[1])[::-1]), r.choice(twins))
            return n.scaled(n.conv(x, x.channels, same(1)), flipped, limits=limits)
    return n.scaled(y, limits=limits)


def random_network(seed, layers=7):
    r = random.Random(seed)
    shape = r.choice([1, 1, 2]), r.randint(12, 40), r.randint(1, 14), r.choice([1, 2, 3, 4, 8])
    n = Network(seed, shape, r.choice(_RANGES))
    values = [n.input]
    while len(values) <= layers:
        try:
            y = _layer(n, values[-1], values[-3:])
        except IRError:  # the window does not fit
            continue
        if y.size < 20_000:
            values.append(y)
    return n.finish(*dict.fromkeys([values[-1], *r.sample(values[1:], seed % 4 == 0)]))


def check_arm(path, cpus=ARM, samples=8):
    """Exports an `.hwx` file, and verifies it on each emulated core. Gives the last verdict."""
    for cpu in cpus:
        hwexport.c(path, path.parent / cpu, cpu=cpu)
        verdict = hwexport.verify(path.parent / cpu, samples=samples)
        assert verdict["passed"], verdict
    return verdict


def _drawn(kind, seed, folder):
    if kind == "hunt":
        from tests.hunt.cases import draw
        from tests.hunt.checks import check

        case = draw(seed)
        case.choices["c"] = ["cortex-m4"]
        check(case, folder, last="c")
        return folder / "model.hwx"
    if kind == "networks":
        return save_graph(random_network(seed), folder)
    return save_graph(random_scan(seed) if seed % 5 == 0 else random_graph(seed), folder)


def main(kind, first, count, *cpus):
    """The strips also run as plain C, under the sanitizers."""
    from tests.support.native import check_c

    logging.getLogger("hwexport").addHandler(logging.NullHandler())
    failed = []
    for seed in range(int(first), int(first) + int(count)):
        print(seed, end=" ", flush=True)
        with tempfile.TemporaryDirectory() as work:
            try:
                path = _drawn(kind, seed, Path(work))
                check_arm(path, cpus or ARM)
                if kind != "hunt":  # which has done so
                    check_c(read_hwx(path), "cortex-m4")
                    check_c(read_hwx(path), "portable")
            except Exception as error:
                print(repr(error)[:1500])
                failed.append(seed)
    print("Failed:", failed)
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
