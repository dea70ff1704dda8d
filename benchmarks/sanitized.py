"""Every published model as C, under the address and undefined-behaviour sanitizers."""

import logging

import hwexport
from benchmarks.common import model_folder, table
from hwexport.bundle.folder import read_hwx
from hwexport.ir.stimuli import stimuli
from hwexport.targets.c.cpus import CPUS, runs_here
from tests.support.native import PATHS, check_c

OPTIONS = {
    "unsw_nb15_mlp_qonnx": {"input_format": "bipolar"},
    "silero_vad": {
        "const": {"sr": 16000},
        "shape": {"input": (1, 576), "state": (2, 1, 128)},
        "state": "state=stateN",
    },
}
SAMPLES = 7
"""These hold both ends of the range."""


def sources():
    """The name, the file and the options of each model, and of those in `wild` beside them."""
    models = model_folder("matrix8").parent
    for path in sorted(models.glob("*/model.onnx")):
        name = path.parent.name
        has_floats = name.endswith("_float") or name == "jet_tagger_qonnx"
        calib = {"calib": path.with_name("calib.npz")} if has_floats else {}
        yield name, path, calib | OPTIONS.get(name, {})
    for path in sorted(models.parent.glob("wild/*.onnx")):
        yield path.stem, path, OPTIONS.get(path.stem, {})


def quantized(work):
    """The name and the integer model of each of the sources."""
    for name, path, options in sources():
        logging.disable(logging.WARNING)  # the wild models have no samples
        hwexport.quantize(path, work / "model.hwx", **options)
        logging.disable(logging.NOTSET)
        yield name, read_hwx(work / "model.hwx")


def row(name, model):
    """A wrong bit, a warning or a sanitizer's report raises an error."""
    for cpu in PATHS:
        check_c(model, cpu, stimuli(model, SAMPLES))
    return name, *("exact" if runs_here(CPUS[cpu]) else "exact as plain C" for cpu in PATHS)


def main(work):
    table(("Model", *PATHS), (row(*named) for named in quantized(work)))
