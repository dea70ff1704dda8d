"""All that must hold for a case. A failure is an exception of any kind."""

import copy
import math
import random
import sys
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import onnx

import hwexport
from hwexport.autodiff.gradient import with_gradients
from hwexport.bundle.folder import read_hwx
from hwexport.compiler import compile_onnx
from hwexport.config.gathering import gather
from hwexport.config.options import ModelOptions
from hwexport.errors import Refusal
from hwexport.frontend.importer import import_model
from hwexport.ir import hwx
from hwexport.ir.batching import batched
from hwexport.ir.channels import channel_means
from hwexport.ir.interpreter import evaluate, run
from hwexport.ir.noise import drawn_noise
from hwexport.ir.ops.floating import ArgMax, Round
from hwexport.ir.ops.forest import Forest
from hwexport.ir.ops.suppression import Suppress
from hwexport.ir.stimuli import stimuli
from hwexport.ir.structure import first_difference, with_names_of
from hwexport.kernels.choices import problem_of
from hwexport.kernels.fusion import partition
from hwexport.kernels.plans import WEIGHTS_FILE
from hwexport.passes import BEFORE_GRADIENTS, optimize
from hwexport.targets.c.cpus import CPUS
from hwexport.targets.c.export import export_c
from hwexport.targets.spirv.compiler import compile_kernels
from hwexport.targets.spirv.plan import Tuning
from hwexport.targets.spirv.tuning import shortlist
from tests.hunt.cost import check_cost
from tests.hunt.tolerance import spread
from tests.support.builder import oracle
from tests.support.dram import cramped
from tests.support.kernels import check_kernels, drawn_fusions, profile_named
from tests.support.native import check_c
from tests.support.targets import simulate
from tests.support.wgsl import check_wgsl

FLOAT_NOISE = 2.0**-17
TAIL = 1 / 16
"""A function's result counts as at least this large: the tail of a sigmoid has no finer digits."""
CHANNEL_DB = 36
SPARE_BITS = 6
"""The integer graph may err as much as noise in this many of each tensor's low bits does."""
_STEPS = Round, ArgMax, Forest, Suppress


class Failure(Exception):
    def __init__(self, stage, error):
        super().__init__(f"{stage}: {type(error).__name__}: {error}")
        self.stage = stage
        self.kind = type(error)


@contextmanager
def _stage(name):
    try:
        yield
    except Exception as error:
        raise Failure(name, error) from error


def _check_real(float_model, samples, expected):
    # Every element is judged, so the noise must tip every near tie in some run.
    limits = spread(float_model, samples, FLOAT_NOISE, least_result=TAIL, runs=32)
    for model in float_model, optimize(float_model, samples):
        for name, found in model.restore(run(model.graph, model.arrange(samples))).items():
            assert found.shape == expected[name].shape, f"{name} has the shape {found.shape}"
            excess = np.abs(np.nan_to_num(found) - expected[name]) - 2 * limits[name]
            assert np.all(excess <= 0), f"{name} is {excess.max():.3g} too far from onnxruntime's"


def _check_channels(name, truth, error, limits):
    """Each channel and column must be good, or as good as noise in its own low bits allows."""
    floor = 2.0**-40 * np.abs(truth).max()
    parts = (channel_means(np.square(x).mean(0)) for x in (error, limits, truth))
    for noise, allowed, signal in zip(*parts):
        excess = noise / (allowed + signal * 10 ** (-CHANNEL_DB / 10) + floor**2 + 1e-300)
        worst = excess.max(where=signal > 0, initial=0)
        assert worst <= 1, f"a channel of {name} has {worst:.3g} times its error"


def _check_accuracy(float_model, model, samples, options, warns=False):
    """Returns whether the worst channel of some output is poor, and was warned of.

    With `warns`, a whole output may be poor too, if it is warned of.
    """
    bits = min(options["bits"], options.get("weight_bits", 16))
    if bits <= SPARE_BITS + 1:
        return False
    level = 2.0 ** (SPARE_BITS - bits)
    warned = False
    limits = spread(float_model, samples, level)
    truths = evaluate(float_model, samples)
    # Behind the model's own rounding, a faint channel is as good as that rounding lets it be.
    smooth = not any(isinstance(node.op, _STEPS) for node in float_model.graph.all_nodes())
    by_channel = (
        spread(float_model, samples, level, by_channel=True, least_result=TAIL)
        if bits == 16 and smooth and not warns
        else {}
    )
    for name, found in model.decode(run(model.graph, model.encode(samples))).items():
        truth = np.nan_to_num(truths[name])
        error, limit = (np.linalg.norm(x.ravel()) for x in (found - truth, limits[name]))
        if warns and any(text.startswith(f"Output {name!r}") for text in model.warnings):
            continue
        assert error <= limit, f"at {bits} bits {name} errs by {error:.3g}, not {limit:.3g}"
        try:
            if by_channel:
                _check_channels(name, truth, found - truth, by_channel[name])
        except AssertionError:
            if not any(text.startswith(f"Output {name!r}") for text in model.warnings):
                raise
            warned = True
    return warned


