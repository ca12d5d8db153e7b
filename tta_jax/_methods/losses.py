"""What adaptation minimises. Each loss maps one example's logits [K] to a scalar."""

import chex
import jax
import jax.numpy as jnp
from jax.lax import stop_gradient

from tta_jax._core.class_scores import class_logits, log_classes


def entropy(logits: jax.Array) -> jax.Array:
    """The entropy of the prediction."""
    chex.assert_rank(logits, 1)
    log_p = jax.nn.log_softmax(class_logits(logits))
    p = jnp.exp(log_p)
    return -jnp.sum(p * jnp.where(p > 0, log_p, 0))  # a class may be ruled out by a logit of -inf


def label_entropies(logits: jax.Array) -> jax.Array:
    """The entropy of a multi-label prediction, in which each logit is an independent yes or no."""
    return jax.vmap(entropy)(logits[:, None]).sum()


def opinion_entropy(logits: jax.Array) -> jax.Array:
    """COME's entropy over K beliefs and one mass of uncertainty. Never give it log-probabilities."""
    chex.assert_rank(logits, 1)
    if logits.size > 1:  # a lone logit could not move at all under this constraint
        norm = jnp.sqrt(jnp.maximum(jnp.sum(logits**2), 1e-12))
        logits = logits * (stop_gradient(norm) / norm)  # the same value, with no gradient along itself
    opinion = jax.nn.softmax(jnp.append(class_logits(logits), log_classes(logits))) + 1e-7
    return -jnp.sum(opinion * jnp.log(opinion))
