from types import SimpleNamespace

import numpy as np
import pytest

import hwexport
from tests.support.builder import Net


def _task(folder, g, y, loss, labelled):
    path = g.save(y, folder)
    calib = g.draw(64)
    hwexport.quantize(path, folder / "model.hwx", calib=calib, train="*", loss=loss)
    for target in "c", "spirv":
        getattr(hwexport, target)(folder / "model.hwx", folder / target)
    x = g.draw(400)["x"][:, 0]
    return SimpleNamespace(folder=folder, onnx=path, calib=calib, x=x, y=labelled(x))


@pytest.fixture(scope="session")
def classifier(tmp_path_factory):
    """A CNN with both exports. It is to learn which of three channels is brightest."""
    g = Net("classifier")

    def images(count):
        return (g.rng.uniform(-1, 1, (count, 3, 1, 1)) + g.rng.uniform(-1, 1, (count, 3, 3, 4))) / 2

    x = g.relu(g.conv(g.input(3, 3, 4, sampler=images), 3, 5, (2, 2)))
    y = g.op("Softmax", g.dense(g.op("Flatten", x), 30, 3), out="y")
    folder = tmp_path_factory.mktemp("classifier")
    return _task(folder, g, y, "cross-entropy", lambda x: x.mean((2, 3)).argmax(1))


@pytest.fixture(scope="session")
def regressor(tmp_path_factory):
    """A convolution whose ports and labels are transposed. It is to learn a scaled copy."""
    g = Net("regressor")
    y = g.conv(g.input(2, 2, 3), 2, 2, (1, 1), out="y")
    folder = tmp_path_factory.mktemp("regressor")
    return _task(folder, g, y, "mse", lambda x: (x[:, ::-1] / 2).astype(np.float32))
