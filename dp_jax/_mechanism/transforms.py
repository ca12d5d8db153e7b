"""The optax transforms: from per-example gradients to one clipped, noisy mean."""

import itertools
import math
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import optax
from flax import struct

from dp_jax._gradients import clipping, groups
from dp_jax._gradients.clipping import ClippedSum
from dp_jax._gradients.groups import ClipGroups, Group
from dp_jax._mechanism import buffered_toeplitz, secret_state, wrapper_guard
from dp_jax._mechanism.gaussian import ClipOnly, Gaussian
from dp_jax._random import fresh_keys, normal_noise
from dp_jax._sharding import mesh_axes

PyTree = Any
Shapes = tuple[tuple[int, ...], ...]


class ClippedMeanState(struct.PyTreeNode):
    shapes: Shapes = struct.field(pytree_node=False)


class PrivateMeanState(secret_state.Secret):
    secret_noise_key: jax.Array | None = struct.field(repr=False)
    # The noise's buffers lie end to end here. Saved states hold this name and shape, so both must stay.
    secret_last_noise: jax.Array | None = struct.field(repr=False)
    shapes: Shapes = struct.field(pytree_node=False)
    mechanism: Gaussian = struct.field(pytree_node=False)
    # True while each of several processes may still hold a key of its own; `replicate` clears it.
    may_differ: bool = struct.field(pytree_node=False, default=False)

    def erased(self) -> Self:
        return self.replace(secret_noise_key=None, secret_last_noise=None)

    def renewed(self) -> Self:
        size = sum(map(math.prod, self.shapes))
        buffers = len(buffered_toeplitz.of(self.mechanism.correlation).decays)
        return self.replace(
            secret_noise_key=fresh_keys.fresh_key(self.mechanism.insecure_seed),
            secret_last_noise=jnp.zeros(buffers * size, jnp.float32) if buffers else None,
            may_differ=jax.process_count() > 1,
        )

    def shared(self, from_first_process: Callable[[Any], Any]) -> Self:
        return jax.tree.map(from_first_process, self).replace(may_differ=False)

    def secrets(self) -> list[str]:
        return super().secrets() if self.mechanism.insecure_seed is None else []


def private_mean(gaussian: Gaussian) -> optax.GradientTransformation:
    """Clips each example's gradient, sums, adds secret noise and divides by `gaussian.batch_size`.

    >>> import optax, dp_jax
    >>> mechanism = dp_jax.Gaussian.calibrate(4.0, delta=1e-6, clip_norm=1.0, batch_size=64)
    >>> tx = optax.chain(dp_jax.private_mean(mechanism), optax.sgd(0.1))

    `update` takes per-example gradients (a leading batch axis) or a `ClippedSum`, and returns float32 or
    wider. All its outputs together satisfy `gaussian.epsilon`. An example that is not finite counts as
    zero, and an empty batch gives pure noise. Prefer the `ClippedSum` of `clipped_grad`: under a bare
    `jax.vmap(jax.grad(loss))`, one example's NaN can spoil the others' gradients, which voids the guarantee.

    It must come first in a chain and never be wrapped. Each `init` draws a new key. Use each state
    once: two steps from one state have the same noise, and so reveal the difference of their gradients.
    """
    if not isinstance(gaussian, Gaussian):
        raise ValueError(f"private_mean needs a Gaussian, got {gaussian!r}; clipped_mean adds no noise")
    buffers = buffered_toeplitz.of(gaussian.correlation)

    def init(params: PyTree) -> PrivateMeanState:
        shapes = _checked_shapes(params, gaussian.clip_norm)
        return PrivateMeanState(
            secret_noise_key=None, secret_last_noise=None, shapes=shapes, mechanism=gaussian
        ).renewed()

    def mean(total: jax.Array, noise: jax.Array, group: Group) -> jax.Array:
        total = mesh_axes.whole(total)
        if deviation := gaussian.noise_multiplier * group.noise_unit:
            total = normal_noise.snap(total + deviation * noise.reshape(total.shape), deviation)
        return total / gaussian.batch_size

    def update(grads: PyTree, state: PrivateMeanState, params: PyTree = None) -> tuple[PyTree, Any]:
        secret_state.require_present(state.secret_noise_key)
        if state.mechanism != gaussian:
            raise ValueError("this state was made for another mechanism; call this transform's init")
        if state.may_differ:
            raise ValueError(
                "each process has a noise key of its own; call state = dp_jax.replicate(state, mesh) "
                "after init or reseed"
            )
        summed = _total(grads, state.shapes, gaussian.clip_norm)
        totals, structure = jax.tree.flatten(summed)
        # One flat draw for the whole tree: a key shared by tensors would give them equal noise.
        *cuts, size = itertools.accumulate(total.size for total in totals)
        key, noise = normal_noise.normal(state.secret_noise_key, size)
        next_state = state.replace(secret_noise_key=key)
        if state.secret_last_noise is not None:
            noise, held = buffered_toeplitz.correlate(buffers, noise, state.secret_last_noise)
            next_state = next_state.replace(secret_last_noise=held)
        means = map(mean, totals, jnp.split(noise, cuts), groups.of_leaves(gaussian.clip_norm, summed))
        return jax.tree.unflatten(structure, means), next_state

    return optax.GradientTransformation(init, update)


