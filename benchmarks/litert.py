"""Writes a convolutional network as a LiteRT file, in float and in int8.

No converter from ONNX comes with LiteRT. The float graph is channels-last and has its batch norms
folded, as a converter's result would. LiteRT's own quantizer makes the int8 model.
"""

import flatbuffers
import numpy as np
from ai_edge_litert import _pywrap_tensorflow_lite_calibration_wrapper as calibration
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter

from hwexport.ir.ops.floating import Affine, Arithmetic, Clip, Softmax
from hwexport.ir.ops.movement import Reshape
from hwexport.ir.ops.reductions import Conv, Pool, Reduce
from hwexport.ir.ops.window import WindowAxis, is_padded

_ACTIVATIONS = {
    (-np.inf, np.inf): schema.ActivationFunctionType.NONE,
    (0, np.inf): schema.ActivationFunctionType.RELU,
    (0, 6): schema.ActivationFunctionType.RELU6,
}


class _Writer:
    def __init__(self, graph):
        self.graph = graph
        self.model = schema.ModelT()
        self.model.version = 3
        self.model.buffers = [schema.BufferT()]
        self.model.operatorCodes = []
        self.main = schema.SubGraphT()
        self.main.tensors = []
        self.main.operators = []
        self.model.subgraphs = [self.main]
        self.numbers = {x: self.tensor(x.shape) for x in graph.inputs}

    def tensor(self, shape, data=None):
        tensor = schema.TensorT()
        tensor.name = f"t{len(self.main.tensors)}"
        tensor.shape = list(shape)
        if data is not None:
            tensor.type = schema.TensorType.INT32 if data.dtype == "i4" else tensor.type
            tensor.buffer = len(self.model.buffers)
            self.model.buffers.append(schema.BufferT())
            self.model.buffers[-1].data = np.frombuffer(data.tobytes(), np.uint8)
        self.main.tensors.append(tensor)
        return len(self.main.tensors) - 1

    def constant(self, data, dtype="f4"):
        return self.tensor(np.shape(data), np.array(data, dtype))

    def add(self, name, inputs, shape, kind=None, **settings):
        code = schema.OperatorCodeT()
        code.builtinCode = code.deprecatedBuiltinCode = getattr(schema.BuiltinOperator, name)
        known = [x.builtinCode for x in self.model.operatorCodes]
        if code.builtinCode not in known:
            self.model.operatorCodes.append(code)
        operator = schema.OperatorT()
        operator.opcodeIndex = [*known, code.builtinCode].index(code.builtinCode)
        operator.inputs = inputs
        operator.outputs = [self.tensor(shape)]
        if kind:
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, kind)
            operator.builtinOptions = getattr(schema, f"{kind}T")(**settings)
        self.main.operators.append(operator)
        return operator.outputs[0]

    def reshaped(self, x, shape):
        if self.main.tensors[x].shape == list(shape):
            return x
        return self.add("RESHAPE", [x, self.constant(shape, "i4")], shape)

    def following(self, y, kind):
        """The operator of this kind that alone reads `y`, if there is one, and the last result."""
        node = self.graph.sole_consumer(y)
        return (node.op, node.output) if node and isinstance(node.op, kind) else (None, y)

    def activation(self, y):
        limits = -np.inf, np.inf
        clip, y = self.following(y, Clip)
        while clip:
            limits = max(limits[0], clip.lo.item()), min(limits[1], clip.hi.item())
            clip, y = self.following(y, Clip)
        code = _ACTIVATIONS[limits]
        return {"fusedActivationFunction": code}, y

    def window(self, node):
        """The input and the settings. Padding that is not TensorFlow's takes an operator."""
        x = self.numbers[node.inputs[0]]
        _, *lengths, channels = node.inputs[0].shape
        window = (WindowAxis(), *node.op.window)[-2:]
        pads = [(axis.before, axis.after) for axis in window]
        totals = [
            max((-(-n // a.stride) - 1) * a.stride + a.span - n, 0) for a, n in zip(window, lengths)
        ]
        is_same = pads == [(total // 2, total - total // 2) for total in totals]
        if is_padded(window) and not is_same:
            shape = 1, *(n + sum(pair) for n, pair in zip(lengths, pads)), channels
            x = self.add("PAD", [x, self.constant([(0, 0), *pads, (0, 0)], "i4")], shape)
        padding = schema.Padding.SAME if is_same else schema.Padding.VALID
        return x, {"padding": padding, "strideH": window[0].stride, "strideW": window[1].stride}

    def convolution(self, node):
        op = node.op
        scale = 1
        offset = 0
        affine, y = self.following(node.output, Affine)
        while affine:
            scale = scale * affine.scale
            offset = offset * affine.scale + affine.offset
            affine, y = self.following(y, Affine)
        weights = op.weights * np.reshape(scale, (-1, 1, 1))
        bias = self.constant(np.broadcast_to(np.ravel(offset), len(weights)))
        settings, y = self.activation(y)
        if len(op.window) < 2:
            x = self.reshaped(self.numbers[node.inputs[0]], (1, weights[0].size))
            inputs = [x, self.constant(weights.reshape(len(weights), -1)), bias]
            kind = "FullyConnectedOptions"
            return y, self.add("FULLY_CONNECTED", inputs, (1, y.size), kind, **settings)
        x, window = self.window(node)
        weights = weights.reshape(len(weights), *(axis.kernel for axis in op.window), -1)
        name, kind = "CONV_2D", "Conv2DOptions"
        if op.groups > 1:
            name, kind = "DEPTHWISE_CONV_2D", "DepthwiseConv2DOptions"
            weights = weights.transpose(3, 1, 2, 0)
            settings["depthMultiplier"] = 1
        inputs = [x, self.constant(weights), bias]
        return y, self.add(name, inputs, y.shape, kind, **settings, **window)

    def pool(self, node):
        """A sum is followed by its division."""
        is_max = node.op.kind == "max"
        y = node.output if is_max else self.following(node.output, Affine)[1]
        if y.rows == 1 and not is_max:  # XNNPACK has this in int8, and no average pool
            inputs = [self.numbers[node.inputs[0]], self.constant([1, 2], "i4")]
            return y, self.add("MEAN", inputs, y.shape, "ReducerOptions", keepDims=True)
        x, window = self.window(node)
        height, width = (axis.kernel for axis in node.op.window)
        name = "MAX_POOL_2D" if is_max else "AVERAGE_POOL_2D"
        size = {"filterHeight": height, "filterWidth": width}
        return y, self.add(name, [x], y.shape, "Pool2DOptions", **window, **size)

    def operator(self, node):
        """The last value that it computes, and its tensor."""
        y = node.output
        inputs = [self.numbers[x] for x in node.inputs]
        match node.op:
            case Conv():
                return self.convolution(node)
            case Pool():
                return self.pool(node)
            case Reduce(kind="sum"):  # the division follows
                inputs.append(self.constant([node.op.axis], "i4"))
                y = self.following(y, Affine)[1]
                return y, self.add("MEAN", inputs, y.shape, "ReducerOptions", keepDims=True)
            case Reshape():
                return y, self.reshaped(inputs[0], y.shape)
            case Softmax():
                return y, self.add("SOFTMAX", inputs, y.shape, "SoftmaxOptions", beta=1.0)
            case Arithmetic(kind="add"):
                settings, y = self.activation(y)
                return y, self.add("ADD", inputs, y.shape, "AddOptions", **settings)
        raise NotImplementedError(node.op.name)

    def dumps(self):
        for node in self.graph.nodes:
            if node.output not in self.numbers and all(x in self.numbers for x in node.inputs):
                y, number = self.operator(node)
                self.numbers[y] = number
        self.main.inputs = [self.numbers[x] for x in self.graph.inputs]
        self.main.outputs = [self.numbers[y] for y in self.graph.outputs]
        builder = flatbuffers.Builder()
        builder.Finish(self.model.Pack(builder), b"TFL3")
        return bytes(builder.Output())


def float_file(graph):
    return _Writer(graph).dumps()


def int8_file(content, samples):
    """Its ports stay float."""
    quantizer = calibration.CalibrationWrapper(content, [], [])
    quantizer.Prepare()
    for sample in samples:
        quantizer.FeedTensor([np.ascontiguousarray(sample, np.float32)])
    float32, int8, int32 = (np.dtype(name).num for name in ("float32", "int8", "int32"))
    return quantizer.QuantizeModel(float32, float32, False, int8, int32, False, False)


def caller(content, sample):
    """With XNNPACK, on one thread."""
    interpreter = Interpreter(model_content=content, num_threads=1)
    interpreter.allocate_tensors()
    (x,) = (port["index"] for port in interpreter.get_input_details())
    (y,) = (port["index"] for port in interpreter.get_output_details())
    sample = np.ascontiguousarray(sample, np.float32)

    def call():
        interpreter.set_tensor(x, sample)
        interpreter.invoke()
        return interpreter.get_tensor(y)

    return call
