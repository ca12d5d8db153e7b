"""256-bit keys from the operating system: new at every call, under `jit` and in every `vmap` lane."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from dp_jax._random import chacha
from dp_jax._random.host import HostRandom
from dp_jax._sharding import backends


def fresh_key(insecure_seed: int | None = None) -> jax.Array:
    """A uint32[8] key, which is secret unless a seed is given."""
    if jax.sharding.get_abstract_mesh().manual_axes:
        raise ValueError(
            "call init and reseed outside shard_map and pmap, then replicate the state: inside, each "
            "replica would get its own key and release the same gradients with different noise"
        )

    def draw() -> np.ndarray:
        return HostRandom(insecure_seed).words((chacha.KEY_WORDS,))

    root = at_each_call(draw, (chacha.KEY_WORDS,)) if insecure_seed is None else draw()
    return _lane_key(root, _lane.bind())


def at_each_call(read: Callable[[], np.ndarray], shape: tuple[int, ...]) -> Any:
    """The uint32 values that `read` gives when the code runs. Read while tracing, they would be constants."""
    if isinstance(_lane.bind(), jax.core.Tracer):
        backends.cpu_device()  # without one, the callback would fail only when it runs
        return io_callback(read, jax.ShapeDtypeStruct(shape, jnp.uint32))
    return read()


@jax.jit
def _lane_key(root: jax.Array, lane: jax.Array) -> jax.Array:
    return chacha.keystream(root, jnp.full(3, lane), 1)[: chacha.KEY_WORDS, 0]


# The number of the current lane over all enclosing `vmap`s. It is a primitive because `custom_vmap` is
# skipped when no argument is batched, as in a sweep over learning rates from shared parameters.
_lane = Primitive("dp_jax_lane")


def _first_lane() -> jax.Array:
    return jnp.zeros((), jnp.uint32)


def _number_lanes(axis: Any, _operands: Any, _dimensions: Any) -> tuple[jax.Array, int]:
    return _lane.bind() * axis.size + jnp.arange(axis.size, dtype=jnp.uint32), 0


_lane.def_impl(_first_lane)
_lane.def_abstract_eval(lambda: jax.core.ShapedArray((), jnp.uint32))
mlir.register_lowering(_lane, mlir.lower_fun(_first_lane, multiple_results=False))
batching.fancy_primitive_batchers[_lane] = _number_lanes
