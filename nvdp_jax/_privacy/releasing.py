"""The private release: clip, then draw secret noise, in float64 on the host."""

import math

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
from scipy import special

from _dp_io import checks
from dp_jax._shared import HostRandom
from dp_jax._shared import grid as noise_grid
from nvdp_jax._privacy import spherical_cap
from nvdp_jax._privacy.limits import LEAST, Bounds, Cap
from nvdp_jax._privacy.posteriors import Posterior, Sample, check_shapes, clip_with

# Coarser than float32 anywhere on the sphere, yet fine enough to keep norms at 1 to six digits.
_CAP_GRID = 2.0**-20
# Takes back the rounding of a clipped mean's norm.
_INSIDE = 1 - 2.0**-40


def release(posterior: Posterior, bounds_or_cap: Bounds | Cap, *, insecure_seed: int | None = None) -> Sample:
    """A private sample of each row, at the epsilon that `certified_epsilon` gives for `bounds_or_cap`.

    The guarantee is local: it holds between any two values of one row, whatever the other rows are.

    With `Bounds`, the posterior is clipped as by `clip_posterior`, which sends an unusable slot to a fixed
    point. Then z is Gaussian, and pi is Dirichlet over the K slots, without the prior slot. No weights are
    released if `bounds.alpha` is None. With a `Cap`, only each mean's direction is read, and z is a unit
    vector; a zero or non-finite mean counts as the first axis.

    The noise comes from `os.urandom`. Results are rounded to a public grid, to keep the input out of their
    low bits, and are float32.

    Args:
        posterior: Concrete arrays, with any leading axes.
        bounds_or_cap: The limits that the certificate is computed from.
        insecure_seed: Makes the noise repeatable, and voids the guarantee.

    Raises:
        ValueError: If the slots or dimension are not the certified ones, if the bounds need weights that the
            posterior lacks, or if called inside `jit`, `vmap` or any other transformation.
    """
    _refuse_tracing()
    if not isinstance(bounds_or_cap, Bounds | Cap):
        raise ValueError(f"expected a Bounds or a Cap, got {type(bounds_or_cap).__name__}")
    check_shapes(posterior, bounds_or_cap)
    random = HostRandom(checks.seed("insecure_seed", insecure_seed))
    if isinstance(bounds_or_cap, Cap):
        mean = np.asarray(posterior.mean, np.float64)
        z = spherical_cap.draw(random, mean, bounds_or_cap.epsilon / bounds_or_cap.slots)
        return Sample(jnp.asarray(_snap(z, _CAP_GRID), jnp.float32))
    return _release_box(random, posterior, bounds_or_cap)


def _release_box(random: HostRandom, posterior: Posterior, bounds: Bounds) -> Sample:
    wide = Posterior._make(None if field is None else np.asarray(field, np.float64) for field in posterior)
    mean, log_std, log_alpha = clip_with(np, wide, bounds)
    # exp(log(x)) can round to just outside a range, so the ranges are imposed again.
    std = np.clip(np.exp(log_std), *bounds.std)
    noisy = np.asarray(mean) * _INSIDE + std * random.normal(mean.shape)
    z = jnp.asarray(_snap(noisy, noise_grid(bounds.std[0])), jnp.float32)
    if bounds.alpha is None or log_alpha is None:
        return Sample(z)
    low, high = bounds.alpha
    log_gamma = random.log_gamma(np.clip(np.exp(log_alpha), max(low, LEAST), high))
    # Only the ratios are rounded, since the variates' total would reveal more than pi does.
    log_ratio = log_gamma - log_gamma.max(axis=-1, keepdims=True)
    log_ratio = _snap(log_ratio, noise_grid(min(math.sqrt(special.polygamma(1, high)), 1.0)))
    return Sample(z, jnp.asarray(special.log_softmax(log_ratio, axis=-1), jnp.float32))


def _snap(values: np.ndarray, grid: float) -> np.ndarray:
    return np.rint(values / grid) * grid + 0.0  # adding 0 turns -0 into 0


def _refuse_tracing() -> None:
    """Looks at JAX's own state, because a traced function can close over arguments that are no tracers."""
    current = jax.extend.core.get_opaque_trace_state()
    with jax.core.eval_context():
        untraced = jax.extend.core.get_opaque_trace_state()
    if current != untraced:
        raise ValueError(
            "release cannot run inside jit, vmap, grad, scan or any other transformation, where its noise "
            "would be drawn once and reused; compute the posterior there and release the whole batch outside"
        )
