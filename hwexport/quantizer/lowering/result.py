"""What lowering returns: the integer model, and how it relates to the float model."""

from collections.abc import Mapping
from dataclasses import dataclass

from hwexport.ir.graph import Graph, Node, Value
from hwexport.ir.model import Model
from hwexport.quantizer.calibration.statistics import Calibration
from hwexport.quantizer.formats.outputs import OutputRequirements
from hwexport.quantizer.lowering.linear import Term
from hwexport.quantizer.number_format import Format
from hwexport.quantizer.settings import Settings


@dataclass(frozen=True, eq=False)
class RoundedTensor:
    """A float tensor that the quantizer rounds. Each is one layer of the error report."""

    name: str
    onnx_names: tuple[str, ...]
    """The names by which a `LayerRule` reaches the tensor."""
    tensor: Value
    term: Term
    """The integer tensor that stands for `tensor`."""
    format: Format
    weight_bits: Mapping[Node, int]
    """The nodes with rounded weights whose layer ends here, and the width of those weights."""
    has_forced_format: bool
    has_forced_width: bool
    """The user or a scan set the width, alone or as part of a format."""


@dataclass(frozen=True, eq=False)
class LoweredModel:
    model: Model
    float_model: Model
    layers: tuple[RoundedTensor, ...]
    layer_graph: Graph
    """An integer graph from the inputs of `model` to the codes of each of the `layers`."""
    exact: frozenset[Value]
    """The float tensors that the integer graph reproduces with no error."""
    has_rounded_weights: bool
    crossed_features: tuple[tuple[int, ...], ...]
    """`InputFormat.crossed` of each input."""
    used_statistics: bool
    """False if no format depends on the calibration samples, as in a fully quantized model."""
    calibration: Calibration
    settings: Settings
    output_requirements: OutputRequirements
