"""One contestant in a process of its own: `python -m benchmarks.runners NAME FOLDER DEVICE`.

It saves its first result and prints a line. Then, for each number of seconds that it reads, it runs
for that long and prints the milliseconds of every run.
"""

import os
import sys
import time
from pathlib import Path


def ours(folder, device, profile):
    import numpy as np

    from hwexport.targets.table import open_export

    target, export = open_export(folder / profile)
    model = export.model
    samples = np.load(folder / "sample.npz").values()
    with target.open(export, target.engines[0], device) as runner:
        feed = {port.name: x for port, x in zip(model.inputs, samples)}
        name = model.outputs[0].name
        serve(lambda: runner.infer(feed)[name])


def ncnn(folder, device, setting):
    import ncnn
    import numpy as np

    names = [ncnn.get_gpu_info(index).device_name() for index in range(ncnn.get_gpu_count())]
    net = ncnn.Net()
    samples = np.load(folder / "peer.npy")
    sample, batch = (samples, {"batch_index": 0}) if len(samples) > 1 else (samples[0], {})
    net.opt.use_vulkan_compute = True
    for kind in "packed", "storage", "arithmetic":  # on lavapipe these compile for minutes
        setattr(net.opt, f"use_fp16_{kind}", setting.startswith("fp16"))
    setting = setting.removeprefix("fp16 ")
    net.opt.use_winograd_convolution = setting not in ("gemm", "direct")
    net.opt.use_winograd43_convolution = setting != "winograd23"
    net.opt.use_sgemm_convolution = setting != "direct"
    net.set_vulkan_device(names.index(device))
    stem = "int8" if setting == "int8" else "float"
    assert not net.load_param(str(folder / f"{stem}.ncnn.param"))
    assert not net.load_model(str(folder / f"{stem}.ncnn.bin"))
    assert net.opt.use_vulkan_compute, "ncnn fell back to the CPU"

    def run():
        with net.create_extractor() as extractor:
            extractor.input("in0", ncnn.Mat(sample, **batch))
            result = extractor.extract("out0")[1]
            return np.array(result.numpy(**batch))

    serve(run)
    net.clear()


def wonnx(folder, device, setting):
    import numpy as np
    import wonnx

    session = wonnx.Session.from_path(str(folder / "peer.onnx"))
    feed = {"x": np.load(folder / "peer.npy").ravel().tolist()}  # made ahead: it takes only lists
    serve(lambda: next(iter(session.run(feed).values())))


def onnxruntime(folder, device, setting):
    import numpy as np
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    provider = "WebGpuExecutionProvider", {"preferredLayout": setting, "validationMode": "disabled"}
    session = onnxruntime.InferenceSession(folder / "peer.onnx", options, [provider])
    assert session.get_providers()[0] == provider[0], "onnxruntime fell back to the CPU"
    feed = {"x": np.load(folder / "peer.npy")}
    serve(lambda: session.run(None, feed)[0])


def serve(run):
    import numpy as np

    np.save(Path(sys.argv[2]) / "result.npy", run())
    print("ready", flush=True)
    for line in sys.stdin:
        times = []
        end = time.perf_counter() + float(line)
        while (start := time.perf_counter()) < end or not times:
            run()
            times.append(1e3 * (time.perf_counter() - start))
        print(*times, flush=True)


if __name__ == "__main__":
    from hwexport.tools.libraries import load_cxx_runtime, load_vulkan_loader, vulkan_variables

    load_cxx_runtime()
    load_vulkan_loader()
    os.environ.update(vulkan_variables())  # so that the peers find the same driver
    name, _, setting = sys.argv[1].partition(" ")
    contestants = {"hwexport": ours, "ncnn": ncnn, "wonnx": wonnx, "onnxruntime": onnxruntime}
    contestants[name](Path(sys.argv[2]), sys.argv[3], setting)
