"""A GRU of 32 units over 64 steps, taken to both targets and checked on each."""

import sys
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

import hwexport

FEATURES, UNITS = 8, 32


def build(steps: int = 64) -> onnx.ModelProto:
    """With seeded weights, in the form that PyTorch gives its GRU."""
    generator = np.random.default_rng(0)
    shapes = {"W": (1, 3 * UNITS, FEATURES), "R": (1, 3 * UNITS, UNITS), "B": (1, 6 * UNITS)}
    weights = [
        numpy_helper.from_array(generator.uniform(-0.35, 0.35, shape).astype(np.float32), name)
        for name, shape in shapes.items()
    ]
    node = helper.make_node(
        "GRU", ["x", *shapes], ["y"], "gru", hidden_size=UNITS, linear_before_reset=1
    )
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, (steps, 1, FEATURES))
    y = helper.make_tensor_value_info("y", TensorProto.FLOAT, (steps, 1, 1, UNITS))
    graph = helper.make_graph([node], "gru", [x], [y], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=10)


def draw(count: int, seed: int, steps: int = 64) -> np.ndarray:
    """Noisy sine waves, as sensors might give them."""
    generator = np.random.default_rng(seed)
    rate, phase = generator.uniform(0, [[[[[0.5]]]], [[[[6.3]]]]], (2, count, 1, 1, FEATURES))
    waves = np.sin(rate * np.arange(steps).reshape(-1, 1, 1) + phase)
    return (waves + generator.normal(0, 0.1, waves.shape)).astype(np.float32)


if __name__ == "__main__":
    work = Path(sys.argv[1] if len(sys.argv) > 1 else "build/gru")
    work.mkdir(parents=True, exist_ok=True)
    onnx.save(model := build(), work / "gru.onnx")
    hwexport.quantize(work / "gru.onnx", work / "gru.hwx", calib=draw(64, seed=1), bits=16)

    test, evaluator = draw(16, seed=2), ReferenceEvaluator(model)
    truth = np.stack([evaluator.run(None, {"x": x})[0] for x in test])
    error = hwexport.run(work / "gru.hwx", test)["y"] - truth
    print(f"{10 * np.log10(np.sum(truth**2) / np.sum(error**2)):.1f} dB against the float model")

    for export in hwexport.spirv, hwexport.verilog:
        export(work / "gru.hwx", folder := work / export.__name__)
        report = hwexport.verify(folder, test)
        print(f"{folder}: {report['mismatches']} mismatches in {report['samples']} samples")
        if not report["passed"]:
            sys.exit(1)
