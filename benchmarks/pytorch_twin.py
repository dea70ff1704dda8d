"""A plain chain of ONNX nodes as PyTorch layers, with the file's weights, for training in float."""

from fnmatch import fnmatchcase

import onnx
import torch
from onnx import numpy_helper
from torch import nn


def _conv(attributes, weights, bias=None):
    kernel = weights.shape[2:]
    top, left, bottom, right = attributes.get("pads") or [n // 2 for n in kernel] * 2
    groups = attributes["group"]
    is_even = (top, left) == (bottom, right)
    layer = nn.Conv2d(
        weights.shape[1] * groups,
        len(weights),
        kernel,
        attributes["strides"],
        (top, left) if is_even else 0,
        groups=groups,
    )
    layer.weight.data = weights
    layer.bias.data = torch.zeros(len(weights)) if bias is None else bias
    return [layer] if is_even else [nn.ZeroPad2d((left, right, top, bottom)), layer]


def _dense(attributes, weights):
    layer = nn.Linear(*weights.shape)
    layer.weight.data = weights.T.contiguous()
    return [layer]


def _reshape(attributes, shape):
    flat = [nn.Flatten()]
    return flat if len(shape) == 2 else [*flat, nn.Unflatten(1, shape[1:].tolist())]


_LAYERS = {
    "Conv": _conv,
    "MatMul": _dense,
    "Reshape": _reshape,
    "Relu": lambda _: [nn.ReLU(inplace=True)],
    "MaxPool": lambda given: [nn.MaxPool2d(given["kernel_shape"], given["strides"])],
    "AveragePool": lambda given: [nn.AvgPool2d(given["kernel_shape"], given["strides"])],
    "Softmax": lambda _: [],  # the loss has it
}


def twin(path, pattern):
    """Only the layers whose nodes match `pattern` have gradients. An `Add` is a layer's bias."""
    graph = onnx.load(path).graph
    constants = {x.name: torch.tensor(numpy_helper.to_array(x)) for x in graph.initializer}
    layers = []
    for node in graph.node:
        operands = [constants[x] for x in node.input if x in constants]
        attributes = {x.name: onnx.helper.get_attribute_value(x) for x in node.attribute}
        if len(operands) == len(node.input):
            constants[node.output[0]] = operands[0].reshape(operands[1].tolist())
        elif node.op_type == "Add":
            layers[-1].bias.data = operands[0].ravel()
        else:
            layers += _LAYERS[node.op_type](attributes, *operands)
            if node.op_type in ("Conv", "MatMul"):
                layers[-1].requires_grad_(fnmatchcase(node.name, pattern))
    return nn.Sequential(*layers)


def stepper(model, rate, channels_last=False):
    """A function like `Session.step`, from NumPy arrays to the loss."""
    torch.set_num_threads(1)
    if channels_last:
        model = model.to(memory_format=torch.channels_last)
    trained = [x for x in model.parameters() if x.requires_grad]
    optimizer = torch.optim.SGD(trained, rate, momentum=0.9)

    def step(samples, labels):
        optimizer.zero_grad()
        scores = model(torch.from_numpy(samples))
        loss = nn.functional.cross_entropy(scores, torch.from_numpy(labels))
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def accuracy(model, samples, labels):
    with torch.no_grad():
        return float((model(torch.from_numpy(samples)).argmax(1).numpy() == labels).mean())
