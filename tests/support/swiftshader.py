"""Checks a profile's kernels on SwiftShader: `python -m tests.support.swiftshader PROFILE`.

A process finds its Vulkan drivers once, so this needs one of its own, with `environment()`.
"""

import os
import shutil
import sys
from pathlib import Path

from hwexport.tools.libraries import load_cxx_runtime

_FOLDERS = "/usr/lib/chromium", "/usr/lib64/chromium-browser", "/opt/google/chrome"


def environment():
    """SwiftShader is the only driver in it."""
    from tests.support.browser import NAMES

    beside = (Path(path).resolve().parent for path in map(shutil.which, NAMES) if path)
    manifests = (Path(folder, "vk_swiftshader_icd.json") for folder in (*_FOLDERS, *beside))
    found = next(filter(Path.exists, manifests), None)
    assert found, "SwiftShader comes with Chromium; ./dev test installs that where it can."
    return os.environ | {"VK_DRIVER_FILES": str(found)}


def check_profile(name):
    """Awkward layers, with the schedules that `tune` tries first, and random graphs and scans."""
    from hwexport.kernels.choices import problem_of
    from hwexport.kernels.fusion import partition
    from hwexport.kernels.profiles import PROFILES
    from hwexport.targets.spirv.plan import Tuning
    from hwexport.targets.spirv.tuning import shortlist
    from hwexport.targets.spirv.vulkan.devices import choose_device
    from tests.support.kernels import LAYERS, check_kernels, check_schedules, layer_graph
    from tests.support.random_graphs import random_graph
    from tests.support.random_scans import random_scan

    profile = PROFILES[name]
    for layer in LAYERS:
        (group,) = partition(layer_graph(layer))
        check_schedules(layer, profile, shortlist(problem_of(group), profile, 2))
    first = 3 * list(PROFILES).index(name)
    for seed in range(first, first + 3):
        check_kernels(random_graph(seed), profile, 1 + seed % 2, staged=seed % 3 == 0)
    check_kernels(random_scan(first), profile, 2)
    check_kernels(random_scan(first + 1), profile, 1, Tuning(dispatch_cost=-1e9))
    print(f"{name} is exact on {choose_device(None).name}")


if __name__ == "__main__":
    load_cxx_runtime()  # before NumPy, or the validation layer cannot load
    check_profile(sys.argv[1])
