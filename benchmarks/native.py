"""The C target beside onnxruntime and LiteRT: one thread, from Python, with float arrays."""

import logging
import statistics
import sys
import time
from contextlib import ExitStack

import numpy as np
import onnx
import onnxruntime
from onnxruntime import quantization

import hwexport
from benchmarks import litert, networks, peers
from benchmarks.common import model_folder, table
from hwexport.frontend.importer import import_model
from hwexport.passes import optimize
from hwexport.targets.c.cpus import AVX2, AVX512, native_cpu
from tests.support.builder import Net, sqnr

JUDGED = "mnist8_float", "dscnn_float", "resnet8_float", "vww_mobilenet_float", "autoencoder_float"
REPORTED = "mobilenetv2", "resnet18"
LEAST_MEAN = 1.5
LEAST_SQNR = 10
ROUNDS = 7
SECONDS = 0.06


class _Reader(quantization.CalibrationDataReader):
    def __init__(self, samples):
        self._samples = iter(samples)

    def get_next(self):
        sample = next(self._samples, None)
        return None if sample is None else {"x": sample}


def _onnxruntime(path, sample):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    feed = {"x": sample}
    return lambda: session.run(None, feed)[0]


def _ours(session, name, sample):
    feed = {name: sample}
    (output,) = session.run(feed)
    return lambda: session.run(feed)[output]


def prepare(name, folder):
    """Writes the ONNX files, the LiteRT files and `model.hwx`."""
    folder.mkdir()
    if hasattr(networks, name):
        g = Net(name)
        source = g.save(getattr(networks, name)(g), folder)
        calib = g.draw(16)["x"]
        sample = g.draw(1)["x"][0]
    else:
        source = model_folder(name) / "model.onnx"
        (calib,) = np.load(model_folder(name) / "calib.npz").values()
        (samples,) = np.load(model_folder(name) / "test.npz").values()
        sample = samples[:1]
    hwexport.quantize(source, folder / "model.hwx", calib=calib)
    expected = peers.write_onnx(source, sample, folder)
    calib = calib[:32].reshape(-1, *sample.shape)
    is_moved = np.load(folder / "peer.npy").shape != sample.shape
    peer = onnx.load(folder / "peer.onnx")
    biases = {node.input[-1] for node in peer.graph.node if node.op_type == "Gemm"}
    for tensor in peer.graph.initializer:
        if tensor.name in biases and tensor.dims[:-1] == [1]:  # the quantizer fails on such a row
            del tensor.dims[0]
    logging.disable(logging.WARNING)
    quantization.quantize_static(
        peer,
        folder / "int8.onnx",
        _Reader(calib.transpose(0, 1, 4, 2, 3) if is_moved else calib),
        activation_type=quantization.QuantType.QUInt8,  # its fastest form on x86
        per_channel=True,
        reduce_range=native_cpu() is AVX2,  # without VNNI, its sums of 8-bit weights saturate
    )
    logging.disable(logging.NOTSET)
    imported = import_model(onnx.load(source))
    (port,) = imported.inputs
    model = optimize(imported, {port.name: calib[:2]})
    (folder / "float.tflite").write_bytes(content := litert.float_file(model.graph))
    (arranged,) = model.arrange({port.name: calib})
    (folder / "int8.tflite").write_bytes(litert.int8_file(content, arranged))
    (last,) = model.arrange({port.name: sample})
    np.savez(folder / "data.npz", name=port.name, sample=sample, last=last[0], expected=expected)


def contestants(folder, cpus, stack):
    """The peers get the input in their own layout, and we get it in the file's."""
    data = np.load(folder / "data.npz")
    calls = {}
    for cpu in cpus:
        hwexport.c(folder / "model.hwx", folder / cpu, cpu=cpu)
        if not hwexport.verify(folder / cpu, samples=3)["passed"]:
            sys.exit(f"{folder.name} is not bit-exact with --cpu {cpu}.")
        session = stack.enter_context(hwexport.load(folder / cpu))
        calls[f"hwexport {cpu}"] = _ours(session, str(data["name"]), data["sample"])
    for kind, file in ("float", "peer.onnx"), ("int8", "int8.onnx"):
        calls[f"onnxruntime {kind}"] = _onnxruntime(folder / file, np.load(folder / "peer.npy"))
    for kind in "float", "int8":
        content = (folder / f"{kind}.tflite").read_bytes()
        calls[f"LiteRT {kind}"] = litert.caller(content, data["last"])
    for name, call in calls.items():
        if (level := sqnr(data["expected"].ravel(), call().ravel())) < LEAST_SQNR:
            sys.exit(f"{name} gives a wrong output for {folder.name}: {level:.0f} dB.")
    return calls


def race(calls):
    """Median microseconds. They take turns, so that a change in the machine's load hits all."""
    times = {name: [] for name in calls}
    for _ in range(ROUNDS):
        for name, call in calls.items():
            call()
            end = time.perf_counter() + SECONDS
            while (start := time.perf_counter()) < end:
                call()
                times[name].append(time.perf_counter() - start)
    return {name: 1e6 * statistics.median(found) for name, found in times.items()}


def lead(times, peer):
    """Over the peer's better form."""
    return min(t for name, t in times.items() if name.startswith(peer)) / next(iter(times.values()))


def report(found):
    print("Microseconds for one sample\n")
    table(
        ("Model", *next(iter(found.values())), "Lead on onnxruntime", "Lead on LiteRT"),
        (
            (
                name,
                *(f"{t:,.1f}" for t in times.values()),
                *(f"{lead(times, peer):.2f}" for peer in ("onnxruntime", "LiteRT")),
            )
            for name, times in found.items()
        ),
    )
    leads = [lead(found[name], "onnxruntime") for name in JUDGED]
    mean = statistics.geometric_mean(leads)
    print(f"Geometric mean of the lead on onnxruntime, for the first five: {mean:.2f}\n")
    if min(leads) < 1 or mean < LEAST_MEAN:
        sys.exit("The C is not far enough ahead of onnxruntime.")


def main(work):
    cpus = [native_cpu().name, *[AVX2.name] * (native_cpu() is AVX512)]
    found = {}
    for name in (*JUDGED, *REPORTED):
        prepare(name, work / name)
        with ExitStack() as stack:
            found[name] = race(contestants(work / name, cpus, stack))
    report(found)
