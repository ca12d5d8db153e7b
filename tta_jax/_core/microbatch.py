"""How many examples pass through a model at once, if the user has not said."""

import math

import jax
import jax.numpy as jnp

from _dp_nn.local_devices import LocalDevices
from tta_jax._core.parameters import PyTree, Shape

_PIXELS_IN_CPU_CACHE = 2 * 224 * 224


def fitting_cpu_cache(shape: Shape) -> int:
    """How many examples of this shape a CPU is fastest with. An image's two longest axes count its pixels."""
    return max(1, _PIXELS_IN_CPU_CACHE // max(1, math.prod(sorted(shape)[-2:])))


def size_for(batch: PyTree, chosen: int | None) -> int | None:
    """`chosen`, or else what fits a CPU's cache. An accelerator takes the whole batch, which is None."""
    if chosen or jax.default_backend() != "cpu":
        return chosen
    return LocalDevices().count * min(fitting_cpu_cache(jnp.shape(x)[1:]) for x in jax.tree.leaves(batch))
