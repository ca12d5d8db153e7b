"""What adaptation minimises, written for one example's logits."""

import math

import chex
import jax
import jax.numpy as jnp
from jax.lax import stop_gradient


def class_logits(logits: jax.Array) -> jax.Array:
    """Logits [..., K] with one entry a class: a single logit z stands for the two classes (-z/2, z/2)."""
    return jnp.concatenate([-logits, logits], axis=-1) / 2 if logits.shape[-1] == 1 else logits


def log_classes(logits: jax.Array) -> float:
    """ln K, the greatest entropy."""
    return math.log(max(logits.shape[-1], 2))


def probabilities(logits: jax.Array) -> jax.Array:
    return jax.nn.softmax(class_logits(logits))


def entropy(logits: jax.Array) -> jax.Array:
    """The entropy of the prediction."""
    chex.assert_rank(logits, 1)
    log_p = jax.nn.log_softmax(class_logits(logits))
    p = jnp.exp(log_p)
    return -jnp.sum(p * jnp.where(p > 0, log_p, 0))  # a class may be ruled out by a logit of -inf


def opinion_entropy(logits: jax.Array) -> jax.Array:
    """COME's entropy over K beliefs and one mass of uncertainty. Never give it log-probabilities."""
    chex.assert_rank(logits, 1)
    if logits.size > 1:  # a lone logit could not move at all under this constraint
        norm = jnp.sqrt(jnp.maximum(jnp.sum(logits**2), 1e-12))
        logits = logits * (stop_gradient(norm) / norm)  # the same value, with no gradient along itself
    opinion = jax.nn.softmax(jnp.append(class_logits(logits), log_classes(logits))) + 1e-7
    return -jnp.sum(opinion * jnp.log(opinion))


def confidence_drop(logits: jax.Array, shuffled_logits: jax.Array) -> jax.Array:
    """DeYO's PLPD: how much probability the predicted class loses when the image's shape is destroyed."""
    p = probabilities(logits)
    return (p - probabilities(shuffled_logits))[jnp.argmax(p)]


def shuffle_tiles(key: jax.Array, image: jax.Array, grid: int) -> jax.Array:
    """Cuts an image [H, W, C] into grid x grid tiles and puts them back in a random order."""
    if not hasattr(image, "shape") or image.ndim != 3 or min(image.shape[:2]) < grid:
        raise ValueError(f"deyo needs a batch of images [B, H, W, C] with at least grid={grid} pixels a side")
    height, width, channels = image.shape[0] // grid, image.shape[1] // grid, image.shape[2]
    fitted = jax.image.resize(image, (grid * height, grid * width, channels), "bilinear")
    tiles = (
        fitted.reshape(grid, height, grid, width, channels)
        .swapaxes(1, 2)
        .reshape(-1, height, width, channels)
    )
    tiles = jax.random.permutation(key, tiles).reshape(grid, grid, height, width, channels)
    return jax.image.resize(tiles.swapaxes(1, 2).reshape(fitted.shape), image.shape, "bilinear").astype(
        image.dtype
    )
