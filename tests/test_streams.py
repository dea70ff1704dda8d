"""`--state` and `--continuous`, from the ONNX file to each target."""

import functools

import numpy as np
import pytest

import hwexport
from hwexport.bundle.folder import read_hwx
from hwexport.ir.stimuli import stimuli
from hwexport.targets.base import ReferenceRunner
from hwexport.targets.spirv.stored import read_plan
from hwexport.targets.spirv.vulkan.devices import choose_device
from hwexport.targets.spirv.vulkan.runtime import Runtime
from hwexport.targets.table import open_export
from tests.hunt import streams
from tests.support.builder import Net, oracle, sqnr
from tests.support.commands import report
from tests.support.host import Host
from tests.support.long_axes import FOLDED
from tests.support.native import check_c
from tests.support.stateful import (
    MACHINES,
    SIGNALS,
    check_in_order,
    fed_back,
    signal_model,
    whole_signal,
)
from tests.support.targets import check_spirv, check_webgpu


@pytest.fixture(scope="module")
def quantized(tmp_path_factory):
    """The `.hwx` file of a model, at 8 bits. One of `SIGNALS` needs the length of its frames."""

    @functools.cache
    def path_of(name, steps=None):
        folder = tmp_path_factory.mktemp(name)
        if steps:
            g, outputs = signal_model(name, steps)
            options = {"continuous": {"x": SIGNALS[name][1]}}
        else:
            g = Net(name)
            outputs, pairs = MACHINES[name](g)
            options = {"state": pairs}
        calib = g.draw(32)["x"]
        hwexport.quantize(g.save(outputs, folder), folder / "model.hwx", calib=calib, **options)
        return folder / "model.hwx"

    return path_of


@pytest.mark.parametrize("name", SIGNALS)
@pytest.mark.parametrize("short", [False, True])
def test_frames_give_what_the_whole_signal_gives(name, short, tmp_path):
    """A short frame has fewer positions than the histories."""
    g, y = signal_model(name, (4 if name == "strided" else 1) if short else 8)
    option = f"x:{SIGNALS[name][1]}"
    frames = g.draw(48)["x"]
    saved = tmp_path / "model.hwx"
    found = hwexport.quantize(g.save(y, tmp_path), saved, calib=frames, bits=16, continuous=option)
    assert [port["name"] for port in found["inputs"] + found["outputs"]] == ["x", "y"]
    level = sqnr(whole_signal(name, frames), hwexport.run(saved, frames)["y"])
    assert level > 60
    assert found["accuracy"]["reference"] == "onnxruntime"
    assert found["accuracy"]["outputs"][0]["sqnr_db"] > 55
    assert not found["warnings"]


def test_a_quantized_model_stays_exact_and_its_history_starts_at_the_zero_point(tmp_path):
    def build(steps):
        g = Net("exact")
        scale = g.const(1 / 16)
        zero = g.const(100, np.uint8)
        x = g.op("QuantizeLinear", g.input(2, steps, low=-4, high=4), scale, zero)
        w = g.op("DequantizeLinear", g.const(g.rng.randint(-9, 9, (2, 2, 3)), np.int8), scale)
        g.op("Conv", g.op("DequantizeLinear", x, scale, zero), w, pads=[2, 0], out="y")
        return g

    g = build(3)
    saved = tmp_path / "model.hwx"
    assert not hwexport.quantize(g.save("y", tmp_path), saved, continuous="x:-1")["warnings"]
    assert [state.initial for state in read_hwx(saved).states] == [100]
    frames = g.draw(5)["x"]
    expected = oracle(build(15).model("y"), {"x": np.concatenate(list(frames), 2)[None]})["y"][0]
    assert np.array_equal(np.concatenate(list(hwexport.run(saved, frames)["y"]), 2), expected)


@pytest.mark.parametrize("name", MACHINES)
def test_a_state_follows_onnxruntime(name, quantized):
    g = Net(name)
    outputs, pairs = MACHINES[name](g)
    zeros = {key: 0 * x for key, x in g.draw(1).items()}
    samples = {"x": 0.9 * g.draw(20)["x"]}
    expected = fed_back(functools.partial(oracle, g.model(outputs)), samples, zeros, pairs)
    found = hwexport.run(quantized(name), samples)
    assert found.keys() == set(outputs) - set(pairs.values())
    assert all(sqnr(expected[key], y) > 30 for key, y in found.items())


