"""Building an adapter from a method and one of its three forms."""

from typing import Any

import optax

import dp_jax
from _dp_io import checks
from dp_jax._shared import check_microbatch_size
from tta_jax._core import parameters
from tta_jax._core.adapter import Adapter, Privacy, Rule
from tta_jax._core.parameters import Selector
from tta_jax._core.per_example_model import ApplyFn
from tta_jax._methods.method import FullMethod, Method
from tta_jax._methods.non_private_rule import NonPrivateRule
from tta_jax._methods.private_rule import PrivateRule


def adapter(
    apply_fn: ApplyFn,
    method: Method,
    optimizer: optax.GradientTransformation,
    *,
    privacy: Privacy,
    trainable: Selector | None = None,
    window: int = 1,
    microbatch_size: int | None = None,
    ghost_clipping: bool = True,
) -> Adapter:
    """Builds test-time adaptation for any pure classifier (DP-TTA, arXiv 2606.01908).

    Args:
        apply_fn: `apply_fn(params, batch)` returns logits [B, K]; one logit means two classes. It is
            called on one example at a time, so batch normalisation needs frozen statistics.
        method: From `tent`, `eata`, `sar`, `deyo` or `come`, or your own `Method(loss=...)`.
        optimizer: Receives the mean gradient, already clipped and noised. It holds no `private_mean`.
        privacy: A `Gaussian` for the private form, a `ClipOnly` for the original method with clipping,
            or None for the original method. Its `batch_size` divides the sum of a whole window.
        trainable: Chooses parameters by their path, a tuple of strings. By default, the scales and
            biases of normalisation layers.
        window: How many batches are summed, at fixed parameters, before one update.
        microbatch_size: How many examples pass through the model at once. By default, as many as fit a
            CPU's cache, which is two images of 224 pixels; or on an accelerator, the whole batch.
        ghost_clipping: As in `dp_jax.clipped_grad`. Only the private form uses it, on trainable matrices.
    """
    if not isinstance(method, Method):
        raise ValueError(
            f"method must come from a call such as tta_jax.tent() or tta_jax.Method(loss=...), got {method!r}"
        )
    if not isinstance(privacy, Privacy):
        raise ValueError(f"privacy must be a dp_jax.Gaussian, a dp_jax.ClipOnly or None, got {privacy!r}")
    if privacy is not None and isinstance(privacy.clip_norm, dp_jax.ClipGroups):
        raise ValueError("adaptation takes one number as its clip_norm; ClipGroups are for training")
    check_microbatch_size(microbatch_size)
    settings: dict[str, Any] = {
        "method": FullMethod.of(method),
        "optimizer": optimizer,
        "privacy": privacy,
        "select": lambda params: parameters.select(params, trainable),
        "microbatch_size": microbatch_size,
    }
    rule: Rule
    if isinstance(privacy, dp_jax.Gaussian):
        rule = PrivateRule(**settings, ghost_clipping=ghost_clipping)
    else:
        rule = NonPrivateRule(**settings)
    return Adapter(privacy, apply_fn, rule, checks.integer("window", window))
