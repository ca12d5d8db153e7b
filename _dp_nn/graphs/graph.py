"""An ONNX graph as plain Python data, which needs neither `onnx` nor JAX."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np


class Node(NamedTuple):
    """One operator. An optional input or output that is left out has the name ""."""

    op: str  # such as "Conv"; outside the standard domain, such as "com.microsoft.Attention"
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any]  # numbers, strings, lists of them, and arrays


class Input(NamedTuple):
    name: str
    shape: tuple[int | None, ...] | None  # None stands for a length, or a rank, that the graph leaves open
    dtype: np.dtype


@dataclasses.dataclass(frozen=True, eq=False)
class Graph:
    """Nodes in an order in which they can run.

    Attributes:
        constants: The initialisers, and the values of `Constant` nodes, which are not among `nodes`.
        opset: The version of the standard operator set.
    """

    nodes: tuple[Node, ...]
    inputs: tuple[Input, ...]
    outputs: tuple[str, ...]
    constants: Mapping[str, np.ndarray]
    opset: int

    def computing(self, outputs: Sequence[str]) -> "Graph":
        """The part of the graph that these values need."""
        needed, nodes = set(outputs), []
        for node in reversed(self.nodes):
            if needed.intersection(filter(None, node.outputs)):
                needed.update(node.inputs)
                nodes.append(node)
        return Graph(
            nodes=tuple(reversed(nodes)),
            inputs=tuple(port for port in self.inputs if port.name in needed),
            outputs=tuple(outputs),
            constants={name: value for name, value in self.constants.items() if name in needed},
            opset=self.opset,
        )