def _differentiated(float_model, samples):
    """With the gradient of the first output by the first input, if there is one."""
    grad = [f"{float_model.outputs[0].name}:{float_model.inputs[0].name}"]
    try:
        return with_gradients(optimize(float_model, samples, BEFORE_GRADIENTS), grad), grad
    except hwexport.InputError:
        return float_model, []


def compiled(path, case, options):
    """Only a wide integer input may be refused, and then the way out that is named must work."""
    repeats = case.choices.get("repeats", 1)
    options = {"calib": {k: x.repeat(repeats, 0) for k, x in case.samples.items()}, **options}
    try:
        model = compile_onnx(path, gather(ModelOptions, options)).model
    except Refusal as refusal:
        wide = [k for k, x in case.samples.items() if x.dtype.kind in "iu" and x.itemsize >= 4]
        if not wide or "--input-format" not in str(refusal):
            raise
        formats = {
            name: f"int{int(abs(case.samples[name]).max()).bit_length() + 1}" for name in wide
        }
        model = compile_onnx(path, gather(ModelOptions, {"input_format": formats, **options})).model
    assert not model.error_report.held_out_samples, "repeats of the samples were held out"
    return model


def _retrained(model):
    """With other float weights in its layers: at another scale, and a third of them zero."""
    model = copy.deepcopy(model)
    rng = np.random.default_rng(0)
    layers = (
        n for n in model.graph.node if n.op_type in ("Conv", "ConvTranspose", "Gemm", "MatMul")
    )
    names = {name for node in layers for name in node.input}
    for tensor in model.graph.initializer:
        if tensor.name in names and (w := onnx.numpy_helper.to_array(tensor)).dtype.kind == "f":
            factors = rng.normal(size=w.shape) * (rng.random(w.shape) > 1 / 3) / 8
            tensor.CopyFrom(
                onnx.numpy_helper.from_array((w * factors).astype(w.dtype), tensor.name)
            )
    return model


