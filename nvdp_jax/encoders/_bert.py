"""The BERT encoder (Devlin et al. 2019), without dropout or a pooler."""

import dataclasses

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp


@dataclasses.dataclass(frozen=True, kw_only=True)
class BertConfig:
    """Sizes, under their names in a Hugging Face `config.json`."""

    vocab_size: int
    hidden_size: int
    num_hidden_layers: int
    num_attention_heads: int
    intermediate_size: int
    max_position_embeddings: int
    type_vocab_size: int = 2
    layer_norm_eps: float = 1e-12


def _layer_norm(config: BertConfig, name: str) -> nn.LayerNorm:
    return nn.LayerNorm(epsilon=config.layer_norm_eps, use_fast_variance=False, name=name)


class Block(nn.Module):
    config: BertConfig

    @nn.compact
    def __call__(self, x: jax.Array, mask: jax.Array) -> jax.Array:
        config, width = self.config, self.config.hidden_size
        query, key, value = (
            nn.Dense(width, name=name)(x).reshape(*x.shape[:2], config.num_attention_heads, -1)
            for name in ("query", "key", "value")
        )
        attended = nn.dot_product_attention(query, key, value, mask=mask[:, None, None, :]).reshape(x.shape)
        x = _layer_norm(config, "attention_norm")(x + nn.Dense(width, name="attention_out")(attended))
        hidden = nn.gelu(nn.Dense(config.intermediate_size, name="mlp_in")(x), approximate=False)
        return _layer_norm(config, "mlp_norm")(x + nn.Dense(width, name="mlp_out")(hidden))


class Bert(nn.Module):
    config: BertConfig

    @nn.compact
    def __call__(self, ids: jax.Array, types: jax.Array, mask: jax.Array) -> list[jax.Array]:
        """Token ids, segment ids and a mask (True keeps), each [B, T], to every layer's states [B, T, H].

        Layer 0 is the embedding, as in the `hidden_states` of transformers.
        """
        chex.assert_rank(ids, 2)
        chex.assert_equal_shape([ids, types, mask])
        config, width = self.config, self.config.hidden_size
        x = (
            nn.Embed(config.vocab_size, width, name="words")(ids)
            + nn.Embed(config.type_vocab_size, width, name="types")(types)
            + nn.Embed(config.max_position_embeddings, width, name="positions")(jnp.arange(ids.shape[1]))
        )
        layers = [_layer_norm(config, "embedding_norm")(x)]
        for index in range(config.num_hidden_layers):
            layers.append(Block(config, name=f"block_{index}")(layers[-1], mask))
        return layers
