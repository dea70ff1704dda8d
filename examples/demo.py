"""Takes the example model to both targets, and checks each against the reference."""

import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import shapes

work = Path(sys.argv[1] if len(sys.argv) > 1 else "build/demo")
work.mkdir(parents=True, exist_ok=True)
onnx.save(shapes.build(), work / "shapes.onnx")
np.savez(work / "calib.npz", image=shapes.draw(128, seed=2)[0])
images, labels = shapes.draw(200, seed=3)
np.savez(work / "test.npz", image=images)

for command in (
    "quantize shapes.onnx --calib calib.npz -o shapes.hwx",
    "spirv shapes.hwx",
    "verify shapes_spirv --input test.npz",
    "verilog shapes.hwx --ii 2000",
    "verify shapes_verilog",
    "run shapes_spirv --input test.npz -o scores.npz",
):
    print(f"\n$ hwexport {command}", flush=True)
    if code := subprocess.call([sys.executable, "-m", "hwexport", *shlex.split(command)], cwd=work):
        sys.exit(code)

right = np.mean(np.load(work / "scores.npz")["scores"].argmax(1) == labels)
print(f"\nThe kernels classify {right:.1%} of {len(labels)} new images correctly. See {work}.")
