"""Private adaptation with a loss of your own: the Gini impurity of each prediction."""

from collections.abc import Callable

import jax
import optax

import dp_jax
import tta_jax


def gini_adapter(apply_fn: Callable[..., jax.Array]) -> tta_jax.Adapter:
    gini = tta_jax.Method(loss=lambda logits: 1 - (jax.nn.softmax(logits) ** 2).sum())
    privacy = dp_jax.Gaussian.calibrate(10.0, delta=1e-6, clip_norm=0.1, batch_size=64)
    return tta_jax.adapter(apply_fn, gini, optax.sgd(1.0), privacy=privacy)
