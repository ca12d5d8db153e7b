"""Writing a `Graph` as a new ONNX file. A graph has no notes or metadata, so the file names no path."""

from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from _dp_nn.graphs import external_data
from _dp_nn.graphs.graph import Graph, Node
from _dp_nn.graphs.protos import load_onnx

_INLINE_BYTES = 1024  # runtimes read shapes and axes from the model's own file only


def write(graph: Graph, path: Path) -> None:
    """Writes `path`, and the larger constants in one file beside it, whose name ends in `_data`."""
    helper, data_path = load_onnx().helper, path.with_name(f"{path.name}_data")
    with data_path.open("wb") as data:
        proto = _graph(graph, data)
    model = helper.make_model_gen_version(proto, opset_imports=[helper.make_opsetid("", graph.opset)])
    path.write_bytes(model.SerializeToString())


def _graph(graph: Graph, data: BinaryIO) -> Any:
    helper = load_onnx().helper
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), shape)
        for name, shape, dtype in graph.inputs
    ]
    return helper.make_graph(
        [_node(node, data) for node in graph.nodes],
        "graph",
        inputs,
        [helper.make_empty_tensor_value_info(name) for name in graph.outputs],
        [_tensor(name, value, data) for name, value in graph.constants.items()],
    )


def _node(node: Node, data: BinaryIO) -> Any:
    onnx = load_onnx()
    # The further inputs of an `If` are the outer values that its branches use, which ONNX does not list.
    proto = onnx.helper.make_node(node.op, node.inputs[:1] if node.op == "If" else node.inputs, node.outputs)
    for name, value in node.attributes.items():
        if isinstance(value, Graph):
            value = _graph(value, data)
        elif isinstance(value, np.ndarray):
            value = onnx.numpy_helper.from_array(value)
        kind = onnx.AttributeProto.INTS if value == [] else None  # an empty list does not show its type
        proto.attribute.append(onnx.helper.make_attribute(name, value, attr_type=kind))
    return proto


def _tensor(name: str, value: np.ndarray, data: BinaryIO) -> Any:
    onnx = load_onnx()
    if value.nbytes < _INLINE_BYTES:
        return onnx.numpy_helper.from_array(value, name)
    kind = onnx.helper.np_dtype_to_tensor_dtype(value.dtype)
    tensor = onnx.TensorProto(name=name, dims=value.shape, data_type=kind)
    external_data.append(tensor, value.tobytes(), data, Path(data.name).name)
    return tensor
