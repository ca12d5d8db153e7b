"""Summing several batches before one update."""

from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import struct

from dp_jax._shared import Secret, require_present
from tta_jax._core.parameters import PyTree


class Window(Secret):
    """The sum of the batches seen since the last update. It has no noise yet, so it is a secret."""

    secret_window_sum: PyTree = struct.field(repr=False)
    filled: jax.Array  # how many batches, or records, the sum holds
    # The sum's tree structure and shapes, from which it is rebuilt after `without_secrets`.
    layout: tuple[Any, tuple[jax.ShapeDtypeStruct, ...]] = struct.field(pytree_node=False)

    @classmethod
    def like(cls, total: PyTree) -> Self:
        leaves, structure = jax.tree.flatten(total)
        layout = structure, tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in leaves)
        return cls(None, jnp.zeros((), jnp.int32), layout).renewed()

    def erased(self) -> Self:
        return self.replace(secret_window_sum=None)

    def renewed(self) -> Self:
        structure, leaves = self.layout
        zeros = structure.unflatten(jnp.zeros(x.shape, x.dtype) for x in leaves)
        return self.replace(secret_window_sum=zeros, filled=jnp.zeros_like(self.filled))

    def including(self, part: PyTree, size: int) -> Self:
        """The window with the sum of one more batch, which counts as `size` towards its length."""
        require_present(self.secret_window_sum)
        total = jax.tree.map(jnp.add, self.secret_window_sum, part)
        return self.replace(secret_window_sum=total, filled=self.filled + size)
