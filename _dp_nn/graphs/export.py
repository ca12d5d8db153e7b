"""From a PyTorch module to a graph, through PyTorch's ONNX exporter.

An export holds no weights. Each tensor of the module's `state_dict` that it needs is an input of that name,
until `with_weights` makes it a constant.
"""

import contextlib
import dataclasses
import io
import json
import logging
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from _dp_io import extras
from _dp_nn.graphs import onnx_file
from _dp_nn.graphs.graph import Graph

_OPSET = 20
_PREFIX = "module."  # on the names of the tensors inside `_returning`'s wrapper
_TIES = "tied_tensors"  # a key in the ONNX model's metadata


class Rows(NamedTuple):
    """A stored tensor, or the part of it from `start` to `stop` along its first axis."""

    name: str
    start: int = 0
    stop: int | None = None  # None stands for the whole tensor


class Exported(NamedTuple):
    graph: Graph
    ties: Mapping[str, str]  # for each further name of a shared tensor, the name that the graph uses


def require(library: str) -> Any:
    """One of the libraries in the `torch` extra."""
    return extras.load(library, extra="torch", needed_for="exporting a model from PyTorch")


def export(
    module: Any, inputs: Mapping[str, np.ndarray], *, field: str | None, open_axis: int | None = None
) -> Any:
    """The `onnx.ModelProto` of a module that is on the CPU, in float32 and in evaluation mode.

    `inputs` are its positional arguments, by the names that the graph gives them. They must be synthetic,
    and the graph keeps their shapes, but for the length of `open_axis`. Where the module returns more than a
    tensor, `field` names the attribute or key to keep; with None, it returns a tuple of the graph's outputs.
    Raises ValueError if PyTorch cannot export the module.
    """
    torch, _ = require("torch"), require("onnxscript")
    attention = require("torch.nn.attention")
    open_axes = None if open_axis is None else (tuple({open_axis: torch.export.Dim.DYNAMIC} for _ in inputs),)
    try:
        # The exporter's passes may choose different attention kernels, whose results differ in their strides.
        # A reshape that one pass recorded as a view then fails in the next, as it does for Swin.
        with _quietly(), attention.sdpa_kernel(attention.SDPBackend.MATH):
            program = torch.onnx.export(
                _returning(field, module),
                tuple(map(torch.from_numpy, inputs.values())),
                input_names=list(inputs),
                dynamic_shapes=open_axes,
                opset_version=_OPSET,
                dynamo=True,
                optimize=False,  # which would fold batch norm away, and merge tensors that happen to be equal
                verbose=False,
            )
    except Exception as error:  # the module's own code runs, and may raise anything
        raise ValueError(f"PyTorch could not export it: {first_cause(error)}") from error
    return _without_weights(program, module.state_dict(keep_vars=True))


def first_cause(error: BaseException) -> str:
    """The gist of the error that began a chain. PyTorch's own messages run to pages."""
    while error.__cause__:
        error = error.__cause__
    paragraph = re.sub(r"\x1b\[\d+m", "", str(error)).strip().split("\n\n")[0]
    return " ".join(paragraph.split())[:400] or type(error).__name__


def _returning(field: str | None, module: Any) -> Any:
    torch = require("torch")

    def forward(self: Any, *inputs: Any) -> Any:
        result = self.module(*inputs)
        if field is None:
            return result
        if not torch.is_tensor(result):
            result = result.get(field) if isinstance(result, Mapping) else getattr(result, field, None)
        if not torch.is_tensor(result):
            raise ValueError(f"it returns neither a tensor nor an object with `{field}`")
        return result

    wrapper = type("Wrapper", (torch.nn.Module,), {"forward": forward})().eval()
    wrapper.module = module
    return wrapper


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    disabled = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            contextlib.redirect_stdout(io.StringIO()),
            contextlib.redirect_stderr(io.StringIO()),
        ):
            yield
    finally:
        logging.disable(disabled)


