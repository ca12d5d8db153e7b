"""The stack of transformer blocks that every encoder ends in, without dropout."""

import dataclasses
from collections.abc import Callable
from typing import Any

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from _dp_nn import tensor_map
from _dp_nn.layers import LayerNorm, attention, gelu
from nvdp_jax.encoders._inputs import Inputs


@dataclasses.dataclass(frozen=True, kw_only=True)
class Transformer:
    """The base class of an encoder's network. Its fields are named as in a Hugging Face `config.json`.

    A subclass adds the layers before the first block, in `embed` and `embedding_shapes`.
    """

    hidden_size: int
    num_hidden_layers: int
    num_attention_heads: int
    intermediate_size: int
    layer_norm_eps: float = 1e-12

    def __post_init__(self) -> None:
        if self.hidden_size % self.num_attention_heads:
            raise ValueError("hidden_size is not a multiple of num_attention_heads")

    @property
    def pre_norm(self) -> bool:
        """Whether blocks normalise their inputs, and `params["final_norm"]` the last block's output."""
        return False

    def embed(self, params: Any, inputs: Inputs) -> jax.Array:
        """The first block's input, [B, T, H]."""
        raise NotImplementedError

    def embedding_shapes(self) -> dict[str, Any]:
        """The shapes of the parameters that `embed` reads, under their keys in `params`."""
        raise NotImplementedError

    def param_shapes(self) -> dict[str, Any]:
        """The whole parameter tree, with a `jax.ShapeDtypeStruct` for each array."""
        x = jax.ShapeDtypeStruct((1, 1, self.hidden_size), np.float32)
        block = tensor_map.param_shapes(Block(self), x, np.ones((1, 1), bool))
        blocks = jax.tree.map(lambda leaf: leaf.update(shape=(self.num_hidden_layers, *leaf.shape)), block)
        shapes = {**self.embedding_shapes(), "blocks": blocks}
        if self.pre_norm:
            shapes["final_norm"] = block["mlp_norm"]
        return shapes

    def states(self, params: Any, inputs: Inputs, layers: tuple[int, ...]) -> jax.Array:
        """The mean of the states of `layers`, [B, T, H], and zero at padding.

        Layers are numbered as the `hidden_states` of transformers: 0 is the embedding, and the top one is
        `last_hidden_state`. A row's states depend on that row alone. States and gradients are finite also
        for a row whose mask is all False.
        """
        chex.assert_rank(inputs.mask, 2)
        blocks = self.up_to(params, layers)["blocks"]
        shares = (np.bincount(layers) / len(layers)).astype(np.float32)  # each layer's weight in the mean

        # Keeping only the dense layers' outputs for the backward pass costs little to recompute.
        policy = jax.checkpoint_policies.dots_with_no_batch_dims_saveable
        block: Callable[..., Any] = jax.checkpoint(Block(self).apply, policy=policy, prevent_cse=False)

        def step(carry: tuple[jax.Array, jax.Array], layer: Any) -> tuple[tuple[jax.Array, jax.Array], None]:
            (x, total), (weights, share) = carry, layer
            return (block({"params": weights}, x, inputs.mask), total + share * x), None

        x: Any = self.embed(params, inputs)
        (x, total), _ = jax.lax.scan(step, (x, jnp.zeros_like(x)), (blocks, shares[:-1]))
        if self.pre_norm and self.num_hidden_layers in layers:
            x = LayerNorm(self.layer_norm_eps).apply({"params": params["final_norm"]}, x)
        return jnp.where(inputs.mask[..., None], total + shares[-1] * x, 0)

    def up_to(self, params: Any, layers: tuple[int, ...]) -> Any:
        """`params` without the blocks above `layers`. Blocks are stacked along each array's first axis."""
        if not layers or min(layers) < 0 or max(layers) > self.num_hidden_layers:
            raise ValueError(f"layers must lie between 0 and {self.num_hidden_layers}, got {list(layers)}")
        return {**params, "blocks": jax.tree.map(lambda stacked: stacked[: max(layers)], params["blocks"])}


class Block(nn.Module):
    network: Transformer

    @nn.compact
    def __call__(self, x: jax.Array, mask: jax.Array) -> jax.Array:
        network, width = self.network, self.network.hidden_size

        def attend(x: jax.Array) -> jax.Array:
            query, key, value = (
                nn.Dense(width, name=name)(x).reshape(*x.shape[:2], network.num_attention_heads, -1)
                for name in ("query", "key", "value")
            )
            attended = attention(query, key, value, mask=mask)
            return nn.Dense(width, name="attention_out")(attended.reshape(x.shape))

        def mlp(x: jax.Array) -> jax.Array:
            hidden = gelu(nn.Dense(network.intermediate_size, name="mlp_in")(x))
            return nn.Dense(width, name="mlp_out")(hidden)

        for branch, name in ((attend, "attention_norm"), (mlp, "mlp_norm")):
            norm = LayerNorm(network.layer_norm_eps, name=name)
            x = x + branch(norm(x)) if network.pre_norm else norm(x + branch(x))
        return x
