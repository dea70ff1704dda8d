"""Checks the float graph against the user's ONNX file, and computes the reference outputs.

The imported graph must agree with onnxruntime, and the graph after the passes must agree with the
imported graph. Each may differ only by as much as float32 rounding can cause in this model.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx

from hwexport.errors import InputError, TargetError
from hwexport.frontend import nodes
from hwexport.frontend.onnxruntime import CannotRun
from hwexport.frontend.padding import stack_outputs
from hwexport.frontend.source import Source
from hwexport.ir.error_report import ReferenceName
from hwexport.ir.graph import Array
from hwexport.ir.interpreter import evaluate
from hwexport.ir.model import Model
from hwexport.ir.perturbation import Tolerance, differences
from hwexport.passes import Pass, Samples, optimize

_PASSES = Tolerance(noise=2.0**-22, floor=2.0**-15)
_IMPORT = Tolerance(noise=2.0**-18, floor=2.0**-10, step_noise=0.25)
"""Looser, as onnxruntime's integer kernels round differently. The SQNR shows what is left."""
_HALF_FLOAT_IMPORT = replace(_IMPORT, noise=2.0**-9, floor=2.0**-7)
_OUR_FAULT = "This is a fault in hwexport, so nothing was exported. Please report it."


@dataclass(frozen=True)
class Reference:
    """The outputs that the integer model's accuracy is measured against."""

    name: ReferenceName
    outputs: dict[str, Array]
    warnings: tuple[str, ...] = ()


def optimize_checked(
    model: Model, passes: Sequence[Pass], samples: Samples, expected: Samples
) -> Model:
    """Run the passes. If an output then differs from `expected`, name the first pass at fault."""

    def changed(candidate: Model) -> list[str]:
        return list(differences(model, samples, expected, evaluate(candidate, samples), _PASSES))

    result = optimize(model, samples, passes)
    if not changed(result):
        return result
    result = model
    for step in passes:
        result = optimize(result, samples, [step])
        if names := changed(result):
            raise TargetError(f"The pass {step.name} changes the output {names[0]!r}. {_OUR_FAULT}")
    return result


def _known_deviation(node: onnx.NodeProto) -> str | None:
    """Why onnxruntime may differ at this node although hwexport follows the specification."""
    attributes = {item.name: onnx.helper.get_attribute_value(item) for item in node.attribute}
    if (
        attributes.get("auto_pad", b"").startswith(b"SAME")
        and max(attributes.get("strides", [1])) > 1
    ):
        return "with a stride larger than the kernel, it pads by a negative amount"
    if (
        "AveragePool" in node.op_type
        and attributes.get("ceil_mode")
        and attributes.get("count_include_pad")
    ):
        return "its divisor counts the positions that lie beyond the padding"
    if node.op_type in ("Resize", "Upsample") and attributes.get("mode", b"nearest") == b"nearest":
        return "float32 rounding decides its choice between two equally near pixels"
    if node.op_type == "DFT" and attributes.get("inverse") and attributes.get("onesided"):
        return "it uses the bins beyond half of dft_length too"
    if node.op_type == "MatMulNBits" and len(node.input) > 4 and all(node.input[3:5]):
        return "with g_idx, it ignores packed zero points"
    if node.op_type == "TreeEnsemble" and attributes.get("post_transform") in (1, 2, 3):
        return "it swaps SOFTMAX and LOGISTIC, and does not transform a single target"
    if node.op_type in ("Cast", "CastLike") and attributes.get("to") != onnx.TensorProto.FLOAT:
        return "it wraps a float that the integer type cannot hold, where hwexport saturates"
    return None


def _first_different_node(
    source: Source, sample: Samples, tolerance: Tolerance
) -> onnx.NodeProto | None:
    """The first node whose result differs from onnxruntime's on one sample, if it can be found."""
    order = source.needed_nodes()
    read = {name for node in order for name in nodes.reads(node)}
    producers = {
        name: node
        for node in order
        for name in node.output
        if name in read or name == node.output[0]
    }
    try:
        theirs = replace(source, outputs=list(producers)).run(sample)
        names = [name for name, y in theirs.items() if y.size and y.dtype.kind in "fiub"]
        model = replace(source, outputs=names).imported()
        theirs = {name: stack_outputs(list(theirs[name]), name, model) for name in names}
        wrong = differences(model, sample, theirs, evaluate(model, sample), tolerance)
    except (CannotRun, InputError, KeyError):
        return None
    return producers[next(iter(wrong))] if wrong else None


def _slice(samples: Samples, count: int, start: int = 0) -> dict[str, Array]:
    return {name: array[start : start + count] for name, array in samples.items()}


def reference_for(source: Source, imported: Model, samples: Samples, ours: Samples) -> Reference:
    """Run the file in onnxruntime, and check the imported graph against it.

    `ours` holds the imported graph's outputs for the first few `samples`. The imported graph
    becomes the reference if onnxruntime cannot run the file, or deviates in a known way.
    """
    try:
        outputs = source.run(samples, imported)
    except CannotRun:
        return Reference("imported graph", evaluate(imported, samples))
    tolerance = _HALF_FLOAT_IMPORT if source.has_half_floats else _IMPORT
    checked = len(next(iter(ours.values())))
    compared = _slice(samples, checked)
    wrong = differences(imported, compared, _slice(outputs, checked), ours, tolerance)
    if not wrong:
        return Reference("onnxruntime", {k: y.astype(np.float64) for k, y in outputs.items()})
    output, index = next(iter(wrong.items()))
    node = _first_different_node(source, _slice(samples, 1, index), tolerance)
    place = f"node {nodes.label_of(node)!r} ({node.op_type})" if node else f"output {output!r}"
    cause = _known_deviation(node) if node else None
    if not cause:
        raise TargetError(
            f"The import of {place} does not give onnxruntime's result for the output {output!r}. "
            f"{_OUR_FAULT}"
        )
    warning = (
        f"onnxruntime gives another result at {place}: {cause}. The export follows the ONNX "
        "specification, and its accuracy is measured against the imported graph."
    )
    return Reference("imported graph", evaluate(imported, samples), (warning,))
