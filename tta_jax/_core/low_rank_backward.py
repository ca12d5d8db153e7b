"""A backward pass with fewer products, for a wide transformer.

The cotangents of an image's tokens lie near a space of few dimensions. So a frozen matrix multiplies a basis
of that space, and each token's result is mixed from those. The basis comes from the one example, and the
vector is clipped afterwards, so privacy does not depend on how good the approximation is.
"""

import math
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from dp_jax._shared import bind, inline_jit_calls, widen
from tta_jax._core.parameters import PyTree

Gradient = Callable[[PyTree], tuple[PyTree, jax.Array]]  # from one example to its vector and its logits

_LEAST_WIDTH = 768  # of a matrix. For a narrower one, finding the basis costs much of what it saves
_LEAST_TOKENS = 128
_TOKENS_PER_DIMENSION = 6
_RIDGE = 1e-4  # keeps the fit finite when basis vectors repeat


def approximated(gradient: Gradient) -> Gradient:
    """`gradient`, with low-rank products wherever they pay and the logits do not depend on them."""

    def rewritten(example: PyTree) -> tuple[PyTree, jax.Array]:
        program, shapes = jax.make_jaxpr(gradient, return_shape=True)(example)
        jaxpr = inline_jit_calls(program.jaxpr)
        values = dict(
            zip([*jaxpr.constvars, *jaxpr.invars], [*program.consts, *jax.tree.leaves(example)], strict=True)
        )

        def read(atom: Any) -> Any:
            return atom.val if isinstance(atom, core.Literal) else values[atom]

        if not (chosen := _backward_products(jaxpr)):
            warnings.warn(
                f"the gradients stay exact, because the model multiplies no matrix of {_LEAST_WIDTH} by "
                f"{_LEAST_WIDTH} or more with {_LEAST_TOKENS} or more tokens",
                stacklevel=2,
            )
        for position, equation in enumerate(jaxpr.eqns):
            operands = [*map(read, equation.invars)]
            results = [_low_rank(equation, *operands)] if position in chosen else bind(equation, *operands)
            values.update(zip(equation.outvars, results, strict=True))
        return jax.tree.unflatten(jax.tree.structure(shapes), map(read, jaxpr.outvars))

    return rewritten


def _backward_products(jaxpr: Any) -> set[int]:
    """The positions of the products of many tokens and a shared matrix that the last output does not need."""
    from_example, needed = set(jaxpr.invars), set(_variables(jaxpr.outvars[-1:]))
    for equation in jaxpr.eqns:
        if from_example.intersection(_variables(equation.invars)):
            from_example.update(equation.outvars)
    chosen = set()
    for position, equation in reversed([*enumerate(jaxpr.eqns)]):
        if needed.intersection(equation.outvars):
            needed.update(_variables(equation.invars))
        elif _suits(equation) and equation.invars[1] not in from_example:
            chosen.add(position)
    return chosen


def _variables(atoms: list[Any]) -> list[Any]:
    return [atom for atom in atoms if not isinstance(atom, core.Literal)]


def _suits(equation: Any) -> bool:
    if equation.primitive.name != "dot_general":
        return False
    tokens, matrix = (atom.aval.shape for atom in equation.invars)
    (summed, _), (batch, _) = equation.params["dimension_numbers"]
    is_plain = tuple(summed) == (len(tokens) - 1,) and len(matrix) == 2 and not batch
    return is_plain and min(matrix) >= _LEAST_WIDTH and _LEAST_TOKENS <= math.prod(tokens[:-1]) <= min(matrix)


def _low_rank(equation: Any, tokens: jax.Array, matrix: jax.Array) -> jax.Array:
    (_, summed), _ = equation.params["dimension_numbers"]
    weights, basis = factors(widen(tokens).reshape(-1, tokens.shape[-1]))
    plain = equation.replace(params=equation.params | {"dimension_numbers": (((1,), summed), ((), ()))})
    (products,) = bind(plain, basis.astype(tokens.dtype), matrix)
    return (weights @ products).astype(products.dtype).reshape(equation.outvars[0].aval.shape)


def factors(rows: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Weights [T, R] and a basis [R, D] whose product is near `rows` [T, D], and has the same sum of rows.

    The basis is the longest rows and the sum of all, and the weights are fitted by least squares. The sum is
    kept because the gradient of a bias is one.
    """
    count = len(rows)
    _, longest = jax.lax.top_k(jnp.sum(rows**2, axis=1), count // _TOKENS_PER_DIMENSION - 1)
    basis = jnp.concatenate([rows.sum(axis=0)[None], rows[longest]])
    lengths = jnp.linalg.norm(basis, axis=1)
    basis /= jnp.where(lengths > 0, lengths, 1)[:, None]
    gram = basis @ basis.T + _RIDGE * jnp.eye(len(basis))
    weights = rows @ basis.T @ _inverse(gram)
    wanted_sum = jnp.zeros_like(lengths).at[0].set(lengths[0])
    return weights + (wanted_sum - weights.sum(axis=0)) / count, basis


def _inverse(matrix: jax.Array) -> jax.Array:
    """Of a positive definite matrix, by Gauss-Jordan elimination, which then needs no pivoting.

    On a CPU, `jnp.linalg` calls OpenBLAS, whose threads spin afterwards and take cores from XLA's.
    """
    size = len(matrix)

    def eliminate(column: jax.Array, table: jax.Array) -> jax.Array:
        row = table[column] / table[column, column]
        return (table - jnp.outer(table[:, column], row)).at[column].set(row)

    return jax.lax.fori_loop(0, size, eliminate, jnp.hstack([matrix, jnp.eye(size)]))[:, size:]
