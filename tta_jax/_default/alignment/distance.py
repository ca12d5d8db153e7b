"""How far one example's activations lie from those of the reference images that are predicted like it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from dp_jax._shared import local_copy
from tta_jax._core import class_scores
from tta_jax._core.parameters import Adapted, PyTree
from tta_jax._core.per_example_model import PerExampleModel
from tta_jax._default import activations
from tta_jax._default.conditions import FEW_CLASSES

_LEAST_VARIANCE = 1e-12  # keeps the gradient of a constant channel's deviation finite


class Targets(NamedTuple):
    expected: list[jax.Array]  # for each layer, [groups, statistics]: those of the reference images
    spreads: jax.Array  # [layers] how far a reference image typically lies from them
    units: Adapted  # each parameter's gradient and step are multiplied by its unit


def statistics(
    model: PerExampleModel, adapted: Adapted, example: PyTree
) -> tuple[list[jax.Array], jax.Array]:
    """For each adapted layer, its channels' means and deviations over one example; and the logits."""
    layers, logits = activations.layers(model, adapted, example)
    if not layers:
        raise ValueError(
            "reference images are compared with the stream wherever the model adds an adapted bias, but it "
            "adds none outside a loop, jax.checkpoint, or a jitted function that closes over an array; "
            "adapt some biases too, or leave the images out"
        )
    return [_moments(layer.output) for layer in layers], logits


def _moments(values: jax.Array) -> jax.Array:
    """The channels' means over [positions, channels] and then, with several positions, their deviations."""
    mean = values.mean(axis=0)
    if len(values) == 1:
        return mean
    return jnp.concatenate([mean, jnp.sqrt(jnp.mean((values - mean) ** 2, axis=0) + _LEAST_VARIANCE)])


def groups(logits: jax.Array) -> jax.Array:
    """How much an example belongs to each group.

    There is a group for each class. Many classes make a single group, since each would have too few images.
    """
    probabilities = jax.lax.stop_gradient(class_scores.probabilities(logits))
    return probabilities if len(probabilities) <= FEW_CLASSES else jnp.ones(1, probabilities.dtype)


def direction(
    model: PerExampleModel, adapted: Adapted, example: PyTree, targets: Targets
) -> tuple[Adapted, jax.Array]:
    """The gradient of the example's distance from the targets, in their units and of length 1; and logits."""

    def squared_distance(point: Adapted) -> tuple[jax.Array, jax.Array]:
        layers, logits = statistics(model, point, example)
        membership = groups(logits)
        gaps = [
            (layer - membership @ expected) / spread
            for layer, expected, spread in zip(layers, targets.expected, targets.spreads, strict=True)
        ]
        return jnp.sum(jnp.concatenate(gaps) ** 2), logits

    gradient, logits = jax.grad(squared_distance, has_aux=True)(local_copy(adapted, example))
    return of_unit_length(optax.tree.mul(gradient, targets.units)), logits


def of_unit_length(vector: Adapted) -> Adapted:
    """Zero stays zero."""
    length = optax.tree.norm(vector)
    return optax.tree.scale(1 / jnp.where(length == 0, 1, length), vector)
