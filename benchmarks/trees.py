"""Our unrolled boosted trees beside conifer's, through one Yosys flow."""

import sys

import numpy as np
import onnx
import onnxruntime

import hwexport
from benchmarks import peers
from benchmarks.common import model_folder, table
from benchmarks.unrolled import cells
from hwexport.targets.hdl.devices.families import XC7
from hwexport.targets.hdl.toolchain import synthesis
from hwexport.tools import locate
from tests.support import forests

SAMPLES = 200
SEEDED = {"16 seeded trees of depth 4": (16, 4)}
ROWS = (  # the model, and the bits and integer bits of its inputs
    ("conifer_bdt", 18, 8),
    ("16 seeded trees of depth 4", 12, 6),
)
BENCH = """module bench;
  reg clk = 0;
  reg [{last}:0] samples [0:{count}];
  reg [{last}:0] x;
  wire signed [{top}:0] y;
  wire valid;
  integer n = 0;
  BDTTop peer(clk, x, n >= 50, y, valid);
  initial begin
    $readmemh("samples.txt", samples);
    for (n = 0; n < {count} + 100; n = n + 1) begin
      x = samples[n < 50 ? 0 : n - 50];
      #1 if (valid === 1) $display("%0d %0d", n - 50, y);
      clk = 1;
      #1 clk = 0;
    end
  end
endmodule
"""


def classifier(name):
    """A binary classifier with ten features, which ends in a sigmoid."""
    path = model_folder("matrix8").parents[1] / "wild" / "conifer_bdt.onnx"
    if not path.exists():
        sys.exit(f"{path} is missing; see docs/benchmarks.md.")
    model = onnx.load(path)
    if name in SEEDED:
        count, depth = SEEDED[name]
        rng = np.random.RandomState(1)
        values = rng.normal(size=(10, 255))
        trees = [forests.grow(rng, values, depth, ["LEQ"], 0.05) for _ in range(count)]
        lists = forests.listed(trees, "class", lambda tree: {0: rng.normal(0, 0.3)})
        node = model.graph.node[0]
        others = [x for x in node.attribute if not x.name.startswith(("nodes_", "class_"))]
        del node.attribute[:]
        node.attribute.extend([*others, *(onnx.helper.make_attribute(*x) for x in lists.items())])
    return model


def scorer(model):
    """The same trees with the sum of the leaves as their one output, as in conifer."""
    lists = {
        x.name.replace("class_", "target_"): onnx.helper.get_attribute_value(x)
        for x in model.graph.node[0].attribute
        if x.name.startswith(("nodes_", "class_", "base_"))
    }
    (x,) = model.graph.input
    node = onnx.helper.make_node(
        "TreeEnsembleRegressor", [x.name], ["y"], domain=forests.ML, n_targets=1, **lists
    )
    y = onnx.helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, [None, 1])
    graph = onnx.helper.make_graph([node], "trees", [x], [y])
    return onnx.helper.make_model(graph, opset_imports=model.opset_import, ir_version=8)


def theirs(path, bits, whole, codes):
    """conifer's cells, latency and scores, from its Verilog in Icarus."""
    folder = path.with_name("conifer")
    peers.run("conifer_design", path, folder, bits, whole, packages=peers.CONIFER)
    mask = (1 << bits) - 1
    words = (sum((x & mask) << n * bits for n, x in enumerate(row[::-1])) for row in codes.tolist())
    (folder / "samples.txt").write_text("".join(f"{word:x}\n" for word in words))
    text = BENCH.format(last=codes.shape[1] * bits - 1, top=bits - 1, count=len(codes) - 1)
    (folder / "bench.sv").write_text(text)
    locate.run(["iverilog", "-o", "bench", "bench.sv", "peer.v"], folder).check_returncode()
    lines = locate.run(["vvp", "bench"], folder).stdout.splitlines()[: len(codes)]
    cycles, scores = np.array([line.split() for line in lines], int).T
    return cells(folder, "BDTTop"), int(cycles[0]), scores / 2 ** (bits - whole)


def ours(path, samples, number_format, latency):
    out = path.with_suffix("")
    options = {"calib": samples, "input_format": number_format, "top": "graph"}
    hwexport.verilog(path, out, ii=1, interface="plain", latency=latency, **options)
    verdict = hwexport.verify(out, on="icarus", samples=SAMPLES)
    assert verdict["passed"]
    assert (verdict["ii_cycles"], verdict["latency_cycles"]) == (1, latency)
    return out


def row(name, bits, whole, work):
    work.mkdir(exist_ok=True)
    model = classifier(name)
    onnx.save(model, work / "whole.onnx")
    onnx.save(scorer(model), work / "score.onnx")
    step = 2.0 ** (whole - bits)
    codes = np.rint(np.random.default_rng(0).normal(size=(SAMPLES, 10)) / step).astype(int)
    samples = {"float_input": (codes * step).astype(np.float32)}
    (exact,) = onnxruntime.InferenceSession(work / "score.onnx").run(None, samples)
    peer, latency, peer_scores = theirs(work / "whole.onnx", bits, whole, codes)
    options = samples, f"Q{whole}.{bits - whole}", latency
    out = ours(work / "score.onnx", *options)
    (scores,) = hwexport.run(out, samples, on="reference").values()
    own = cells(out / "rtl", "graph")
    errors = (np.sqrt(np.mean((y.ravel() - exact.ravel()) ** 2)) for y in (scores, peer_scores))
    return (
        name,
        bits,
        latency,
        *(f"{x:,.0f} ({y:,.0f})" for x, y in zip(own, peer)),
        "{:.4f} ({:.4f})".format(*errors),
        f"{1 - own[0] / peer[0]:.0%}",
    )


def with_sigmoid(work):
    """The first row's file as it is, with its label and probabilities."""
    samples = {"float_input": np.random.default_rng(0).normal(size=(SAMPLES, 10)).astype("f")}
    out = ours(work / "whole.onnx", samples, "Q8.10", 12)
    cost = synthesis.synthesise(out / "rtl", "graph", XC7, lambda phase: None)["graph"].cost
    return f"{cost.lut:,.0f} LUTs, {cost.ff:,.0f} flip-flops and {cost.dsp:.0f} DSP"


def main(work):
    print("hwexport (conifer)\n")
    header = "Model", "Input bits", "Latency", "LUT", "FF", "CARRY4", "RMS error", "Fewer LUTs"
    table(header, (row(*x, work / f"m{n}") for n, x in enumerate(ROWS)))
    print(f"conifer_bdt with its label and probabilities takes {with_sigmoid(work / 'm0')}.\n")
