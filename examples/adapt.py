"""Builds adapt.c for the CNN of shapes.py, and adapts that to a camera that lies on its side."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import shapes

import hwexport

work = Path(sys.argv[1] if len(sys.argv) > 1 else "build/adapt")
shapes.write(work)
options = {"calib": work / "calib.npz", "train": "*", "loss": "cross-entropy"}
hwexport.c(work / "model.onnx", work / "device", name="model", **options)
sources = Path(__file__).with_name("adapt.c"), *(work / "device" / "src").glob("*.c")
flags = "-O2", "-march=native", f"-I{work / 'device' / 'src'}"
subprocess.run(["cc", *flags, *sources, "-o", work / "adapt"], check=True)

images, labels = shapes.draw(1000, seed=7)
np.rot90(images, axes=(-2, -1)).astype(np.float32).tofile(work / "samples.f32")
labels.astype(np.int32).tofile(work / "labels.i32")
for _ in range(2):  # the second run goes on from the first one's checkpoint
    subprocess.run(
        ["./adapt", "samples.f32", "labels.i32", "model.ckpt", "3"], cwd=work, check=True
    )
