"""The user's ONNX model with its `--dim`, `--shape` and `--outputs`, to import or to run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import onnx
from onnx import helper

from hwexport.frontend import nodes
from hwexport.frontend.call import numpy_type
from hwexport.frontend.importer import import_model, output_names
from hwexport.frontend.onnxruntime import CannotRun, OnnxSession
from hwexport.frontend.padding import stack_outputs
from hwexport.frontend.reader import input_shapes
from hwexport.frontend.sampling import reading_noise, with_noise_names
from hwexport.ir.graph import Array, Shape
from hwexport.ir.model import Model

_HALF_FLOATS = onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16


def _as_tensor_node(node: onnx.NodeProto) -> onnx.NodeProto:
    """Make the importer's choices: a ZipMap's result is a tensor, and a TopK's is sorted."""
    if node.op_type == "TopK":
        ordered = helper.make_node("TopK", node.input, node.output, node.name, domain=node.domain)
        ordered.attribute.extend(item for item in node.attribute if item.name != "sorted")
        return ordered
    if node.op_type == "ZipMap":
        return helper.make_node("Identity", node.input, node.output, node.name)
    return node


@dataclass(frozen=True)
class Source:
    model: onnx.ModelProto
    dims: Mapping[str, int] = field(default_factory=dict)
    shapes: Mapping[str, Shape] = field(default_factory=dict)
    outputs: Sequence[str] = ()

    def imported(self) -> Model:
        return import_model(self.model, self.dims, self.shapes, self.outputs)

    @property
    def has_half_floats(self) -> bool:
        graph = self.model.graph
        types = [tensor.data_type for tensor in graph.initializer]
        types += [info.type.tensor_type.elem_type for info in graph.input]
        types += [item.i for node in graph.node for item in node.attribute if item.name == "to"]
        return any(element in _HALF_FLOATS for element in types)

    def _weight_names(self) -> set[str]:
        graph = self.model.graph
        tensors = *graph.initializer, *(sparse.values for sparse in graph.sparse_initializer)
        return {tensor.name for tensor in tensors}

    def needed_nodes(self) -> list[onnx.NodeProto]:
        """The nodes that the chosen outputs depend on, in topological order."""
        graph = self.model.graph
        given = self._weight_names() | {info.name for info in graph.input}
        return nodes.needed_nodes(graph.node, output_names(graph, self.outputs), given)

    def _zero_inputs(self, used: set[str]) -> dict[str, Array]:
        """Zeros for each used input. If the samples lack an input, only its shape matters."""
        weights = self._weight_names()
        declared = [info for info in self.model.graph.input if info.name not in weights]
        shapes = input_shapes(declared, self.dims, self.shapes)
        return {
            info.name: np.zeros(shape, numpy_type(info.type.tensor_type.elem_type))
            for info in declared
            if info.name in used and not isinstance(shape := shapes[info.name], str)
        }

    def run(
        self,
        samples: Mapping[str, Array],
        imported: Model | None = None,
        fed_back: Mapping[str, str] | None = None,
    ) -> dict[str, Array]:
        """onnxruntime's outputs as [sample, *shape], padded like those of `imported`.

        A random node reads the samples of its noise port, and draws nothing itself. An input in
        `fed_back` starts at zero, and then gets that output of the sample before.
        Raises `CannotRun`.
        """
        model = with_noise_names(self.model)
        graph = model.graph
        wanted = output_names(graph, self.outputs)
        opset = nodes.opsets_of(model.opset_import).get("", 1)
        order = reading_noise(replace(self, model=model).needed_nodes(), samples, opset)
        used = {*wanted, *(name for node in order for name in nodes.reads(node))}
        zero_inputs = self._zero_inputs(used)
        noise = (name for name in samples if name in used and name not in zero_inputs)
        zero_inputs |= {name: np.zeros(samples[name].shape[1:], np.float32) for name in noise}
        part = helper.make_graph(
            list(map(_as_tensor_node, order)),
            "reference",
            [nodes.value_info(name, array) for name, array in zero_inputs.items()],
            list(map(helper.make_empty_tensor_value_info, wanted)),
            [tensor for tensor in graph.initializer if tensor.name in used],
            sparse_initializer=[x for x in graph.sparse_initializer if x.values.name in used],
        )
        functions = model.functions
        session = OnnxSession(
            helper.make_model(part, opset_imports=model.opset_import, functions=functions)
        )
        rows: list[Sequence[Array]] = []
        for index in range(len(next(iter(samples.values())))):
            feeds = {
                name: np.array(samples[name][index], zeros.dtype) if name in samples else zeros
                for name, zeros in zero_inputs.items()
            }
            for name, output in fed_back.items() if fed_back and rows else ():
                if name in feeds:
                    state = np.asarray(rows[-1][wanted.index(output)], feeds[name].dtype)
                    feeds[name] = state.reshape(feeds[name].shape)
            rows.append(session.run(feeds))
        columns = dict(zip(wanted, zip(*rows)))
        try:
            return {name: stack_outputs(y, name, imported) for name, y in columns.items()}
        except ValueError:
            raise CannotRun("the shape of an output depends on the data") from None
