"""What users do with any mechanism: release, certify the release, and train through its noise."""

import math
import operator
from typing import Any

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np

from _dp_io import checks
from dp_jax._shared import HostRandom
from nvdp_jax._privacy.limits import Limits, check_limits
from nvdp_jax._privacy.posteriors import Posterior, Sample, check_size, reparameterised, widen

_VALUES_PER_DRAW = (
    2**19
)  # a draw holds many float64 copies of its values, so a large release is made in parts


def release(posterior: Posterior, bounds_or_cap: Limits, *, insecure_seed: int | None = None) -> Sample:
    """A private sample of each row, at the epsilon that `certified_epsilon` gives for `bounds_or_cap`.

    The guarantee is local: it holds between any two values of one row, whatever the other rows are. So each
    row's posterior must be computed from that row alone.

    With `Bounds`, the posterior is clipped as by `clip_posterior`, which sends an unusable component to a
    placeholder. Then z is Gaussian, and pi is Dirichlet over the K components, without the prior. No weights
    are released if `bounds.alpha` is None. With a `Cap`, only each mean's direction is read, and z is a unit
    vector; a zero or non-finite mean counts as the first axis.

    The noise comes from `os.urandom`, and is added in float64 on the host. Results are rounded to a public
    grid, to keep the input out of their low bits, and are float32.

    >>> import jax.numpy as jnp
    >>> from nvdp_jax import Cap
    >>> posterior = Posterior(mean=jnp.ones((5, 1, 8)), log_std=jnp.zeros((5, 1, 8)))
    >>> release(posterior, Cap(slots=1, dim=8, epsilon=4.0)).z.shape
    (5, 1, 8)

    Args:
        posterior: Concrete arrays [..., K, d], with any leading axes.
        bounds_or_cap: The `Bounds` or `Cap` that the certificate is computed from.
        insecure_seed: Makes the noise repeatable, and voids the guarantee.

    Raises:
        ValueError: If K and d are not the certified `slots` and `dim`, if the bounds need weights that the
            posterior lacks, or if called inside `jit`, `vmap` or any other transformation.
    """
    _refuse_tracing()
    check_limits(bounds_or_cap)
    check_size(posterior, slots=bounds_or_cap.slots, dim=bounds_or_cap.dim)
    random = HostRandom(checks.seed("insecure_seed", insecure_seed))
    shape = np.shape(posterior.mean)
    if len(shape) == 2 or math.prod(shape) <= _VALUES_PER_DRAW:
        return bounds_or_cap._release(random, posterior)
    rows, on_host = max(1, _VALUES_PER_DRAW // math.prod(shape[1:])), Posterior(*map(_on_host, posterior))
    parts = [
        bounds_or_cap._release(random, jax.tree.map(operator.itemgetter(slice(start, start + rows)), on_host))
        for start in range(0, shape[0], rows)
    ]
    whole: Sample = jax.tree.map(lambda *fields: jnp.asarray(np.concatenate(fields)), *parts)
    return whole


def _on_host(field: Any) -> Any:
    return None if field is None else np.asarray(field)


def sample(key: jax.Array, posterior: Posterior, limits: Limits | None = None) -> Sample:
    """A differentiable draw, for training. It gives no guarantee: `release` is the private one.

    Without `limits`, z is Gaussian and pi is Dirichlet over the K components given. A component with
    `log_alpha = -inf` is masked, and gets `log_pi = -inf`.

    With `limits`, the draw is distributed as `release(posterior, limits)` is, so a model trains under the
    noise that it will meet. `Bounds` clip the posterior first, as `clip_posterior` does. A `Cap` reads only
    each mean's direction; the angle from it is one of 4,096 equally likely quantiles of a release's angle.

    >>> import jax.numpy as jnp
    >>> from nvdp_jax import Cap
    >>> def loss(mean):
    ...     posterior = Posterior(mean, log_std=jnp.zeros_like(mean))
    ...     return sample(jax.random.key(0), posterior, Cap(slots=1, dim=8, epsilon=4.0)).z[..., 0].mean()
    >>> jax.jit(jax.grad(loss))(jnp.ones((5, 1, 8))).shape
    (5, 1, 8)

    Args:
        key: A JAX random key.
        posterior: [..., K, d], with any leading axes.
        limits: A `Bounds` or a `Cap`. Under `jit`, close over it or make it a static argument.

    Returns:
        z[..., K, d] in float32 or wider, and log_pi[..., K] if the posterior and the limits have weights.

    Raises:
        ValueError: If the posterior's shapes disagree with each other or with `limits`.
    """
    if limits is None:
        return reparameterised(key, widen(posterior))
    check_limits(limits)
    check_size(posterior, slots=limits.slots, dim=limits.dim)
    return limits._sampler()(key, limits._clip(posterior))


def certified_epsilon(bounds_or_cap: Limits, *, delta: float, releases: int = 1) -> float:
    """The epsilon of `release` for one row, rounded up. Any two inputs are neighbours.

    A `Cap` is pure DP, so `delta` may be 0 and changes nothing. A box with fixed `std` and `alpha` is a
    Gaussian mechanism and gets its tight curve (arXiv 1805.06530). Any other box gets a bound on the Rényi
    divergence, converted at the best order (arXiv 2004.00010), which is infinite for `published_bounds`. The
    samplers behind `release` have tails without end, so no part of `delta` goes to a missing tail.

    The certificate says nothing about the rows that the network was trained on.

    >>> from nvdp_jax import Bounds
    >>> round(certified_epsilon(Bounds(slots=1, dim=8, mean_norm=0.5), delta=1e-5), 3)
    4.377

    Args:
        bounds_or_cap: The `Bounds` or `Cap` that `release` is given.
        delta: The probability allowed beyond the epsilon bound.
        releases: How many times the same row is released, each time with fresh noise.
    """
    releases = checks.integer("releases", releases)
    check_limits(bounds_or_cap)
    if not bounds_or_cap._pure or checks.non_negative("delta", delta) > 0:
        delta = checks.probability("delta", delta)
    return bounds_or_cap._epsilon(delta=delta, releases=releases)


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
