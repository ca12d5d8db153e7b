"""How much each parameter matters on public data, for EATA's penalty."""

import functools
from collections.abc import Iterable

import jax
import jax.numpy as jnp
import optax

from dp_jax._shared import checked_mask, isolated_sum, weighted_sum
from tta_jax._core import class_scores, microbatch, parameters
from tta_jax._core.parameters import Adapted, PyTree, Selector
from tta_jax._core.per_example_model import ApplyFn, PerExampleModel


def fisher_information(
    apply_fn: ApplyFn,
    params: PyTree,
    batches: Iterable[PyTree],
    *,
    trainable: Selector | None = None,
    microbatch_size: int | None = None,
) -> PyTree:
    """The `fisher` for `eata`: shaped like `params`, with None for frozen parameters.

    It is the mean over `batches` of the squared gradient of a batch's mean cross-entropy against the
    model's own predictions. EATA's default `beta` suits batches of 64. No noise is added, so the
    batches must be public data and never the stream that is to be protected.
    """
    adapted = parameters.select(params, trainable)
    gradient = jax.jit(functools.partial(_mean_gradient, apply_fn, microbatch_size))
    total, count = optax.tree.zeros_like(adapted), 0
    for batch in batches:
        total = jax.tree.map(lambda t, g: t + g**2, total, gradient(params, adapted, batch))
        count += 1
    if not count:
        raise ValueError("fisher_information needs at least one batch")
    fisher = optax.tree.scale(1 / count, total)
    return jax.tree.map_with_path(lambda keys, _: fisher.get(jax.tree_util.keystr(keys)), params)


def _mean_gradient(
    apply_fn: ApplyFn, microbatch_size: int | None, params: PyTree, adapted: Adapted, batch: PyTree
) -> Adapted:
    model, mask = PerExampleModel(apply_fn, params), checked_mask(batch, None)

    def loss(point: Adapted, example: PyTree) -> jax.Array:
        log_p = jax.nn.log_softmax(class_scores.class_logits(model.logits(point, example)))
        return -log_p[jnp.argmax(log_p)]

    def add(total: Adapted, grads: Adapted, keep: jax.Array) -> Adapted:
        part = weighted_sum(grads, jnp.full(keep.shape, 1 / mask.size), keep)
        return optax.tree.add(total, optax.tree.cast_like(part, total))

    return isolated_sum(
        lambda example: (jax.grad(loss)(adapted, example), None),
        add,
        optax.tree.zeros_like(adapted),
        batch,
        mask,
        microbatch_size=microbatch.size_for(batch, microbatch_size),
    )[0]
