"""The `ai.onnx.ml` operators of scikit-learn's linear models and MLPs."""

import numpy as np

from hwexport.frontend.call import Call, lowers
from hwexport.frontend.operators.activations import named_function
from hwexport.frontend.operators.gathers import gather_along
from hwexport.frontend.operators.normalization import divide_by_norm
from hwexport.frontend.products import product
from hwexport.frontend.tensor import Tensor, Unsupported, concat, floats
from hwexport.ir.ops.floating import ArgMax, Softmax

ML = ("ai.onnx.ml",)


def _features(call: Call) -> Tensor:
    return call[0].ranked(2).typed(np.float32)


@lowers("Scaler", domains=ML)
def scaler(call: Call) -> Tensor:
    x = call[0].typed(np.float32)
    return (x - floats(call.attribute("offset", 0))) * floats(call.attribute("scale", 1))


@lowers("Normalizer", domains=ML)
def normalizer(call: Call) -> Tensor:
    x = call[0].typed(np.float32)
    kind = call.choice("norm", "MAX", ("MAX", "L1", "L2"))
    if kind == "MAX":  # unlike L1 and L2, MAX does not take absolute values
        return x / x.reduce("max", [-1])
    return divide_by_norm(x, x.rank - 1, kind)


@lowers("Binarizer", domains=ML)
def binarizer(call: Call) -> Tensor:
    return (call[0] - float(call.attribute("threshold", 0.0))).positive()


def _scores(call: Call) -> Tensor:
    x = _features(call)
    weights = floats(call.attribute("coefficients")).reshape(-1, x.shape[-1])
    return product(x, x.like(weights.T)) + floats(call.attribute("intercepts", 0))


def _transformed(call: Call, scores: Tensor) -> Tensor:
    kind = call.choice("post_transform", "NONE", ("NONE", "LOGISTIC", "SOFTMAX"))
    if kind == "SOFTMAX":
        return scores.apply(Softmax(1))
    return named_function(scores, "Sigmoid") if kind == "LOGISTIC" else scores


@lowers("LinearRegressor", domains=ML)
def linear_regressor(call: Call) -> Tensor:
    scores = _scores(call)
    if call.attribute("targets", 1) != scores.shape[1]:
        raise Unsupported("its coefficients do not match its number of targets")
    return _transformed(call, scores)


@lowers("LinearClassifier", domains=ML)
def linear_classifier(call: Call) -> list[Tensor]:
    """With labels that are strings, only the scores can be exported."""
    call.ignore("multi_class")  # it records how the model was trained
    names = call.attribute("classlabels_strings", None)
    labels = (
        call.tensor(names, object) if names else call.tensor(call.attribute("classlabels_ints"))
    )
    scores = _scores(call)
    if scores.shape[1] == 1 and labels.shape[0] == 2:
        call.choice("post_transform", "NONE", ("NONE",))  # runtimes disagree on the others
        winner = scores.positive()
        scores = concat([1 - scores, scores], 1)
    else:
        winner = scores.apply(ArgMax(1))
    label = gather_along(labels, winner.reshape(winner.shape[:1]), 0) if not names else labels
    return [label, _transformed(call, scores)]


@lowers("ArrayFeatureExtractor", domains=ML)
def feature_extractor(call: Call) -> Tensor:
    x = call[0].ranked(2)
    return gather_along(x, call[1].merged(0, call[1].rank), x.rank - 1)


@lowers("ZipMap", domains=ML)
def zip_map(call: Call) -> Tensor:
    """The output is a tensor, with a column for each class in the order of the labels."""
    call.ignore("classlabels_int64s", "classlabels_strings")
    return call[0]
