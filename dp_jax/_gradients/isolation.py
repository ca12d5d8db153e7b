"""Summing what each example gives, so that no example can change what another gives.

`jax.vmap` promises that its lanes are independent, but the compiled program does not keep the promise for
values that are not finite: one example's NaN can spoil every lane. So a pass over a microbatch counts only if
it is finite throughout, or if all its lanes hold one example. Otherwise its examples are tried again in
smaller groups, with copies of one of them in the remaining lanes.

Every pass runs the same compiled loop body, and an example never leaves its lane. Its result is therefore the
same, bit for bit, in whichever pass it counts. That matters because rounding can flip a threshold.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core

from dp_jax._gradients import clipping, microbatches, nan_watch
from dp_jax._sharding import mesh_axes

PyTree = Any
PerExample = Callable[[PyTree], tuple[PyTree, PyTree]]  # example -> (contribution, aux)
Add = Callable[[PyTree, PyTree, jax.Array], PyTree]  # (total, contributions[B, ...], keep[B]) -> total


class _RetryState(NamedTuple):
    total: PyTree
    aux: PyTree
    pending: jax.Array  # bool[B]: the examples that no pass has settled yet
    width: jax.Array  # how many lanes the next pass takes, starting at the first pending one


def isolated_sum(
    per_example: PerExample,
    add: Add,
    total: PyTree,
    batch: PyTree,
    mask: jax.Array,
    *,
    microbatch_size: int | None = None,
    masked_need_aux: bool = True,
) -> tuple[PyTree, PyTree]:
    """Adds each unmasked example's contribution to `total`. Returns the new total and every example's aux.

    A batch that is finite throughout takes one pass. One bad example among B takes about 3 log2(B) more, and
    a batch of nothing but bad examples takes 2 B.

    Args:
        per_example: Maps one example, without a batch axis, to its contribution and its aux.
        add: Adds the contributions marked by `keep` to a total. The others may hold anything.
        total: What to start from.
        batch: Arrays with a leading axis of B examples.
        mask: bool[B]; True on the examples that count.
        microbatch_size: How many examples share a pass; by default, all of them.
        masked_need_aux: If False, masked examples are never read, and their aux is zero.
    """

    def add_microbatch(total: PyTree, examples: PyTree, keep: jax.Array) -> tuple[PyTree, PyTree]:
        wanted = jnp.ones_like(keep) if masked_need_aux else keep
        return _add_microbatch(per_example, add, total, examples, keep, wanted)

    total = mesh_axes.local_copy(total, (total, batch, mask))
    return microbatches.fold(add_microbatch, total, batch, mask, microbatch_size)


def _add_microbatch(
    per_example: PerExample, add: Add, total: PyTree, examples: PyTree, keep: jax.Array, wanted: jax.Array
) -> tuple[PyTree, PyTree]:
    size = len(keep)
    if not size:
        return total, jax.vmap(per_example)(examples)[1]
    try:
        program, shapes = jax.make_jaxpr(jax.vmap(nan_watch.watched(per_example)), return_shape=True)(
            examples
        )
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError):  # outside `jit`, a loss may read values
        contributions, aux = _one_at_a_time(per_example, examples, size)
        return add(total, contributions, keep), aux
    (_, aux_shapes), _ = shapes

    def run(constants: list[Any], examples: PyTree, group: jax.Array) -> PyTree:
        inputs = jax.tree.leaves(only(group, examples))
        outputs = core.jaxpr_as_fun(program.replace(consts=constants))(*inputs)
        return jax.tree.unflatten(jax.tree.structure(shapes), outputs)

    @jax.custom_jvp
    def settle(constants: list[Any], total: PyTree, examples: PyTree, keep: Any, wanted: Any) -> PyTree:
        def one_pass(retry: _RetryState) -> _RetryState:
            group = retry.pending & (jnp.arange(size) < jnp.argmax(retry.pending) + retry.width)
            (contributions, aux), saw_nan = run(constants, examples, group)
            finite = jnp.isfinite(clipping.squared_norms(contributions)).all() & ~saw_nan.any()
            settled = finite | (group.sum() == 1)
            return _RetryState(
                total=add(retry.total, contributions, keep & group & settled),
                aux=_select_rows(group, aux, retry.aux),
                # Masked examples count for nothing, so they are not tried again.
                pending=retry.pending & jnp.where(settled, ~group, keep),
                width=jnp.where(settled, jnp.minimum(2 * retry.width, size), (retry.width + 1) // 2),
            )

        start = _RetryState(total, jax.tree.map(jnp.zeros_like, aux_shapes), wanted, jnp.int32(size))
        start = mesh_axes.local_copy(start, (constants, total, examples, keep))
        end = _repeat_while_pending(one_pass, start, (constants, examples))
        return end.total, end.aux

    @settle.defjvp
    def differentiate(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[PyTree, PyTree]:
        """A `while_loop` has no reverse-mode derivative, so the derivative is that of a single pass."""

        def single_pass(
            constants: list[Any], total: PyTree, examples: PyTree, keep: Any, wanted: Any
        ) -> PyTree:
            (contributions, aux), _ = run(constants, examples, wanted)
            return add(total, contributions, keep), aux

        return settle(*primals), jax.jvp(single_pass, primals, tangents)[1]

    return settle(list(program.consts), total, examples, keep, wanted)


def only(group: jax.Array, examples: PyTree) -> PyTree:
    """The examples of `group` in their own lanes, and the first of them in all the other lanes."""
    return _select_rows(group, examples, jax.tree.map(lambda x: jnp.asarray(x)[jnp.argmax(group)], examples))


def _select_rows(chosen: jax.Array, rows: PyTree, otherwise: PyTree) -> PyTree:
    return jax.tree.map(
        lambda x, other: jnp.where(jnp.expand_dims(chosen, range(1, x.ndim)), x, other), rows, otherwise
    )


def _repeat_while_pending(
    one_pass: Callable[[_RetryState], _RetryState], retry: _RetryState, other_inputs: PyTree
) -> _RetryState:
    if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((retry, other_inputs))):
        return jax.lax.while_loop(lambda retry: retry.pending.any(), one_pass, retry)
    while retry.pending.any():  # outside `jit`, `while_loop` would compile again at every call
        retry = one_pass(retry)
    return retry


def _one_at_a_time(per_example: PerExample, examples: PyTree, size: int) -> PyTree:
    results = [per_example(jax.tree.map(lambda x, lane=lane: x[lane], examples)) for lane in range(size)]
    return jax.tree.map(lambda *rows: jnp.stack(rows), *results)
