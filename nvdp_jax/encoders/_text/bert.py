"""BERT (Devlin et al. 2019) and RoBERTa (Liu et al. 2019), without a pooler."""

import dataclasses
from typing import Any

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp

from _dp_nn import tensor_map
from _dp_nn.layers import LayerNorm
from nvdp_jax.encoders._inputs import Inputs
from nvdp_jax.encoders._transformer import Transformer


@dataclasses.dataclass(frozen=True, kw_only=True)
class Bert(Transformer):
    vocab_size: int
    max_position_embeddings: int
    type_vocab_size: int = 2

    @property
    def max_tokens(self) -> int:
        return self.max_position_embeddings

    def positions(self, ids: jax.Array) -> jax.Array:
        return jnp.arange(ids.shape[1])

    def embed(self, params: Any, inputs: Inputs) -> Any:
        return Embedding(self).apply({"params": params["embedding"]}, inputs.ids, inputs.types)

    def embedding_shapes(self) -> dict[str, Any]:
        ids = jax.ShapeDtypeStruct((1, 1), jnp.int32)
        return {"embedding": tensor_map.param_shapes(Embedding(self), ids, ids)}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Roberta(Bert):
    """BERT, with positions that start after the padding token's id. Padding tokens are not counted."""

    pad_token_id: int = 1

    @property
    def max_tokens(self) -> int:
        return self.max_position_embeddings - self.pad_token_id - 1

    def positions(self, ids: jax.Array) -> jax.Array:
        counted = ids != self.pad_token_id
        return self.pad_token_id + counted * jnp.cumsum(counted, axis=1)


class Embedding(nn.Module):
    network: Bert

    @nn.compact
    def __call__(self, ids: jax.Array, types: jax.Array) -> jax.Array:
        """Token ids and segment ids, each [B, T], to [B, T, H]."""
        chex.assert_equal_shape([ids, types])
        network, width = self.network, self.network.hidden_size
        x = (
            nn.Embed(network.vocab_size, width, name="words")(ids)
            + nn.Embed(network.type_vocab_size, width, name="types")(types)
            + nn.Embed(network.max_position_embeddings, width, name="positions")(network.positions(ids))
        )
        return LayerNorm(network.layer_norm_eps, name="norm")(x)
