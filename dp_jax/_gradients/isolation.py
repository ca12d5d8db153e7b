"""Summing what each example gives, so that no example can change what another gives.

`jax.vmap` promises that its lanes are independent, but the compiled program does not keep the promise for
values that are not finite: one example's NaN can spoil every lane. So a pass over a microbatch counts only if
it is finite throughout, or if all its lanes hold one example. Otherwise its examples are tried again in
smaller groups, with copies of one of them in the remaining lanes.

Every pass runs the same compiled loop body, and an example never leaves its lane. Its result is therefore the
same, bit for bit, in whichever pass it counts. That matters because rounding can flip a threshold.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from dp_jax._gradients import clipping, microbatches, nan_watch
from dp_jax._gradients.convolutions import shared_kernels
from dp_jax._gradients.convolutions.shared_kernels import Kernels
from dp_jax._gradients.tracing import TracedFunction
from dp_jax._sharding import mesh_axes

PyTree = Any
PerExample = Callable[[PyTree], tuple[PyTree, PyTree]]  # example -> (contribution, aux)
Add = Callable[[PyTree, PyTree, jax.Array], PyTree]  # (total, contributions[B, ...], keep[B]) -> total
_Shared = tuple[list[Any], Kernels]  # a traced function's constants, and the kernels prepared from them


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
    total = mesh_axes.local_copy(total, (total, batch, mask))
    if not len(mask):
        return total, jax.vmap(per_example)(batch)[1]
    try:
        traced = TracedFunction.of(per_example, jax.tree.map(lambda x: x[0], batch))
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError):  # outside `jit`, a loss may read values
        contributions, aux = _one_at_a_time(per_example, batch, len(mask))
        return add(total, contributions, mask), aux
    kernels = shared_kernels.prepared(traced)

    def add_microbatch(total: PyTree, examples: PyTree, keep: jax.Array) -> tuple[PyTree, PyTree]:
        wanted = jnp.ones_like(keep) if masked_need_aux else keep
        return _add_microbatch(traced, kernels, add, total, examples, keep, wanted)

    return microbatches.fold(add_microbatch, total, batch, mask, microbatch_size)


def _add_microbatch(
    traced: TracedFunction,
    kernels: Kernels,
    add: Add,
    total: PyTree,
    examples: PyTree,
    keep: jax.Array,
    wanted: jax.Array,
) -> tuple[PyTree, PyTree]:
    size = len(keep)
    empty_aux = jax.tree.map(
        lambda x: jnp.broadcast_to(jnp.zeros_like(x), (size, *x.shape)), traced.shapes[1]
    )

    @jax.custom_jvp
    def settle(shared: _Shared, total: PyTree, examples: PyTree, keep: Any, wanted: Any) -> PyTree:
        constants, kernels = shared
        watched = jax.vmap(nan_watch.watched(traced.with_constants(constants), kernels))

        def one_pass(examples: PyTree, retry: _RetryState) -> _RetryState:
            group = retry.pending & (jnp.arange(size) < jnp.argmax(retry.pending) + retry.width)
            (contributions, aux), saw_nan = watched(only(group, examples))
            finite = jnp.isfinite(clipping.squared_norms(contributions)).all() & ~saw_nan.any()
            settled = finite | (group.sum() == 1)
            return _RetryState(
                total=add(retry.total, contributions, keep & group & settled),
                aux=_select_rows(group, aux, retry.aux),
                # Masked examples count for nothing, so they are not tried again.
                pending=retry.pending & jnp.where(settled, ~group, keep),
                width=jnp.where(settled, jnp.minimum(2 * retry.width, size), (retry.width + 1) // 2),
            )

        start = _RetryState(total, empty_aux, wanted, jnp.int32(size))
        start = mesh_axes.local_copy(start, (constants, total, examples, keep))
        end = _repeat_while_pending(one_pass, examples, start, constants)
        return end.total, end.aux

    @settle.defjvp
    def differentiate(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[PyTree, PyTree]:
        """A `while_loop` has no reverse-mode derivative, so the derivative is that of one unwatched pass."""

        def single_pass(shared: _Shared, total: PyTree, examples: PyTree, keep: Any, wanted: Any) -> PyTree:
            contributions, aux = jax.vmap(traced.with_constants(shared[0]))(only(wanted, examples))
            return add(total, contributions, keep), aux

        return settle(*primals), jax.jvp(single_pass, primals, tangents)[1]

    return settle((traced.constants, kernels), total, examples, keep, wanted)


def only(group: jax.Array, examples: PyTree) -> PyTree:
    """The examples of `group` in their own lanes, and the first of them in all the other lanes."""
    return _select_rows(group, examples, jax.tree.map(lambda x: jnp.asarray(x)[jnp.argmax(group)], examples))


def _select_rows(chosen: jax.Array, rows: PyTree, otherwise: PyTree) -> PyTree:
    return jax.tree.map(
        lambda x, other: jnp.where(jnp.expand_dims(chosen, range(1, x.ndim)), x, other), rows, otherwise
    )


def _repeat_while_pending(
    one_pass: Callable[[PyTree, _RetryState], _RetryState],
    examples: PyTree,
    retry: _RetryState,
    constants: PyTree,
) -> _RetryState:
    def compiled_loop(examples: PyTree) -> _RetryState:
        return jax.lax.while_loop(
            lambda retry: retry.pending.any(), functools.partial(one_pass, examples), retry
        )

    if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((examples, retry, constants))):
        return _call_unbatched(compiled_loop, examples)
    while retry.pending.any():  # outside `jit`, `while_loop` would compile again at every call
        retry = one_pass(examples, retry)
    return retry


def _call_unbatched(fn: Callable[[PyTree], PyTree], examples: PyTree) -> PyTree:
    """`fn(examples)`, except that a caller's `vmap` over several batches of examples takes them in turn.

    Side by side, one batch's NaN could spoil another's retries. A `vmap` over anything else, such as the
    parameters of a sweep, stays parallel, since all its lanes hold the same examples.
    """
    traced = TracedFunction.of(fn, examples)
    if any(type(effect).__name__ == "ErrorEffect" for effect in traced.program.effects):
        return fn(examples)  # `checkify` cannot see into a custom rule, and refuses a batched loop anyway

    @jax.custom_batching.custom_vmap
    def call(constants: list[Any], examples: PyTree) -> PyTree:
        return traced.with_constants(constants)(examples)

    @call.def_vmap
    def batched_call(size: int, batched: list[Any], constants: list[Any], examples: PyTree) -> Any:
        def lane(index: jax.Array) -> PyTree:
            return call(
                *jax.tree.map(lambda x, mapped: x[index] if mapped else x, [constants, examples], batched)
            )

        def side_by_side(examples: PyTree) -> PyTree:
            return jax.vmap(call.fun, ([0 if mapped else None for mapped in batched[0]], None))(
                constants, examples
            )

        if any(jax.tree.leaves(batched[1])):
            results = jax.lax.map(lane, jnp.arange(size))
        else:
            results = _call_unbatched(side_by_side, examples)
        return results, jax.tree.map(lambda _: True, results)

    return call(traced.constants, examples)


def _one_at_a_time(per_example: PerExample, examples: PyTree, size: int) -> PyTree:
    results = [per_example(jax.tree.map(lambda x, lane=lane: x[lane], examples)) for lane in range(size)]
    return jax.tree.map(lambda *rows: jnp.stack(rows), *results)