def clipped_mean(clip_only: ClipOnly) -> optax.GradientTransformation:
    """`private_mean` without the noise, and so without a guarantee."""
    if not isinstance(clip_only, ClipOnly):
        raise ValueError(f"clipped_mean needs a ClipOnly, got {clip_only!r}; private_mean adds the noise")

    def init(params: PyTree) -> ClippedMeanState:
        return ClippedMeanState(_checked_shapes(params, clip_only.clip_norm))

    def update(grads: PyTree, state: ClippedMeanState, params: PyTree = None) -> tuple[PyTree, Any]:
        total = _total(grads, state.shapes, clip_only.clip_norm)
        return jax.tree.map(lambda x: x / clip_only.batch_size, total), state

    return optax.GradientTransformation(init, update)


def _checked_shapes(params: PyTree, clip_norm: float | ClipGroups) -> Shapes:
    """What `init` keeps of the parameters. It raises on any misuse that it can see."""
    wrapper_guard.require_none()
    shapes = _shapes(params)
    groups.of_leaves(clip_norm, params)
    return shapes


def _shapes(tree: PyTree) -> Shapes:
    leaves = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, optax.MaskedNode))
    if any(isinstance(leaf, optax.MaskedNode) for leaf in leaves):
        raise ValueError(
            "private_mean and clipped_mean must not be wrapped in optax.masked or multi_transform: "
            "put them first in the chain, and freeze parameters before differentiating. For several clip "
            "norms, use dp_jax.ClipGroups"
        )
    if not leaves:
        raise ValueError("the parameter tree holds no arrays")
    return tuple(jnp.shape(leaf) for leaf in leaves)


def _total(grads: PyTree, shapes: Shapes, clip_norm: float | ClipGroups) -> PyTree:
    """The clipped sum of a `ClippedSum` or of per-example gradients. It raises on any misuse it can see."""
    if isinstance(grads, ClippedSum):
        _check_sum(grads, shapes, clip_norm)
        total = jax.tree.map(clipping.widen, grads.total)
    else:
        given = _shapes(grads)
        rows = given[0][:1]
        if not rows or given != tuple(rows + shape for shape in shapes):
            raise ValueError(
                f"expected per-example gradients, with a leading batch axis on the shapes {shapes}, got "
                f"{given}; use dp_jax.clipped_grad, and put this transform first"
            )
        total = clipping.clip_and_sum(grads, clip_norm)
    if axes := mesh_axes.varying_axes(total):
        raise ValueError(f"sum the ClippedSum over the mesh axes {sorted(axes)} with jax.lax.psum first")
    return total


def _check_sum(clipped: ClippedSum, shapes: Shapes, clip_norm: float | ClipGroups) -> None:
    if clipped.clip_norm != clip_norm:
        raise ValueError(
            f"the gradients were clipped to {clipped.clip_norm} but this clip_norm is {clip_norm}; "
            "give clipped_grad and the transform the same mechanism"
        )
    if clipping.was_rescaled(clipped):
        raise ValueError(
            "this ClippedSum may have been scaled after clipping; combine sums only with "
            "jax.tree.map(jnp.add, a, b), and put private_mean or clipped_mean first in the chain"
        )
    if _shapes(clipped.total) != shapes:
        raise ValueError(f"the ClippedSum has shapes {_shapes(clipped.total)}, but init saw {shapes}")