def _without_weights(program: Any, state: Mapping[str, Any]) -> Any:
    graph = program.model.graph
    first_names = {id(tensor): name for name, tensor in reversed(list(state.items()))}
    inputs: dict[str, Any] = {}
    for wrapped_name in list(graph.initializers):
        # A buffer that is not persistent is no part of a checkpoint, and stays a constant.
        if wrapped_name.startswith(_PREFIX) and (name := wrapped_name.removeprefix(_PREFIX)) in state:
            value = graph.initializers.pop(wrapped_name)
            name = first_names[id(state[name])]
            if name in inputs:
                value.replace_all_uses_with(inputs[name])
            elif value.uses():
                value.name, value.const_value, inputs[name] = name, None, value
    graph.inputs.extend(inputs.values())
    model = program.model_proto
    for part in (model, model.graph, *model.graph.node, *model.graph.input, *model.graph.output):
        part.ClearField("metadata_props")  # stack traces, with this machine's paths
    model.graph.ClearField("value_info")
    ties = {name: first_names[id(tensor)] for name, tensor in state.items()}
    _set_ties(model, {name: first for name, first in ties.items() if name != first and first in inputs})
    return model


def _set_ties(model: Any, ties: Mapping[str, str]) -> None:
    model.ClearField("metadata_props")
    model.metadata_props.add(key=_TIES, value=json.dumps(ties))


def _ties(model: Any) -> dict[str, str]:
    return dict(json.loads({entry.key: entry.value for entry in model.metadata_props}[_TIES]))


def read_from(model: Any, sources: Mapping[str, Sequence[Rows]]) -> None:
    """Makes an export take a checkpoint's tensors, where those are not the module's own.

    `sources` holds, for each of the module's tensors, the stored parts that are joined to make it.
    """
    onnx, graph = require("onnx"), model.graph
    ports = {port.name: port for port in graph.input if port.name not in sources}
    renamed: dict[str, str] = {}
    nodes = []
    for port in graph.input:
        if port.name not in sources:
            continue
        parts = []
        for name, start, stop in sources[port.name]:
            ports[name] = onnx.helper.make_tensor_value_info(name, port.type.tensor_type.elem_type, None)
            parts.append(name if stop is None else f"{port.name}/{name}/{start}")
            if stop is not None:
                bounds = {f"{parts[-1]}/start": start, f"{parts[-1]}/stop": stop}
                for key, bound in bounds.items():
                    graph.initializer.append(onnx.numpy_helper.from_array(np.array([bound], np.int64), key))
                nodes.append(onnx.helper.make_node("Slice", [name, *bounds], parts[-1:]))
        renamed[port.name] = parts[0] if len(parts) == 1 else f"{port.name}/joined"
        if len(parts) > 1:
            nodes.append(onnx.helper.make_node("Concat", parts, [renamed[port.name]], axis=0))
    for node in graph.node:
        node.input[:] = [renamed.get(name, name) for name in node.input]
    for field, values in (("node", [*nodes, *graph.node]), ("input", list(ports.values()))):
        graph.ClearField(field)
        getattr(graph, field).extend(values)
    ties = {name: renamed[first] for old, first in _ties(model).items() for name in (old, first)}
    _set_ties(model, {name: used for name, used in ties.items() if name != used})


def with_weights(model: Any, tensors: Mapping[str, np.ndarray]) -> Exported:
    """The graph of an export, with these tensors as constants, in the types that the module had."""
    graph = onnx_file.to_graph(model)
    weights = {
        port.name: tensors[port.name].astype(port.dtype, copy=False)
        for port in graph.inputs
        if port.name in tensors
    }
    inputs = tuple(port for port in graph.inputs if port.name not in weights)
    graph = dataclasses.replace(graph, inputs=inputs, constants={**graph.constants, **weights})
    return Exported(graph, {name: used for name, used in _ties(model).items() if name in tensors})
