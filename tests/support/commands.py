import json
import re
import subprocess
import sys

import numpy as np

from tests.support.builder import Net


def command(*arguments, code=0, env=None):
    """Run the command line. A failure must come as a message, not a traceback."""
    line = [sys.executable, "-m", "hwexport", *map(str, arguments)]
    done = subprocess.run(line, capture_output=True, text=True, env=env)
    assert done.returncode == code, done.stdout + done.stderr
    assert "Traceback" not in done.stderr
    done.stderr = re.sub(r"(?m)^\[ *\d+ s\] [^:\n]*\n", "", done.stderr)  # these depend on the load
    return done


def report(*arguments, code=0):
    return json.loads(command(*arguments, "--json", code=code).stdout)


def small_cnn(folder):
    """Writes model.onnx, calib.npz and test.npz."""
    g = Net("cnn")
    x = g.pool("MaxPool", g.relu(g.conv(g.input(2, 6, 6, batch="N"), 2, 4, pads=[1] * 4)), 2, 2)
    x = g.relu(g.dense(g.op("Flatten", x), 36, 8))
    path = g.save(g.op("Softmax", g.dense(x, 8, 3), out="y"), folder)
    for name, samples in zip(("calib", "test"), g.calibration_and_test()):
        np.savez(folder / f"{name}.npz", x=samples["x"][:, 0])
    return path
