"""Adaptation with a person in each slot: what their images give is averaged, and then clipped.

A batch of people passes through the model in chunks of a fixed number of images, so neither memory nor the
compiled program depends on anyone's number of images. Nor does another person's slot, window or randomness.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol, cast

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree

from dp_jax import _clipping
from tta_jax._adapter import Adapter, AdapterState, Rule
from tta_jax._model import Model

PyTree = Any


class SeparableRule(Rule, Protocol):
    """A private rule, whose `gather` is `each` and then `clipped`."""

    def each(self, model: Model, state: AdapterState, inputs: PyTree, keys: jax.Array) -> tuple[PyTree, ...]:
        """What each example gives before clipping, and the logits. `keys` is its public randomness."""

    def clipped(self, model: Model, state: AdapterState, rows: PyTree, keep: jax.Array) -> PyTree:
        """The sum of the rows kept, each clipped to the mechanism's norm."""


class Places(NamedTuple):
    """Where each image of a chunk belongs. Padding is in slot -1, and is never last."""

    slot: Any  # int32[M], within the batch
    image: Any  # int32[M], among its person's images
    last: Any  # bool[M]; True on a person's last image


class Pending(NamedTuple):
    """A batch so far. It has no noise yet, so it is a secret."""

    total: PyTree  # of the people who are complete, each clipped
    person: jax.Array  # the flat sum of the next person's images so far
    images: jax.Array  # how many that sum holds


def chunks(counts: Sequence[int], size: int) -> Iterator[Places]:
    """Lays out a batch of people, who have `counts` images, in chunks of `size`."""
    places = [
        (slot, image, image == count - 1) for slot, count in enumerate(counts) for image in range(count)
    ]
    places += [(-1, 0, False)] * (-len(places) % size)
    for slot, image, last in np.array(places, np.int32).reshape(-1, size, 3).swapaxes(1, 2):
        yield Places(slot, image, last.astype(bool))


@dataclasses.dataclass(frozen=True, eq=False)
class ByPerson:
    """`Adapter.step` for batches of `slots` people: `start`, then `add` for each chunk, then `finish`."""

    adapter: Adapter
    slots: int

    @property
    def _rule(self) -> SeparableRule:
        return cast(SeparableRule, self.adapter._rule)

    def start(self, state: AdapterState) -> Pending:
        zeros = self._rule.zeros(state.adapted)
        return Pending(zeros, ravel_pytree(zeros)[0], jnp.zeros((), jnp.int32))

    def add(
        self, params: PyTree, state: AdapterState, pending: Pending, inputs: PyTree, places: Places, mask: Any
    ) -> tuple[Pending, jax.Array]:
        """Also returns the chunk's logits. A masked or non-finite image is left out of its person's mean."""
        model = Model(self.adapter._apply_fn, params)
        keys = jax.vmap(jax.random.fold_in)(state.slot_keys(self.slots)[places.slot], places.image)
        rows, logits = self._rule.each(model, state, inputs, keys)
        flat = jax.vmap(lambda row: ravel_pytree(row)[0])(rows)
        usable = mask & jnp.isfinite(_clipping.squared_norms(flat))
        (person, count), means = jax.lax.scan(
            _mean, (pending.person, pending.images), (flat, usable, places.last)
        )
        _, unravel = ravel_pytree(jax.tree.map(lambda x: x[0], rows))
        part = self._rule.clipped(model, state, jax.vmap(unravel)(means), places.last)
        total = optax.tree.add(pending.total, optax.tree.cast_like(part, pending.total))
        return Pending(total, person, count), logits

    def finish(self, params: PyTree, state: AdapterState, pending: Pending) -> AdapterState:
        """Slots that nobody filled count as masked."""
        return self.adapter._absorb(Model(self.adapter._apply_fn, params), state, pending.total, self.slots)


def _mean(so_far: tuple[jax.Array, jax.Array], image: tuple[jax.Array, ...]) -> tuple[Any, jax.Array]:
    """One more image of a person, and their mean so far. Selects keep an overflow from the next person."""
    row, usable, last = image
    total, count = so_far[0] + jnp.where(usable, row, 0), so_far[1] + usable
    return (jnp.where(last, 0, total), jnp.where(last, 0, count)), total / jnp.maximum(count, 1)
