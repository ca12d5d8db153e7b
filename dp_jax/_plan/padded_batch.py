"""A plan's batches, and the gradients of their records."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dp_jax._gradients import isolation
from dp_jax._gradients.clipped_grad import clipped_sum_and_aux
from dp_jax._mechanism.gaussian import Gaussian
from dp_jax._plan import used_once
from dp_jax._plan.poisson_sampling import DataSource
from dp_jax._random.host import HostRandom

PyTree = Any


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Batch:
    """One secret Poisson sample in S slots, from `Plan.batches`. Every array in it has S rows.

    Who is in it, and how many are, must stay secret.

    Attributes:
        data: The records, as [S, ...]; with `people`, as [S, max_rows, ...]. Padding is zeros.
        mask: bool[S], or bool[S, max_rows]. True marks what is not padding, which may be in any slot.
    """

    data: PyTree = dataclasses.field(repr=False)
    mask: Any = dataclasses.field(repr=False)
    _keys: Any = dataclasses.field(repr=False)
    _tickets: Any = dataclasses.field(repr=False)
    _plan: int = dataclasses.field(metadata={"static": True}, repr=False)


def lay_out(
    rows: DataSource, chosen: np.ndarray, *, slots: int, draw: int, plan: int, random: HostRandom
) -> Batch:
    """The rows `chosen`, where -1 is padding, in a multiple of `slots` slots. No record is ever dropped.

    Records go to random slots. Packed in order, one more record would move all later ones to other lanes,
    which need not round alike.
    """
    index = np.full((max(1, -(-len(chosen) // slots)) * slots, *chosen.shape[1:]), -1)
    index[random.permutation(len(index))[: len(chosen)]] = chosen
    keys, tickets = random.words((*index.shape, 2)), used_once.issue(random, len(index), draw, plan)
    return Batch(rows.take(index), index >= 0, keys, tickets, plan)


def gradient(
    loss_fn: Callable[..., Any],
    mechanism: Gaussian,
    plan: int,
    *,
    microbatch_size: int | None,
    has_aux: bool,
    with_key: bool,
    ghost_clipping: bool,
) -> Callable[[PyTree, Batch], Any]:
    def row_loss(params: PyTree, row: PyTree, words: jax.Array) -> tuple[jax.Array, PyTree]:
        if with_key:
            found = loss_fn(params, row, jax.random.wrap_key_data(words, impl="threefry2x32"))
        else:
            found = loss_fn(params, row)
        return found if has_aux else (found, None)

    def record_loss(params: PyTree, record: PyTree) -> tuple[jax.Array, PyTree]:
        data, words, kept = record
        if not kept.ndim:
            return row_loss(params, data, words)
        # Zeros may give a NaN that reaches the person's gradient, so their first row stands in for padding.
        losses, aux = jax.vmap(row_loss, (None, 0, 0))(params, *isolation.only(kept, (data, words)))
        return jnp.sum(losses, where=kept) / jnp.maximum(kept.sum(), 1), aux

    summed = clipped_sum_and_aux(
        record_loss,
        mechanism.clip_norm,
        microbatch_size=microbatch_size,
        ghost_clipping=ghost_clipping,
        masked_need_aux=False,
    )

    def fn(params: PyTree, batch: Batch) -> Any:
        if not isinstance(batch, Batch) or batch._plan != plan:
            raise ValueError(
                "take each batch from this plan's batches(): its epsilon holds only for its own Poisson "
                "samples. For batches of your own, use dp_jax.Gaussian with `uses`"
            )
        present = batch.mask if batch.mask.ndim == 1 else batch.mask[:, 0]
        clipped, aux = summed(params, (batch.data, batch._keys, batch.mask), present)
        clipped = dataclasses.replace(clipped, _ticket=jnp.sum(batch._tickets, axis=0, dtype=jnp.uint32))
        return (clipped, aux) if has_aux else clipped

    return fn
