"""Following values through a graph, forwards and backwards."""

import collections
from collections.abc import Collection

from _dp_nn.graphs.graph import Graph, Node

COPIES = frozenset({"Cast", "CastLike", "Identity"})  # they leave each value of their first input in place
RESHAPES = COPIES | {"Dropout", "Flatten", "Reshape", "Squeeze", "Unsqueeze"}  # they keep the values' order
LAYOUT = RESHAPES | {"Expand", "Transpose"}  # they only move values


class Wiring:
    """Which node makes each value of a graph, and which nodes read it.

    `weights` names the constants that could be adapted and saved.
    """

    def __init__(self, graph: Graph, weights: Collection[str]) -> None:
        self.graph, self.weights = graph, frozenset(weights)
        self._makers = {name: node for node in graph.nodes for name in node.outputs if name}
        self._readers: dict[str, list[Node]] = collections.defaultdict(list)
        for node in graph.nodes:
            for name in _values_read(node):
                self._readers[name].append(node)

    def readers(self, name: str) -> list[Node]:
        return self._readers.get(name, [])

    def origin(self, name: str, through: Collection[str] = LAYOUT) -> str:
        """The value that `name` comes from, looking back through these operators."""
        while (node := self._makers.get(name)) and node.op in through:
            name = node.inputs[0]
        return name

    def maker(self, name: str, through: Collection[str] = LAYOUT) -> Node | None:
        """The node that computes `origin(name)`; None for a constant or an input."""
        return self._makers.get(self.origin(name, through))

    def weight(self, node: Node, position: int, through: Collection[str] = LAYOUT) -> str | None:
        """The weight behind one input of a node, if there is one."""
        name = self.origin(node.inputs[position], through) if position < len(node.inputs) else ""
        return name if name in self.weights else None

    def own_weight(self, node: Node, position: int, through: Collection[str] = COPIES) -> str | None:
        """The same, but only if nothing else reads it. Exporters let nodes share equal tensors."""
        if not (weight := self.weight(node, position, through)):
            return None
        name = node.inputs[position]
        while len(self.readers(name)) == 1 and name != weight:
            name = self._makers[name].inputs[0]
        return weight if len(self.readers(name)) == 1 else None

    def after(self, operators: Collection[str]) -> set[str]:
        """The values that are computed from the result of one of these operators."""
        found: set[str] = set()
        for node in self.graph.nodes:
            if node.op in operators or found.intersection(_values_read(node)):
                found.update(filter(None, node.outputs))
        return found


def _values_read(node: Node) -> tuple[str, ...]:
    """A node's inputs, without those of which it reads only the shape or the type."""
    return {"Shape": (), "Size": (), "CastLike": node.inputs[:1]}.get(node.op, node.inputs)
