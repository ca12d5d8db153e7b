"""The private parts that our other packages may use. They import nothing else that is private."""

from dp_jax._gradients.clipping import clip_and_sum, squared_norms, weighted_sum, widen
from dp_jax._gradients.ghost_norms import factored
from dp_jax._gradients.isolation import isolated_sum
from dp_jax._gradients.microbatches import check_microbatch_size, checked_mask
from dp_jax._gradients.tracing import bind, inline_jit_calls, values_of
from dp_jax._mechanism.gaussian import deviation_of_sum
from dp_jax._mechanism.secret_state import Secret, require_present
from dp_jax._random.host import HostRandom, Shape
from dp_jax._random.normal_noise import grid
from dp_jax._sharding.backends import cpu_device
from dp_jax._sharding.mesh_axes import local_copy, with_automatic_axes

__all__ = [
    "HostRandom",
    "Secret",
    "Shape",
    "bind",
    "check_microbatch_size",
    "checked_mask",
    "clip_and_sum",
    "cpu_device",
    "deviation_of_sum",
    "factored",
    "grid",
    "inline_jit_calls",
    "isolated_sum",
    "local_copy",
    "require_present",
    "squared_norms",
    "values_of",
    "weighted_sum",
    "widen",
    "with_automatic_axes",
]
