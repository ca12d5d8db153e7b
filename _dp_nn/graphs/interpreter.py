"""Runs a graph as a pure JAX function, with its shape arithmetic in NumPy."""

import functools
import inspect
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from _dp_nn.graphs import channels_last, element_types
from _dp_nn.graphs.channels_last import ChannelsLast
from _dp_nn.graphs.graph import Graph, Node
from _dp_nn.graphs.operators import OLDEST_OPSET, OPERATORS, Call

_QUANTISED = re.compile(r"[Qq]uantize|QLinear|Integer|NBits|\.Q[A-Z]")
# The position of the input of which only the shape or the type matters.
_UNREAD = {"Shape": 0, "Size": 0, "CastLike": 1}
_signature = functools.cache(inspect.signature)


def run(graph: Graph, values: Mapping[str, Any]) -> list[Any]:
    """The graph's outputs. A node whose inputs are all NumPy arrays gives NumPy arrays, even while tracing.

    Args:
        graph: One that `require_supported` accepts.
        values: The inputs by name, and any constants to be replaced.

    Raises:
        ValueError: If a node fails, or needs a static value and gets a traced one.
    """
    known = {**graph.constants, **values}
    last_use = {name: node for node in graph.nodes for name in (*node.outputs, *node.inputs)}
    for node in graph.nodes:
        try:
            results = _run_node(node, [known[name] if name else None for name in node.inputs], graph.opset)
        except Exception as error:  # NumPy and JAX raise many kinds
            cause = f"{error} has no value" if isinstance(error, KeyError) else str(error).partition("\n")[0]
            raise ValueError(
                f"the graph's {node.op} operator that computes {node.outputs[0]!r} cannot run: {cause}"
            ) from error
        known.update(zip(node.outputs, results, strict=False))
        for name in (*node.inputs, *node.outputs):
            if last_use[name] is node and name not in graph.outputs:
                known.pop(name, None)
    return [channels_last.plain(known[name]) for name in graph.outputs]


def _run_node(node: Node, inputs: list[Any], opset: int) -> tuple[Any, ...]:
    if node.op == "If":
        branch = node.attributes["then_branch" if np.all(_static(inputs[0])) else "else_branch"]
        return tuple(run(branch, dict(zip(node.inputs[1:], inputs[1:], strict=True))))
    if node.op not in OPERATORS:
        raise ValueError("it is not supported")
    operator = OPERATORS[node.op]
    data = [i for i in range(len(inputs)) if i not in operator.static and i != _UNREAD.get(node.op)]
    arrays = jax.tree.leaves([inputs[i] for i in data])
    is_constant = not any(isinstance(x, jax.Array | ChannelsLast) for x in arrays)
    for i, x in enumerate(inputs):
        if i in operator.static and x is not None:
            inputs[i] = _static(x)
        elif i not in data:
            inputs[i] = channels_last.plain(x)
        elif not isinstance(x, ChannelsLast):
            inputs[i] = jax.tree.map(np.asarray if is_constant else _for_jax, x)
    call = Call(np if is_constant else jnp, opset, len(node.outputs))
    if not is_constant:
        return channels_last.apply(operator, call, inputs, node.attributes)
    # Convolutions and pools have no NumPy form, so JAX computes those at once.
    with jax.ensure_compile_time_eval(), np.errstate(all="ignore"):
        results = channels_last.apply(operator, call, inputs, node.attributes)
        return jax.tree.map(np.asarray, tuple(map(channels_last.plain, results)))


def _static(x: Any) -> Any:
    x = channels_last.plain(x)
    if isinstance(x, jax.core.Tracer):
        raise ValueError("it needs a value that is known beforehand, and gets one that depends on the data")
    return x.tolist() if x.ndim else np.asarray(x)


