"""Per-example clipping and secret Gaussian noise, as optax transforms."""

from dp_jax._clipping import ClippedSum
from dp_jax._gradients import clipped_grad
from dp_jax._mechanisms import ClipOnly, Gaussian
from dp_jax._secrets import reseed, without_secrets
from dp_jax._transforms import clipped_mean, private_mean

__all__ = [
    "ClipOnly",
    "ClippedSum",
    "Gaussian",
    "clipped_grad",
    "clipped_mean",
    "private_mean",
    "reseed",
    "without_secrets",
]
