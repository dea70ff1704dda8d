import os
import sys
from pathlib import Path


def model_folder(name):
    """It holds model.onnx, calib.npz, test.npz and expected.npz."""
    beside = Path(__file__).resolve().parents[2] / "shared" / "models"
    folder = Path(os.environ.get("HWEXPORT_MODELS") or beside) / name
    if not folder.is_dir():
        sys.exit(f"Set HWEXPORT_MODELS to a folder that holds {name}; see docs/benchmarks.md.")
    return folder


def table(header, rows):
    """Print a Markdown table, a row at a time."""
    print("| " + " | ".join(header) + " |\n|---" + "|--:" * (len(header) - 1) + "|", flush=True)
    for row in rows:
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
    print()
