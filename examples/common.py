"""What the examples share: building a model from text, and taking it to both targets."""

import sys
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator

import hwexport


def parse(text, **constants):
    """A model in ONNX's text form. Floats among the constants become float32."""
    model = onnx.parser.parse_model('<ir_version: 10, opset_import: ["" : 20]>' + text)
    for name, array in zip(constants, map(np.asarray, constants.values())):
        typed = array.astype(np.float32) if array.dtype.kind == "f" else array
        model.graph.initializer.append(numpy_helper.from_array(typed, name))
    return model


def in_float(model, samples):
    """The outputs of ONNX's own evaluator, by name."""
    evaluator = ReferenceEvaluator(model)
    rows = [evaluator.run(None, dict(zip(samples, sample))) for sample in zip(*samples.values())]
    return dict(zip(evaluator.output_names, map(np.stack, zip(*rows))))


def demonstrate(model, calib, test, truth, **options):
    """Quantize to 16 bits, compare with the `truth`, and export and verify for both targets."""
    work = Path(sys.argv[1] if len(sys.argv) > 1 else f"build/{model.graph.name}")
    work.mkdir(parents=True, exist_ok=True)
    onnx.save(model, work / "model.onnx")
    hwexport.quantize(work / "model.onnx", work / "model.hwx", calib=calib, bits=16, **options)

    for name, found in hwexport.run(work / "model.hwx", test).items():
        error = np.linalg.norm(found.ravel() - truth[name].ravel()) / np.linalg.norm(
            truth[name].ravel()
        )
        print(f"{name}: {-20 * np.log10(error):.1f} dB against float, an RMS error of {error:.3%}")

    for export in hwexport.spirv, hwexport.verilog:
        export(work / "model.hwx", folder := work / export.__name__)
        report = hwexport.verify(folder, input=test)
        print(f"{folder}: {report['mismatches']} mismatches in {report['samples']} samples")
        if not report["passed"]:
            sys.exit(1)
