"""The loss that replaces entropy when noise is large, because its gradients agree more from image to image.

Noise has the same size whatever the loss, and only the part that the images' gradients share rises above it.
"""

import jax
import jax.numpy as jnp

from dp_jax._shared import local_copy
from tta_jax._core.parameters import Adapted, PyTree
from tta_jax._core.per_example_model import PerExampleModel
from tta_jax._default import activations
from tta_jax._methods import losses

_EARLY_SHARE = 0.6  # of the layers are left out of the likeness, since theirs says less about accuracy
# Lowering the likeness helps for a short way, and then harms. So its weight is this over the stream's drift.
_LIKENESS_DRIFT = 0.036
_LEAST_SQUARED_NORM = 1e-6  # keeps the likeness of a blank image finite


def gradient(
    model: PerExampleModel, adapted: Adapted, example: PyTree, drift: float
) -> tuple[Adapted, jax.Array]:
    """One example's gradient and logits. A model that shows too few layers with positions keeps entropy.

    `drift` is the root mean square change of the parameters over the stream, if all gradients agreed.
    """

    def loss(point: Adapted) -> tuple[jax.Array, jax.Array]:
        layers, logits = activations.layers(model, point, example)
        spatial = [layer.before_bias for layer in layers if len(layer.before_bias) > 1]
        late = spatial[round(_EARLY_SHARE * len(spatial)) :]
        if not late:
            return losses.entropy(logits), logits
        return energy(logits) + _LIKENESS_DRIFT / drift * sum(likeness(x) / len(late) for x in late), logits

    return jax.grad(loss, has_aux=True)(local_copy(adapted, example))


def energy(logits: jax.Array) -> jax.Array:
    """Low when the likeliest classes stand far above the average one, whichever of them leads."""
    return jnp.mean(logits, where=jnp.isfinite(logits)) - jax.nn.logsumexp(logits)


def likeness(values: jax.Array) -> jax.Array:
    """How alike the rows of [positions, channels] are: the log of their squared mean over their variance.

    Noise, blur and fog hide what sets an image's parts apart, and so raise it.
    """
    mean = values.mean(axis=0)
    variance = jnp.mean((values - mean) ** 2, axis=0).sum()
    return jnp.log(mean @ mean + _LEAST_SQUARED_NORM) - jnp.log(variance + _LEAST_SQUARED_NORM)
