"""Ports in the application's own types and layouts, converted by kernels, in both hosts."""

import math
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

import hwexport
from hwexport.ir import hwx
from hwexport.ir.bounds import Bounds
from hwexport.ir.graph import Graph, Value
from hwexport.ir.model import Model, Port
from hwexport.kernels import ports
from hwexport.kernels.profiles import PROFILES
from hwexport.targets.spirv import conversions, integration
from hwexport.targets.spirv.stored import read_plan
from hwexport.targets.spirv.vulkan.devices import choose_device
from hwexport.targets.spirv.vulkan.runtime import Runtime
from hwexport.targets.table import open_export
from tests.support.host import Format, Host, write_host

BATCH = 3
SHAPE = 1, 3, 7, 11
CHANNELS_LAST = 0, 2, 3, 1
SCALES = 0.1, 0.37, 3e-39  # the last one makes subnormal floats matter
ARGUMENT = 1
PORT = 10


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    folder = tmp_path_factory.mktemp("host")
    return Host(write_host(folder), folder)


def wire(folder, limits, near=(), far=(), shape=SHAPE, axes=CHANNELS_LAST):
    """An export that only converts its input to codes, and those to its output."""
    arranged = tuple(shape[axis] for axis in axes)
    x = Value(arranged, Bounds.of(*limits).per_channel(arranged))
    near = Port(**{"name": "x", "dtype": "float32", "shape": shape, "axes": axes} | dict(near))
    far = Port(**{"name": "y", "dtype": "float32", "shape": shape, "axes": axes} | dict(far))
    model = Model(Graph((x,), (), (x,)), (near,), (far,))
    (folder / "m.hwx").write_bytes(hwx.dumps(model))
    hwexport.spirv(folder / "m.hwx", folder / "out", batch=BATCH, profile="portable")
    return model


def hard_values(model):
    """Floats at the ties between codes and next to them, and the extremes of the type."""
    ((port,), (x,)) = model.inputs, model.graph.inputs
    generator = np.random.default_rng(0)
    size = BATCH, *x.shape
    halves = generator.integers(2 * x.bounds.min - 9, 2 * x.bounds.max + 9, size) / 2
    values = port.restore(port.real(halves)).copy()
    if port.dtype == "bool":
        return values > 0.5
    limits = (np.finfo if port.dtype.startswith("float") else np.iinfo)(port.dtype)
    extremes = [limits.min, limits.max, 0]
    values = values.clip(float(limits.min), float(limits.max)).astype(port.dtype)
    if port.dtype.startswith("float"):
        values = np.nextafter(values, values + generator.integers(-1, 2, values.shape, np.int8))
        extremes += [-np.inf, np.inf, -0.0]
    elif limits.bits == 64:
        extremes += [1 << 31, 1 << 32]
    values.flat[: len(extremes)] = np.array(extremes, port.dtype)
    return values


def reference(model, values):
    with np.errstate(all="ignore"):
        return model.decode(model.encode({"x": values}))["y"]


def assert_same_bits(found, expected):
    assert found.dtype == expected.dtype
    np.testing.assert_array_equal(found.view(np.uint8).ravel(), expected.ravel().view(np.uint8))


def through_c(host, folder, values, dtype, near=(), far=(), **options):
    """The result, and whether a kernel converts each port."""
    with host.opened(folder / "out", **options) as model:
        assert host.prepare(model, 2, near, far) == 0
        given, taken = (host.array(model, side, 1) for side in ("input", "output"))
        given.view(values.dtype)[:] = values.ravel()
        assert host.submit(model, 1) == host.wait(model, 1) == 0
        return taken.view(dtype).copy(), (given.on_device, taken.on_device)


BYTE = -128, 127
CASES = {
    "float32": (BYTE, {"scale": 0.1, "zero_point": 3}, {"scale": 0.3}, (1, 1)),
    "a fraction": ((0, 200), {"scale": 0.37, "zero_point": -2.5}, {"dtype": "float64"}, (1, 1)),
    "sticky": ((-9, 999), {"scale": 0.25, "rounding": "sticky"}, {"dtype": "int64"}, (1, 1)),
    "16 bits": ((0, 65535), {"scale": 1e-3}, {"dtype": "float16", "scale": 1.01}, (1, 1)),
    "scales": (BYTE, {"scale": SCALES}, {"dtype": "float16", "scale": (1e-7, 2, 0.3)}, (1, 1)),
    "uint8": ((0, 255), {"dtype": "uint8"}, {"dtype": "int8"}, (1, 1)),
    "int8": (BYTE, {"dtype": "int8", "scale": SCALES}, {"dtype": "int16", "scale": 300.5}, (1, 1)),
    "float16": (BYTE, {"dtype": "float16", "scale": 0.1}, {"dtype": "uint8"}, (1, 1)),
    "int64": ((-5, 10**6), {"dtype": "int64"}, {"dtype": "int32"}, (1, 1)),
    "uint32": ((-5, 30000), {"dtype": "uint32"}, {"dtype": "uint64"}, (1, 1)),
    "bool": ((0, 1), {"dtype": "bool"}, {"dtype": "bool"}, (1, 1)),
    "float64": (BYTE, {"dtype": "float64", "scale": 0.1}, {}, (0, 1)),
    "20 bits": ((0, 10**6), {"scale": 0.1}, {"scale": 0.7}, (0, 0)),
    "two words": ((0, 2**32 - 1), {"dtype": "int64"}, {"dtype": "int64"}, (0, 0)),
}


