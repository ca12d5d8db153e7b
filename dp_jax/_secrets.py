"""Taking the secrets out of a state, and putting new ones in."""

from collections.abc import Callable
from typing import Any, Self

import jax
from flax import struct

PyTree = Any

# Every field that holds a secret has one of these names, by which a flattened copy is recognised.
_SECRET_FIELDS = ("secret_noise_key", "secret_last_noise", "secret_window_sum")


class Secret(struct.PyTreeNode):
    """A part of a state that would void the guarantee if it were saved or shown."""

    def erased(self) -> Self:
        raise NotImplementedError

    def renewed(self) -> Self:
        raise NotImplementedError

    def shared(self, from_first_process: Callable[[Any], Any]) -> Self:
        """A copy that all replicas have in common."""
        return self


def require_present(value: PyTree) -> None:
    if value is None:
        raise ValueError("this state's secrets were removed; call dp_jax.reseed(state) before the next step")


def without_secrets(state: PyTree) -> PyTree:
    """A copy of a state that is safe to save: no key, no last noise, no unfinished window.

    `state` is any pytree that holds our states; one that was flattened into dictionaries is refused.
    Updating from the copy raises until `reseed`.
    """
    return map_secrets(lambda secret: secret.erased(), state)


def reseed(state: PyTree) -> PyTree:
    """A copy of a state with a new key, no memory of earlier noise and an empty window.

    Records that were already used must not be replayed: that would be a second use.
    """
    return map_secrets(lambda secret: secret.renewed(), state)


def map_secrets(fn: Callable[[Secret], Secret], state: PyTree) -> PyTree:
    def is_secret(node: Any) -> bool:
        return isinstance(node, Secret)

    for keys, _ in jax.tree.leaves_with_path(state, is_leaf=is_secret):
        if any(field in jax.tree_util.keystr(keys) for field in _SECRET_FIELDS):
            raise ValueError(
                f"{jax.tree_util.keystr(keys)} is a secret in a flattened state; call without_secrets before "
                "nnx.state or to_state_dict, and reseed after restoring"
            )
    return jax.tree.map(lambda node: fn(node) if is_secret(node) else node, state, is_leaf=is_secret)
