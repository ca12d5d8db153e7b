"""From ONNX's protocol buffers to a `Graph`."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from _dp_io import extras
from _dp_nn.graphs import element_types
from _dp_nn.graphs.graph import Graph, Input, Node
from _dp_nn.graphs.operators import NEWEST_OPSET

MAX_NODES = 200_000
_STANDARD = ("", "ai.onnx")


def load_onnx(module: str = "onnx") -> Any:
    return extras.load(module, extra="onnx", needed_for="An ONNX model")


def is_constant(node: Any) -> bool:
    return node.op_type == "Constant" and node.domain in _STANDARD


def all_nodes(holder: Any) -> Iterator[Any]:
    """The nodes of a graph or function, and of the graphs within them."""
    for node in holder.node:
        yield node
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from all_nodes(attribute.g)


def to_graph(model: Any, to_array: Callable[[Any], np.ndarray] | None = None) -> Graph:
    """The graph of an `onnx.ModelProto`, with its local functions inlined.

    A node that holds graphs, such as `If`, gets the outer values that they use as further inputs.

    Args:
        to_array: Gives the values of an `onnx.TensorProto`. By default the tensor must hold them itself.
    """
    _require_few_nodes(model)
    if model.functions:
        model = load_onnx("onnx.inliner").inline_local_functions(model)
    opsets = [entry.version for entry in model.opset_import if entry.domain in _STANDARD]
    if not model.graph.output or not opsets:
        raise ValueError("it holds no graph of ONNX's standard operators")
    graph = _Reader(opsets[0], to_array or inline_array).graph(model.graph)
    if missing := _free_names(graph):
        raise ValueError(f"the value {missing[0]!r} is used before any node computes it")
    return graph


def inline_array(tensor: Any) -> np.ndarray:
    if tensor.data_location == tensor.EXTERNAL:
        raise ValueError(f"the tensor {tensor.name!r} has external data that was not loaded")
    try:
        return load_onnx().numpy_helper.to_array(tensor)
    except ValueError as error:
        raise ValueError(f"the data of the tensor {tensor.name!r} does not fit its shape") from error


def _require_few_nodes(model: Any) -> None:
    """Counts the nodes that inlining would leave, which nested functions can multiply."""
    functions = {
        (function.domain, function.name, function.overload): function for function in model.functions
    }
    counts: dict[tuple[str, str, str], int] = {}

    def count(holder: Any) -> int:
        total = 0
        for node in all_nodes(holder):
            key = node.domain, node.op_type, node.overload
            if key in functions and key not in counts:
                counts[key] = MAX_NODES + 1  # for a function that calls itself
                counts[key] = count(functions[key])
            total += counts.get(key, 1)
        return total

    if count(model.graph) > MAX_NODES:
        raise ValueError(f"it has more than {MAX_NODES:,} nodes, which is the limit")


def _free_names(graph: Graph) -> list[str]:
    """The values that the graph uses before it defines them."""
    defined, free = {"", *graph.constants, *(port.name for port in graph.inputs)}, []
    for node in graph.nodes:
        free += [name for name in node.inputs if name not in defined]
        if repeated := defined.intersection(filter(None, node.outputs)):
            raise ValueError(f"the value {min(repeated)!r} is defined twice")
        defined.update(node.outputs)
    return list(dict.fromkeys(free + [name for name in graph.outputs if name not in defined]))


@dataclasses.dataclass
class _Reader:
    opset: int
    to_array: Callable[[Any], np.ndarray]

    def graph(self, proto: Any) -> Graph:
        if proto.sparse_initializer:
            raise ValueError("it has sparse weights, which are not supported")
        constants = {tensor.name: self.to_array(tensor) for tensor in proto.initializer}
        nodes = []
        for node in proto.node:
            if not node.output:
                raise ValueError(f"a {node.op_type} node has no output")
            if is_constant(node):
                constants[node.output[0]] = self.constant(node)
            else:
                nodes.append(self.node(node))
        for name, value in constants.items():
            if element_types.is_float(value.dtype) and np.isnan(value).any():
                raise ValueError(f"the tensor {name!r} holds NaN")
        inputs = tuple(_input(port) for port in proto.input if port.name not in constants)
        return Graph(tuple(nodes), inputs, tuple(port.name for port in proto.output), constants, self.opset)

    def constant(self, node: Any) -> np.ndarray:
        (attribute,) = node.attribute
        if attribute.name == "sparse_value":
            raise ValueError("it has sparse weights, which are not supported")
        kind = attribute.name.removeprefix("value_").removesuffix("s")
        types = {"float": np.float32, "int": np.int64, "string": object}
        return np.asarray(self.attribute(attribute), types.get(kind))

    def node(self, proto: Any) -> Node:
        attributes = {attribute.name: self.attribute(attribute) for attribute in proto.attribute}
        inputs, outputs = list(proto.input), list(proto.output)
        for names in inputs, outputs:  # an optional one at the end may be blank or absent
            while len(names) > 1 and not names[-1]:
                names.pop()
        for value in attributes.values():
            if isinstance(value, Graph):
                inputs += _free_names(value)
        return Node(self.op(proto), tuple(inputs), tuple(outputs), attributes)

    def op(self, node: Any) -> str:
        """An operator that may have changed since the newest opset we know gets a name that nothing runs."""
        if node.domain not in _STANDARD:
            return f"{node.domain}.{node.op_type}"
        defs = load_onnx().defs
        if self.opset > NEWEST_OPSET and (
            self.opset > defs.onnx_opset_version()
            or not defs.has(node.op_type, self.opset)
            or defs.get_schema(node.op_type, self.opset).since_version > NEWEST_OPSET
        ):
            return f"{node.op_type} of opset {self.opset}"
        return node.op_type

    def attribute(self, proto: Any) -> Any:
        if proto.type == proto.TENSOR:
            return self.to_array(proto.t)
        if proto.type == proto.GRAPH:
            return self.graph(proto.g)
        value = load_onnx().helper.get_attribute_value(proto)
        if proto.type == proto.STRINGS:
            return [text.decode(errors="replace") for text in value]
        return value.decode(errors="replace") if proto.type == proto.STRING else value


def _input(port: Any) -> Input:
    tensor = port.type.tensor_type
    if not tensor.elem_type:  # a sequence, a map or an optional value
        return Input(port.name, None, np.dtype(object))
    lengths = tuple(axis.dim_value if axis.dim_value > 0 else None for axis in tensor.shape.dim)
    dtype = np.dtype(load_onnx().helper.tensor_dtype_to_np_dtype(tensor.elem_type))
    return Input(port.name, lengths if tensor.HasField("shape") else None, dtype)
