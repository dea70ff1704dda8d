"""Holds the float graph to the user's own file.

The imported graph must agree with onnxruntime, and the result of the passes with the imported
graph. Either may differ only by what single precision can cause in this model.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx

from hwexport.errors import InputError, TargetError
from hwexport.frontend import nodes
from hwexport.frontend.onnxruntime import CannotRun
from hwexport.frontend.source import Source
from hwexport.ir.error_report import ReferenceName
from hwexport.ir.graph import Array
from hwexport.ir.interpreter import evaluate
from hwexport.ir.model import Model
from hwexport.ir.perturbation import Tolerance, differences
from hwexport.passes import Pass, optimize

Samples = Mapping[str, Array]

_PASSES = Tolerance(noise=2.0**-22, floor=2.0**-15)
_IMPORT = Tolerance(noise=2.0**-18, floor=2.0**-10, step_noise=0.25)
"""Integer kernels round in ways of their own. What this lets through shows in the accuracy."""
_HALF_FLOAT_IMPORT = replace(_IMPORT, noise=2.0**-9, floor=2.0**-7)
_OUR_FAULT = "This is a fault in hwexport, so nothing was exported. Please report it."


@dataclass(frozen=True)
class Reference:
    """What accuracy is measured against."""

    name: ReferenceName
    outputs: dict[str, Array]
    warnings: tuple[str, ...] = ()


def optimize_checked(
    model: Model, passes: Sequence[Pass], samples: Samples, expected: Samples
) -> Model:
    """Run the passes. If an output is no longer as `expected`, name the first pass at fault."""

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
    """Why onnxruntime may differ from us at this node, though we follow the specification."""
    given = {item.name: onnx.helper.get_attribute_value(item) for item in node.attribute}
    if given.get("auto_pad", b"").startswith(b"SAME") and max(given.get("strides", [1])) > 1:
        return "with a stride larger than the kernel, it pads by a negative amount"
    if "AveragePool" in node.op_type and given.get("ceil_mode") and given.get("count_include_pad"):
        return "its divisor counts the positions that lie beyond the padding"
    if node.op_type in ("Resize", "Upsample") and given.get("mode", b"nearest") == b"nearest":
        return "single precision tips its choice between two pixels that are equally near"
    if node.op_type in ("Cast", "CastLike") and given.get("to") != onnx.TensorProto.FLOAT:
        return "it wraps a float that the integer type cannot hold, where hwexport saturates"
    return None


def _first_different_node(
    source: Source, sample: Samples, tolerance: Tolerance
) -> onnx.NodeProto | None:
    """Compare all inner tensors on one sample."""
    order = source.needed_nodes()
    read = {name for node in order for name in nodes.reads(node)}
    makers = {
        name: node
        for node in order
        for name in node.output
        if name in read or name == node.output[0]
    }
    try:
        theirs = replace(source, outputs=list(makers)).run(sample)
        names = [name for name, y in theirs.items() if y.size and y.dtype.kind in "fiub"]
        model = replace(source, outputs=names).imported()
        wrong = differences(model, sample, theirs, evaluate(model, sample), tolerance)
    except (CannotRun, InputError, KeyError):
        return None
    return makers[next(iter(wrong))] if wrong else None


def _first(samples: Samples, count: int, start: int = 0) -> dict[str, Array]:
    return {name: array[start : start + count] for name, array in samples.items()}


def reference_for(source: Source, imported: Model, samples: Samples, ours: Samples) -> Reference:
    """The file's outputs for the samples. `ours` has the imported graph's for the first few."""
    try:
        outputs = source.run(samples)
    except CannotRun:
        return Reference("imported graph", evaluate(imported, samples))
    tolerance = _HALF_FLOAT_IMPORT if source.has_half_floats else _IMPORT
    checked = len(next(iter(ours.values())))
    some = _first(samples, checked)
    wrong = differences(imported, some, _first(outputs, checked), ours, tolerance)
    if not wrong:
        return Reference("onnxruntime", {k: y.astype(np.float64) for k, y in outputs.items()})
    output, index = next(iter(wrong.items()))
    node = _first_different_node(source, _first(samples, 1, index), tolerance)
    place = f"node {nodes.label_of(node)!r} ({node.op_type})" if node else f"output {output!r}"
    if not (cause := node and _known_deviation(node)):
        raise TargetError(
            f"The import of {place} does not give onnxruntime's result for the output {output!r}. "
            f"{_OUR_FAULT}"
        )
    warning = (
        f"onnxruntime gives another result at {place}: {cause}. The export follows the ONNX "
        "specification, and its accuracy is measured against the imported graph."
    )
    return Reference("imported graph", evaluate(imported, samples), (warning,))
