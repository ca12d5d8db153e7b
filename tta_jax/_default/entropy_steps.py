"""The small entropy steps that go with offsets to the head's bias. They leave that bias alone."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import optax

from dp_jax._shared import local_copy
from tta_jax._core import class_scores, parameters
from tta_jax._core.adapter import AdapterState
from tta_jax._core.parameters import Adapted, PyTree
from tta_jax._core.per_example_model import PerExampleModel
from tta_jax._default import batch_norm, step_size
from tta_jax._default.parts_rule import Precision
from tta_jax._methods import losses

_TEMPERATURE = 2.0  # lets confident examples, which are mostly right, have a gradient too
# The learning rate is the radius within which the parameters stay, times the lesser of two factors:
_RADII_AN_UPDATE = 0.3  # an update moves them this share of the radius, if all its gradients agree
_NOISE_AN_UPDATE = 0.4  # and its noise moves them at most this share


def gradient(
    model: PerExampleModel,
    state: AdapterState,
    example: PyTree,
    classes: int,
    clip_norm: float,
    offsets: Any = 0.0,
) -> tuple[Adapted, jax.Array]:
    """The gradient of one example's entropy once `offsets` are added to its logits, and the plain logits."""
    bias = {name: state.adapted[name] for name in parameters.head_bias(model.params, classes)}

    def loss(adapted: Adapted) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
        logits = model.logits(adapted | bias, example)
        if len(full := class_scores.class_logits(logits)) != classes:
            raise ValueError(f"classes={classes}, but the model has {len(full)}")
        return losses.entropy((full + offsets) / _TEMPERATURE), (logits, full + offsets)

    found, (logits, tried) = jax.grad(loss, has_aux=True)(local_copy(state.adapted, example))
    if parameters.has_batch_norm(model.params):
        found = batch_norm.weighted_by_confidence(found, tried, clip_norm)
    return found, logits


def step(
    model: PerExampleModel,
    state: AdapterState,
    classes: int,
    mean: Adapted,
    clip_norm: float,
    precision: Precision,
    radii: int = 1,
) -> Adapted:
    """The parameters after a step against the noisy `mean` gradient, within `radii` of the usual bound."""
    radius = step_size.radius(classes) * radii
    if parameters.has_batch_norm(model.params):
        radius *= batch_norm.BALANCING_RADIUS
    by_path = _RADII_AN_UPDATE * math.sqrt(optax.tree.size(state.adapted)) / clip_norm
    rate = radius / jnp.maximum(1 / (by_path * precision.weight), precision.noise / _NOISE_AN_UPDATE)
    moved = optax.tree.add_scale(state.adapted, -rate, mean)
    bias = parameters.head_bias(model.params, classes)
    return step_size.within(radius, moved | bias, model.source(moved))