def _reloadable(path, case, samples, grad):
    """The model for any weights, unless that is refused by name. Others must get its structure."""
    options = {**case.choices["quantize"], "grad": grad, "power_of_two": False, "reloadable": True}
    try:
        model = compiled(path, replace(case, samples=samples), options)
    except Refusal as refusal:
        if "--reloadable" not in str(refusal):
            raise
        return None
    onnx.save(_retrained(case.model), other := path.with_name("retrained.onnx"))
    fewer = {name: x[len(x) // 2 :] for name, x in samples.items()}
    try:
        retrained = compiled(other, replace(case, samples=fewer), options)
    except Refusal as refusal:
        if "logits must stay under" not in str(refusal):  # the one limit that weights can pass
            raise
        return None
    assert not (difference := first_difference(retrained, model)), difference
    path.with_name("retrained.hwx").write_bytes(hwx.dumps(retrained))
    profile = profile_named(case.choices.get("spirv", {}).get("profile", "cpu"))
    graphs = model.graph, with_names_of(retrained.graph, model.graph)
    ours, theirs = (compile_kernels(graph, profile)[1] | {WEIGHTS_FILE: b""} for graph in graphs)
    assert ours == theirs, "the kernels depend on the weights"
    return model


def _check_ranges(model, codes):
    def within(x, array):
        inside = (x.bounds.lo <= array) & (array <= x.bounds.hi)
        assert inside.all(), f"{model.graph.producers[x].label} leaves its proved range"

    run(model.graph, codes, within)


def _check_spirv(model, codes, profile, batch, schedules, dispatch_cost, staged):
    profile = profile_named(profile)
    r = random.Random(schedules)
    chosen = {}
    stacked = batched(model.graph, batch)
    for index, group in enumerate(partition(stacked)):
        if schedules and (problem := problem_of(group)):
            chosen[index] = r.choice(shortlist(problem, profile, r.choice([8, sys.maxsize])))
    fusions = r.choice([{}, drawn_fusions(stacked, profile, r)]) if schedules else None
    tuning = Tuning(schedules=chosen, dispatch_cost=dispatch_cost, fusions=fusions)
    inputs = [x[: len(x) // batch * batch] for x in codes]
    check_kernels(model.graph, profile, batch, tuning, staged, inputs)


def _check_c(model, codes, cpus, folder):
    for cpu in cpus:
        ours = check_c(model, cpu, codes).files
        if model.graph.has_parameters:
            other = read_hwx(folder / "retrained.hwx")
            other = replace(other, graph=with_names_of(other.graph, model.graph))
            theirs = export_c(other, CPUS[cpu], "net").files
            sources = (name for name in ours if name.startswith("src/"))
            assert all(ours[x] == theirs[x] for x in sources), "the C depends on the weights"


def _design(path, graph, pace=None, **options):
    """A request that cannot be met is eased, so that every case is simulated."""
    if pace:
        options["ii"] = math.ceil(pace * max(x.rows for x in graph.values))
    easings = (), ("latency", "clock"), ("layers", "part"), ("ii", "interface")
    for dropped in easings:
        options = {key: item for key, item in options.items() if key not in dropped}
        try:
            return hwexport.verilog(path, path.parent / "verilog", **options), options
        except (hwexport.TargetError, hwexport.InputError):
            if not options or dropped is easings[-1]:
                raise


def _check_verilog(path, model, codes, stalls, options):
    options = dict(options)
    with cramped(**options.pop("limits", {})):
        design, asked = _design(path, model.graph, **options)
    assert design["ii_cycles"] <= (asked.get("ii") or np.inf), "the design is too slow"
    assert design["latency_cycles"] <= (asked.get("latency") or np.inf), "the design is too late"
    shared = bool(design.get("dram"))  # its samples are slow, and cocotb's memory has no timing
    if not shared:
        check_cost(model.graph, design, asked)
    codes = [x[[2, 6, -1] if shared else [0, 2, 4, 6, -1]] for x in codes]
    engine = "verilator" if shared and design["ii_cycles"] > 2000 else "icarus"
    for seed in (stalls, 0)[: 1 + (stalls % 3 == 0 and not shared)]:
        outcome = simulate(path.parent / "verilog", engine, codes, seed)
        for found, expected in zip(outcome.outputs, run(model.graph, codes), strict=True):
            np.testing.assert_array_equal(found.reshape(expected.shape), expected)
        if not seed:
            latency = outcome.finished[0] - outcome.started
            assert latency == design["latency_cycles"], f"the latency is {latency}"
    if model.graph.has_parameters:  # this refuses if the Verilog would change
        folder = path.parent
        hwexport.weights(folder / "verilog", folder / "retrained.hwx", folder / "reloaded")
    return "dram" if shared else "unrolled" if "adders" in design else "folded"


def check(case, folder, last=None):
    """Returns what was checked. It stops after the stage named `last`, and skips other targets.

    Raises `Failure`.
    """
    onnx.save(case.model, path := folder / "model.onnx")
    samples = case.samples
    options = case.choices["quantize"]
    done = []
    expected = oracle(case.model, samples)
    with _stage("real"):
        float_model = import_model(case.model)
        samples = samples | drawn_noise(float_model.inputs, len(next(iter(samples.values()))))
        if last != "c":
            _check_real(float_model, samples, expected)
    if last == "real":
        return done
    with _stage("integer"):
        float_model, grad = (
            _differentiated(float_model, samples) if case.choices.get("grad") else (float_model, [])
        )
        widths = [options] if last == "c" else [{"bits": 16}, options]
        for chosen in {str(o): o for o in widths}.values():
            model = compiled(path, replace(case, samples=samples), {"grad": grad, **chosen})
            if last != "c" and _check_accuracy(float_model, model, samples, chosen):
                done = ["warned"]
        if case.choices.get("reloadable") and (loaded := _reloadable(path, case, samples, grad)):
            model = loaded
            _check_accuracy(float_model, model, samples, options, warns=True)
            done = [*done, "reloadable"]
        (saved := folder / "model.hwx").write_bytes(hwx.dumps(model))
        model = read_hwx(saved)
        codes = [
            np.concatenate([a, b[:3]]) for a, b in zip(stimuli(model, 7), model.encode(samples))
        ]
        _check_ranges(model, codes)
    if last in (None, "spirv") and "spirv" in case.choices:
        with _stage("spirv"):
            _check_spirv(model, codes, **case.choices["spirv"])
        done.append("vulkan")
    if last in (None, "webgpu") and "webgpu" in case.choices:
        with _stage("webgpu"):
            check_wgsl(model, inputs=codes, **case.choices["webgpu"])
        done.append("webgpu")
    if last in (None, "c") and "c" in case.choices:
        with _stage("c"):
            _check_c(model, codes, case.choices["c"], folder)
        done.append("c")
    if last in (None, "verilog") and "verilog" in case.choices:
        with _stage("verilog"):
            stalls = case.choices["stalls"]
            request = case.choices["verilog"]
            done.append(_check_verilog(saved, model, codes, stalls, request))
    return done
