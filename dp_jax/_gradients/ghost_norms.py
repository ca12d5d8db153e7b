"""Ghost clipping: the norms and sums of per-example gradients that are never written out.

A dense layer's gradient is a sum of outer products, one for each token that it sees, and an embedding's is
zero outside a few rows. Both show in the traced program, so any model gains without declaring its layers.
The clipped sum is then one product of the factors, as in book-keeping (Bu et al., arXiv 2210.00038).
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from dp_jax._gradients import tracing

PyTree = Any
_LEAST_SIZE = 1024  # a smaller gradient is quicker to write out
_EPSILON = 2.0**-23  # twice the relative error of one operation in float32
_UNDERFLOW = 2.0**-100  # times `_EPSILON`, it is more than a product can lose by underflow


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class OuterProduct:
    """The gradient `left[:, None] * values`.

    `left` is always finite, and its L1 norm is 1 or 0, so its squares cannot underflow. If the gradient is
    not finite, `values` shows that.
    """

    left: jax.Array
    values: jax.Array

    def squared_norms(self) -> jax.Array:
        return jnp.sum(self.left**2, axis=1) * jnp.sum(self.values**2, axis=1)

    def total(self, weighted: jax.Array, keep: jax.Array) -> jax.Array:
        return jnp.matmul(self.left.T, weighted, precision="highest")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TokenProducts:
    """The gradient `left.T @ values`, whose factors each have a row for each token."""

    left: jax.Array
    values: jax.Array

    def squared_norms(self) -> jax.Array:
        """A bound from above: the sum of the product of two Gram matrices, and all that rounding can take.

        The terms can cancel, so without the second part the norm could come out as zero for a long gradient.
        """
        (left, left_error), (right, right_error) = map(_gram_and_error, (self.left, self.values))
        error = left_error * (jnp.abs(right) + right_error) + jnp.abs(left) * right_error
        error += 2 * self.left.shape[1] * _EPSILON * jnp.abs(left * right)  # that of the two sums below
        return (left * right + error).sum(axis=2).sum(axis=1)

    def total(self, weighted: jax.Array, keep: jax.Array) -> jax.Array:
        left = jnp.where(keep[:, None, None], self.left, 0)
        return jnp.einsum("bti,bto->io", left, weighted, precision="highest")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class EmbeddingRows:
    """The gradient of a table of `count` rows: `values` at the rows `index`, and zero elsewhere.

    The values of a repeated index are added up at its first place, so that the norm is right.
    """

    index: jax.Array
    values: jax.Array
    count: int = dataclasses.field(metadata={"static": True})

    def squared_norms(self) -> jax.Array:
        return jnp.sum(self.values**2, axis=(1, 2))

    def total(self, weighted: jax.Array, keep: jax.Array) -> jax.Array:
        return jax.ops.segment_sum(weighted.reshape(-1, weighted.shape[2]), self.index.ravel(), self.count)


def _gram_and_error(rows: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The inner products of rows [B, T, D], and a bound on the error of each, in any order of summation."""
    gram = jnp.matmul(rows, rows.mT, precision="highest")
    lengths = jnp.sqrt(jnp.diagonal(gram, axis1=1, axis2=2) + _UNDERFLOW)
    return gram, rows.shape[2] * _EPSILON * lengths[:, :, None] * lengths[:, None, :]


Factored = OuterProduct | TokenProducts | EmbeddingRows


def factored(gradient: Callable[[PyTree], tuple[PyTree, PyTree]]) -> Callable[..., Any]:
    """Wraps `example -> (gradient, aux)`, so that some of the gradient's leaves come back as `Factored`."""

    def wrapped(example: PyTree) -> tuple[PyTree, PyTree]:
        try:
            closed, shapes = jax.make_jaxpr(gradient, return_shape=True)(example)
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError):  # outside `jit`, a loss may read values
            return gradient(example)
        jaxpr = tracing.inline_jit_calls(closed.jaxpr)
        producers = {variable: equation for equation in jaxpr.eqns for variable in equation.outvars}
        count = len(jax.tree.leaves(shapes[0]))
        found = [_recipe(out, producers) if i < count else _whole(out) for i, out in enumerate(jaxpr.outvars)]
        outvars = [atom for atoms, _ in found for atom in atoms]
        # What made the whole gradients stays in the program, and the compiler drops it as unused.
        values = iter(tracing.values_of(outvars, closed.replace(jaxpr=jaxpr), example))
        leaves = [build(*(next(values) for _ in atoms)) for atoms, build in found]
        return jax.tree.unflatten(jax.tree.structure(shapes), leaves)

    return wrapped


