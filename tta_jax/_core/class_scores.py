"""Reading a classifier's logits, including the single logit of a two-class model."""

import math

import jax
import jax.numpy as jnp


def class_logits(logits: jax.Array) -> jax.Array:
    """Logits [..., K] with one entry a class: a single logit z stands for the two classes (-z/2, z/2)."""
    return jnp.concatenate([-logits, logits], axis=-1) / 2 if logits.shape[-1] == 1 else logits


def log_classes(logits: jax.Array) -> float:
    """ln K, the greatest entropy."""
    return math.log(max(logits.shape[-1], 2))


def probabilities(logits: jax.Array) -> jax.Array:
    return jax.nn.softmax(class_logits(logits))
