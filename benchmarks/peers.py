"""Puts a model in the forms that the other runtimes take, with every help that they can use."""

import math
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

PACKAGES = Path(sys.prefix) / "peers"
"""Apart from the project's, because onnxruntime's WebGPU build replaces the plain one."""
CONIFER = Path(sys.prefix) / "conifer"
"""Apart again, because its wheel holds a package called `tests`."""


def run(module, *arguments, packages=PACKAGES):
    """Run a module of `benchmarks` in a process that can import a peer."""
    paths = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(packages)]))
    command = sys.executable, "-m", f"benchmarks.{module}", *map(str, arguments)
    subprocess.run(command, env=os.environ | {"PYTHONPATH": paths}, capture_output=True, check=True)


def write_onnx(source, sample, folder):
    """A static shape, channels first, constants folded. Ours is timed with the transpose in it."""
    model = onnx.load(source)
    if model.opset_import[0].version < 13:
        model = onnx.version_converter.convert_version(model, 13)
    weights = {tensor.name for tensor in model.graph.initializer}
    (name,) = (info.name for info in model.graph.input if info.name not in weights)
    first = next(node for node in model.graph.node if name in node.input)
    if first.op_type in ("Transpose", "Reshape"):
        name = first.output[0]
        sample = np.ascontiguousarray(sample.transpose(0, 3, 1, 2))
        model.graph.node.remove(first)
    for node in model.graph.node:
        node.input[:] = ["x" if operand == name else operand for operand in node.input]
    del model.graph.input[:], model.graph.value_info[:]
    model.graph.input.append(onnx.helper.make_tensor_value_info("x", 1, sample.shape))
    model.graph.output[0].type.CopyFrom(onnx.helper.make_tensor_type_proto(1, None))
    model.ir_version = 8
    onnx.save(onnx.shape_inference.infer_shapes(model), folder / "float.onnx")  # pnnx folds it
    options = onnxruntime.SessionOptions()
    path = str(folder / "peer.onnx")
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = path
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    model = onnx.load(path)
    del model.opset_import[1:]
    onnx.save(onnx.shape_inference.infer_shapes(model, data_prop=True), path)
    np.save(folder / "peer.npy", sample)
    return session.run(None, {"x": sample})[0]


def write_ncnn(folder):
    command = PACKAGES / "pnnx" / "pnnx", "float.onnx", "fp16=0"
    subprocess.run(command, cwd=folder, check=True, capture_output=True)
    _write_ncnn_int8(folder)


def _write_ncnn_int8(folder):
    """ncnn's wheel lacks its quantizer. Given scales, it rounds the weights as it loads them."""
    sys.path.append(str(PACKAGES))
    import ncnn

    net = ncnn.Net()
    sample = np.load(folder / "peer.npy")[0]
    net.opt.lightmode = False
    net.load_param(str(folder / "float.ncnn.param"))
    net.load_model(str(folder / "float.ncnn.bin"))
    lines = (folder / "float.ncnn.param").read_text().splitlines()
    rest = np.fromfile(folder / "float.ncnn.bin", np.float32)
    written = []
    with net.create_extractor() as extractor:
        extractor.input("in0", ncnn.Mat(sample))
        for index, (kind, _, _, _, source, *fields) in enumerate(map(str.split, lines[2:]), 2):
            keys = {"Convolution": "56", "ConvolutionDepthWise": "56", "InnerProduct": "12"}
            values = dict(field.split("=") for field in fields if "=" in field)
            if kind == "MemoryData":
                own, rest = np.split(rest, [math.prod(int(values.get(k, 1)) for k in "012")])
                written.append(own)
            elif kind in keys:
                outputs, biased, count = (int(values[key]) for key in "0" + keys[kind])
                own, rest = np.split(rest, [1 + count + biased * outputs])  # a tag comes first
                peaks = np.abs(own[1 : 1 + count]).reshape(outputs, -1).max(1)
                peak = np.abs(np.array(extractor.extract(source)[1])).max()
                written += [own, 127 / peaks.clip(1e-9), [127 / peak]]
                lines[index] += " 8=1"
    (folder / "int8.ncnn.param").write_text("\n".join(lines) + "\n")
    np.concatenate([*written, rest], dtype=np.float32).tofile(folder / "int8.ncnn.bin")
