"""Traced programs: making their constants explicit, flattening them, and reading values from inside."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
from jax.extend import core

PyTree = Any


@dataclasses.dataclass(frozen=True, eq=False)
class TracedFunction:
    """A traced function whose closed-over arrays are explicit, as JAX's custom rules need them to be."""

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


def values_of(atoms: Sequence[Any], program: Any, arguments: PyTree) -> list[Any]:
    """Runs a closed jaxpr, and returns any of its values in place of its results."""
    jaxpr = program.jaxpr
    jaxpr = jaxpr.replace(outvars=list(atoms), debug_info=jaxpr.debug_info._replace(result_paths=None))
    return core.jaxpr_as_fun(program.replace(jaxpr=jaxpr))(*jax.tree.leaves(arguments))


def bind(equation: Any, *operands: Any) -> list[Any]:
    """The results of one equation of a jaxpr."""
    with equation.ctx.manager:
        results = equation.primitive.bind(*operands, **equation.primitive.get_bind_params(equation.params))
    return list(results) if equation.primitive.multiple_results else [results]


def inline_jit_calls(jaxpr: Any) -> Any:
    """The same program without nested `jit` calls, which would hide the operations inside them."""
    equations: list[Any] = []

    def copy(inner: Any, arguments: Sequence[Any]) -> list[Any]:
        renamed = dict(zip(inner.invars, arguments, strict=True))

        def read(atoms: Sequence[Any]) -> list[Any]:
            return [atom if isinstance(atom, core.Literal) else renamed.get(atom, atom) for atom in atoms]

        for equation in inner.eqns:
            called = equation.params["jaxpr"] if equation.primitive.name == "jit" else None
            if called and not called.consts and not called.effects and _has_no_shardings(equation):
                results = copy(called.jaxpr, read(equation.invars))
            else:
                results = [core.Var(variable.aval) for variable in equation.outvars]
                equations.append(equation.replace(invars=read(equation.invars), outvars=results))
            renamed.update(zip(equation.outvars, results, strict=True))
        return read(inner.outvars)

    return jaxpr.replace(outvars=copy(jaxpr, jaxpr.invars), eqns=equations)


def _has_no_shardings(call: Any) -> bool:
    shardings = (*call.params["in_shardings"], *call.params["out_shardings"])
    return not any(isinstance(sharding, jax.sharding.Sharding) for sharding in shardings)
