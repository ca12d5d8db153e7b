"""Parameters under the names that their file gives them, which need not say what they are."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, Self

import jax


class Roles(NamedTuple):
    """What a model's graph shows about its tensors."""

    adapted_by_default: frozenset[str]
    head_bias: str | None
    has_batch_norm: bool  # folded or not
    statistics: frozenset[str]  # the stored means and variances of batch norms


@jax.tree_util.register_pytree_with_keys_class
class NamedTensors(dict[str, Any]):
    """A flat dictionary of arrays, which keeps its order and its `roles` under JAX's transformations."""

    def __init__(self, tensors: Mapping[str, Any] | Iterable[tuple[str, Any]], roles: Roles) -> None:
        super().__init__(tensors)
        self.roles = roles

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], tuple[tuple[str, ...], Roles]]:
        return [(jax.tree_util.DictKey(name), value) for name, value in self.items()], (
            tuple(self),
            self.roles,
        )

    @classmethod
    def tree_unflatten(cls, structure: tuple[tuple[str, ...], Roles], values: Iterable[Any]) -> Self:
        names, roles = structure
        return cls(zip(names, values, strict=True), roles)
