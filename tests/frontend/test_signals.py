"""Fourier transforms, GridSample and volumes, against onnxruntime and on both targets."""

import numpy as np
import pytest

import hwexport
from hwexport.autodiff.gradient import with_gradients
from hwexport.frontend.importer import import_model
from hwexport.ir.cost import macs
from hwexport.ir.interpreter import evaluate
from hwexport.passes import optimize
from tests.support.builder import Net, assert_close, oracle, quantized, sqnr
from tests.support.targets import check_both


def number(g, value):
    return g.const(value, np.int64)


def imported(g, y, samples):
    return evaluate(optimize(import_model(g.model(y)), samples), samples)[y]


def assert_imported_right(g, y, decibels=100):
    samples = g.draw(2)
    expected = oracle(g.model(y), samples)[y]
    found = imported(g, y, samples)
    assert found.shape == expected.shape
    assert sqnr(expected, found) > decibels


def total_macs(g, y):
    return sum(map(macs, import_model(g.model(y)).graph.nodes))


# Volumes

WINDOWS = {
    "plain": ((2, 3, 1), {}),
    "padded": ((3, 3, 3), {"pads": [1, 2, 0, 2, 0, 1], "strides": [2, 1, 2]}),
    "dilated": ((2, 2, 2), {"dilations": [2, 3, 2], "pads": [1, 1, 1, 0, 2, 1]}),
    "spatial": ((1, 3, 3), {"strides": [2, 2, 1], "dilations": [1, 2, 1], "pads": [1] * 6}),
    "temporal": ((3, 1, 1), {"strides": [1, 2, 3], "pads": [1, 0, 0] * 2}),
    "same": ((2, 3, 2), {"auto_pad": "SAME_LOWER", "strides": [2, 2, 1]}),
}


