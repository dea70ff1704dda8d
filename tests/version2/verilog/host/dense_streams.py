"""Turns tensors into the bytes of dense's streams, and back. It needs only NumPy.

    data = pack(name, samples)       # for an input; samples has the ONNX shape, or many of it
    results = unpack(name, data)     # from an output, as [sample, *the ONNX shape]

With `raw=True`, both work on integer codes in place of real values.
"""

import numpy as np

INPUTS = {'x': {'shape': (1, 4),
       'layout': (0, 1),
       'scale': 0.015625,
       'zero_point': 0,
       'min': -128,
       'max': 127,
       'rounding': 'single',
       'beats': 4,
       'lanes': 1,
       'element_bits': 8}}
OUTPUTS = {'y': {'shape': (1, 3),
       'layout': (0, 1),
       'scale': 0.03125,
       'zero_point': 0,
       'min': 0,
       'max': 127,
       'rounding': 'single',
       'beats': 3,
       'lanes': 1,
       'element_bits': 8}}


def encode(name, real):
    """An input's real values as codes."""
    port = INPUTS[name]
    whole = np.floor(port["zero_point"])
    if port["rounding"] == "sticky":
        half = (np.asarray(real, np.float64) / port["scale"] + port["zero_point"]) / 2
        codes = np.floor(half) + np.ceil(half)
    else:
        kind = np.float32 if port["rounding"] == "single" else np.float64
        steps = np.asarray(real, kind) / kind(port["scale"]) + kind(port["zero_point"] - whole)
        codes = np.rint(steps).astype(np.float64) + whole
    return np.clip(codes, port["min"], port["max"]).astype(np.int64)


def decode(name, codes):
    """An output's codes as real values."""
    return OUTPUTS[name]["scale"] * (np.asarray(codes) - OUTPUTS[name]["zero_point"])


def pack(name, samples, raw=False):
    port = INPUTS[name]
    codes = np.clip(samples, port["min"], port["max"]) if raw else encode(name, samples)
    codes = codes.reshape(-1, *port["shape"]).transpose(0, *(n + 1 for n in port["layout"]))
    fields = codes.astype(np.int64).reshape(-1, port["lanes"], 1)
    bits = (fields >> np.arange(port["element_bits"]) & 1).astype(np.uint8)
    return np.packbits(bits.reshape(len(bits), -1), axis=1, bitorder="little").tobytes()


def unpack(name, data, raw=False):
    port = OUTPUTS[name]
    size, count = port["element_bits"], port["lanes"] * port["element_bits"]
    beats = np.frombuffer(data, np.uint8).reshape(-1, -(-count // 8))
    bits = np.unpackbits(beats, axis=1, count=count, bitorder="little").reshape(-1, size)
    worth = 1 << np.arange(size, dtype=np.int64)
    worth[-1] *= -1 if port["min"] < 0 and size < 64 else 1
    codes = (bits @ worth).reshape(-1, *(port["shape"][n] for n in port["layout"]))
    codes = codes.transpose(0, *(int(n) + 1 for n in np.argsort(port["layout"])))
    return codes if raw else decode(name, codes)
