"""Runs the examples of attention, recurrence, gradients and training."""

import subprocess
import sys
from pathlib import Path


def main(work):
    for name in "attention", "gru", "potential", "adapt":
        print(f"examples/{name}.py", flush=True)
        script = Path(__file__).parents[1] / "examples" / f"{name}.py"
        subprocess.run([sys.executable, script, work / name], check=True)
        print()
