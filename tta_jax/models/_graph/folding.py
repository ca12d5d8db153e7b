"""Batch norms that an exporter has folded away, as a scale and a shift for each channel.

Folding leaves a convolution with a bias, or a product and a sum with two constant vectors. Scaling and
shifting its output by channel does what the batch norm's own parameters did, and folds back in exactly:

    (x * multiplier + bias) * scale + shift  =  x * (multiplier * scale) + (bias * scale + shift)
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from _dp_nn.graphs import interpreter
from _dp_nn.graphs.graph import Graph, Node
from tta_jax.models._graph import norms
from tta_jax.models._graph.wiring import LAYOUT, Wiring

# In a model that still has norms, a convolution that is read by one of these had no batch norm after it.
_NOT_AFTER_A_FOLD = LAYOUT | norms.OPERATORS | {"ReduceMean"}


class Fold(NamedTuple):
    output: str
    multiplier: str  # a convolution's kernel, or a vector
    bias: str
    channels: tuple[int, ...]  # the shape in which one value a channel broadcasts against the output
    new_bias: np.ndarray | None = None  # the value of a bias that the convolution does not yet have to itself

    @property
    def scale(self) -> str:
        return f"{self.multiplier}/scale"

    @property
    def shift(self) -> str:
        return f"{self.multiplier}/shift"

    def start(self) -> dict[str, np.ndarray]:
        """The scale and shift that change nothing."""
        return {
            self.scale: np.ones(self.channels, np.float32),
            self.shift: np.zeros(self.channels, np.float32),
        }

    def folded_back(self, params: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """The multiplier and the bias that compute what they do together with the scale and shift."""
        scale, shift = np.ravel(params[self.scale]), np.ravel(params[self.shift])
        multiplier = np.asarray(params[self.multiplier])
        bias = np.asarray(params[self.bias]) if self.new_bias is None else self.new_bias
        return {
            self.multiplier: (multiplier.reshape(len(scale), -1) * scale[:, None]).reshape(multiplier.shape),
            self.bias: (bias.ravel() * scale + shift).reshape(bias.shape),
        }


def find(wiring: Wiring, norm_weights: set[str], *, may_add_biases: bool) -> list[Fold]:
    """`norm_weights` are those of the normalisation layers that the graph still has."""
    # Arithmetic before the first layer normalises the pixels, on a scale that has nothing to do with ours.
    hidden, found = wiring.after(("Conv", "Gemm", "MatMul")), []
    for node in wiring.graph.nodes:
        readers = wiring.readers(node.outputs[0])
        if node.op == "Conv":
            unlikely = not wiring.weight(node, 2) or any(after.op in _NOT_AFTER_A_FOLD for after in readers)
            if not (norm_weights and unlikely) and not _precedes_arithmetic(wiring, node):
                found.append(_of_convolution(wiring, node, may_add_biases))
        elif node.outputs[0] in hidden:
            found.append(_of_arithmetic(wiring, node))
    return [fold for fold in found if fold and fold.multiplier not in norm_weights]


def _of_convolution(wiring: Wiring, node: Node, may_add_biases: bool) -> Fold | None:
    if not (kernel := wiring.own_weight(node, 1)):
        return None
    outputs, _, *window = wiring.graph.constants[kernel].shape
    output, channels = node.outputs[0], (outputs, *[1] * len(window))
    if bias := wiring.own_weight(node, 2):
        return Fold(output, kernel, bias, channels)
    if not may_add_biases:
        return None
    value = np.zeros(outputs, np.float32)
    if any(node.inputs[2:]):  # it is shared with another node, or computed
        if (source := wiring.graph.computing(node.inputs[2:])).inputs:
            return None
        value = np.asarray(interpreter.run(source, {})[0])
    return Fold(output, kernel, f"{kernel}/bias", channels, value)


def _precedes_arithmetic(wiring: Wiring, node: Node) -> bool:
    """Whether the node's batch norm follows it as a product and a sum, as Keras leaves some."""
    return any(
        _precedes_arithmetic(wiring, after) if after.op in LAYOUT else _of_arithmetic(wiring, after)
        for after in wiring.readers(node.outputs[0])
    )


def _of_arithmetic(wiring: Wiring, product: Node) -> Fold | None:
    readers = wiring.readers(product.outputs[0])
    if [node.op for node in (product, *readers)] != ["Mul", "Add"]:
        return None
    (total,) = readers
    multiplier, bias = (wiring.own_weight(node, 1) or wiring.own_weight(node, 0) for node in (product, total))
    if not (multiplier and bias):
        return None
    shape, constants = wiring.graph.constants[multiplier].shape, wiring.graph.constants
    is_vector = constants[multiplier].size == max(shape) > 1
    return (
        Fold(total.outputs[0], multiplier, bias, shape)
        if is_vector and constants[bias].shape == shape
        else None
    )


def unfolded(graph: Graph, folds: Sequence[Fold]) -> Graph:
    """The graph with each fold's scale and shift as two further nodes."""
    by_output, nodes = {fold.output: fold for fold in folds}, []
    for node in graph.nodes:
        if fold := by_output.get(node.outputs[0]):
            plain, scaled = f"{fold.output}/plain", f"{fold.output}/scaled"
            inputs = node.inputs if fold.new_bias is None else (*node.inputs[:2], fold.bias)
            nodes += [
                node._replace(inputs=inputs, outputs=(plain,)),
                Node("Mul", (plain, fold.scale), (scaled,), {}),
                Node("Add", (scaled, fold.shift), (fold.output,), {}),
            ]
        else:
            nodes.append(node)
    new_biases = {fold.bias: fold.new_bias for fold in folds if fold.new_bias is not None}
    return dataclasses.replace(graph, nodes=tuple(nodes), constants={**graph.constants, **new_biases})
