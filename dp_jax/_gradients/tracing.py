"""A traced function whose closed-over arrays are explicit, as JAX's custom rules need them to be."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax
from jax.extend import core

PyTree = Any


@dataclasses.dataclass(frozen=True, eq=False)
class TracedFunction:
    program: Any  # a closed jaxpr
    shapes: PyTree  # of the result

    @classmethod
    def of(cls, fn: Callable[[PyTree], PyTree], argument: PyTree) -> Self:
        return cls(*jax.make_jaxpr(fn, return_shape=True)(argument))

    @property
    def constants(self) -> list[Any]:
        """The arrays that the function closed over, such as a model's parameters."""
        return list(self.program.consts)

    def with_constants(self, constants: list[Any]) -> Self:
        return dataclasses.replace(self, program=self.program.replace(consts=constants))

    def __call__(self, argument: PyTree) -> PyTree:
        results = core.jaxpr_as_fun(self.program)(*jax.tree.leaves(argument))
        return jax.tree.unflatten(jax.tree.structure(self.shapes), results)
