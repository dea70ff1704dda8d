"""The C kernels that trained convolutions lean on, under the sanitizers, at awkward sizes."""

import numpy as np
import pytest

from hwexport.ir.graph import Builder
from hwexport.ir.ops.movement import Concat, Reshape, Take
from hwexport.ir.ops.reductions import Reduce
from hwexport.training.scalars import ranged
from tests.support.native import PATHS, check_c
from tests.support.targets import plain_model


@pytest.mark.parametrize("cpu", PATHS)
def test_patches_are_copied_in_runs_and_summed_by_several_vectors(cpu):
    b = Builder(integer=True)
    inputs = ranged((20, 3), -2000, 2000), ranged((20, 83), 0, 255)
    rows = (np.arange(18)[:, None] + np.arange(3)).ravel()
    narrow, wide = (b.add(Take(0, rows), x) for x in inputs)
    sums = b.add(Reduce("sum", 1), b.add(Reshape((18, 3, 83)), wide))
    outputs = b.add(Reshape((18, 9)), narrow), b.add(Concat(2), sums, sums)
    files = check_c(plain_model(b.finish(inputs, outputs)), cpu).files
    assert b", 18u);" in files["src/hwx_net.c"]  # three pixels of three 16-bit channels
