"""Making a graph compute in float32, whatever precision it was stored in."""

import dataclasses
from typing import Any

import numpy as np

from _dp_nn.graphs import element_types
from _dp_nn.graphs.graph import Graph


def widened(graph: Graph) -> Graph:
    """The graph with float32 for every floating-point type, even float64, which JAX lacks by default."""
    return dataclasses.replace(
        graph,
        nodes=tuple(
            node._replace(
                attributes={name: _attribute(name, value) for name, value in node.attributes.items()}
            )
            for node in graph.nodes
        ),
        inputs=tuple(
            port._replace(dtype=np.dtype("float32")) if element_types.is_float(port.dtype) else port
            for port in graph.inputs
        ),
        constants={name: _array(value) for name, value in graph.constants.items()},
    )


def _attribute(name: str, value: Any) -> Any:
    if isinstance(value, Graph):
        return widened(value)
    if isinstance(value, np.ndarray):
        return _array(value)
    return element_types.FLOAT32 if name == "to" and value in element_types.FLOATS else value


def _array(value: np.ndarray) -> np.ndarray:
    if value.dtype == np.float64:  # a mask's lowest finite value stays finite
        largest = np.finfo(np.float32).max
        value = np.where(np.isinf(value), value, value.clip(-largest, largest))
    return value.astype(np.float32, copy=False) if element_types.is_float(value.dtype) else value
