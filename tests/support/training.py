"""Trains on the reference, and judges a step's gradients by finite differences of the loss."""

import numpy as np
import onnx
from onnx import numpy_helper

from hwexport.compiler import compile_onnx
from hwexport.config.gathering import gather
from hwexport.config.options import ModelOptions
from hwexport.ir.interpreter import run
from hwexport.ir.training import run_phase, with_variables
from hwexport.training.onnx_file import trained_onnx
from tests.support.builder import oracle


def trainable(path, calib, train="*", loss="mse", **options):
    options = {"calib": calib, "train": train, "loss": loss, **options}
    return compile_onnx(path, gather(ModelOptions, options)).model


def encoded(phase, arrays):
    ports = zip(phase.inputs, phase.model.graph.inputs, arrays)
    return [p.encode(p.arrange(np.asarray(a), x), x).astype(np.int64) for p, x, a in ports]


def step_codes(model, samples, labels):
    return encoded(model.training.step, [*(samples[p.name] for p in model.inputs), labels])


def predicted(model, samples):
    return model.decode(run(model.graph, model.encode(samples)))[model.training.prediction.output]


def trained(model, samples, labels, batch=None, epochs=1, rate=None):
    """The new model, the mean loss of each epoch, and the count of saturations."""
    training = model.training
    codes = step_codes(model, samples, labels)
    rate = encoded(training.update, [[rate or training.rate]])
    variables = training.codes
    losses = np.zeros((epochs, len(labels)))
    saturated = 0
    for epoch, index in np.ndindex(losses.shape):
        loss, count = run_phase(training.step, [x[index : index + 1] for x in codes], variables)
        losses[epoch, index] = training.step.outputs[0].real(loss).item()
        saturated += count.item()
        if (index + 1) % (batch or len(labels)) == 0:
            saturated += run_phase(training.update, rate, variables)[0].item()
    return with_variables(model, variables), losses.mean(1), saturated


def integer_gradients(model, samples, labels):
    """The mean gradients, as the first update shows them, and the mean loss."""
    training = model.training
    after, (loss,), _ = trained(model, samples, labels)
    old = training.arrays()
    new = after.training.arrays()
    rates = {x.port.name: training.rate * x.rate_factor for x in training.weights}
    return {name: (old[name] - new[name]) / rate for name, rate in rates.items()}, loss


def squared_error(y, labels):
    return np.square(y.astype(float) - labels).mean()


def cross_entropy(y, labels, axis=-1):
    """Of logits, as [sample, ...]."""
    logits = np.moveaxis(y.astype(float), axis, -1).reshape(labels.size, -1)
    own = logits[np.arange(labels.size), labels.ravel()]
    return (np.logaddexp.reduce(logits, 1) - own).mean()


def slopes(model, samples, loss, directions, steps, runtime):
    """The slope of `loss(output)` along each (name, direction), as `runtime` runs the file."""
    proto = trained_onnx(model)
    tensors = {tensor.name: tensor for tensor in proto.graph.initializer}
    found = []
    for name, direction in directions:
        array = numpy_helper.to_array(tensors[name])
        sizes = np.multiply(steps, max(np.abs(array).max(), 0.1))
        ends = []
        for moved in *(array + size * direction for size in sizes), array:
            tensors[name].CopyFrom(numpy_helper.from_array(moved.astype(array.dtype), name))
            if len(ends) < 2:
                ends.append(loss(runtime(proto, samples)[model.training.prediction.output]))
        found.append((ends[0] - ends[1]) / (sizes[0] - sizes[1]))
    return np.array(found)


def gradient_errors(model, samples, labels, loss, probes=2, steps=(1e-2, -1e-2), runtime=oracle):
    """For each tensor, the step's slopes and the true ones: along its gradient, and at random.

    All directions have norm one, and a random one is scaled to give a slope of the gradient's size.
    """
    gradients, _ = integer_gradients(model, samples, labels)
    rng = np.random.default_rng(0)
    found = {}
    for name, g in gradients.items():
        directions = [g if g.any() else np.ones(g.shape), *rng.normal(size=(probes, *g.shape))]
        directions = [d / np.linalg.norm(d) for d in directions]
        ours = np.array([(g * d).sum() for d in directions])
        named = [(name, d) for d in directions]
        true = slopes(model, samples, lambda y: loss(y, labels), named, steps, runtime)
        scale = np.array([1] + [np.sqrt(g.size / probes)] * probes)
        found[name] = ours * scale, true * scale
    return found


def saved(proto, folder):
    onnx.save(proto, path := folder / "model.onnx")
    return path
