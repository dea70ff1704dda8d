"""Our WGSL beside wonnx and onnxruntime's WebGPU provider, taking turns on one adapter."""

from contextlib import ExitStack

import numpy as np

import hwexport
from benchmarks import vulkan
from benchmarks.common import table
from hwexport.targets.webgpu.adapters import adapters, choose_adapter

PEERS = {name: vulkan.PEERS[name] for name in ("wonnx", "onnxruntime")}
OURS = "hwexport webgpu"


def race(folder, expected, adapter):
    """Our contestant, and then the fastest setting of each peer. All outputs are checked."""
    hwexport.webgpu(folder / "model.hwx", folder / "webgpu")
    names = OURS, *(f"{peer} {setting}" for peer in PEERS for setting in PEERS[peer])
    with ExitStack() as stack:
        field = []
        for name in names:
            cache = vulkan.empty_cache(folder / name)
            field.append(
                one := stack.enter_context(vulkan.Contestant(name, folder, adapter, cache))
            )
            one.check(expected)
            assert not one.failure, f"{name} on {folder.name}: {one.failure}"
        vulkan.take_turns(field, vulkan.HEATS)
        ranked = sorted(field, key=lambda one: one.ms)
        best = [next(x for x in ranked if x.name.startswith(name)) for name in (OURS, *PEERS)]
        vulkan.take_turns(best, vulkan.ROUNDS)
    return best


def main(work):
    adapter = choose_adapter(None)
    ratios = []

    def row(name):
        ours, *rivals = race(work / name, vulkan.write_models(name, work / name), adapter)
        times = [one.ms for one in rivals]
        ratios.append(np.array([*times, min(times)]) / ours.ms)
        cells = (f"{one.ms:.2f} ({one.name.split()[1]})" for one in rivals)
        return name, *cells, f"{ours.ms:.2f}", f"{ratios[-1][-1]:.1f}x"

    print(f"Median ms, host array to host array, on {adapter.name}\n")
    if len(adapters()) > 1:
        print("The peers choose their own adapter. Set VK_DRIVER_FILES to leave only one.\n")
    table(("Model", *PEERS, "hwexport", "To the faster"), map(row, vulkan.MODELS))
    means = zip((*PEERS, "the faster of them"), np.exp(np.log(ratios).mean(0)))
    print("Geometric means:", ", ".join(f"{mean:.1f}x {name}" for name, mean in means), "\n")
