"""The fixed, public augmentation under which a prediction should stay the same: a small move.

It is by whole pixels, since interpolation smooths noise away, and so penalises a model that has adapted to
that noise. There are no flips, which change the meaning of text and of many medical images.
"""

import jax
import jax.numpy as jnp
import numpy as np

_MOVES = ((0.036, 0.036), (-0.018, -0.054))  # of the frame, down and to the right, as shares of the sides


def both(image: jax.Array | np.ndarray, turn: jax.Array | int) -> jax.Array:
    """An image [H, W, C] as it is and moved, as [2, H, W, C]. The moves are taken in turn."""
    moved = image = jnp.asarray(image)
    for axis, shares in enumerate(zip(*_MOVES, strict=True)):
        side = image.shape[axis]
        pixels = jnp.array([np.sign(share) * max(1, round(abs(share) * side)) for share in shares], int)
        moved = moved.take(jnp.arange(side) + pixels[turn % len(_MOVES)], axis, mode="clip")  # edges repeat
    return jnp.stack([image, moved])
