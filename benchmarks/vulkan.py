"""Our kernels beside ncnn's Vulkan path: one device, one process, taking turns."""

import subprocess
import time
from contextlib import ExitStack
from importlib.metadata import distribution

import numpy as np
import onnx

import hwexport
from benchmarks.common import model_folder, table
from hwexport import engines
from hwexport.folder import Export
from hwexport.targets.spirv.devices import choose_device

MODELS = "mnist8_float", "dscnn_float", "resnet8_float"
ROUNDS, RUNS = 20, 25


def ncnn_runner(folder, sample, work, device):
    """pnnx converts the model. It needs a static shape, and the channels first."""
    import ncnn

    model = onnx.load(folder / "model.onnx")
    if model.opset_import[0].version < 13:
        model = onnx.version_converter.convert_version(model, 13)
    weights = {tensor.name for tensor in model.graph.initializer}
    (port,) = (info for info in model.graph.input if info.name not in weights)
    first = next(node for node in model.graph.node if port.name in node.input)
    if first.op_type in ("Transpose", "Reshape"):  # ncnn is spared this step; ours is timed with it
        sample = np.ascontiguousarray(sample.transpose(0, 3, 1, 2))
        model.graph.node.remove(first)
    name = first.output[0] if first.op_type in ("Transpose", "Reshape") else port.name
    del model.graph.input[:], model.graph.value_info[:]
    model.graph.input.append(onnx.helper.make_tensor_value_info(name, 1, sample.shape))
    model.graph.output[0].type.tensor_type.shape.dim[0].dim_value = 1
    model.ir_version = max(model.ir_version, 7)
    onnx.save(model, work / "peer.onnx")
    pnnx = distribution("pnnx").locate_file("pnnx/pnnx")
    subprocess.run([pnnx, "peer.onnx", "fp16=0"], cwd=work, check=True, capture_output=True)

    names = [ncnn.get_gpu_info(index).device_name() for index in range(ncnn.get_gpu_count())]
    net = ncnn.Net()
    net.opt.use_vulkan_compute = True
    for kind in "packed", "storage", "arithmetic":  # with these it compiles for minutes
        setattr(net.opt, f"use_fp16_{kind}", False)
    net.set_vulkan_device(names.index(device.name))
    net.load_param(str(work / "peer.ncnn.param"))
    net.load_model(str(work / "peer.ncnn.bin"))
    assert net.opt.use_vulkan_compute, "ncnn fell back to the CPU"

    def run():
        with net.create_extractor() as extractor:
            extractor.input("in0", ncnn.Mat(sample[0]))
            return np.array(extractor.extract("out0")[1])

    return run, net.clear


def measure(name, work, device):
    folder = model_folder(name)
    ((port, samples),) = np.load(folder / "test.npz").items()
    (expected,) = np.load(folder / "expected.npz").values()
    hwexport.quantize(folder / "model.onnx", work / "model.hwx", calib=folder / "calib.npz")
    with ExitStack() as stack:
        runners = {}
        runners["ncnn"], close = ncnn_runner(folder, samples[:1], work, device)
        stack.callback(close)
        for profile in "auto", "portable":
            hwexport.spirv(work / "model.hwx", work / profile, profile=profile)
            export = Export.open(work / profile)
            runtime = stack.enter_context(engines.vulkan(export, None))
            runners[profile] = lambda e=export, r=runtime: next(
                iter(engines.infer(e, r, {port: samples[:1]}).values())
            )
        for who, run in runners.items():
            error = np.abs(run().ravel() - expected[0]).max() / np.abs(expected[0]).max()
            assert error < (1e-3 if who == "ncnn" else 0.1), f"{who} is wrong on {name}"
        times = {who: [] for who in runners}
        for _ in range(ROUNDS):
            for who, run in runners.items():
                for _ in range(RUNS):
                    start = time.perf_counter()
                    run()
                    times[who].append(1e3 * (time.perf_counter() - start))
    middle, least = ({who: pick(t) for who, t in times.items()} for pick in (np.median, min))
    cells = [f"{middle[who]:.3f} ({least[who]:.3f})" for who in runners]
    return (
        name,
        *cells,
        f"{middle['ncnn'] / middle['auto']:.1f}x ({least['ncnn'] / least['auto']:.1f}x)",
    )


def main(work):
    device = choose_device(None)
    print(f"Median (minimum) ms, host array to host array, on {device.name}\n")
    header = "Model", "ncnn", "hwexport", "hwexport, `portable`", "Speed-up"
    table(header, [measure(name, work, device) for name in MODELS])
