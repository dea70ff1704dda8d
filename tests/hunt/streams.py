"""Random models of a signal, for `--continuous`. The oracle is onnxruntime on the whole signal.

Some layers look ahead. A model with one of those must be refused, and by that layer's name.
"""

import math
import random
import re

import numpy as np
import pytest

import hwexport
from hwexport.bundle.folder import read_hwx
from tests.support.builder import Net, oracle, sqnr
from tests.support.long_axes import FOLDED
from tests.support.native import PATHS, check_c
from tests.support.stateful import check_in_order

EVERY = 10
"""The hunt checks one of these with every tenth seed."""
_FRAMES = 15
"""Too few for any to be held out, so every frame lies in the calibrated ranges."""


class _Chain:
    """Layers on [1, channels, *space], with time at `axis`. A seed gives the same at any length."""

    def __init__(self, seed, frames):
        self.r = r = random.Random(f"stream {seed}")
        self.g = Net(f"stream{seed}")
        self.channels = r.randint(1, 3)
        self.strides = [r.choice([1, 1, 1, 2, 3]) for _ in range(r.randint(1, 3))]
        self.rank, self.axis = r.choice([(1, 2), (1, 2), (2, 2), (2, 3)])
        self.culprit = None
        space = [r.randint(1, 4)] * self.rank
        space[self.axis - 2] = frames * math.prod(self.strides) * r.choice([1, 1, 2, 5])
        self.x = self.g.input(self.channels, *space, low=r.choice([-1, -0.2, 0.5]))
        for stride in self.strides:
            layers = self.conv, self.conv, self.pool, *(self.delay, self.gru) * (stride == 1)
            r.choice(layers)(stride)
        if r.random() < 0.15:
            self.look_ahead()
        self.x = self.g.op("Identity", self.x, out="y")

    def along(self, time, other):
        return [time if axis == self.axis - 2 else other for axis in range(self.rank)]

    def padded(self, before, after, value=0.0):
        pads = 0, 0, *self.along(before, 0), 0, 0, *self.along(after, 0)
        return self.g.op("Pad", self.x, self.g.ints(*pads), self.g.const(value))

    def chomped(self, x, count):
        return self.g.op("Slice", x, self.g.ints(0), self.g.ints(-count), self.g.ints(self.axis))

    def conv(self, stride):
        r = self.r
        kernel = r.randint(stride, 4)
        dilation = r.choice([1, 1, 2, 5])
        before = (kernel - 1) * dilation + 1 - r.choice([1, stride])
        after = before if stride == 1 and r.random() < 0.3 else 0
        explicit = r.random() < 0.3
        side = r.randint(0, 1)
        group = r.choice([1, self.channels])
        outputs = r.choice([self.channels, group * 2 if group < 3 else group])
        y = self.g.conv(
            self.padded(before, after, r.choice([0, 0, 0.75])) if explicit else self.x,
            self.channels,
            outputs,
            self.along(kernel, 1 + 2 * side),
            group=group,
            strides=self.along(stride, 1),
            dilations=self.along(dilation, 1),
            pads=[n for end in (before, after) for n in self.along(end * (not explicit), side)],
        )
        y = self.g.op(
            r.choice(["LeakyRelu", "Tanh", "Neg"]), self.chomped(y, after) if after else y
        )
        is_residual = stride == 1 and outputs == self.channels and r.random() < 0.5
        self.x = self.g.op("Add", self.x, y) if is_residual else y
        self.channels = outputs

    def pool(self, stride):
        kernel = self.r.randint(max(stride, 2), 4)
        kind, attributes = self.r.choice(
            [("MaxPool", {}), ("AveragePool", {"count_include_pad": 1})]
        )
        pads = self.along(kernel - stride, 0) + [0] * self.rank
        window = {"kernel_shape": self.along(kernel, 1), "strides": self.along(stride, 1)}
        self.x = self.g.op(kind, self.x, pads=pads, **window, **attributes)

    def delay(self, _):
        count = self.r.randint(1, 4)
        late = self.chomped(self.padded(count, 0), count)
        self.x = self.g.op(self.r.choice(["Sub", "Max"]), late, self.x)

    def gru(self, stride):
        if self.rank > 1:
            return self.delay(stride)
        g = self.g
        weights = g.weights(1, 6, self.channels), g.weights(1, 6, 2), g.bias((1, 12))
        y, _ = g.op(
            "GRU", g.op("Transpose", self.x, perm=[2, 0, 1]), *weights, hidden_size=2, results=2
        )
        self.x = g.op("Transpose", g.op("Squeeze", y, g.ints(1)), perm=[1, 2, 0])
        self.channels = 2
        return None

    def look_ahead(self):
        pads = self.along(self.r.randint(0, 1), 0) + self.along(2, 0)
        self.x = self.g.conv(self.x, self.channels, 2, self.along(3, 1), pads=pads)
        self.culprit = self.g.nodes[-1].name


def check(seed, folder, only=None):
    """Returns what was checked. `only` can be "c"."""
    r = random.Random(f"stream choices {seed}")
    chain = _Chain(seed, 1)
    path = chain.g.save("y", folder)
    saved = folder / "stream.hwx"
    frames = chain.g.draw(_FRAMES)["x"]
    options = {"calib": frames, "continuous": {"x": chain.axis}}
    if chain.culprit:
        with pytest.raises(hwexport.InputError, match=f"'{chain.culprit}' looks ahead"):
            hwexport.quantize(path, saved, **options)
        return ["refused"]
    whole = np.concatenate(list(frames), chain.axis)[None]
    expected = oracle(_Chain(seed, _FRAMES).g.model("y"), {"x": whole})["y"][0]
    for bits, least in (16, 45), (r.choice([4, 8]), -np.inf):
        hwexport.quantize(path, saved, bits=bits, **options)
        found = np.concatenate(list(hwexport.run(saved, frames)["y"]), chain.axis)
        assert sqnr(expected, found) > least, f"{sqnr(expected, found):.1f} dB at {bits} bits"
    check_c(read_hwx(saved), PATHS[seed % len(PATHS)])
    if only:
        return ["c stream"]
    hwexport.spirv(saved, folder / "stream", profile=r.choice(["cpu", "portable", "gpu"]))
    assert hwexport.verify(folder / "stream", samples=12)["passed"]
    assert hwexport.webgpu(saved, folder / "web", verify=True)["verify"]["passed"]
    rows = max(x.rows for x in read_hwx(saved).graph.values)
    options = {"ii": r.choice([None, 1, rows, 2 * rows, 7 * rows])}
    options |= {} if options["ii"] else {"port_bits": r.choice([None, 16])}
    options["clock"] = r.choice([None, 250])
    if options["ii"] and r.random() < 0.5:
        options |= {"ii": max(rows // r.choice([2, 3, 5]), 2), "layers": FOLDED}
        options["interface"] = r.choice(["axis", "plain"])
    try:
        design = check_in_order(saved, **options)
    except hwexport.TargetError as error:
        if not (nearest := re.search(r"The nearest that works is --ii (\d+)", str(error))):
            raise
        design = check_in_order(saved, **options | {"ii": int(nearest[1])})
    return ["unrolled stream" if "adders" in design else "folded stream"]