_Recipe = tuple[Sequence[Any], Callable[..., Any]]  # values of the program, and what to make of them


def _whole(out: Any) -> _Recipe:
    return [out], lambda value: value


def _recipe(out: Any, producers: dict[Any, Any]) -> _Recipe:
    """The factors of the gradient `out` if it is a product or a scatter, or else `out` itself."""

    def produced_by(atom: Any, name: str) -> Any:
        equation = None if isinstance(atom, core.Literal) else producers.get(atom)
        return equation if equation is not None and equation.primitive.name == name else None

    shape = out.aval.shape
    if len(shape) != 2 or math.prod(shape) < _LEAST_SIZE or out.aval.dtype != jnp.float32:
        return _whole(out)
    if any(out.aval.sharding.spec):  # split over explicit mesh axes
        return _whole(out)
    flip = produced_by(out, "transpose")
    if product := produced_by(flip.invars[0] if flip else out, "dot_general"):
        order = -1 if flip and tuple(flip.params["permutation"]) == (1, 0) else 1
        summed, (batch, _) = product.params["dimension_numbers"]
        operands, summed = product.invars[::order], summed[::order]
        if not batch and all(atom.aval.ndim == len(summed[0]) + 1 for atom in operands):
            tokens = operands[0].aval.size // shape[0]
            if tokens == 1:
                return operands, _outer
            if 0 < tokens * sum(shape) <= math.prod(shape) / 2:  # or the Gram matrices would cost more
                return operands, lambda *both: TokenProducts(*map(_by_token, both, summed))
    if scatter := produced_by(out, "scatter-add"):
        start, index, values = scatter.invars
        zeros, numbers = produced_by(start, "broadcast_in_dim"), scatter.params["dimension_numbers"]
        from_zero = zeros and isinstance(zeros.invars[0], core.Literal) and zeros.invars[0].val == 0
        by_rows = numbers == jax.lax.ScatterDimensionNumbers((values.aval.ndim - 1,), (0,), (0,))
        if from_zero and by_rows and values.aval.shape[-1] == shape[1] and 0 < index.aval.size < shape[0]:
            clips = scatter.params["mode"] == jax.lax.GatherScatterMode.CLIP
            return [index, values], lambda index, values: _rows(index, values, shape[0], clips)
    return _whole(out)


def _outer(left: jax.Array, right: jax.Array) -> OuterProduct:
    left, right = left.ravel().astype(jnp.float32), right.ravel().astype(jnp.float32)
    size = jnp.abs(left).sum()
    return OuterProduct(jnp.where(jnp.isfinite(size), left / jnp.where(size > 0, size, 1), 0), right * size)


def _by_token(factor: jax.Array, token_axes: Sequence[int]) -> jax.Array:
    """A factor's rows, reflected so that the first holds all of their mean.

    The same reflection of both factors leaves their product as it is. Tokens are often much alike, and their
    Gram matrix would then be large throughout, as would the bound on its rounding.
    """
    rows = jnp.moveaxis(factor, token_axes, range(len(token_axes)))
    rows = rows.reshape(-1, rows.shape[-1]).astype(jnp.float32)
    normal = np.full(len(rows), len(rows) ** -0.5) - np.eye(1, len(rows))[0]
    normal = (normal / np.linalg.norm(normal)).astype(np.float32)
    return rows - 2 * normal[:, None] * jnp.matmul(normal, rows, precision="highest")


def _rows(index: jax.Array, values: jax.Array, count: int, clips: bool) -> EmbeddingRows:
    index = index.ravel().astype(jnp.int32) if index.dtype.itemsize < 4 else index.ravel()  # to hold `count`
    index = index.clip(0, count - 1) if clips else index
    first = jnp.argmax(index[:, None] == index, axis=1)  # of the tokens that share a row
    merged = jax.ops.segment_sum(values.reshape(index.size, -1), first, index.size)
    return EmbeddingRows(index, jnp.where(((index >= 0) & (index < count))[:, None], merged, 0), count)
