"""Faults planted in the product, each of which the hunt's checks must catch.

`tests/sim/test_benches.py` plants a FIFO that is too shallow, and broken streams.
"""

import numpy as np
import pytest

from hwexport.ir.ops.reductions import Conv
from hwexport.kernels.codegen import primitives
from hwexport.kernels.profiles import PROFILES
from hwexport.kernels.stages import tiled as tiled_stage
from hwexport.targets.hdl.dataflow.stages import accumulator, rescale
from hwexport.targets.spirv.vulkan import context, runtime
from tests.hunt.cases import Case
from tests.hunt.checks import Failure, check
from tests.support.builder import Net
from tests.support.kernels import check_schedules, layer_graph, schedules_of
from tests.support.planting import plant

SPIRV = {"profile": "portable", "batch": 1, "schedules": 0, "dispatch_cost": -1, "staged": True}
VERILOG = {"ii": 64, "layers": {"*": {"multipliers": "dsp"}}}
CHOICES = {"quantize": {"bits": 8}, "spirv": SPIRV, "verilog": VERILOG, "stalls": 1}

FAULTS = {  # the function, its text before and after, the stage that fails, and its message
    "rounding in a kernel": (
        primitives._rescale,
        "halves) + odd",
        "halves) + odd + 1",
        "spirv",
        "Mismatched",
    ),
    "rounding in a stage": (
        rescale.rescale,
        "halves[lane], odd]",
        "halves[lane]]",
        "verilog",
        "Mismatched",
    ),
    "short accumulator": (
        accumulator.Accumulator.describe,
        "span(lo, hi)",
        "span(lo // 2, hi // 2)",
        "verilog",
        "Mismatched",
    ),
    "short proof": (
        Conv.prove,
        "negative * lo).sum(2).ravel()",
        "negative * lo).sum(2).ravel() - 1",
        "integer",
        "proved range",
    ),
    "no barrier between dispatches": (
        runtime.Runtime._inference,
        "context.barrier(commands)",
        "pass",
        "spirv",
        "no barrier after it",
    ),
    "barrier that omits the kernels' writes": (
        context.DeviceContext.barrier,
        "vk.VK_ACCESS_SHADER_WRITE_BIT | ",
        "",
        "spirv",
        "hazard detected",
    ),
}


def two_layers():
    """Its sums can reach the ends of their range, and many of its roundings are ties."""
    g = Net()
    x = g.input(4, 4, dtype=np.int8, low=-128, high=127)
    for weights in np.full((4, 4), 3), g.rng.randint(-3, 4, (4, 2)):
        real = (
            g.op("DequantizeLinear", x, 1.0),
            g.op("DequantizeLinear", g.const(weights, np.int8), 1.0),
        )
        x = g.op("QuantizeLinear", g.op("MatMul", *real), 4.0, g.const(0, np.int8))
    return Case(g.model(x), g.draw(12), CHOICES)


def test_the_model_passes_as_it_is(tmp_path):
    assert check(two_layers(), tmp_path) == ["vulkan", "folded"]


@pytest.mark.parametrize("name", FAULTS)
def test_fault(name, tmp_path, monkeypatch):
    *fault, stage, message = FAULTS[name]
    plant(monkeypatch, *fault)
    with pytest.raises(Failure, match=f"(?s)^{stage}: AssertionError.*{message}"):
        check(two_layers(), tmp_path, last=stage)


def test_no_barrier_in_a_workgroup(monkeypatch):
    (schedules,) = schedules_of(layer_graph("primes"), PROFILES["gpu"]).values()
    tiled = [schedule for schedule in schedules if schedule.spread == "tiled"][:1]
    plant(monkeypatch, tiled_stage.TiledStage.emit, 'builder.barrier("shared")', "pass")
    with pytest.raises(AssertionError, match="Mismatched"):
        check_schedules("primes", PROFILES["gpu"], tiled)
