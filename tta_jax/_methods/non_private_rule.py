"""The forms without privacy: each method as published, and the same with per-example clipping.

They keep running statistics of raw data and divide by the number of examples kept, so noise cannot make
them private. They hold a whole batch's gradients, because clipping needs that number first.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

import dp_jax
from dp_jax._shared import clip_and_sum, isolated_sum, local_copy, squared_norms, weighted_sum
from tta_jax._core import class_scores, microbatch
from tta_jax._core.adapter import AdapterState
from tta_jax._core.parameters import Adapted, PyTree
from tta_jax._core.per_example_model import PerExampleModel
from tta_jax._methods.method import FullMethod
from tta_jax._methods.private_rule import uphill

_MAX_CLASSES = 2**15  # EATA's average is allocated by `init`, before any logits are seen
_MAX_COSINE = 0.05
_COLLAPSED_ENTROPY = 0.2


class Pass(NamedTuple):
    """One pass over a batch, a row for each example."""

    grads: Adapted
    loss: jax.Array
    keep: jax.Array
    logits: jax.Array


class Average(NamedTuple):
    """A running mean over the examples kept: of predictions for EATA, of entropy for SAR."""

    value: jax.Array
    started: jax.Array

    def including(self, rows: jax.Array, keep: jax.Array) -> "Average":
        mean = _mean(rows, keep)
        mean = jnp.pad(mean, (0, self.value.size - mean.size)) if mean.ndim else mean
        value = jnp.where(self.started, 0.9 * self.value + 0.1 * mean, mean).astype(self.value.dtype)
        return Average(jnp.where(keep.any(), value, self.value), self.started | keep.any())


@dataclasses.dataclass(frozen=True, kw_only=True)
class NonPrivateRule:
    method: FullMethod
    optimizer: optax.GradientTransformation
    privacy: dp_jax.ClipOnly | None
    select: Callable[[PyTree], Adapted]
    microbatch_size: int | None

    def start(self, params: PyTree) -> tuple[Adapted, optax.OptState, Average]:
        adapted = self.select(params)
        average = Average(jnp.zeros(_MAX_CLASSES if self.method.diverse else ()), jnp.zeros((), bool))
        return adapted, self.optimizer.init(adapted), average

    def zeros(self, adapted: Adapted) -> tuple[Adapted, jax.Array]:
        return optax.tree.zeros_like(adapted), jnp.zeros((), jnp.int32)

    def gather(
        self, model: PerExampleModel, state: AdapterState, inputs: PyTree, mask: jax.Array
    ) -> tuple[PyTree, ...]:
        slots, average = (inputs, state.slot_keys(mask.size)), state.memory
        grads, _, keep, logits = self.score(model, state.adapted, slots, mask)
        if self.method.diverse:
            keep, average = _unlike_the_average(logits, keep, average)
        if self.method.rho is not None:
            point = uphill(state.adapted, _mean(grads, keep), self.method.rho)
            grads, loss, keep, _ = self.score(model, point, slots, keep)
            average = average.including(loss, keep)
        kept = keep.sum(dtype=jnp.int32)
        if self.privacy is None:
            return (weighted_sum(grads, jnp.ones(mask.size), keep), kept), average, logits
        grads = optax.tree.scale(mask.sum() / jnp.maximum(kept, 1), grads)
        return (clip_and_sum(grads, self.privacy.clip_norm, keep), kept), average, logits

    def score(self, model: PerExampleModel, point: Adapted, slots: PyTree, mask: jax.Array) -> Pass:
        def loss(adapted: Adapted, slot: PyTree) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
            value, keep, logits = self.method.evaluate(model, adapted, *slot)
            return value, (keep, logits)

        def per_example(slot: PyTree) -> tuple[Adapted, Pass]:
            gradient = jax.value_and_grad(loss, has_aux=True)
            (value, (keep, logits)), grads = gradient(local_copy(point, slot), slot)
            return grads, Pass(grads, value, keep, logits)

        size = microbatch.size_for(slots[0], self.microbatch_size)
        # Nothing is summed yet: the rows come back whole, as aux.
        _, rows = isolated_sum(per_example, lambda *_: None, None, slots, mask, microbatch_size=size)
        return rows._replace(keep=rows.keep & mask & jnp.isfinite(squared_norms(rows.grads)))

    def update(
        self, model: PerExampleModel, state: AdapterState, mean: tuple[Adapted, jax.Array]
    ) -> AdapterState:
        total, kept = mean
        divisor = jnp.maximum(kept, 1) if self.privacy is None else self.privacy.batch_size
        gradient = optax.tree.scale(1 / divisor, total)
        gradient = self.method.penalised(gradient, state.adapted, model.source(state.adapted))
        stepped = state.descend(self.optimizer, gradient)
        if self.privacy is None:  # the clip-only form steps even when nothing is kept
            stepped = optax.tree.where(kept > 0, stepped, state)
        if self.method.rho is None:
            return stepped
        adapted, optimizer, average = self.start(model.params)
        recovered = stepped.replace(adapted=adapted, optimizer=optimizer, memory=average)
        return optax.tree.where(
            state.memory.started & (state.memory.value < _COLLAPSED_ENTROPY), recovered, stepped
        )


def _mean(rows: PyTree, keep: jax.Array) -> PyTree:
    return weighted_sum(rows, jnp.ones(keep.shape) / jnp.maximum(keep.sum(), 1), keep)


def _unlike_the_average(logits: jax.Array, keep: jax.Array, average: Average) -> tuple[jax.Array, Average]:
    """EATA's second filter, which drops predictions that resemble those already learned from."""
    p = class_scores.probabilities(logits)
    if p.shape[1] > _MAX_CLASSES:
        raise ValueError(f"eata without privacy supports up to {_MAX_CLASSES} classes, got {p.shape[1]}")
    cosine = optax.cosine_similarity(p, average.value[None, : p.shape[1]], epsilon=1e-12)
    keep &= ~average.started | (jnp.abs(cosine) < _MAX_COSINE)
    return keep, average.including(p, keep)
