"""Per-example clipping and secret Gaussian noise, as optax transforms; a training plan; an audit."""

from dp_jax import _backends
from dp_jax._audit import Audit, audit, audit_record
from dp_jax._clipping import ClippedSum
from dp_jax._draws import Batch
from dp_jax._gradients import clipped_grad
from dp_jax._mechanisms import ClipOnly, Gaussian
from dp_jax._placement import replicate
from dp_jax._plan import Plan
from dp_jax._secrets import reseed, without_secrets
from dp_jax._transforms import clipped_mean, private_mean

__all__ = [
    "Audit",
    "Batch",
    "ClipOnly",
    "ClippedSum",
    "Gaussian",
    "Plan",
    "audit",
    "audit_record",
    "clipped_grad",
    "clipped_mean",
    "private_mean",
    "replicate",
    "reseed",
    "without_secrets",
]

_backends.keep_cpu()
