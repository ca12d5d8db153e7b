"""What the default does differently for a network with batch normalisation.

Its statistics are frozen, so nothing restores the activations' scale after an update, as layer normalisation
does. On shifted images, the unsure predictions then agree on one way to lower their entropy: fade the image
until it looks like a featureless class. Sure predictions point the right way far more often.
"""

import jax
import jax.numpy as jnp

from tta_jax._core import class_scores
from tta_jax._core.parameters import PyTree
from tta_jax._default import step_size

_FULL_WEIGHT_FROM = 0.8  # of the way from a uniform prediction to a certain one
GRADIENT_DRIFT = 1.4  # times the usual limit, since the weights shorten most gradients
BALANCING_RADIUS = 0.3  # times the usual one. That rule crosses its radius in a few steps, and overshoots


def weighted_by_confidence(gradient: PyTree, logits: jax.Array, clip_norm: float) -> PyTree:
    """One example's gradient, clipped and then weighted by how sure its prediction is."""
    p = class_scores.probabilities(logits)
    confidence = (p.max() - 1 / p.size) / (1 - 1 / p.size)
    weight = jnp.minimum(confidence / _FULL_WEIGHT_FROM, 1) ** 2
    return step_size.clipped_and_weighted(gradient, clip_norm, weight)
