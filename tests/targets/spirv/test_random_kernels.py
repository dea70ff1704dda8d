import random

import numpy as np
import pytest

from hwexport import verification
from hwexport.folder import read_hwx, write_folder
from hwexport.ir.interpreter import run
from hwexport.targets.spirv import devices
from hwexport.targets.spirv.export import export
from hwexport.targets.spirv.profiles import PROFILES, Schedule
from hwexport.targets.spirv.runtime import Runtime
from tests.support.random_graphs import random_graph
from tests.support.targets import check_spirv, save_graph


@pytest.mark.parametrize("seed", range(40))
def test_random_graph_is_bit_exact(seed, tmp_path):
    check_spirv(save_graph(random_graph(seed), tmp_path))


@pytest.mark.parametrize("seed", range(100, 130))
def test_any_schedule_gives_the_same_bits_through_a_staging_buffer(seed, tmp_path):
    r = random.Random(seed)

    def divisor(n):
        return r.choice([d for d in range(1, min(n, 4) + 1) if n % d == 0])

    def choose(work, profile):
        extents = work.geometry.y.kernel, work.geometry.x.kernel, work.cells
        unroll = tuple(map(divisor, extents))
        return Schedule(
            r.randint(1, 3), work.lanes * divisor(work.planes), unroll, r.random() < 0.5
        )

    model = read_hwx(save_graph(random_graph(seed), tmp_path))
    plan, files = export(model.graph, r.choice(list(PROFILES.values())), choose)
    write_folder(tmp_path / "out", files)
    codes = verification.stimuli(model, 6)
    devices.complaints.clear()
    runtime = Runtime(
        tmp_path / "out", plan, devices.choose_device(None, validate=True), staged=True
    )
    for index, expected in enumerate(zip(*run(model.graph, codes))):
        for found, truth in zip(runtime.run([x[index] for x in codes]), expected, strict=True):
            np.testing.assert_array_equal(found.ravel(), truth.ravel())
    runtime.close()
    assert not devices.complaints
