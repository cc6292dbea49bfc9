"""An ONNX file's nodes and constants."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from lstmdoctor.errors import InputError
from lstmdoctor.load.formats.limits import check_parts, check_unpacked

# Exporters leave these between a stored weight and its use. None can return much more than it is given.
_FOLDED = {
    "Identity",
    "Slice",
    "Split",
    "Concat",
    "Squeeze",
    "Unsqueeze",
    "Reshape",
    "Transpose",
    "Cast",
    "DequantizeLinear",
}


class Graph:
    def __init__(self, path: Path) -> None:
        check_unpacked(path.stat().st_size, path)
        model = onnx.load_model_from_string(path.read_bytes())
        if not model.graph.output or not model.opset_import:
            raise EOFError("it has no graph")
        self.path = path
        self.opsets = {opset.domain: opset.version for opset in model.opset_import}
        graphs = list(_graphs(model.graph))
        self.nodes = [node for graph in graphs for node in graph.node]
        check_parts(len(self.nodes), path)
        self.stored = {tensor.name: tensor for graph in graphs for tensor in graph.initializer}
        self.inputs = [given.name for given in model.graph.input if given.name not in self.stored]
        self.makers = {name: node for node in self.nodes for name in node.output}
        self._values: dict[str, np.ndarray | None] = {}
        self._folded_bytes = 0

    def constant(self, name: str) -> np.ndarray | None:
        """The value, if the file fixes it."""
        if name not in self._values:
            self._values[name] = None  # ends a cycle
            if name in self.stored:
                self._values[name] = self._array(self.stored[name])
            elif name and name in self.makers:
                self._fold(self.makers[name])
        return self._values[name]

    def _array(self, tensor: onnx.TensorProto) -> np.ndarray:
        try:  # onnx follows an external location only to a plain file inside the model's folder
            array = onnx.numpy_helper.to_array(tensor, str(self.path.absolute().parent))
        except onnx.checker.ValidationError:
            raise InputError(f"{self.path} keeps weights in a data file, which must lie beside it") from None
        if onnx.external_data_helper.uses_external_data(tensor) or not tensor.raw_data:
            self._folded_bytes -= array.nbytes  # not part of the file's own size
        return array

    def _fold(self, node: onnx.NodeProto) -> None:
        if node.op_type == "Constant":
            (value,) = settings(node).values()
            self._values[node.output[0]] = (
                self._array(value) if isinstance(value, onnx.TensorProto) else np.array(value)
            )
        elif node.op_type in _FOLDED and not node.domain:
            given: dict[str, Any] = {}
            for name in filter(None, node.input):
                given[name] = self.constant(name)
                if given[name] is None:
                    return
            from onnx.reference import ReferenceEvaluator

            # Several slices of one matrix each count in full, hence the allowance.
            self._folded_bytes += sum(math.prod(given[name].shape) for name in filter(None, node.input)) // 4
            check_unpacked(self._folded_bytes, self.path)
            results: Any = ReferenceEvaluator(node, opsets=self.opsets).run(None, given)
            self._values.update(zip(node.output, results, strict=True))


def settings(node: onnx.NodeProto) -> dict[str, Any]:
    return {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}


def _graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """The graph and those inside its branches and loops."""
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _graphs(attribute.g)
