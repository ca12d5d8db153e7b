"""DeYO's test of whether a prediction rests on an image's shape: shuffle its tiles, and predict again."""

import jax
import jax.numpy as jnp

from tta_jax._core.class_scores import probabilities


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
    tiles = fitted.reshape(grid, height, grid, width, channels).swapaxes(1, 2)
    shuffled = jax.random.permutation(key, tiles.reshape(-1, height, width, channels)).reshape(tiles.shape)
    rejoined = shuffled.swapaxes(1, 2).reshape(fitted.shape)
    return jax.image.resize(rejoined, image.shape, "bilinear").astype(image.dtype)
