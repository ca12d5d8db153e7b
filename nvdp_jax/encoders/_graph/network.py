"""A text encoder that is a graph. The graph sees one row at a time, so no operator can mix rows."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from _dp_io import checks
from _dp_nn.graphs import interpreter, precision
from _dp_nn.graphs.graph import Graph
from nvdp_jax.encoders._inputs import Inputs

IDS, MASK, TYPES = INPUTS = ("input_ids", "attention_mask", "token_type_ids")
_USUAL_POSITIONS = 512  # for a model that has relative positions and states no limit
_ANY_TYPES = 128  # for a model that has no table of segments


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """What a graph does not say about its encoder."""

    vocab_size: int
    type_vocab_size: int
    pad_token_id: int
    num_attention_heads: int
    max_tokens: int

    def __post_init__(self) -> None:
        for name, value in dataclasses.asdict(self).items():
            checks.integer(name, value, least=0 if name.endswith("_id") else 1)

    @classmethod
    def of(cls, config: Mapping[str, Any], graph: Graph) -> Self:
        """From a `config.json` of transformers, whose models name the same setting in several ways."""

        def first(*names: str, default: int) -> int:
            values = (config.get(name) for name in names)
            return next((value for value in values if isinstance(value, int) and value > 0), default)

        padding = first("pad_token_id", default=0)
        positions = first("max_position_embeddings", "n_positions", default=_USUAL_POSITIONS)
        # RoBERTa and its relatives count the tokens that are not padding, and start after the padding's id.
        counts = any(node.op == "CumSum" and _depends_on_ids(graph, node.outputs[0]) for node in graph.nodes)
        heads = ("num_attention_heads", "encoder_attention_heads", "num_heads", "n_heads", "n_head")
        return cls(
            vocab_size=config["vocab_size"],
            type_vocab_size=first("type_vocab_size", default=_ANY_TYPES),
            pad_token_id=padding,
            num_attention_heads=first(*heads, default=1),
            max_tokens=positions - (padding + 1 if counts else 0),
        )


def _depends_on_ids(graph: Graph, value: str) -> bool:
    return any(port.name == IDS for port in graph.computing([value]).inputs)


@dataclasses.dataclass(frozen=True, eq=False)
class GraphNetwork:
    """The outputs of `graph` are the hidden states from the embedding up, or else the top one alone.

    The weights are not among its constants. They are the `params` that `split` returns.
    """

    graph: Graph
    settings: Settings
    hidden_size: int

    @classmethod
    def split(cls, graph: Graph, settings: Settings) -> tuple[Self, dict[str, jax.Array]]:
        """The network and its parameters. Raises ValueError if the graph cannot encode a text."""
        graph = precision.widened(graph.computing(graph.outputs))
        interpreter.require_supported(graph)
        _require_text_inputs(graph)
        params = {name: jnp.asarray(graph.constants[name]) for name in interpreter.weight_names(graph)}
        rest = {name: value for name, value in graph.constants.items() if name not in params}
        graph, length = dataclasses.replace(graph, constants=rest), min(8, settings.max_tokens)
        row = jax.ShapeDtypeStruct((length,), np.int32)
        outputs = jax.eval_shape(functools.partial(run_row, graph), params, row, row, row)
        shape = outputs[-1].shape
        if len(shape) != 3 or shape[:2] != (1, length) or any(output.shape != shape for output in outputs):
            raise ValueError("its graph does not give one state for each token")
        return cls(graph, settings, shape[-1]), params

    @property
    def num_hidden_layers(self) -> int:
        return max(len(self.graph.outputs) - 1, 1)

    @property
    def num_attention_heads(self) -> int:
        """A divisor of the width, which the published models need and the heads of T5 need not be."""
        return math.gcd(self.settings.num_attention_heads, self.hidden_size)

    def states(self, params: Any, inputs: Inputs, layers: tuple[int, ...]) -> jax.Array:
        """The mean of the states of `layers`, [B, T, H], and zero at padding."""
        ids = jnp.where(inputs.mask, inputs.ids, self.settings.pad_token_id)
        # A row of padding attends to all of itself, because a softmax over nothing need not be finite.
        attended = (inputs.mask | ~inputs.mask.any(axis=1, keepdims=True)).astype(np.int32)
        row = functools.partial(run_row, self._computing(layers), params)
        outputs = jax.vmap(row)(ids, attended, inputs.types)
        return jnp.where(inputs.mask[..., None], sum(output[:, 0] for output in outputs) / len(layers), 0)

    def up_to(self, params: Any, layers: tuple[int, ...]) -> Any:
        """Those of `params` that `layers` need."""
        needed = {name for node in self._computing(layers).nodes for name in node.inputs}
        return {name: value for name, value in params.items() if name in needed}

    def _computing(self, layers: tuple[int, ...]) -> Graph:
        top = self.num_hidden_layers
        lowest = top + 1 - len(self.graph.outputs)
        if not layers or min(layers) < lowest or max(layers) > top:
            raise ValueError(f"layers must lie between {lowest} and {top}, got {list(layers)}")
        return self.graph.computing([self.graph.outputs[layer - lowest] for layer in layers])


def run_row(graph: Graph, params: Mapping[str, Any], ids: Any, mask: Any, types: Any) -> list[Any]:
    """The graph's outputs, each [1, T, H], for one row's integers [T]."""
    row = {IDS: ids[None], MASK: mask[None], TYPES: types[None]}
    values = {port.name: row[port.name] for port in graph.inputs}
    # A mask may be declared as booleans or as floats. Integers of any width serve as they are.
    values |= {p.name: values[p.name].astype(p.dtype) for p in graph.inputs if p.dtype.kind in "bf"}
    return interpreter.run(graph, {**params, **values})


def _require_text_inputs(graph: Graph) -> None:
    names = [port.name for port in graph.inputs]
    if IDS not in names or not set(names) <= set(INPUTS):
        raise ValueError(
            f"its graph takes {', '.join(names)}; a text encoder takes {IDS}, and perhaps {MASK} and {TYPES}"
        )
    for port in graph.inputs:
        if port.shape and port.shape[-1] is not None:
            raise ValueError(
                f"its graph takes exactly {port.shape[-1]} tokens; export it again with that length left open"
            )
