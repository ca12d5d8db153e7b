"""A classifier's network as its own ONNX graph."""

import dataclasses
import functools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from _dp_io import messages
from _dp_nn.graphs import interpreter
from _dp_nn.graphs.graph import Graph, Input
from _dp_nn.graphs.precision import widened
from tta_jax._core.named_tensors import NamedTensors, Roles
from tta_jax._core.parameters import PyTree, Selector
from tta_jax.models import _precision
from tta_jax.models._classifier import Tensors
from tta_jax.models._graph import folding, head, norms
from tta_jax.models._graph.wiring import Wiring


class GraphNetwork:
    """Runs a graph on one example at a time, so that not even a graph that mixes its batch mixes examples.

    Args:
        graph: It has one input, and its outputs include the logits or their softmax or sigmoid.
        input_shape: That of one example as we hold it: (height, width, channels) for an image.
        channels_first: Whether the graph takes an image's channels before its height and width.
        stored: The names of the constants that the source holds, which alone can be adapted and saved. None
            means that the source is the graph itself, to which a convolution's bias can also be added.

    Attributes:
        outputs: The number of logits.
        through_sigmoid: Whether the graph ends by taking their sigmoid.
        new_inputs: The biases that `tensors` adds, by the output and input position of their convolutions.
    """

    def __init__(
        self,
        graph: Graph,
        input_shape: tuple[int, ...],
        channels_first: bool = True,
        stored: Collection[str] | None = None,
    ) -> None:
        self.input_shape, self._channels_first = input_shape, channels_first
        self._input = only_input(graph)
        graph = widened(graph)
        logits, self.outputs = self._find_logits(graph)
        graph, self.through_sigmoid = graph.computing([logits.name]), logits.through_sigmoid

        names = [name for name in interpreter.weight_names(graph) if stored is None or name in stored]
        wiring = Wiring(graph, names)
        self._folds, self._layers = _adaptable(wiring, logits.name, may_add_biases=stored is None)
        self.new_inputs = {(fold.output, 2): fold.bias for fold in self._folds if fold.new_bias is not None}

        values = {name: graph.constants[name] for name in names}
        for fold in self._folds:
            values |= fold.start()
        graph = folding.unfolded(graph, self._folds)
        in_order_of_use = dict.fromkeys(
            name for node in graph.nodes for name in node.inputs if name in values
        )
        batch_norms = [node for node in graph.nodes if node.op == "BatchNormalization"]
        roles = Roles(
            adapted_by_default=frozenset().union(*self._layers),
            head_bias=head.bias(wiring, logits.name),
            has_batch_norm=bool(self._folds or batch_norms),
            statistics=frozenset(wiring.origin(name) for node in batch_norms for name in node.inputs[3:]),
        )
        self.params = NamedTensors({name: jnp.asarray(values[name]) for name in in_order_of_use}, roles)
        others = {name: value for name, value in graph.constants.items() if name not in values}
        self._graph = dataclasses.replace(graph, constants=others)

    def apply(self, params: PyTree, images: jax.Array | np.ndarray) -> jax.Array:
        if images.shape[1:] != self.input_shape:
            raise ValueError(f"the model takes a batch of shape [B, *{self.input_shape}], got {images.shape}")

        def logits(example: jax.Array) -> jax.Array:
            return self._run(self._graph, params, example)[0].reshape(-1)

        with _precision.products_for(params):
            images = jnp.asarray(images, jnp.float32)
            # Adaptation passes one image, and XLA's sums on a CPU are slower for each axis of length 1.
            return logits(images[0])[None] if len(images) == 1 else jax.vmap(logits)(images)

    def tensors(self, params: PyTree) -> Tensors:
        added = {name for fold in self._folds for name in (fold.scale, fold.shift)}
        tensors = {name: np.asarray(params[name]) for name in self.params if name not in added}
        for fold in self._folds:
            tensors |= fold.folded_back(params)
        return tensors

    def in_precision(self, precision: str) -> PyTree:
        _precision.check(precision)
        if precision == "bfloat16":
            messages.warn("--precision bfloat16 has no effect on a model that runs through its graph")
        return self.params

    def early_norms(self) -> Selector:
        last = max(1, len(self._layers) // 4) if len(self._layers) > 1 else 0
        early = frozenset().union(*self._layers[: len(self._layers) - last])
        return lambda path: path[0] in early

    @property
    def _batch_size(self) -> int:
        return (self._input.shape and self._input.shape[0]) or 1

    def _run(self, graph: Graph, params: Mapping[str, Any], example: jax.Array) -> jax.Array:
        """The graph's first output for one example. A batch of a fixed size is filled with its copies."""
        example = jnp.moveaxis(example, -1, 0) if self._channels_first else example
        batch = jnp.broadcast_to(example, (self._batch_size, *example.shape))
        return jnp.asarray(interpreter.run(graph, {**params, self._input.name: batch})[0])

    def _find_logits(self, graph: Graph) -> tuple[head.Logits, int]:
        """The logits and their number. Other outputs, such as the chosen class, are never computed."""
        wiring = Wiring(graph, ())
        found: dict[str, tuple[head.Logits, int]] = {}
        errors = []
        for output in _likeliest(graph.outputs):
            logits = head.logits_behind(wiring, output)
            try:
                found[logits.name] = logits, self._count(graph.computing([logits.name]), output)
            except ValueError as error:
                errors.append(error)
        if len(found) > 1:
            raise ValueError(f"several of its outputs {graph.outputs} could be the logits; name one 'logits'")
        if not found:
            raise errors[0] if errors else ValueError("it has no output, so it is no classifier")
        return found.popitem()[1]

    def _count(self, graph: Graph, output: str) -> int:
        interpreter.require_supported(graph)
        if operator := head.hidden_scores(Wiring(graph, ()), graph.outputs[0]):
            raise ValueError(
                f"it computes '{output}' from a {operator}; export it with logits, or end it there"
            )
        weights = {name: graph.constants[name] for name in interpreter.weight_names(graph)}
        example = jax.ShapeDtypeStruct(self.input_shape, np.float32)
        result = jax.eval_shape(functools.partial(self._run, graph), weights, example)
        rows, count = result.shape[:1], math.prod(result.shape[1:])
        is_vector = rows == (self._batch_size,) and count == max(result.shape[1:], default=1)
        if not (graph.inputs and is_vector and jnp.issubdtype(result.dtype, jnp.floating)):
            raise ValueError(
                f"it is no classifier: its output '{output}' is {result.dtype}{list(result.shape)}, "
                "and not a row of scores for each image"
            )
        return count


def only_input(graph: Graph) -> Input:
    if len(graph.inputs) != 1:
        names = ", ".join(port.name for port in graph.inputs) or "none"
        raise ValueError(f"it is no image classifier, which has one input; its inputs are: {names}")
    return graph.inputs[0]


def _likeliest(outputs: Sequence[str]) -> Sequence[str]:
    """The outputs that could hold the classes' scores. Features look the same, so only a name can tell."""
    if "logits" in outputs:
        return ["logits"]
    return [name for name in outputs if any(word in name.lower() for word in ("logit", "prob"))] or outputs


def _adaptable(
    wiring: Wiring, logits: str, *, may_add_biases: bool
) -> tuple[list[folding.Fold], list[tuple[str, ...]]]:
    """The folded batch norms, and the parameters that are adapted by default, layer by layer."""
    layers, folds = norms.layers(wiring), []
    last = head.last_layer(wiring, logits)
    head_output = {last.outputs[0]} if last else set()
    if may_add_biases or not layers:  # our own exports fold nothing
        norm_weights = set().union(*layers.values())
        folds = folding.find(wiring, norm_weights, may_add_biases=may_add_biases)
        folds = [fold for fold in folds if fold.output not in head_output]
    if not layers and not (folds and may_add_biases):
        layers = {output: bias for output, bias in norms.biases(wiring).items() if output not in head_output}
    layers |= {fold.output: (fold.scale, fold.shift) for fold in folds}
    return folds, [layers[node.outputs[0]] for node in wiring.graph.nodes if node.outputs[0] in layers]