def test_a_history_is_not_rounded_again(tmp_path):
    g, y = signal_model("chomp", 4)
    options = {"calib": g.draw(16), "layers": {"Conv_0": {"bits": 4}}}
    path = g.save(y, tmp_path)
    layers = hwexport.inspect(path, continuous="x:2", **options)["layers"]
    assert [x["bits"] for x in layers] == [8, 4, 16]


def test_a_cache_keeps_the_codes_of_what_it_holds(quantized):
    model = read_hwx(quantized("attention"))
    assert [x.bounds.bits for x in model.graph.inputs[1:]] == [8, 8]


def test_a_state_gives_the_bits_of_one_that_is_fed_back_by_hand(here):
    g = Net("lstm")
    outputs, pairs = MACHINES["lstm"](g)
    path = g.save(outputs, here)
    samples = {key: x * (key == "x") for key, x in g.draw(32).items()}
    np.savez("calib.npz", **samples)
    hwexport.quantize(path, "open.hwx", calib=samples)
    flags = [word for pair in pairs.items() for word in ("--state", "=".join(pair))]
    assert report("spirv", path, "-o", "out", "--calib", "calib.npz", *flags)["states"]
    zeros = {key: x[:1] for key, x in samples.items()}
    by_hand = fed_back(functools.partial(hwexport.run, "open.hwx"), samples, zeros, pairs)
    assert np.array_equal(hwexport.run("out", "calib.npz")["y"], by_hand["y"])


def test_the_report_shows_errors_that_build_up(tmp_path):
    """Each sum is rounded down by a little, which one sample alone does not show."""
    g = Net("drift")
    g.op("Add", g.input(1, name="sum"), g.input(1, low=0.01, high=0.1), out="y")
    options = {"state": "sum=y", "calib": g.draw(200)["x"], "input_format": "sum=Q8.2"}
    found = hwexport.quantize(g.save("y", tmp_path), tmp_path / "model.hwx", **options)
    assert found["accuracy"]["outputs"][0]["sqnr_db"] < 3
    assert any("DRIFTS" in text for text in found["warnings"])


def _average(g, x):
    return g.op("AveragePool", x, kernel_shape=[3], pads=[2, 0])


def _mirrored(g, x):
    return g.op("Pad", x, g.ints(0, 0, 2, 0, 0, 0), mode="reflect")


@pytest.mark.parametrize(
    ("layer", "steps", "cause"),
    [
        (lambda g, x: g.conv(x, 2, 2, (3,), pads=[1, 1]), 8, "looks ahead"),
        (lambda g, x: g.conv(x, 2, 2, (3,)), 8, "looks ahead"),
        (lambda g, x: g.conv(x, 2, 2, (3,), pads=[2, 2]), 8, "looks ahead"),
        (lambda g, x: g.conv(x, 2, 2, (3,), pads=[2, 0], strides=[3]), 8, "has a stride of 3"),
        (lambda g, x: g.op("GlobalAveragePool", x), 8, "works across the whole frame"),
        (lambda g, x: g.op("Softmax", x), 8, "works across the whole frame"),
        (lambda g, x: g.op("MatMul", x, g.weights(8, 8)), 8, "works across the whole frame"),
        (lambda g, x: g.op("Add", x, np.arange(8)), 8, "has an operand that depends on the pos"),
        (lambda g, x: g.op("Add", x, g.input(2, 8, name="z")), 8, ".* give --continuous for it"),
        (_average, 1, "leaves the padding out"),
        (_mirrored, 8, "reverses, mirrors"),
    ],
)
def test_a_layer_that_is_not_causal_is_refused_by_name(layer, steps, cause, tmp_path):
    g = Net()
    y = layer(g, g.relu(g.input(2, steps)))
    with pytest.raises(hwexport.InputError, match=f"'{g.nodes[-1].name}' {cause}"):
        hwexport.inspect(g.save(g.relu(y), tmp_path), continuous="x:2")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"state": "key=next_keys"}, "names the input 'key'"),
        ({"state": "keys=next"}, "names the output 'next'"),
        ({"state": "keys=next_values"}, "A cache must keep its length"),
        ({"state": "keys"}, "INPUT=OUTPUT"),
        ({"continuous": "x"}, "INPUT:AXIS"),
        ({"continuous": "z:1"}, "names 'z'"),
        ({"continuous": "x:3"}, "names no axis"),
        ({"state": "keys=next_keys", "reloadable": True}, "--reloadable cannot go with"),
        ({"state": "keys=next_keys", "batch": 2}, "each needs the state 'keys'"),
        ({"state": "keys=next_keys", "resync": "tlast"}, "would corrupt the state 'keys'"),
    ],
)
def test_options_that_cannot_work(options, message, tmp_path):
    g = Net()
    path = g.save(MACHINES["attention"](g)[0], tmp_path)
    export = hwexport.verilog if "resync" in options else hwexport.spirv
    with pytest.raises(hwexport.InputError, match=message):
        export(path, tmp_path / "out", **options)


