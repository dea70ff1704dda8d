"""Steps that make Fourier transforms, GridSample and the operators of volumes. See `rules.py`."""

import numpy as np

from tests.hunt.draft import Discard
from tests.hunt.rules import MS, codes, filters, grid, integer_weights, maybe, rule, window

_LONGEST = 100
"""Beyond this, onnxruntime's own transform is too coarse to be an oracle."""


def volume(m, x):
    """`x` with five axes, and with its factors spread over the last four."""
    shape = [1] * 5
    rest = x.size
    while rest > 1:
        factor = next(n for n in range(2, rest + 1) if rest % n == 0)
        shape[m.pick(0, *[1, 2, 2, 3, 4] * 3)] *= factor
        rest //= factor
    return x if x.rank == 5 and m.odds() else m.op("Reshape", x, m.ints(*shape))


@rule(3)
def conv_3d(m, x):
    x = volume(m, x)
    shape, settings = filters(m, x)
    y = m.op("Conv", x, m.weights(*shape), B=maybe(m, m.numbers(shape[0])), **settings)
    return m.relu(y) if m.odds(0.4) else y


@rule()
def conv_transpose_3d(m, x):
    x = volume(m, x)
    (outputs, inputs, *kernel), settings = filters(m, x)
    group = settings["group"]
    settings["output_padding"] = maybe(
        m, [m.r.randrange(s) for s in settings["strides"] or [1] * 3]
    )
    if "auto_pad" in settings:
        settings["output_padding"] = None
    w = m.weights(inputs * group, outputs // group, *kernel)
    return m.op("ConvTranspose", x, w, B=maybe(m, m.numbers(outputs)), **settings)


@rule()
def integer_conv_3d(m, x):
    x = volume(m, x)
    shape, settings = filters(m, x)
    a = codes(m, x)
    w = integer_weights(m, shape, "u1")
    if m.odds():
        return m.cast(m.op("ConvInteger", a[0], w[0], a[2], w[2], **settings), "f4")
    form = grid(m, x.peak, "u1")
    return m.op("DequantizeLinear", m.op("QLinearConv", *a, *w, *form, **settings), *form)


@rule()
def norm_pool(m, x):
    x = m.within(volume(m, x) if m.odds() else m.ranked(x, m.pick(3, 4)), -50, 50)
    p = m.pick(None, 1, 2, 3)
    if m.odds(0.2):
        return m.op("GlobalLpPool", x, p=p)
    settings = window(m, x)
    ceil = "pads" in settings and not settings["dilations"] and m.odds(0.3)
    return m.op("LpPool", x, p=p, ceil_mode=int(ceil), **settings)


def signal(m, x, rank):
    """`x` with `rank` axes, of which the last holds the parts of real or complex numbers."""
    x = m.ranked(x, rank - 1)
    parts = 2 if x.shape[-1] % 2 == 0 and m.odds() else 1
    return m.op("Reshape", x, m.ints(*x.shape[:-1], -1, parts))


def spectrum(m, y):
    """The transform's result, or its magnitude."""
    return m.op("ReduceL2", y, axes=[-1], keepdims=0) if m.odds(0.3) else y


@rule(2)
def dft(m, x):
    x = signal(m, x, m.pick(3, 3, 4))
    axis = m.r.randrange(x.rank - 1)
    given = x.shape[axis]
    inverse = m.pick(0, 1)
    onesided = int(x.shape[-1] == 1 + inverse and m.odds())
    # onnxruntime's one-sided inverse goes wrong if it is given more bins than it needs.
    least = 2 * given - 2 if inverse and onesided else 1
    length = maybe(m, max(m.pick(given - 1, given + 3, 16, 96), least, 1))
    if max(length or given, least) > _LONGEST:
        raise Discard
    settings = {"dft_length": length, "axis": axis - x.rank * m.odds()}
    return spectrum(m, m.op("DFT", x, inverse=inverse, onesided=onesided, **settings))


@rule(2)
def stft(m, x):
    x = signal(m, x, 3)
    length = m.r.randint(1, min(x.shape[1], _LONGEST))
    taper = maybe(m, m.rng.uniform(0, 1, length))
    settings = {
        "frame_step": m.r.randint(1, length + 2),
        "window": taper,
        "frame_length": length if taper is None or m.odds() else None,
        "onesided": int(x.shape[-1] == 1 and m.odds()),
    }
    return spectrum(m, m.op("STFT", x, **settings))


@rule()
def affine_grid(m, x):
    rank = m.pick(2, 2, 3)
    batch = m.pick(1, 1, 2)
    picks = m.rng.randint(0, x.size, (batch, rank, rank + 1))
    theta = m.op("Gather", m.op("Reshape", x, m.ints(-1)), m.const(picks, "i8"))
    size = m.ints(batch, 1, *m.each(rank, 2, 3, 4))
    return m.op("AffineGrid", theta, size, align_corners=m.pick(None, 0, 1))


@rule(3)
def grid_sample(m, x):
    is_standard = m.opset >= 16
    x = volume(m, x) if m.opset >= 20 and m.odds(0.3) else m.ranked(x, 4)
    mode = m.pick("nearest", "linear", "linear", "cubic")
    shape = x.shape[0], *m.each(x.rank - 2, 1, 2, 3), x.rank - 2
    if np.prod(shape) > m.largest:
        raise Discard
    if m.odds(0.4) or len(m.inputs) > 2:
        points = m.rng.uniform(-1, 1, shape) * m.pick(1, 1.5, 4)
    else:
        points = m.within(m.source(shape, "f4", "plain"), -3, 3)
        x = m.const(x.data[0]) if m.odds(0.2) else x
    settings = {
        "mode": mode if m.opset >= 20 or mode == "nearest" else f"bi{mode}",
        "padding_mode": m.pick(None, "zeros", "border", "reflection"),
        "align_corners": m.pick(None, 0, 1),
    }
    return m.op("GridSample", x, points, domain="" if is_standard else MS, **settings)