def check_both_hosts(host, model, folder, on_device, staged):
    values = hard_values(model)
    expected = reference(model, values)
    found, kernels = through_c(host, folder, values, expected.dtype, staged=staged)
    assert_same_bits(found, expected)
    assert kernels == on_device

    _, export = open_export(folder / "out")
    plan = read_plan(export)
    device = choose_device(None)
    chosen = conversions.conversions(model, plan, [conversions.ArrayForm(values.dtype)], 1 << 27)
    assert tuple(map(bool, chosen)) == on_device
    with closing(Runtime(export.read, plan, device, staged)) as runtime, np.errstate(all="ignore"):
        first = runtime.infer(model, {"x": values})["y"]
        runtime.infer(model, {"x": np.zeros_like(values)})  # must leave the first result alone
        rolled = np.moveaxis(np.moveaxis(values, 2, -1).copy(), -1, 2)  # in another memory order
        assert_same_bits(runtime.infer(model, {"x": rolled})["y"], expected)
    assert first.shape == expected.shape
    assert_same_bits(first, expected)


@pytest.mark.parametrize("name", CASES)
def test_each_type_has_the_bits_of_the_reference(host, name, tmp_path):
    limits, near, far, on_device = CASES[name]
    model = wire(tmp_path, limits, near, far)
    check_both_hosts(host, model, tmp_path, on_device, staged=len(name) % 2)


@pytest.mark.parametrize(
    ("shape", "axes", "on_device"),
    [
        ((2, 9, 5), (0, 1, 2), (1, 1)),
        ((2, 3, 6, 5), (3, 1, 0, 2), (1, 1)),
        ((2, 3, 2, 3, 2), (4, 3, 2, 1, 0), (0, 0)),  # with the batch, one axis too many
    ],
)
def test_any_layout(host, shape, axes, on_device, tmp_path):
    model = wire(tmp_path, BYTE, {"scale": 0.1}, {"dtype": "int8"}, shape, axes)
    check_both_hosts(host, model, tmp_path, on_device, staged=False)


def test_an_interleaved_port_and_a_grid_of_several_rows(tmp_path, monkeypatch):
    narrow = replace(PROFILES["portable"].traits, binding_bytes=1 << 10)
    monkeypatch.setitem(PROFILES, "portable", replace(PROFILES["portable"], traits=narrow))
    monkeypatch.setattr(ports, "GRID_WIDTH", 2)
    monkeypatch.setattr(conversions, "_kernel", conversions._kernel.__wrapped__)
    model = wire(tmp_path, BYTE, {"scale": 0.1}, shape=(1, 10, 7, 11))
    assert read_plan(open_export(tmp_path / "out")[1]).inputs[0].packing.interleaved
    monkeypatch.setattr(integration, "_port_kernels", integration._port_kernels.__wrapped__)
    host = Host(write_host(tmp_path), tmp_path, "-O0")
    check_both_hosts(host, model, tmp_path, (1, 1), staged=True)


MEAN = 123.675, 116.28, 103.53
DEVIATION = 58.395, 57.12, 57.375


@pytest.mark.parametrize(("dtype", "on_device"), [("uint8", 1), ("float32", 1), ("float64", 0)])
def test_a_camera_with_padded_rows_of_abgr_feeds_a_float_model(host, dtype, on_device, tmp_path):
    model = wire(tmp_path, BYTE, {"scale": 0.02, "zero_point": -14})
    *_, height, width = SHAPE
    pixels = np.random.default_rng(0).integers(0, 256, (BATCH, height, width + 2, 4)).astype(dtype)
    rgb = pixels[:, :, :width, :0:-1].astype(np.float32)
    real = ((rgb - np.float32(MEAN)) / np.float32(DEVIATION)).transpose(0, 3, 1, 2)
    layout = {"strides": (0, -1, 4 * (width + 2), 4), "offset": 1}
    camera = Format.of(dtype, **layout, mean=MEAN, deviation=DEVIATION, channel_axis=1)
    found, kernels = through_c(host, tmp_path, pixels, np.float32, [camera])
    assert_same_bits(found, reference(model, real))
    assert kernels == (on_device, 1)


def test_nan_is_the_least_value_and_an_output_rounds_to_its_format(host, tmp_path):
    wire(tmp_path, (-4, 600), far={"scale": 0.5})
    values = np.resize(np.float32([np.nan, -np.nan, 1, 3, 5, 599]), BATCH * math.prod(SHAPE))
    found, _ = through_c(host, tmp_path, values, np.int8, far=[Format.of("int8")])
    assert found[:6].tolist() == [-2, -2, 0, 2, 2, 127]


def test_a_format_that_cannot_be_is_refused_and_can_be_corrected(host, tmp_path):
    wire(tmp_path, BYTE)
    refused = (
        Format(13),
        Format.of(mean=MEAN, channel_axis=4),
        Format.of(deviation=(1, 0, 1), channel_axis=1),
        Format.of(mean=(1, math.nan, 1), channel_axis=1),
        Format.of(strides=(0, 1, 1 << 40, 1)),
        Format.of(offset=1 << 40),
        Format.of(buffers=8),  # the device is not the application's
    )
    with host.opened(tmp_path / "out") as model:
        assert host.submit(model, 0) == host.prepare(model, 0) == ARGUMENT
        assert [host.prepare(model, 1, [x]) for x in refused] == [PORT] * len(refused)
        assert host.prepare(model, 1, (), [Format.of(strides=(0, 1, 33, 3))]) == PORT
        assert host.prepare(model, 1) == 0
        assert host.prepare(model, 1) == host.wait(model, 1) == ARGUMENT
        assert not host.array(model, "input", 0, 1).data
