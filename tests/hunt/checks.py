"""All that must hold for a case. A failure is an exception of any kind."""

import random
import sys
from contextlib import contextmanager

import numpy as np
import onnx

import hwexport
from hwexport import engines
from hwexport.compiler import compile_onnx
from hwexport.config import gather
from hwexport.errors import Refusal
from hwexport.folder import Export, read_hwx
from hwexport.frontend.gradient import with_gradients
from hwexport.frontend.importer import import_model
from hwexport.ir import hwx
from hwexport.ir.interpreter import run
from hwexport.ir.stimuli import stimuli
from hwexport.passes import BEFORE_GRADIENTS, optimize
from hwexport.targets.spirv.batching import batched
from hwexport.targets.spirv.choices import work_of
from hwexport.targets.spirv.fusion import partition
from hwexport.targets.spirv.plan import Tuning
from hwexport.targets.spirv.tuning import shortlist
from tests.hunt.tolerance import spread
from tests.support.builder import oracle
from tests.support.kernels import check_kernels, profile_named

FLOAT_NOISE = 2.0**-17
SPARE_BITS = 6
"""The integer graph may err as much as noise in this many of each tensor's low bits does."""


class Failure(Exception):
    def __init__(self, stage, error):
        super().__init__(f"{stage}: {type(error).__name__}: {error}")
        self.stage, self.kind = stage, type(error)


@contextmanager
def _stage(name):
    try:
        yield
    except Refusal:
        raise
    except Exception as error:
        raise Failure(name, error) from error


def _check_real(real, samples, expected):
    limits = spread(real, samples, FLOAT_NOISE)
    for model in real, optimize(real):
        for name, found in model.restore(run(model.graph, model.arrange(samples))).items():
            assert found.shape == expected[name].shape, f"{name} has the shape {found.shape}"
            excess = np.abs(np.nan_to_num(found) - expected[name]) - 2 * limits[name]
            assert np.all(excess <= 0), f"{name} is {excess.max():.3g} too far from onnxruntime's"


def _check_accuracy(real, model, samples, options):
    bits = min(options["bits"], options.get("weight_bits", 16))
    if bits <= SPARE_BITS + 1:
        return
    limits = spread(real, samples, 2.0 ** (SPARE_BITS - bits))
    truths = real.restore(run(real.graph, real.arrange(samples)))
    for name, found in model.decode(run(model.graph, model.encode(samples))).items():
        error = np.linalg.norm((found - np.nan_to_num(truths[name])).ravel())
        limit = np.linalg.norm(limits[name].ravel())
        assert error <= limit, f"at {bits} bits {name} errs by {error:.3g}, not {limit:.3g}"


def _differentiated(real):
    """With the gradient of the first output by the first input, if there is one."""
    grad = [f"{real.outputs[0].name}:{real.inputs[0].name}"]
    try:
        return with_gradients(optimize(real, BEFORE_GRADIENTS), grad), grad
    except hwexport.InputError:
        return real, []


def _check_ranges(model, codes):
    def within(x, array):
        inside = (x.bounds.lo <= array) & (array <= x.bounds.hi)
        assert inside.all(), f"{model.graph.producers[x].label} leaves its proved range"

    run(model.graph, codes, within)


def _check_spirv(model, codes, profile, batch, schedules, dispatch_cost, staged):
    profile, r, chosen = profile_named(profile), random.Random(schedules), {}
    for index, step in enumerate(partition(batched(model.graph, batch))):
        if schedules and (work := work_of(step)):
            chosen[index] = r.choice(shortlist(work, profile, r.choice([8, sys.maxsize])))
    tuning = Tuning(schedules=chosen, dispatch_cost=dispatch_cost)
    inputs = [x[: len(x) // batch * batch] for x in codes]
    check_kernels(model.graph, profile, batch, tuning, staged, inputs)


def _design(path, graph, pace=None, **options):
    """A request that cannot be met is eased, so that every case is simulated."""
    if pace:
        options["ii"] = pace * max(x.rows for x in graph.values)
    for dropped in (), ("latency", "clock"), ("layers", "part"), ("ii", "interface"):
        options = {key: item for key, item in options.items() if key not in dropped}
        try:
            return hwexport.verilog(path, path.parent / "verilog", **options), options
        except (hwexport.TargetError, hwexport.InputError):
            if not options:
                raise


def _check_verilog(path, model, codes, stalls, options):
    design, asked = _design(path, model.graph, **options)
    assert design["ii_cycles"] <= (asked.get("ii") or np.inf), "the design is too slow"
    assert design["latency_cycles"] <= (asked.get("latency") or np.inf), "the design is too late"
    export, codes = Export.open(path.parent / "verilog"), [x[[0, 2, 4, 6, -1]] for x in codes]
    for seed in (stalls, 0)[: 1 + (stalls % 3 == 0)]:
        outcome = engines.simulate(export, "icarus", codes, seed)
        for found, expected in zip(outcome.outputs, run(model.graph, codes), strict=True):
            np.testing.assert_array_equal(found.reshape(expected.shape), expected)
        if not seed:
            latency = outcome.finished[0] - outcome.started
            assert latency == design["latency_cycles"], f"the latency is {latency}"
    return "unrolled" if "adders" in design else "folded"


def check(case, folder, last=None):
    """Returns what was checked. It stops after the stage named `last`.

    Raises `Failure`, or `Refusal` if the model's numbers fit no format.
    """
    onnx.save(case.model, path := folder / "model.onnx")
    samples, options, done = case.samples, case.choices["quantize"], []
    expected = oracle(case.model, samples)
    with _stage("real"):
        _check_real(real := import_model(case.model), samples, expected)
    if last == "real":
        return done
    with _stage("integer"):
        real, grad = _differentiated(real) if case.choices.get("grad") else (real, [])
        for chosen in {str(o): o for o in ({"bits": 16}, options)}.values():
            model = compile_onnx(path, gather({"calib": samples, "grad": grad, **chosen})).model
            _check_accuracy(real, model, samples, chosen)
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
    if last in (None, "verilog") and "verilog" in case.choices:
        with _stage("verilog"):
            stalls, request = case.choices["stalls"], case.choices["verilog"]
            done.append(_check_verilog(saved, model, codes, stalls, request))
    return done
