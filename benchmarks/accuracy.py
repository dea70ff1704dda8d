"""The quantizer, calibrated on calib.npz and measured on test.npz through the integer graph."""

import json

import numpy as np

import hwexport
from benchmarks.common import model_folder, table
from tests.support.builder import sqnr

MODELS = "mnist8_float", "dscnn_float", "resnet8_float", "vww_mobilenet_float", "autoencoder_float"
LABELLED = "dscnn_float", "resnet8_float"


def top1(folder, scores):
    return f"{np.mean(scores.argmax(1) == np.load(folder / 'labels.npy')):.1%}"


def measure(name, work, **options):
    """SQNR, top-1 and cost."""
    folder = model_folder(name)
    report = hwexport.quantize(
        folder / "model.onnx", work / "m.hwx", calib=folder / "calib.npz", **options
    )
    ((output, found),) = hwexport.run(work / "m.hwx", folder / "test.npz").items()
    score = top1(folder, found) if (folder / "labels.npy").exists() else ""
    return sqnr(np.load(folder / "expected.npz")[output], found), score, report["bit_operations"]


def yardsticks():
    entries = json.loads((model_folder(MODELS[0]).parent / "index.json").read_text())["models"]
    return {
        e["name"]: e["yardstick_ort_quantize_static"]["output_sqnr_db"]
        for e in entries
        if e["name"] in MODELS
    }


def by_width(work):
    theirs = yardsticks()
    gains = []
    for name in MODELS:
        folder = model_folder(name)
        (scores,) = np.load(folder / "expected.npz").values()
        narrow = measure(name, work)
        wide = measure(name, work, bits=16)
        gains.append(narrow[0] - theirs[name])
        classes = (
            (top1(folder, scores), narrow[1], measure(name, work, weight_bits=4)[1])
            if narrow[1]
            else ("",) * 3
        )
        yield (
            name,
            theirs[name],
            f"{narrow[0]:.1f}",
            f"{gains[-1]:+.1f}",
            f"{wide[0]:.1f}",
            *classes,
        )
    yield "Mean", "", "", f"{np.mean(gains):+.1f}", "", "", "", ""


def searched(work):
    for name in LABELLED:
        level, _, cost = measure(name, work, min_sqnr=35)
        for bits in range(6, 17):
            single, _, single_cost = measure(name, work, bits=bits)
            if single >= level:
                break
        yield (
            name,
            f"{level:.1f}",
            f"{cost / 1e6:,.0f}",
            bits,
            f"{single:.1f}",
            f"{single_cost / 1e6:,.0f}",
        )


def main(work):
    print("Output SQNR in dB, and top-1\n")
    top = "Top-1, float", "8 bits", "4-bit weights"
    table(("Model", "onnxruntime int8", "8 bits", "Gain", "16 bits", *top), by_width(work))
    print("`--min-sqnr 35` and the narrowest single width that reaches as much; cost in millions\n")
    table(("Model", "SQNR", "Cost", "Single width", "Its SQNR", "Its cost"), searched(work))
