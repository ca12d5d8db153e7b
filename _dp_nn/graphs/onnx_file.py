"""Reading an ONNX file, and writing it again with other weights."""

import contextlib
import copy
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any

import numpy as np

from _dp_nn.graphs import external_data, protos
from _dp_nn.graphs.protos import load_onnx, to_graph

__all__ = ["OnnxFile", "to_graph"]

MAX_FILE_BYTES = 2**31 - 1  # that of a protocol buffer
MAX_WEIGHT_BYTES = 8 * 2**30
_DATA_FIELDS = (
    "raw_data",
    "float_data",
    "int32_data",
    "int64_data",
    "uint64_data",
    "double_data",
    "string_data",
)


class OnnxFile:
    """A model, read whole, so that its files may change or vanish afterwards.

    Attributes:
        graph: Its graph, in the precision in which it was stored.
        metadata: The model's own keys and values.

    Raises:
        ValueError: If the file is damaged, is past a limit, or points outside its folder.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        try:
            self._model, self._arrays = _read(Path(path))
            self.graph = to_graph(self._model, lambda tensor: self._arrays[_index(tensor)])
            self.metadata = {entry.key: entry.value for entry in self._model.metadata_props}
        except ValueError as error:
            raise ValueError(f"cannot use the ONNX file {path}: {error}") from error
        except (KeyError, TypeError, RuntimeError, load_onnx().checker.ValidationError) as error:
            raise ValueError(f"cannot use the ONNX file {path}: it is damaged ({error})") from error

    def write(
        self,
        path: str | os.PathLike[str],
        tensors: Mapping[str, np.ndarray],
        new_inputs: Mapping[tuple[str, int], str] = MappingProxyType({}),
        metadata: Mapping[str, str] = MappingProxyType({}),
    ) -> None:
        """Writes the model with other weights, and all else as it was.

        What was external data goes into one file beside it, whose name ends in `_data`.

        Args:
            tensors: Values for initialisers and `Constant` nodes, by name. Each keeps its stored type.
            new_inputs: For a node's first output and an input's position, the name in `tensors` of a new
                initialiser for that input. It takes the type of the node's input 1.
            metadata: Entries to add to the model's.
        """
        model, arrays = copy.deepcopy(self._model), list(self._arrays)
        load_onnx().helper.set_model_props(model, self.metadata | dict(metadata))
        added = set(new_inputs.values())
        touched = (tensors.keys() - added) | {output for output, _ in new_inputs}
        if model.functions and not touched <= _top_level_names(model):
            model = load_onnx("onnx.inliner").inline_local_functions(model)  # which names them as in `graph`
        nodes = {node.output[0]: node for node in model.graph.node}
        stored = {tensor.name: tensor for tensor in model.graph.initializer}

        def hold(tensor: Any, array: np.ndarray) -> None:
            tensor.raw_data = str(len(arrays)).encode()
            arrays.append(array)

        for (output, position), name in new_inputs.items():
            if name in self.graph.constants or name in nodes:
                raise ValueError(f"the model already has a value named {name!r}")
            node = nodes[output]
            if name not in stored:
                array = _cast(name, tensors[name], self._stored_type(node.input[1]))
                hold(_new_initialiser(model, name, array), array)
                stored[name] = model.graph.initializer[-1]
            node.input.extend([""] * (position + 1 - len(node.input)))
            node.input[position] = name
        for name in tensors.keys() - added:
            old = self.graph.constants.get(name)
            if old is None or old.shape != np.shape(tensors[name]):
                raise ValueError(f"the model has no tensor {name!r} of the shape {np.shape(tensors[name])}")
            array = _cast(name, tensors[name], old.dtype)
            hold(stored[name] if name in stored else _constant_tensor(nodes[name], array), array)
        _save(model, arrays, Path(path))

    def _stored_type(self, name: str) -> np.dtype:
        """The type of a value, which may be computed, as a weight that is cast or standardised is."""
        for node in reversed(self.graph.nodes):
            if name in node.outputs:
                if node.op == "Cast":
                    return load_onnx().helper.tensor_dtype_to_np_dtype(node.attributes["to"])
                name = node.inputs[1 if node.op in ("CastLike", "Where") else 0]
        types = {port.name: port.dtype for port in self.graph.inputs}
        return types[name] if name in types else self.graph.constants[name].dtype


def _top_level_names(model: Any) -> set[str]:
    """The initialisers, and the first outputs of the nodes that are not calls of local functions."""
    functions = {(function.domain, function.name) for function in model.functions}
    outputs = {node.output[0] for node in model.graph.node if (node.domain, node.op_type) not in functions}
    return outputs | {tensor.name for tensor in model.graph.initializer}


def _tensors(message: Any) -> Iterator[Any]:
    """Every tensor within a model, at any depth."""
    kind = message.DESCRIPTOR.name
    if kind == "TensorProto":
        yield message
    elif kind != "ValueInfoProto":
        for field, value in message.ListFields():
            if field.message_type:
                for child in [value] if hasattr(value, "DESCRIPTOR") else value:
                    yield from _tensors(child)


def _index(tensor: Any) -> int:
    return int(tensor.raw_data)


def _read(path: Path) -> tuple[Any, list[np.ndarray]]:
    """The model and its arrays. In place of its data, each tensor holds the index of its array."""
    onnx = load_onnx()
    if not path.is_file():
        raise ValueError("there is no such file")
    size = path.stat().st_size
    if size > MAX_FILE_BYTES:
        raise ValueError(f"it has {size:,} bytes, and the limit is {MAX_FILE_BYTES:,}")
    if size == 0:
        raise ValueError("it is empty")
    if external_data.is_lfs_pointer(path):
        raise ValueError("it is a Git LFS pointer; fetch it with `git lfs pull`")
    try:
        model = onnx.ModelProto.FromString(path.read_bytes())
    except load_onnx("google.protobuf.message").DecodeError as error:
        raise ValueError("it is damaged, or is not an ONNX model") from error
    tensors, arrays = list(_tensors(model)), []
    if (size := sum(map(external_data.declared_bytes, tensors))) > MAX_WEIGHT_BYTES:
        raise ValueError(f"its weights have {size:,} bytes, and the limit is {MAX_WEIGHT_BYTES:,}")
    for index, tensor in enumerate(tensors):
        if tensor.data_location == tensor.EXTERNAL:
            arrays.append(external_data.read(tensor, path.parent))
        else:
            arrays.append(protos.inline_array(tensor))
        for field in _DATA_FIELDS:
            tensor.ClearField(field)
        tensor.raw_data = str(index).encode()
    # A message frees the memory of cleared fields only when it is itself freed.
    return onnx.ModelProto.FromString(model.SerializeToString()), arrays


def _cast(name: str, values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    values = np.asarray(values)
    with np.errstate(all="ignore"):
        cast = values.astype(dtype)
    if np.isnan(values).any():
        raise ValueError(f"the new values of {name!r} hold NaN")
    if np.any(cast != values if dtype.kind in "iub" else np.isinf(cast) & np.isfinite(values)):
        raise ValueError(f"the new values of {name!r} do not fit in {dtype}, its type in the file")
    return cast


def _new_initialiser(model: Any, name: str, array: np.ndarray) -> Any:
    helper = load_onnx().helper
    data_type = helper.np_dtype_to_tensor_dtype(array.dtype)
    if model.ir_version < 4:  # every initialiser had to be an input too
        model.graph.input.append(helper.make_tensor_value_info(name, data_type, array.shape))
    return model.graph.initializer.add(name=name, dims=array.shape, data_type=data_type)


def _constant_tensor(node: Any, array: np.ndarray) -> Any:
    """The tensor of a `Constant` node, which replaces a list of numbers if the node had that."""
    onnx, (attribute,) = load_onnx(), node.attribute
    if attribute.name != "value":
        attribute.CopyFrom(onnx.helper.make_attribute("value", onnx.numpy_helper.from_array(array)))
        attribute.t.ClearField("raw_data")
    return attribute.t


def _save(model: Any, arrays: list[np.ndarray], path: Path) -> None:
    tensors, location = list(_tensors(model)), f"{path.name}_data"
    with contextlib.ExitStack() as stack:
        if any(tensor.data_location == tensor.EXTERNAL for tensor in tensors):
            file = stack.enter_context(path.with_name(location).open("wb"))
        for tensor in tensors:
            filled = load_onnx().numpy_helper.from_array(arrays[_index(tensor)])
            tensor.ClearField("raw_data")
            if tensor.data_location == tensor.EXTERNAL:
                external_data.append(tensor, filled.raw_data, file, location)
            elif tensor.data_type == tensor.STRING:
                tensor.string_data.extend(filled.string_data)
            else:
                tensor.raw_data = filled.raw_data
    path.write_bytes(model.SerializeToString())
