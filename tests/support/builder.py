"""Small ONNX models with seeded weights, and onnxruntime as their oracle."""

import zlib

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import hwexport


class Net:
    """A model under construction."""

    def __init__(self, name="net", opset=17):
        self.name = name
        self.opset = opset
        self.rng = np.random.RandomState(zlib.crc32(name.encode()))
        self.versions = {}
        """The opsets of other domains, where they are not 1."""
        self.inputs = []
        self.nodes = []
        self.constants = []
        self.functions = []
        self.samplers = {}
        self.external_data = False

    def input(self, *shape, name="x", batch=1, low=-1.0, high=1.0, sampler=None, dtype=np.float32):
        """With `batch=None` the shape has no batch axis."""
        dims = list(shape) if batch is None else [batch, *shape]
        element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        self.inputs.append(helper.make_tensor_value_info(name, element, dims))
        full = [1 if isinstance(n, str) else n for n in dims]

        def draw(count):
            if sampler:
                return sampler(count).reshape(count, *full).astype(dtype)
            if np.dtype(dtype).kind == "f":
                return self.rng.uniform(low, high, (count, *full)).astype(dtype)
            return self.rng.randint(low, high + 1, (count, *full)).astype(dtype)

        self.samplers[name] = draw
        return name

    def const(self, value, dtype=np.float32, name=None):
        name = name or f"c{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(value, dtype), name))
        return name

    def ints(self, *values):
        return self.const(values, np.int64)

    def op(self, op_type, *inputs, out=None, results=None, domain="", **attributes):
        """Add a node. Inputs that are not names become float32 initializers."""
        names = [x if isinstance(x, str) else self.const(x) for x in inputs]
        number = len(self.nodes)
        outputs = [f"t{number}_{i}" for i in range(results)] if results else [out or f"t{number}"]
        label = f"{op_type}_{number}"
        self.nodes.append(
            helper.make_node(op_type, names, outputs, label, domain=domain, **attributes)
        )
        return outputs if results else outputs[0]

    def weights(self, *shape, fan_in=None):
        """Uniform weights that roughly keep the variance of their input."""
        return self.rng.uniform(-1, 1, shape) * np.sqrt(3 / (fan_in or np.prod(shape[1:])))

    def bias(self, n):
        return self.rng.uniform(-0.25, 0.25, n)

    def conv(self, x, c_in, c_out, kernel=(3, 3), w=None, b=None, **attributes):
        w = self.weights(c_out, c_in // attributes.get("group", 1), *kernel) if w is None else w
        return self.op(
            "Conv", x, w, self.bias(c_out) if b is None else b, kernel_shape=kernel, **attributes
        )

    def pool(self, op_type, x, kernel, stride, pads=(0, 0, 0, 0), **attributes):
        return self.op(
            op_type, x, kernel_shape=[kernel] * 2, strides=[stride] * 2, pads=pads, **attributes
        )

    def dense(self, x, n_in, n_out, out=None):
        return self.op("Gemm", x, self.weights(n_out, n_in), self.bias(n_out), transB=1, out=out)

    def relu(self, x, out=None):
        return self.op("Relu", x, out=out)

    def model(self, outputs):
        names = [outputs] if isinstance(outputs, str) else outputs
        infos = [helper.make_empty_tensor_value_info(name) for name in names]
        graph = helper.make_graph(self.nodes, self.name, self.inputs, infos, self.constants)
        domains = {node.domain for node in self.nodes} - {""}
        opsets = [
            helper.make_opsetid("", self.opset),
            *(helper.make_opsetid(d, self.versions.get(d, 1)) for d in domains),
        ]
        return helper.make_model(
            graph, opset_imports=opsets, ir_version=10, functions=self.functions
        )

    def save(self, outputs, folder):
        path = folder / "model.onnx"
        external = {"save_as_external_data": self.external_data, "size_threshold": 0}
        onnx.save(self.model(outputs), path, location="model.onnx.data", **external)
        return path

    def draw(self, count):
        return {name: sample(count) for name, sample in self.samplers.items()}

    def calibration_and_test(self):
        """The test samples stay inside the calibrated range."""
        calib = self.draw(64)
        return calib, {k: v.clip(calib[k].min(), calib[k].max()) for k, v in self.draw(32).items()}


def oracle(model, samples):
    """onnxruntime's results, with its optimisations off, as [sample, *shape]."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    session = onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
    count = len(next(iter(samples.values())))
    rows = [session.run(None, {k: v[i, ...] for k, v in samples.items()}) for i in range(count)]
    return {o.name: np.stack(column) for o, column in zip(session.get_outputs(), zip(*rows))}


def sqnr(expected, found):
    truth = np.asarray(expected, np.float64).ravel()
    noise = np.square(truth - np.asarray(found, np.float64).ravel()).sum()
    return 10 * np.log10(np.square(truth).sum() / noise) if noise else np.inf


def quantized(path, **options):
    """The path of the model's `.hwx` file."""
    hwexport.quantize(path, path.with_suffix(".hwx"), **options)
    return path.with_suffix(".hwx")


def assert_close(expected, found, decibels):
    """Names, shapes and types are those of ONNX. Floats are near, and the rest is equal."""
    assert list(found) == list(expected)
    for name, truth in expected.items():
        assert (found[name].shape, found[name].dtype) == (truth.shape, truth.dtype), name
        if truth.dtype.kind == "f":
            assert sqnr(truth, found[name]) >= decibels, name
        else:
            np.testing.assert_array_equal(found[name], truth, name)
