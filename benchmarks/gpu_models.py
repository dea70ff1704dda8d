"""The GPU benchmark's models: fetched where there is a network, and converted anywhere.

A model's folder gets `source.onnx`, `calib.npz` and `sample.npz` from `fetch`, unless it is seeded.
`build` completes those, `quantize` adds `model.hwx`, and `convert` the peers' files.
"""

import shutil

import numpy as np
import onnx
from onnx import numpy_helper

import hwexport
from benchmarks import minilm, networks, peers, vulkan
from benchmarks.common import model_folder
from tests.support.builder import Net, oracle

MINILM = "MiniLM"
MODELS = (*vulkan.MODELS, MINILM)
_CALIBRATION_SAMPLES = 16
_LARGE_WEIGHT = 100_000


class _PeerNet(Net):
    def dense(self, x, n_in, n_out, out=None):
        """wonnx cannot transpose the weights of a Gemm."""
        return self.op("Gemm", x, self.weights(n_out, n_in).T, self.bias(n_out), out=out)


def _mnist8(g):
    x = g.pool("MaxPool", g.relu(g.conv(g.input(1, 28, 28), 1, 8, (5, 5), pads=[2] * 4)), 2, 2)
    x = g.pool("MaxPool", g.relu(g.conv(x, 8, 16, (5, 5), pads=[2] * 4)), 3, 3)
    return g.dense(g.op("Flatten", x), 256, 10)


def _dscnn(g):
    x = g.relu(g.conv(g.input(1, 49, 10), 1, 64, (10, 4), strides=[2, 2], pads=[4, 1, 5, 1]))
    for _ in range(4):
        x = g.relu(g.conv(x, 64, 64, pads=[1] * 4, group=64))
        x = g.relu(g.conv(x, 64, 64, (1, 1)))
    return g.op("Softmax", g.dense(g.op("Flatten", g.op("GlobalAveragePool", x)), 64, 12))


_STAND_INS = {"mnist8_float": _mnist8, "dscnn_float": _dscnn, "resnet8_float": networks.resnet8}
"""The same layers with seeded weights, for a user who lacks the published models."""
SMALL_MODELS = tuple(_STAND_INS)


def is_seeded(folder):
    return (folder / "seeded").exists()


def _save(path, arrays):
    """A file is whole or absent, even if its job is stopped."""
    np.savez(partial := path.with_name(f"partial-{path.name}"), **arrays)
    partial.replace(path)


def fetch(name, folder, small=False):
    """With `small`, MiniLM's large weights are left out, and `build` seeds them."""
    folder.mkdir(parents=True, exist_ok=True)
    if name == MINILM:
        model = onnx.load(minilm.download("onnx/model.onnx"))
        for tensor in model.graph.initializer if small else ():
            if (weights := numpy_helper.to_array(tensor)).size > _LARGE_WEIGHT:
                tensor.doc_string = str(weights.std())
                tensor.ClearField("raw_data")
        onnx.save(model, folder / ("outline.onnx" if small else "source.onnx"))
        calib = minilm.calibration()
        longest = np.argsort(-calib["attention_mask"].sum(1), kind="stable")
        _save(folder / "calib.npz", {k: x[longest[::4]] for k, x in calib.items()})
        sentence = (minilm.HERE / "sentences.txt").read_text().splitlines()[:1]
        _save(folder / "sample.npz", minilm.tokenized(sentence))
    elif name in _STAND_INS:
        try:
            published = model_folder(name)
        except SystemExit:
            return
        shutil.copyfile(published / "model.onnx", folder / "source.onnx")
        shutil.copyfile(published / "calib.npz", folder / "calib.npz")
        _save(folder / "sample.npz", {k: x[:1] for k, x in np.load(published / "test.npz").items()})


def build(name, folder):
    if (folder / "sample.npz").exists() and (folder / "source.onnx").exists():
        return
    g = _PeerNet(name)
    if name == MINILM:
        model = onnx.load(folder / "outline.onnx")
        generator = np.random.default_rng(0)
        for tensor in (x for x in model.graph.initializer if not x.raw_data and x.doc_string):
            weights = generator.standard_normal(tuple(tensor.dims), np.float32)
            tensor.raw_data = (weights * float(tensor.doc_string)).tobytes()
    else:
        model = g.model((_STAND_INS.get(name) or getattr(networks, name))(g))
        _save(folder / "calib.npz", {"x": g.draw(_CALIBRATION_SAMPLES)["x"][:, 0]})
        _save(folder / "sample.npz", {"x": g.draw(1)["x"][0]})
    (folder / "seeded").touch()
    onnx.save(model, folder / "source.onnx")


def quantize(name, folder):
    options = minilm.OPTIONS if name == MINILM else {}
    calib = folder / "calib.npz"
    hwexport.quantize(folder / "source.onnx", folder / "model.hwx", calib=calib, **options)


def convert(name, folder):
    """`expected.npy`, the float model's output, comes before anything that needs a peer."""
    source = folder / "source.onnx"
    sample = dict(np.load(folder / "sample.npz"))
    if name == MINILM:
        (expected,) = oracle(source, {k: x[None] for k, x in sample.items()}).values()
        np.save(folder / "expected.npy", expected)
        minilm.for_peers(source, sample, folder)
    else:
        np.save(folder / "expected.npy", peers.write_onnx(source, *sample.values(), folder))
        peers.write_ncnn(folder)


def write_batch(model, folder, batch):
    """The files that the contestants read, for `batch` copies of the sample."""
    sample = np.load(model / "sample.npz")
    _save(folder / "sample.npz", {k: x.repeat(batch, 0) for k, x in sample.items()})
    for path in model.glob("*.ncnn.*"):
        (folder / path.name).symlink_to(path)
    if (model / "peer.npy").exists():
        np.save(folder / "peer.npy", np.load(model / "peer.npy").repeat(batch, 0))
        onnx.save(_batched(onnx.load(model / "peer.onnx"), batch), folder / "peer.onnx")


def _batched(model, batch):
    """The peers' model has a fixed batch of 1, which leads each tensor's shape."""
    graph = model.graph
    constants = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type == "Reshape" and node.input[1] in constants:
            shape = numpy_helper.to_array(constants[node.input[1]]).copy()
            shape[0] *= batch if shape[0] > 0 else 1
            node.input[1] = f"{node.output[0]}.shape"
            graph.initializer.append(numpy_helper.from_array(shape, node.input[1]))
    used = {name for node in graph.node for name in node.input}
    for tensor in [x for x in graph.initializer if x.name not in used]:
        graph.initializer.remove(tensor)
    graph.input[0].type.tensor_type.shape.dim[0].dim_value = batch
    graph.output[0].type.tensor_type.ClearField("shape")
    del graph.value_info[:]
    return onnx.shape_inference.infer_shapes(model, data_prop=True)
