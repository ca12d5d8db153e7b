"""Taking the secrets out of a state, and putting new ones in."""

import copy
import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, Self, dataclass_transform

import jax
import numpy as np
from flax import serialization, struct

from dp_jax._mechanism import saving_guard

PyTree = Any

# Every field that holds a secret has one of these names, by which a flattened copy is recognised.
_SECRET_FIELDS = ("secret_noise_key", "secret_last_noise", "secret_window_sum")


@dataclass_transform(frozen_default=True, field_specifiers=(struct.field,))
class Secret:
    """A part of a state that would void the guarantee if it were saved or shown.

    A subclass is a pytree laid out as a `flax.struct.PyTreeNode` is, but it objects to being saved.
    """

    _child_names: ClassVar[tuple[str, ...]]
    _static_names: ClassVar[tuple[str, ...]]

    def __init_subclass__(cls) -> None:
        fields = dataclasses.fields(dataclasses.dataclass(frozen=True)(cls))  # type: ignore[arg-type]
        cls._child_names = tuple(field.name for field in fields if field.metadata.get("pytree_node", True))
        cls._static_names = tuple(field.name for field in fields if field.name not in cls._child_names)
        jax.tree_util.register_pytree_with_keys(cls, cls._flatten_with_keys, cls._unflatten, cls._flatten)
        serialization.register_serialization_state(cls, cls._to_state_dict, cls._from_state_dict)

    def erased(self) -> Self:
        """A copy without the secrets, for `without_secrets`."""
        raise NotImplementedError

    def renewed(self) -> Self:
        """A copy with new secrets, for `reseed`."""
        raise NotImplementedError

    def shared(self, from_first_process: Callable[[Any], Any]) -> Self:
        """A copy with process 0's secrets, for `replicate`."""
        return self

    def secrets(self) -> list[str]:
        """The names of the fields that hold a secret now. Orbax also fills them with names and options."""
        leaves = {name: jax.tree.leaves(getattr(self, name, None)) for name in _SECRET_FIELDS}
        return [name for name in leaves if any(isinstance(x, jax.Array | np.ndarray) for x in leaves[name])]

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)  # type: ignore[type-var]

    def _children(self) -> dict[str, PyTree]:
        return {name: getattr(self, name) for name in self._child_names}

    def _flatten(self) -> tuple[list[PyTree], tuple[Any, ...]]:
        return [*self._children().values()], tuple(getattr(self, name) for name in self._static_names)

    def _flatten_with_keys(self) -> tuple[list[tuple[Any, PyTree]], tuple[Any, ...]]:
        if held := self.secrets():
            saving_guard.check_listing(has_key="secret_noise_key" in held)
        children, static = self._flatten()
        return [*zip(map(jax.tree_util.GetAttrKey, self._child_names), children, strict=True)], static

    @classmethod
    def _unflatten(cls, static: tuple[Any, ...], children: Iterable[PyTree]) -> Self:
        return cls(**dict(zip(cls._child_names + cls._static_names, (*children, *static), strict=True)))

    def _to_state_dict(self) -> dict[str, Any]:
        if self.secrets():
            saving_guard.warn("flax.serialization")
        return serialization.to_state_dict(self._children())

    def _from_state_dict(self, stored: dict[str, Any]) -> Self:
        return self.replace(**serialization.from_state_dict(self._children(), stored))

    def __getstate__(self) -> dict[str, Any]:
        if self.secrets():
            saving_guard.warn("pickle")
        return vars(self)

    # Without these two, a copy in memory would go through `__getstate__`.
    def __copy__(self) -> Self:
        return self.replace()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self.replace(**copy.deepcopy(self._children(), memo))


def require_present(value: PyTree, remedy: str = "dp_jax.reseed") -> None:
    if value is None:
        raise ValueError(f"this state's secrets were removed; call {remedy}(state) before the next step")


def without_secrets(state: PyTree) -> PyTree:
    """A copy of a state that is safe to save: no key, no memory of earlier noise, no unfinished window.

    `state` is any pytree that holds our states; one that was flattened into dictionaries is refused.
    Updating from the copy raises until `reseed`. Orbax refuses a state that still has its key, and
    `flax.serialization`, `nnx.state` and pickle warn of any secret.
    """
    return map_secrets(lambda secret: secret.erased(), state)


def reseed(state: PyTree) -> PyTree:
    """A copy of a state with a new key, no memory of earlier noise and an empty window.

    Records that were already used must not be replayed: that would be a second use. For a restored
    state of a `Plan`, call `Plan.resume` instead.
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
