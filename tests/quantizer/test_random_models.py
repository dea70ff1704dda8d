import numpy as np
import pytest

import hwexport
from tests.support.builder import assert_close, oracle, quantized
from tests.support.random_models import random_model


@pytest.mark.parametrize("seed", [*range(40), 137, 318, 395])
def test_random_model_follows_onnxruntime(seed, tmp_path):
    g, outputs = random_model(seed)
    path, calib, test = g.save(outputs, tmp_path), g.draw(128), g.draw(32)
    expected = oracle(path, test)
    for options, decibels in (
        ({"bits": 16}, 40),
        ({"bits": 8}, 18),
        ({"bits": 2}, -np.inf),
        ({"bits": 11, "power_of_two": True}, 20),
    ):
        assert_close(
            expected, hwexport.run(quantized(path, calib=calib, **options), test), decibels
        )
