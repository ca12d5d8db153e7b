"""Summing several batches before one update."""

from collections.abc import Callable
from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp
from flax import struct

from dp_jax._shared import Secret, require_present

PyTree = Any
T = TypeVar("T")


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

    def add(
        self, part: PyTree, size: int, length: int, update: Callable[[Self], T], held: T
    ) -> tuple[Self, T]:
        """Adds the sum of a batch that counts as `size` towards the window's `length`.

        Returns an empty window and `update(full_window)` if that fills it, or the grown window and `held`.
        """
        require_present(self.secret_window_sum)
        grown = self.replace(
            secret_window_sum=jax.tree.map(jnp.add, self.secret_window_sum, part), filled=self.filled + size
        )
        return jax.lax.cond(
            grown.filled >= length, lambda: (self.renewed(), update(grown)), lambda: (grown, held)
        )