@pytest.mark.parametrize("case", [("tcn", 1), ("strided", 4), ("lstm",), ("swapped",)], ids=str)
def test_kernels(case, quantized):
    check_spirv(quantized(*case))
    check_webgpu(quantized(*case))
    check_c(read_hwx(quantized(*case)), "avx2")


@pytest.mark.parametrize("staged", [False, True])
def test_both_vulkan_hosts_keep_the_state_until_a_reset(staged, quantized, tmp_path):
    hwexport.spirv(quantized("tcn", 1), tmp_path / "out")
    _, export = open_export(tmp_path / "out")
    assert any(state.initial for state in export.model.states)
    (codes,) = stimuli(export.model, 4)
    (expected,) = ReferenceRunner(export.model).run([codes])
    runtime = Runtime(export.read, read_plan(export), choose_device(None), staged)
    host = Host(tmp_path / "out", tmp_path)
    status, model = host.create(tmp_path / "out", staged=staged)
    assert status == 0
    found = np.zeros(expected[0].size, np.int64)
    for _ in range(2):
        for x, y in zip(codes, expected):
            host.run(model, [x], [found])
            assert found.tolist() == runtime.run([x])[0].ravel().tolist() == y.ravel().tolist()
        assert host.c.hwexport_reset(model) == 0
        runtime.reset()
    host.c.hwexport_destroy(model)
    runtime.close()


def test_bench_and_tune(quantized, tmp_path, monkeypatch):
    monkeypatch.setattr("hwexport.targets.batches._BENCH_SECONDS", 0)
    monkeypatch.setattr("hwexport.targets.spirv.tuning._winner", lambda times: len(times) - 1)
    hwexport.spirv(quantized("time_rows", 1), tmp_path / "out")
    assert hwexport.tune(tmp_path / "out", tries=1)["changed"]
    assert hwexport.verify(tmp_path / "out", samples=6)["passed"]
    assert hwexport.bench(tmp_path / "out")["latency_ms"] > 0


@pytest.mark.parametrize(("name", "steps", "ii"), [("tcn", 2, 20), ("time_rows", 1, 30)])
def test_a_causal_window_keeps_its_line_buffer(name, steps, ii, quantized):
    design = check_in_order(quantized(name, steps), seeds=[1], ii=ii)
    assert not any(stage["layer"] == "state" for stage in design["stages"])


@pytest.mark.parametrize(("steps", "stride", "ii"), [(6, 1, 3), (7, 4, 20)])
def test_a_history_that_the_model_declares_is_a_delay_line(steps, stride, ii, tmp_path):
    """It comes before the frame among the inputs, and the stride need not divide the frame."""
    g = Net()
    joined = g.op("Concat", g.input(2, 2, name="h"), g.input(2, steps), axis=2)
    g.op("Slice", joined, g.ints(steps), g.ints(steps + 2), g.ints(2), out="next_h")
    g.conv(joined, 2, 2, (3,), strides=[stride], out="y")
    saved = tmp_path / "model.hwx"
    hwexport.quantize(g.save(["y", "next_h"], tmp_path), saved, state="h=next_h", bits=4)
    assert [x.bounds.bits for x in read_hwx(saved).graph.inputs] == [4, 4]
    design = check_in_order(saved, seeds=[1], ii=ii, layers=FOLDED)
    assert not any(stage["layer"] == "state" for stage in design["stages"])


