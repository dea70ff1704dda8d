"""Trains the example model, takes it to both targets, and checks each against the reference."""

import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import shapes

work = Path(sys.argv[1] if len(sys.argv) > 1 else "build/demo")
print("Training a small CNN", flush=True)
shapes.write(work)

for command in (
    "quantize model.onnx --calib calib.npz -o shapes.hwx",
    "spirv shapes.hwx",
    "verify shapes_spirv --input test.npz",
    "verilog shapes.hwx --ii 2000",
    "verify shapes_verilog",
    "run shapes_spirv --input test.npz -o scores.npz",
):
    print(f"\n$ hwexport {command}", flush=True)
    if code := subprocess.call([sys.executable, "-m", "hwexport", *shlex.split(command)], cwd=work):
        sys.exit(code)

labels = np.load(work / "test.npz")["labels"]
right = np.mean(np.load(work / "scores.npz")["scores"].argmax(1) == labels)
print(f"\nThe kernels classify {right:.1%} of {len(labels)} new images correctly.")
print(f"Open {work / 'shapes_verilog' / 'report.html'} to see the design.")
