"""The end of a classifier's graph: which value holds the logits, and which bias is added to them."""

from typing import NamedTuple

from _dp_nn.graphs.graph import Node
from tta_jax.models._graph.wiring import RESHAPES, Wiring

_TO_SCORES = ("LogSoftmax", "Sigmoid", "Softmax")
_LAYERS = ("Conv", "Einsum", "Gemm", "MatMul")
# An offset to each channel passes through these unchanged.
_KEEPS_OFFSETS = RESHAPES | {"AveragePool", "GlobalAveragePool"}


class Logits(NamedTuple):
    name: str
    through_sigmoid: bool  # in the graph's own output


def logits_behind(wiring: Wiring, output: str) -> Logits:
    """Losses need logits, so a final softmax or sigmoid is left out when we run the graph."""
    last = wiring.maker(output, RESHAPES)
    if last and last.op in _TO_SCORES:
        return Logits(wiring.origin(last.inputs[0], RESHAPES), last.op == "Sigmoid")
    return Logits(wiring.origin(output, RESHAPES), False)


def hidden_scores(wiring: Wiring, logits: str) -> str | None:
    """The softmax or sigmoid from which alone `logits` is computed, if there is one: then it is no logits."""
    found, waiting, seen = None, [logits], set()
    while waiting:
        if (name := waiting.pop()) in seen or not (node := wiring.maker(name, ())):
            continue
        seen.add(name)
        if node.op in _LAYERS:
            return None
        if node.op in _TO_SCORES:
            found = node.op
        elif node.op != "Shape":
            waiting += node.inputs
    return found


def last_layer(wiring: Wiring, logits: str) -> Node | None:
    return wiring.maker(logits, _KEEPS_OFFSETS)


def bias(wiring: Wiring, logits: str) -> str | None:
    """The weight that is added to the logits, and to nothing else."""
    last = last_layer(wiring, logits)
    if last and last.op in ("Conv", "Gemm") and last.attributes.get("beta", 1) == 1:
        return wiring.own_weight(last, 2)
    if last and last.op == "Add":
        return wiring.own_weight(last, 1, RESHAPES) or wiring.own_weight(last, 0, RESHAPES)
    return None
