"""What is measured once, on the source model and the public reference images. It costs no privacy.

Networks differ a hundredfold in how far their parameters may move. So the step size comes from two probes of
the network itself, and not from a constant.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree

from tta_jax._core import class_scores
from tta_jax._core.parameters import Adapted
from tta_jax._core.per_example_model import PerExampleModel
from tta_jax._default.alignment import distance
from tta_jax._default.alignment.distance import Targets
from tta_jax._default.alignment.reference_images import ReferenceImages

_PROBE_NOISE = 0.01  # small enough for the logits to answer in proportion, and far above rounding
_FIRST_PROBE_STEP, _PROBE_STEP = 0.01, 0.1  # in units of 1 / fragility, and then of 1 / stiffness
_POWER_ITERATIONS = 3


class Calibration(NamedTuple):
    targets: Targets
    baseline: Adapted  # for each group, the mean direction of its reference images
    stiffness: jax.Array  # the most that the mean direction changes for a step of length 1
    fragility: jax.Array  # the logits' relative change for noise of deviation 1 on the parameters


def calibrate(model: PerExampleModel, source: Adapted, images: ReferenceImages) -> Calibration:
    observe, directions = (
        functools.partial(images.over_a_batch(function, model.apply_fn), model.params)
        for function in (distance.statistics, distance.direction)
    )
    first = images.batches[0]
    observed = [observe(source, batch) for batch in images.batches]
    layers, logits = jax.tree.map(lambda *parts: jnp.concatenate(parts), *observed)
    groups = jax.vmap(distance.groups)(logits)

    expected, spreads = _expected_and_spreads(groups, layers)
    targets = Targets(expected, spreads, optax.tree.ones_like(source))
    targets = targets._replace(units=_units(directions(source, first, targets)[0]))
    sums = [_sum_by_group(*directions(source, batch, targets)) for batch in images.batches]

    def moved(step: Adapted) -> Adapted:
        return optax.tree.add(source, optax.tree.mul(step, targets.units))

    def mean_direction(step: Adapted) -> Adapted:
        return jax.tree.map(lambda x: x.mean(axis=0), directions(moved(step), first, targets)[0])

    noise = optax.tree.scale(_PROBE_NOISE, optax.tree.random_like(jax.random.key(0), source))
    fragility = _relative_change(observed[0][1], observe(moved(noise), first)[1]) / _PROBE_NOISE
    start = jax.tree.map(lambda x: x.sum(axis=0) / len(observed[0][1]), sums[0])
    stiffness = _stiffness(mean_direction, start, _FIRST_PROBE_STEP / fragility)
    baseline = jax.tree.map(lambda *parts: _mean_by_group(groups, jnp.stack(parts).sum(axis=0)), *sums)
    return Calibration(targets, baseline, stiffness, fragility)


@jax.jit
def _expected_and_spreads(groups: jax.Array, layers: list[jax.Array]) -> tuple[list[jax.Array], jax.Array]:
    expected = [_mean_by_group(groups, groups.T @ layer) for layer in layers]
    variances = jnp.stack(
        [jnp.sum((layer - groups @ means) ** 2) for layer, means in zip(layers, expected, strict=True)]
    )
    # A layer that is the same in all the images gives no scale to measure by, so it is left out.
    varies = jnp.stack([jnp.ptp(layer, axis=0).any() for layer in layers])
    return expected, jnp.where(varies, jnp.sqrt(variances / len(groups)), jnp.inf)


@jax.jit
def _units(directions: Adapted) -> Adapted:
    """Shrinks the few parameters whose gradients would take most of the clip norm, and then oscillate."""
    energies, unravel = ravel_pytree(jax.tree.map(lambda x: jnp.mean(x**2, axis=0), directions))
    typical = jnp.nan_to_num(jnp.nanmedian(jnp.where(energies > 0, energies, jnp.nan)), nan=1.0)
    return unravel(((energies + typical) / (2 * typical)) ** -0.25)


@jax.jit
def _sum_by_group(directions: Adapted, logits: jax.Array) -> Adapted:
    groups = jax.vmap(distance.groups)(logits)
    return jax.tree.map(lambda x: jnp.tensordot(groups.T, x, 1), directions)


def _mean_by_group(groups: jax.Array, sums: jax.Array) -> jax.Array:
    """Least squares on the groups [N, G], with one more image in each that has the overall mean."""
    flat = sums.reshape(len(sums), -1)
    overall = flat.sum(axis=0) / len(groups)
    return jnp.linalg.solve(groups.T @ groups + jnp.eye(len(sums)), flat + overall).reshape(sums.shape)


def _relative_change(before: jax.Array, after: jax.Array) -> jax.Array:
    def size(logits: jax.Array) -> jax.Array:
        return jnp.sqrt(class_scores.class_logits(logits).var(axis=1).mean())

    return size(after - before) / size(before)


def _stiffness(mean_direction: Callable[[Adapted], Adapted], start: Adapted, length: jax.Array) -> jax.Array:
    """The largest curvature, by power iteration on finite differences, which any model allows."""
    change = start
    for _ in range(_POWER_ITERATIONS):
        along = distance.of_unit_length(change)
        change = optax.tree.sub(mean_direction(optax.tree.scale(length, along)), start)
        stiffness = jnp.abs(optax.tree.vdot(along, change)) / length
        length = _PROBE_STEP / stiffness
    return stiffness
