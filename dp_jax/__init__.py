"""Per-example clipping and secret Gaussian noise, as optax transforms; a training plan; an audit."""

from dp_jax._audit.audit import Audit, audit, audit_record
from dp_jax._gradients.clipped_grad import clipped_grad
from dp_jax._gradients.clipping import ClippedSum
from dp_jax._gradients.groups import ClipGroups
from dp_jax._mechanism.buffered_toeplitz import BufferedToeplitz
from dp_jax._mechanism.gaussian import ClipOnly, Gaussian
from dp_jax._mechanism.secret_state import reseed, without_secrets
from dp_jax._mechanism.transforms import clipped_mean, private_mean
from dp_jax._plan.padded_batch import Batch
from dp_jax._plan.plan import Plan
from dp_jax._sharding import backends
from dp_jax._sharding.replicas import replicate

__all__ = [
    "Audit",
    "Batch",
    "BufferedToeplitz",
    "ClipGroups",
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

backends.keep_cpu()