@pytest.mark.parametrize("group", [1, 2, 4])
@pytest.mark.parametrize("name", WINDOWS)
@pytest.mark.parametrize("operator", ["Conv", "ConvTranspose"])
def test_3d_convolution(operator, name, group):
    kernel, settings = WINDOWS[name]
    g = Net(name)
    shape = (8, 4 // group) if operator == "Conv" else (4, 8 // group)
    x = g.input(4, 4, 5, 6, batch=2)
    y = g.op(operator, x, g.weights(*shape, *kernel), g.bias(8), group=group, **settings)
    assert_imported_right(g, y)


def test_a_3d_convolution_multiplies_no_more_than_it_must():
    g = Net()
    y = g.conv(g.input(4, 5, 6, 7), 4, 8, (3, 3, 3), pads=[1] * 6)
    assert total_macs(g, y) == 5 * 6 * 7 * 27 * 4 * 8


def test_a_quantized_3d_convolution_is_exact(tmp_path):
    g = Net()
    x = g.input(2, 3, 4, 3, low=0, high=255, dtype=np.uint8)
    w = g.const(g.rng.randint(0, 256, (3, 2, 2, 2, 3)), np.uint8)
    y = g.op("ConvInteger", x, w, g.const(77, np.uint8), g.const(120, np.uint8), pads=[1] * 6)
    path = g.save(y, tmp_path)
    samples = g.draw(4)
    assert_close(oracle(path, samples), hwexport.run(quantized(path), samples), np.inf)


@pytest.mark.parametrize("p", [1, 2, 3])
def test_norm_pools(p):
    g = Net(opset=18)
    settings = {"kernel_shape": [2, 3, 2], "strides": [2, 1, 2], "pads": [1, 1, 0, 0, 1, 0]}
    x = g.input(2, 4, 4, 5)
    assert_imported_right(g, g.op("LpPool", x, p=p, ceil_mode=1, **settings))
    assert_imported_right(g, g.op("GlobalLpPool", x, p=p))


# Fourier transforms


@pytest.mark.parametrize(("given", "length"), [(7, None), (7, 4), (9, 16), (200, 190), (90, 225)])
@pytest.mark.parametrize(
    ("parts", "inverse", "onesided"),
    [(1, 0, 0), (1, 0, 1), (1, 1, 0), (2, 0, 0), (2, 1, 0), (2, 1, 1)],
)
def test_dft_is_numpys(given, length, parts, inverse, onesided):
    g = Net(opset=20)
    operands = g.input(given, 2, parts), number(g, length) if length else "", number(g, -3)
    y = g.op("DFT", *operands, inverse=inverse, onesided=onesided)
    samples = g.draw(2)
    transform = [[np.fft.fft, np.fft.rfft], [np.fft.ifft, np.fft.irfft]][inverse][onesided]
    expected = transform(samples["x"].astype(float) @ np.array([1, 1j][:parts]), length, axis=2)
    found = imported(g, y, samples)
    np.testing.assert_allclose(found @ [1, 1j][: found.shape[-1]], expected, atol=1e-10)


@pytest.mark.parametrize("opset", [17, 20])
def test_the_default_axis_of_a_dft_follows_the_opset(opset):
    g = Net(opset=opset)
    assert_imported_right(g, g.op("DFT", g.input(4, 3, 1)))


def test_surplus_bins_of_a_one_sided_inverse_are_left_out(tmp_path):
    g = Net()
    y = g.op("DFT", g.input(7, 2), number(g, 4), inverse=1, onesided=1)
    calib, test = g.calibration_and_test()
    report = hwexport.quantize(g.save(y, tmp_path), tmp_path / "m.hwx", calib=calib)
    assert "onnxruntime gives another result" in report["warnings"][0]
    expected = np.fft.irfft(test["x"] @ [1, 1j], 4)
    assert sqnr(expected, hwexport.run(tmp_path / "m.hwx", test)[y]) > 60


@pytest.mark.parametrize(("length", "step"), [(6, 4), (5, 7), (256, 100)])
@pytest.mark.parametrize(("shape", "onesided"), [((), 1), ((1,), 0), ((2,), 0)])
@pytest.mark.parametrize("window", ["none", "constant", "computed"])
def test_stft(length, step, shape, onesided, window):
    g = Net()
    x = g.input(length + 2 * step + 1, *shape, batch=2)
    if window == "none":
        rest = "", number(g, length)
    else:
        rest = [
            g.rng.rand(length) if window == "constant" else g.input(length, name="w", batch=None)
        ]
    assert_imported_right(g, g.op("STFT", x, number(g, step), *rest, onesided=onesided))


def voiced(g, samples):
    """Harmonics that swell and fade over a noise floor, at 16 kHz. Their bins span over 70 dB."""

    def one():
        angles = 2 * np.pi * np.arange(samples) / 16000
        k = np.arange(1, 25)[:, None]
        waves = np.sin(g.rng.uniform(90, 260) * k * angles + g.rng.uniform(0, 6, k.shape))
        swell = np.sin(g.rng.uniform(2, 6) * angles + g.rng.uniform(0, 6)).clip(0.01)
        loudness = g.rng.uniform(0.05, 0.4)
        return loudness * swell * (waves / k**1.5).sum(0) + g.rng.normal(0, 5e-4, samples)

    return lambda count: np.array([one() for _ in range(count)])


@pytest.mark.parametrize(("length", "step"), [(400, 160), (1200, 441), (2048, 512)])
def test_a_log_mel_front_end_is_accurate_and_small_at_8_bits(length, step, tmp_path):
    g = Net()
    samples = length + 3 * step
    x = g.input(samples, 1, sampler=voiced(g, samples))
    spectrum = g.op("STFT", x, number(g, step), g.op("HannWindow", number(g, length)))
    power = g.op("ReduceSum", g.op("Mul", spectrum, spectrum), g.ints(-1), keepdims=0)
    bank = g.op("MelWeightMatrix", *(number(g, n) for n in (40, length, 16000)), 60.0, 7600.0)
    path = g.save(g.op("Log", g.op("Add", g.op("MatMul", power, bank), 1e-6)), tmp_path)
    calib, test = g.calibration_and_test()
    report = hwexport.quantize(path, tmp_path / "m.hwx", calib=calib)
    assert not report["warnings"]
    assert report["weights"] < length**2 / 4
    assert_close(oracle(path, test), hwexport.run(tmp_path / "m.hwx", test), 50)


def test_a_squared_magnitude_keeps_the_range_of_a_power(tmp_path):
    """torchaudio's spectrogram is `abs(spectrum) ** 2`."""
    g = Net()
    x = g.input(1024, sampler=voiced(g, 1024))
    magnitude = g.op("ReduceL2", g.op("STFT", x, number(g, 256), np.hanning(256)), axes=[-1])
    y = g.op("Log", g.op("ReduceSum", g.op("Pow", magnitude, 2.0), g.ints(1)))
    path = g.save(y, tmp_path)
    calib, test = g.calibration_and_test()
    assert_close(oracle(path, test), hwexport.run(quantized(path, calib=calib), test), 50)


def test_at_16_bits_the_faintest_bin_of_a_magnitude_is_accurate(tmp_path):
    g = Net()
    x = g.input(1024, sampler=voiced(g, 1024))
    y = g.op("ReduceL2", g.op("STFT", x, number(g, 256), np.hanning(512)), axes=[-1], keepdims=0)
    report = hwexport.quantize(g.save(y, tmp_path), tmp_path / "m.hwx", calib=g.draw(64), bits=16)
    assert report["accuracy"]["outputs"][0]["worst_channel_db"] > 40


# GridSample


@pytest.mark.parametrize("constant", ["neither", "grid", "image"])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize(
    ("opset", "domain", "lengths", "mode"),
    [
        (16, "", (4, 5), "nearest"),
        (16, "", (4, 5), "bicubic"),
        (13, "com.microsoft", (1, 3), "bilinear"),
        (20, "", (5, 2), "cubic"),
        (20, "", (3, 2, 4), "nearest"),
        (22, "", (3, 2, 4), "linear"),
    ],
)
def test_grid_sample(opset, domain, lengths, mode, padding, constant):
    for align_corners in 0, 1:
        g = Net(mode, opset)
        image = 2, 2, *lengths
        points = 2, *[3] * len(lengths), len(lengths)
        x = g.weights(*image) if constant == "image" else g.input(*image, batch=None)
        if constant == "grid":  # quarters, so that some points lie between two pixels
            grid = g.rng.randint(-7, 8, points) / 4
        else:
            grid = g.input(*points, name="grid", batch=None, low=-2, high=2)
        settings = {"mode": mode, "padding_mode": padding, "align_corners": align_corners}
        assert_imported_right(g, g.op("GridSample", x, grid, domain=domain, **settings))


@pytest.mark.parametrize("align_corners", [0, 1])
@pytest.mark.parametrize("size", [(1, 1, 4, 3), (2, 1, 2, 5), (1, 2, 2, 3, 4)])
def test_affine_grid(size, align_corners):
    g = Net(opset=20)
    theta = g.input(len(size) - 2, len(size) - 1, batch=size[0])
    assert_imported_right(g, g.op("AffineGrid", theta, g.ints(*size), align_corners=align_corners))


def test_positions_keep_16_bits_in_an_8_bit_model(tmp_path):
    g = Net(opset=20)
    warped = g.op("GridSample", g.input(2, 48, 64), g.input(8, 8, 2, name="grid"))
    path = g.save(g.conv(warped, 2, 2, (1, 1)), tmp_path)
    calib, test = g.calibration_and_test()
    assert_close(oracle(path, test), hwexport.run(quantized(path, calib=calib), test), 33)


# All of them


def clip_classifier(g):
    x = g.relu(g.conv(g.input(2, 3, 4, 3), 2, 2, (2, 3, 1), pads=[1, 1, 0] * 2, strides=[1, 1, 2]))
    return g.op("LpPool", g.op("Add", x, 0.5), kernel_shape=[2, 2, 1], strides=[2, 2, 1])


def upsampled_volume(g):
    return g.op("ConvTranspose", g.input(2, 2, 2, 2), g.weights(2, 1, 3, 2, 2), strides=[2, 1, 2])


def magnitudes(g):
    spectrum = g.op("STFT", g.input(11, 1), number(g, 4), g.rng.rand(6))
    return g.op("ReduceL2", spectrum, g.ints(-1))


def long_transform(g):
    return g.op("DFT", g.input(96, 1), onesided=1)


def warp(g):
    grid = g.op("Tanh", g.input(2, 2, 2, name="grid", low=-2, high=2))
    return g.op("GridSample", g.input(2, 3, 4), grid)


def fixed_warp(g):
    grid = g.rng.uniform(-1.3, 1.3, (1, 2, 1, 2, 3))
    return g.op("GridSample", g.input(2, 2, 3, 2), grid, padding_mode="border")


def texture(g):
    grid = g.input(1, 3, 2, low=-2, high=2)
    settings = {"mode": "cubic", "padding_mode": "reflection"}
    return g.op("GridSample", g.weights(1, 2, 4, 3), grid, **settings)


SMOOTH = clip_classifier, upsampled_volume, magnitudes, long_transform, warp, fixed_warp


@pytest.mark.parametrize("build", [*SMOOTH, texture], ids=lambda build: build.__name__)
def test_tiny_model_at_16_bits(build, tmp_path):
    g = Net(build.__name__, opset=20)
    path = g.save(build(g), tmp_path)
    calib, test = g.calibration_and_test()
    model = quantized(path, calib=calib, bits=16)
    assert_close(oracle(path, test), hwexport.run(model, test), 55)
    if build not in (upsampled_volume, texture):  # the hunt runs these on the targets
        check_both(model)


@pytest.mark.parametrize("build", SMOOTH, ids=lambda build: build.__name__)
def test_gradient_matches_finite_differences(build):
    g = Net(build.__name__, opset=20)
    y = g.op("Sin", build(g))
    model = with_gradients(import_model(g.model(y)), [f"{y}:x"])
    samples = {name: array.astype(float) for name, array in g.draw(2).items()}
    step = 1e-6 * g.rng.normal(size=samples["x"].shape)
    above, below = (evaluate(model, samples | {"x": samples["x"] + s})[y] for s in (step, -step))
    predicted = (evaluate(model, samples)["grad_x"] * step).sum()
    assert predicted == pytest.approx((above - below).sum() / 2, rel=1e-5)


def test_the_gradient_by_a_grid_is_refused(tmp_path):
    g = Net(opset=20)
    y = warp(g)
    with pytest.raises(hwexport.InputError, match="cannot pass node 'GridSample_1'"):
        quantized(g.save(y, tmp_path), grad=[f"{y}:grid"])


REFUSED = {
    "1 to 3 are supported": lambda g: g.op("Conv", g.input(1, 2, 2, 2, 2), np.ones([1] * 6)),
    "larger than the padded": lambda g: g.conv(g.input(1, 2, 4, 4), 1, 1, (3, 3, 3)),
    r"2\^28 elements": lambda g: g.conv(
        g.input(1, 2, 4, 4), 1, 1, (2, 2, 2), pads=[2**30, 0, 0] * 2
    ),
    "must be 1 or more": lambda g: g.op("GlobalLpPool", g.input(1, 4), p=0),
    "small factors": lambda g: g.op("DFT", g.input(10007, 1)),
    "must be from 1": lambda g: g.op("DFT", g.input(4, 1), number(g, 2**40)),
    "no one-sided spectrum": lambda g: g.op("DFT", g.input(4, 2), onesided=1),
    "longer than its signal": lambda g: g.op("STFT", g.input(4, 1), number(g, 1), np.ones(5)),
    "make the grid constant": lambda g: g.op(
        "GridSample", g.input(64, 256, 256), g.input(256, 256, 2, name="grid")
    ),
    "runtimes disagree": lambda g: g.op(
        "GridSample",
        g.input(1, 2, 2, 2),
        np.ones((1, 1, 1, 1, 3)),
        mode="cubic",
        padding_mode="border",
    ),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_refusal(cause):
    g = Net(opset=20)
    with pytest.raises(hwexport.InputError, match=cause):
        import_model(g.model(REFUSED[cause](g)))