def test_a_history_costs_no_cycle(quantized):
    design = check_in_order(quantized("strided", 4), ii=4)
    assert design["ii_cycles"] == 4
    assert not any(stage["layer"] == "state" for stage in design["stages"])


@pytest.mark.parametrize("case", [("time_columns", 2), ("attention",), ("swapped",)], ids=str)
def test_other_states_return_through_a_fifo(case, quantized):
    check_in_order(quantized(*case), seeds=[1])


def test_a_state_can_return_in_wider_beats_than_it_is_read_in(tmp_path):
    g = Net()
    x = g.input(4, 2)
    g.op("Mul", x, x, out="next_h")
    g.op("Max", g.input(4, 2, name="h"), x, out="y")
    saved = tmp_path / "model.hwx"
    hwexport.quantize(g.save(["y", "next_h"], tmp_path), saved, state="h=next_h", bits=4)
    check_in_order(saved, seeds=[1], ii=8, layers={"Mul_0": {"ii": 2}})


def test_a_continuous_axis_along_which_nothing_is_kept_draws_a_warning(tmp_path):
    g, y = signal_model("tcn", 4)
    found = hwexport.inspect(g.save(y, tmp_path), continuous="x:0")
    assert any("--continuous keeps no history" in text for text in found["warnings"])


def test_a_recurrence_sets_the_interval(quantized, tmp_path):
    folded = {"layers": {"*": {"multipliers": "dsp"}}}
    with pytest.raises(hwexport.TargetError, match="cycles to go round") as caught:
        hwexport.verilog(quantized("leaky"), tmp_path / "out", ii=2, **folded)
    nearest = int(str(caught.value).rpartition("--ii ")[2].rstrip("."))
    check_in_order(quantized("leaky"), ii=nearest, **folded)


@pytest.mark.parametrize(
    ("case", "options"),
    [
        (("chomp", 1), {}),
        (("leaky",), {"latency": 4}),
        (("swapped",), {"interface": "plain", "latency": 1}),
    ],
    ids=str,
)
def test_unrolled(case, options, quantized):
    assert "adders" in check_in_order(quantized(*case), seeds=[1], ii=1, **options)


def test_a_board_keeps_the_state_until_a_reset(quantized, tmp_path):
    hwexport.verilog(quantized("emphasis", 2), tmp_path / "out", board="icebreaker")
    target, export = open_export(tmp_path / "out")
    (codes,) = stimuli(export.model, 4)
    (expected,) = ReferenceRunner(export.model).run([codes])
    for engine in (x for x in target.engines if x.name in ("icarus", "board-sim")):
        with target.open(export, engine, None) as runner:
            found = [runner.run([part])[0] for part in (codes[:3], codes[3:])]
            runner.reset()
            found += runner.run([codes[:1]])
        assert np.concatenate(found).ravel().tolist() == expected[[0, 1, 2, 3, 0]].ravel().tolist()


def test_a_board_takes_any_interval_that_is_looser_than_one_that_works(quantized, tmp_path):
    design = hwexport.verilog(quantized("leaky"), tmp_path / "out", board="ulx3s-85f", ii=2)
    assert design["ii_cycles"] == 1


@pytest.mark.parametrize("seed", [0, 1, 9, 136])  # the last frame of 136 has its peak
def test_random_signal(seed, tmp_path):
    assert streams.check(seed, tmp_path)


def test_silero_vad_gives_the_bits_of_its_state_fed_back_by_hand(models, tmp_path):
    path = models.parent / "wild" / "silero_vad.onnx"
    generator = np.random.default_rng(0)
    frames = generator.uniform(-0.3, 0.3, (8, 1, 576)) * generator.uniform(0, 1, (8, 1, 1))
    zeros = {"state": np.zeros((1, 2, 1, 128))}
    options = {"const": {"sr": 16000}, "shape": {"input": (1, 576), "state": (2, 1, 128)}}
    hwexport.quantize(path, tmp_path / "open.hwx", **options)
    hwexport.quantize(path, tmp_path / "closed.hwx", state="state=stateN", **options)
    step = functools.partial(hwexport.run, tmp_path / "open.hwx")
    by_hand = fed_back(step, {"input": frames}, zeros, {"state": "stateN"})["output"]
    assert np.array_equal(hwexport.run(tmp_path / "closed.hwx", frames)["output"], by_hand)
    assert len(np.unique(by_hand)) > 1