def _for_jax(x: Any) -> jax.Array:
    if isinstance(x, np.ndarray) and x.dtype.kind in "iu":
        narrow = x.astype(jax.dtypes.canonicalize_dtype(x.dtype))
        if not np.array_equal(narrow, x):
            raise ValueError("it combines the data with an integer that does not fit in 32 bits")
    return jnp.asarray(x)


def require_supported(graph: Graph) -> None:
    """Raises one ValueError that names every operator, mode and type of the graph that we cannot run."""
    if graph.opset < OLDEST_OPSET:
        raise ValueError(
            f"the graph has opset {graph.opset}; export it again with opset {OLDEST_OPSET} or later"
        )
    refused = sorted(set(_refusals(graph)))
    if quantised := [name for name in refused if _QUANTISED.search(name)]:
        raise ValueError(
            f"the graph is quantised ({', '.join(quantised)}); use the floating-point model instead"
        )
    if any(name.startswith("com.microsoft") for name in refused):
        raise ValueError(
            f"the graph has operators that are not supported: {', '.join(refused)}; those of com.microsoft "
            "come from ONNX Runtime's optimiser, so use the file from before it"
        )
    if refused:
        raise ValueError(f"the graph has operators that are not supported: {', '.join(refused)}")


def _refusals(graph: Graph) -> Iterator[str]:
    used = {name for node in graph.nodes for name in node.inputs if name}.union(graph.outputs)
    types = {name: value.dtype for name, value in graph.constants.items()}
    types |= {port.name: port.dtype for port in graph.inputs}
    for node in graph.nodes:
        if node.op == "If":
            for branch in node.attributes.values():
                yield from _refusals(branch)
        elif node.op not in OPERATORS:
            yield node.op
        else:
            yield from (f"{node.op} {how}" for how in _unsupported_uses(node, graph, used, types))


def _unsupported_uses(
    node: Node, graph: Graph, used: Collection[str], types: Mapping[str, np.dtype]
) -> Iterator[str]:
    function, _, modes, outputs, _ = OPERATORS[node.op]
    parameters = _signature(function).parameters
    for name, value in node.attributes.items():
        if name not in parameters or (name in modes and value not in modes[name]):
            yield f"with {name}={value}"
    try:
        _signature(function).bind_partial(None, *node.inputs)
    except TypeError:
        yield f"with {len(node.inputs)} inputs"
    if outputs and any(name in used for name in node.outputs[outputs:]):
        yield f"with {len(node.outputs)} outputs"
    arrays = [value for value in node.attributes.values() if isinstance(value, np.ndarray)]
    for dtype in [*(types[name] for name in node.inputs if name in types), *(x.dtype for x in arrays)]:
        if dtype not in element_types.SUPPORTED.values():
            yield f"on {'strings, sequences or optional values' if dtype.hasobject else dtype}"
    if node.op == "Dropout" and any(np.any(graph.constants.get(name)) for name in node.inputs[2:]):
        yield "in training mode"


def weight_names(graph: Graph) -> list[str]:
    """The floating-point constants, other than scalars, that can be passed to `run` as traced values."""
    static = static_names(graph)
    return [
        name
        for name, value in graph.constants.items()
        if element_types.is_float(value.dtype) and value.ndim and value.size and name not in static
    ]


def static_names(graph: Graph, outputs: Collection[str] = ()) -> set[str]:
    """The values that must not be traced: static inputs, these outputs, and whatever they depend on."""
    needed = set(outputs)
    for node in reversed(graph.nodes):
        is_needed = not needed.isdisjoint(filter(None, node.outputs))
        if node.op == "If":
            needed.add(node.inputs[0])
            for branch in node.attributes.values():
                needed |= static_names(branch, branch.outputs if is_needed else ())
        elif is_needed:
            needed.update(name for i, name in enumerate(node.inputs) if i != _UNREAD.get(node.op))
        elif node.op in OPERATORS:
            needed.update(name for i, name in enumerate(node.inputs) if i in OPERATORS[node.op].static)
    return needed
