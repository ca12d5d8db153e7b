"""The two trained halves of the private model. Only a `Sample` passes from one to the other.

Stored models depend on these layers' names and sizes.
"""

import math
from typing import Any, NamedTuple

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from nvdp_jax._networks.denoising_attention import DenoisingAttention
from nvdp_jax._networks.nvib import NVIB
from nvdp_jax._privacy.mechanisms import Mechanism
from nvdp_jax._privacy.posteriors import Posterior, Sample

_WIDTH = 64
_HEADS = 4


class Packed(NamedTuple):
    """The tokens of a batch laid end to end, so that one compiled program serves texts of any lengths."""

    states: jax.Array | np.ndarray  # [T, H]
    owner: jax.Array | np.ndarray  # [T]: each token's row, or -1 for padding
    second: jax.Array | np.ndarray  # [T]: True on a pair's second text


class PoolingNetwork(nn.Module):
    """Pools the tokens of each row by attention into a posterior [rows, K, d] within the mechanism's limits.

    Attributes:
        mechanism: Gives K, d and the limits.
        paired: Whether a row is a pair of texts, whose similarity is then a further input.
        averaged: Reads only the direction of each text's mean state. That leaves less to learn, and needs no
            scale from the data, which suits private training.
    """

    mechanism: Mechanism
    paired: bool = False
    averaged: bool = False

    @nn.compact
    def __call__(self, tokens: Packed, rows: int, gain: jax.Array | None = None) -> Posterior:
        """`gain` [rows, H] is the scaled dropout mask of training, which multiplies each row's states."""
        if self.averaged:
            tokens = _averaged(tokens, rows, texts=2 if self.paired else 1)
        states, owner, second = tokens
        chex.assert_shape(states, (*owner.shape, None))
        centre = self.variable("constants", "centre", jnp.zeros, states.shape[-1:]).value
        scale = self.variable("constants", "scale", jnp.ones, ()).value
        standard = (states.astype(jnp.float32) - centre) / scale
        if self.averaged:
            standard = unit_size(standard)
        dropped_out = standard if gain is None else standard * gain[owner]
        x = nn.gelu(nn.Dense(_WIDTH, name="token")(dropped_out))
        queries = self.param("queries", nn.initializers.normal(0.02), (_WIDTH, self.mechanism.slots))
        pooled = _pool(x, x @ queries, jnp.asarray(owner), rows)
        if self.paired:
            similarity = _similarity(Packed(standard, jnp.asarray(owner), jnp.asarray(second)), rows, gain)
            pooled += nn.gelu(nn.Dense(_WIDTH, name="pair")(similarity))[:, None]
        posterior = NVIB(self.mechanism.dim, _WIDTH // _HEADS, initial_std=1.0, name="nvib")(pooled)
        return self.mechanism.squash(posterior)


class ProjectionNetwork(nn.Module):
    """Projects the direction of each row's mean state. It is called as a `PoolingNetwork` is.

    Its variables are computed, not trained: see `_estimators/projection.py`.
    """

    mechanism: Mechanism

    @nn.compact
    def __call__(self, tokens: Packed, rows: int) -> Posterior:
        width, shape = tokens.states.shape[-1], (self.mechanism.slots, self.mechanism.dim)
        centre = self.variable("constants", "centre", jnp.zeros, (width,)).value
        matrix = self.variable("constants", "matrix", jnp.zeros, (width, math.prod(shape))).value
        self.variable("constants", "covariance", jnp.zeros, matrix.shape[-1:] * 2)  # of its outputs
        sums = jax.ops.segment_sum(tokens.states.astype(jnp.float32), jnp.asarray(tokens.owner), rows)
        projected = jnp.matmul(_direction(sums) - centre, matrix, precision="highest").reshape(rows, *shape)
        zeros = jnp.zeros_like(projected)
        return self.mechanism.squash(Posterior(_direction(projected), zeros, zeros[..., 0]))


SenderNetwork = PoolingNetwork | ProjectionNetwork


def _direction(x: jax.Array) -> jax.Array:
    """Unit vectors, at any scale of `x`. Zero stays zero."""
    peak = jnp.abs(x).max(axis=-1, keepdims=True)
    x /= jnp.where(peak > 0, peak, 1.0)
    return x / jnp.maximum(jnp.linalg.norm(x, axis=-1, keepdims=True), 1.0)


def unit_size(x: jax.Array | np.ndarray) -> jax.Array:
    """Vectors scaled to a mean square of 1."""
    return x * jax.lax.rsqrt(jnp.mean(x**2, axis=-1, keepdims=True) + 1e-6)


def _text_sums(tokens: Packed, rows: int, texts: int) -> jax.Array:
    """[rows, texts, H]: the sum of each text's states."""
    text = jnp.where(tokens.owner < 0, -1, texts * tokens.owner + tokens.second)
    return jax.ops.segment_sum(tokens.states.astype(jnp.float32), text, rows * texts).reshape(rows, texts, -1)


def _averaged(tokens: Packed, rows: int, texts: int) -> Packed:
    """One token for each text: its mean state, at unit size."""
    owner, text = np.divmod(np.arange(rows * texts), texts)
    return Packed(unit_size(_text_sums(tokens, rows, texts)).reshape(rows * texts, -1), owner, text == 1)


def _pool(values: jax.Array, scores: jax.Array, owner: jax.Array, rows: int) -> jax.Array:
    """Attention over each row's own tokens: values [T, W] and scores [T, K] to [rows, K, W]."""
    peak = jax.ops.segment_max(jax.lax.stop_gradient(scores), owner, rows)
    weights = jnp.exp(jnp.where(owner[:, None] < 0, 0.0, scores - peak[owner]))[..., None]
    total = jax.ops.segment_sum(weights, owner, rows)  # at least 1, except for a row with no tokens
    return jax.ops.segment_sum(weights * values[:, None], owner, rows) / jnp.where(total > 0, total, 1.0)


def _similarity(tokens: Packed, rows: int, gain: jax.Array | None) -> jax.Array:
    """Features that compare the mean states of a pair's two texts. Pooling all tokens together loses this."""
    texts = unit_size(_text_sums(tokens, rows, 2))
    gap, product = jnp.abs(texts[:, 0] - texts[:, 1]), texts[:, 0] * texts[:, 1]
    cosine = jnp.mean(product, axis=-1, keepdims=True)
    each = jnp.concatenate([gap - 0.5, product - 0.5], axis=-1)
    if gain is not None:
        each *= jnp.tile(gain, 2)
    # The cosine is the most telling feature. It is scaled up, or among hundreds it would be learned last.
    return jnp.concatenate([each / 4, (cosine - 0.5) * math.sqrt(texts.shape[-1])], axis=-1)


def masked_mean(x: jax.Array, mask: jax.Array) -> jax.Array:
    """[B, T, H] to [B, H], over the tokens kept."""
    return jnp.sum(jnp.where(mask[..., None], x, 0.0), axis=1) / jnp.maximum(mask.sum(1, keepdims=True), 1)


class Head(nn.Module):
    """Predicts [..., outputs] from a sample [..., K, d] alone: its attention query is a learned constant."""

    outputs: int

    @nn.compact
    def __call__(self, sample: Sample) -> jax.Array:
        if sample.z.shape[-2] == 1:
            x = nn.Dense(_WIDTH, name="slot")(sample.z[..., 0, :])
        else:
            query = self.param("query", nn.initializers.normal(1.0), (1, _WIDTH))
            attended = DenoisingAttention(_WIDTH, _HEADS, name="attention")(query, sample)
            x = nn.LayerNorm(name="norm")(attended[..., 0, :])
        x += nn.Dense(_WIDTH, name="mlp_out")(nn.gelu(nn.Dense(_WIDTH, name="mlp_in")(x)))
        return nn.Dense(self.outputs, kernel_init=nn.initializers.zeros, name="logits")(x)


class LinearHead(nn.Module):
    """A head whose weights have a closed form: that of randomised response, or one for clean inputs."""

    outputs: int

    @nn.compact
    def __call__(self, sample: Sample) -> jax.Array:
        flat = sample.z.reshape(*sample.z.shape[:-2], -1)
        return nn.Dense(self.outputs, precision="highest", name="logits")(flat)

    @staticmethod
    def variables_of(kernel: np.ndarray, bias: np.ndarray) -> Any:
        return {"params": {"logits": {"kernel": np.float32(kernel), "bias": np.float32(bias)}}}


class SendersLogits(nn.Module):
    """Stands for the head while the sender of randomised response is trained as an ordinary classifier."""

    outputs: int

    def __call__(self, sample: Sample) -> jax.Array:
        return sample.z[..., 0, : self.outputs]


def sender_shapes(sender: SenderNetwork, *, width: int) -> Any:
    """The variables of a sender for an encoder of this width, as shapes."""
    tokens = Packed(np.zeros((1, width), np.float32), np.zeros(1, np.int32), np.zeros(1, bool))
    return jax.eval_shape(lambda: sender.init(jax.random.key(0), tokens, 1))


def head_shapes(head: Head | LinearHead, *, slots: int, dim: int) -> Any:
    """The variables of a head, as shapes."""
    return jax.eval_shape(lambda: head.init(jax.random.key(0), Sample(jnp.zeros((1, slots, dim)))))
