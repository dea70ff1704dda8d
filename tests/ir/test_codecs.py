"""The fast conversions give the bits of `Port.encode` and `Port.decode`."""

import itertools

import numpy as np
import pytest

from hwexport.ir.bounds import Bounds
from hwexport.ir.codecs import PortDecoder, PortEncoder
from hwexport.ir.graph import Value
from hwexport.ir.model import Port
from hwexport.kernels.host_copies import read_codes, write_codes
from hwexport.kernels.storage import Packing

RANGES = [(0, 1), (-8, 7), (0, 255), (-128, 127), (0, 65535), (-32768, 32767), (-(2**20), 2**20)]
ZERO_POINTS = [0, 3, -128, 0.5, -0.5, 2.3, 131071, -(2**18) - 1]
SCALES = [1, 2**-4, 1 / 255, 0.0123456789, 3e4, (0.5, 0.1, 3.0)]


def image(dtype, lo, hi, scale, zero_point, side=6, **more):
    port = Port("x", dtype, (1, 3, side, side), (0, 2, 3, 1), scale, zero_point, **more)
    return port, Value((1, side, side, 3), Bounds.of(lo, hi))


def awkward_values(port, x, count, generator):
    """Ties, their neighbours, the ends of the range, and values beyond them."""
    lo, hi = x.bounds.min, x.bounds.max
    shape = count, *port.shape
    ends = generator.choice([lo, hi], shape) + generator.integers(-4, 5, shape) / 4
    halves = generator.integers(2 * lo, 2 * hi + 1, shape) / 2
    codes = np.where(generator.random(shape) < 0.3, ends, halves)
    real = ((codes - port.zero_point) * np.min(port.scale)).astype(np.float32)
    nudged = np.nextafter(real, generator.choice([-np.inf, np.inf], shape).astype(np.float32))
    return np.where(generator.random(shape) < 0.5, real, nudged)


def check_encoding(port, x, real):
    with np.errstate(over="ignore"):
        expected = port.encode(port.arrange(real, x), x)
    codes, least, greatest = PortEncoder(port, x).encode(real)
    assert codes.dtype == x.bounds.dtype
    assert np.array_equal(codes, expected), port
    assert (least, greatest) == (real.min(), real.max())


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("lo", "hi"), RANGES)
def test_encoding(lo, hi):
    generator = np.random.default_rng(0)
    for scale, zero_point in itertools.product(SCALES, ZERO_POINTS):
        port, x = image("float32", lo, hi, scale, zero_point)
        real = awkward_values(port, x, 4, generator)
        inside = real.clip(*((end - zero_point) * np.min(scale) for end in (lo, hi)))
        channels_last = np.moveaxis(np.moveaxis(real, 2, -1).copy(), -1, 2)
        huge = np.where(real > 0, 1e300, real.astype(np.float64) * (1 + 2.0**-25))
        pixels = generator.integers(0, 256, real.shape, np.uint8)
        halves = real.clip(-6e4, 6e4).astype(np.float16)
        forms = real, inside, channels_last, real.astype(">f4"), huge, pixels, halves, real > 0
        for form in forms:
            check_encoding(port, x, form)
        check_encoding(*image("float64", lo, hi, scale, zero_point), real)
        check_encoding(*image("float32", lo, hi, scale, zero_point, rounding="sticky"), pixels)


def test_only_some_blocks_of_a_large_batch_saturate():
    port, x = image("float32", -128, 127, 0.02, -3, side=100)
    real = np.random.default_rng(0).uniform(-2, 2, (7, *port.shape)).astype(np.float32)
    real[3, 0, 1, 2, 3] = 1e38
    check_encoding(port, x, real)
    for bad in np.nan, -np.inf:
        real[-1, 0, -1, -1, -1] = bad
        assert not np.isfinite(PortEncoder(port, x).encode(real).least)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int64", "uint8", "bool"])
def test_decoding(dtype):
    generator = np.random.default_rng(0)
    for (lo, hi), scale, zero_point in itertools.product(RANGES, SCALES, (0, 3, -0.5)):
        port, x = image(dtype, lo, hi, scale, zero_point)
        codes = generator.integers(lo, hi + 1, (2, x.size))
        decoder = PortDecoder(port, x)
        with np.errstate(over="ignore"):
            expected = port.restore(port.decode(codes))
            for form in codes, codes.astype(x.bounds.dtype):
                found = decoder.decode(form)
                assert found.flags.c_contiguous and not np.shares_memory(found, form)
                assert (found.shape, found.tobytes()) == (expected.shape, expected.tobytes())
                assert np.array_equal(decoder.widened(form), port.restore(codes))


@pytest.mark.parametrize("bits", [8, 16, 32, 64])
@pytest.mark.parametrize("interleaved", [False, True])
def test_copies_to_and_from_cells(bits, interleaved):
    generator = np.random.default_rng(0)
    for samples, pixels, channels in itertools.product((1, 3), (1, 5, 300), (1, 3, 4, 9)):
        packing = Packing(samples * pixels, channels, bits, True, interleaved)
        planar = generator.integers(-128, 128, (samples, channels, pixels), np.int8)
        moved = planar.transpose(0, 2, 1)
        expected = moved.reshape(-1, channels)
        for codes in moved, moved.copy(), moved.astype(np.int64, order="C"), expected.ravel():
            cells = packing.view(np.zeros(4 * packing.words, np.uint8), 0)
            write_codes(cells, codes)
            padded = cells.reshape(packing.rows, -1)
            assert np.array_equal(padded[:, :channels], expected)
            assert not padded[:, channels:].any()
            found = read_codes(cells, channels)
            assert np.array_equal(found, expected) and not np.shares_memory(found, cells)
