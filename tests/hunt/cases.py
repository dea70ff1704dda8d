"""A case is a model, its samples and all that was chosen for it. A seed gives one."""

import json
import random
from dataclasses import dataclass

import numpy as np
import onnx

from hwexport.frontend.nodes import needed_nodes, reads
from tests.hunt import (  # noqa: F401 (importing registers their rules)
    control,
    forests,
    indexing,
    optimized,
    pitfalls,
    sequences,
    signals,
)
from tests.hunt.draft import Draft, value_info
from tests.hunt.rules import RULES
from tests.support.builder import oracle
from tests.support.dram import some_limits
from tests.support.kernels import VARIANTS

WEBGPU_EVERY = 4
RTL_EVERY = 6
PARTS = "xc7z020", "xc7a12t", "xcku3p", "lfe5u-85f-8", "lfe5u-12f", "ice40up5k", "ice40hx8k"


@dataclass(frozen=True)
class Case:
    model: onnx.ModelProto
    samples: dict
    choices: dict
    """The options of `quantize`, and those of each target that is to be checked."""

    def __str__(self):
        return f"{onnx.printer.to_text(self.model.graph)}\n{self.choices}"

    def save(self, path):
        model = np.frombuffer(self.model.SerializeToString(), np.uint8)
        np.savez_compressed(path, model=model, choices=json.dumps(self.choices), **self.samples)

    @staticmethod
    def load(path):
        with np.load(path) as stored:
            arrays = dict(stored)
        model = onnx.ModelProto.FromString(arrays.pop("model").tobytes())
        return Case(model, arrays, json.loads(arrays.pop("choices").item()))


def cut(model, values, outputs, choices, inputs=()):
    """The part of a model between tensors. `values` has the samples of each."""
    graph = model.graph
    given = {*values, *(c.name for c in model.graph.initializer)}
    nodes = [node for node in graph.node if not set(inputs).intersection(node.output)]
    nodes = needed_nodes(nodes, outputs, given)
    made = {name for node in nodes for name in node.output}
    needs = dict.fromkeys(name for node in nodes for name in reads(node) if name not in made)
    samples = {str(name): values[name] for name in needs if name in values}
    part = onnx.helper.make_graph(
        nodes,
        graph.name,
        [value_info(*item) for item in samples.items()],
        [value_info(name, values[name]) for name in outputs],
        [c for c in graph.initializer if c.name in needs],
    )
    functions = [f for f in model.functions if f.overload in {node.overload for node in nodes}]
    settings = {"opset_imports": model.opset_import, "ir_version": model.ir_version}
    return Case(onnx.helper.make_model(part, functions=functions, **settings), samples, choices)


def _quantize_options(r):
    widths = 2, 3, 4, 5, 6, 7, 8, 8, 8, 8, 9, 11, 12, 15, 16, 16
    options = {"bits": r.choice(widths), "power_of_two": r.random() < 0.15}
    if r.random() < 0.4:
        options["weight_bits"] = r.choice(widths)
    if r.random() < 0.2:
        options["layers"] = {"*": {"rounding": r.choice(["half-even", "floor", "ceil"])}}
    return options


def _webgpu_options(r):
    return {
        "profile": r.choice(["mobile", "gpu", "portable"]),
        "batch": r.choice([1, 1, 2, 5]),
        "schedules": r.choice([0, r.randrange(1, 1000)]),
    }


def _spirv_options(r):
    return {
        "profile": r.choice(VARIANTS),
        "batch": r.choice([1, 1, 2, 3, 5]),
        "schedules": r.choice([0, r.randrange(1, 1000), r.randrange(1, 1000)]),
        "dispatch_cost": r.choice([None, None, -1, 1e9]),
        "staged": r.random() < 0.2,
    }


def _verilog_options(r):
    """`pace` is the interval as a multiple of the rows of the tallest tensor."""
    options = {"part": r.choice([None, None, *PARTS]), "clock": r.choice([None, 20, 50, 150, 250])}
    if r.random() < 0.35:
        latency = r.choice([None, None, 1, 2, 3, 9])
        interface = r.choice(["axis", "plain"])
        return options | {"ii": 1, "latency": latency, "interface": interface}
    options["pace"] = r.choice([None, 0.15, 0.3, 0.6, 1, 1, 2, 3, 7, 30])
    if r.random() < 0.2:
        options["interface"] = "plain"
    if r.random() < 0.2:
        options["latency"] = r.choice([60, 150, 400])
    if r.random() < 0.3:
        keys = {
            "output_lanes": (1, 2, 3),
            "input_lanes": (1, 2, 5),
            "multipliers": ("dsp", "fabric"),
            "weight_memory": ("block", "lut"),
            "buffer_memory": ("block", "lut"),
        }
        options["layers"] = {"*": {k: r.choice(keys[k]) for k in r.sample(list(keys), 2)}}
    return options


def dram_options(r):
    """`limits` makes the memories so small that even these models are banded and spilled."""
    options = {"dram": r.choice([0.7, 2.0, 4.0, 16.0]), "clock": r.choice([20, 100, 250])}
    options |= {"part": r.choice([None, "xc7a200t", "lfe5u-85f"]), "limits": some_limits(r)}
    return options | {"port_bits": r.choice([None, None, 8, 64])}


def draw(seed):
    """Every sixth case is for Verilog too, and is smaller. Every fourth is for WebGPU."""
    r = random.Random(f"choices {seed}")
    rtl = seed % RTL_EVERY == 0
    m = Draft(seed, r.choice([24, 64, 150] if rtl else [64, 300, 2000]))
    made = [m.source()]
    steps = r.randint(1, 5 if rtl else 7)
    while len(made) <= steps:
        x = made[-1] if m.odds(0.8) else m.pick(*made)
        if y := m.attempt(m.pick(*RULES), x):
            made.append(y)
    read = {name for node in m.nodes for name in reads(node)}
    outputs = [y for y in made[1:] if y not in read or m.odds(0.1)]
    choices = {"quantize": _quantize_options(r), "spirv": _spirv_options(r)}
    choices |= {"verilog": _verilog_options(r), "stalls": r.randrange(1, 1000)} if rtl else {}
    if rtl and (own := random.Random(f"dram {seed}")).random() > 0.7:
        choices["verilog"] = dram_options(own)
    if seed % WEBGPU_EVERY == 1:
        choices["webgpu"] = _webgpu_options(random.Random(f"webgpu {seed}"))
    choices["c"] = ["portable", random.Random(f"c {seed}").choice(["avx2", "avx512"])]
    choices["c"] += ["cortex-m4"] * (seed % 4 == 3)  # its kernels and memory plan, as plain C
    choices["grad"] = r.random() < 0.1
    choices["repeats"] = r.choice([1] * 9 + [3])
    has_dram = "dram" in choices.get("verilog", ())  # it refuses a reloadable model
    choices["reloadable"] = r.random() < 0.15 and not has_dram
    case = cut(m.model(outputs), {k: x.data for k, x in m.tensors.items()}, outputs, choices)
    try:
        oracle(case.model, case.samples)
    except Exception:  # with `ceil_mode`, old opsets infer a shape that no runtime gives
        return draw(seed + RTL_EVERY * 10**9)
    return case
