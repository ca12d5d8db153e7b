"""Adaptation with a person in each slot: what their images give is averaged, and then clipped.

A batch of people passes through the model in chunks of a fixed number of lanes. A person's slot decides their
lane, where their images follow one another. So nobody's number of images changes the compiled program, or
another person's slot, lane, window or randomness.
"""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree

from dp_jax._shared import isolated_sum, squared_norms
from tta_jax._core.adapter import Adapter, AdapterState
from tta_jax._core.parameters import PyTree
from tta_jax._core.per_example_model import PerExampleModel
from tta_jax._core.per_example_rule import PerExampleRule


class Places(NamedTuple):
    """Whose image is in each lane of a chunk. An idle lane is in slot -1, and is never last."""

    slot: Any  # int32[lanes], within the batch
    image: Any  # int32[lanes], among its person's images
    last: Any  # bool[lanes]; True on a person's last image


class Pending(NamedTuple):
    """The sums of a batch whose chunks have not all been added. They have no noise yet, so are secret."""

    total: PyTree  # of the people who are complete, each clipped
    sums: jax.Array  # [lanes, size]: the flat sum of what each lane's current person has given so far
    images: jax.Array  # [lanes]: how many images those sums hold


def chunks(counts: Sequence[int], lanes: int) -> Iterator[Places]:
    """Lays out a batch of people, who have `counts` images."""
    queues: list[list[tuple[int, int, bool]]] = [[] for _ in range(lanes)]
    for slot, count in enumerate(counts):
        queues[slot % lanes] += [(slot, image, image == count - 1) for image in range(count)]
    for places in itertools.zip_longest(*queues, fillvalue=(-1, 0, False)):
        slots, images, last = np.array(places, np.int32).T
        yield Places(slots, images, last.astype(bool))


@dataclasses.dataclass(frozen=True, eq=False)
class ByPerson:
    """`Adapter.step` for batches of `slots` people: `start`, then `add` for each chunk, then `finish`."""

    adapter: Adapter
    slots: int
    lanes: int

    @property
    def _rule(self) -> PerExampleRule:
        return cast(PerExampleRule, self.adapter._rule)

    def start(self, state: AdapterState) -> Pending:
        zeros = self._rule.zeros(state.adapted)
        sums = jnp.tile(ravel_pytree(zeros)[0], (self.lanes, 1))
        return Pending(zeros, sums, jnp.zeros(self.lanes, jnp.int32))

    def add(
        self, params: PyTree, state: AdapterState, pending: Pending, inputs: PyTree, places: Places, mask: Any
    ) -> tuple[Pending, jax.Array]:
        """Also returns the chunk's logits. A masked or non-finite image is left out of its person's mean."""
        model = PerExampleModel(self.adapter._apply_fn, params)
        keys = jax.vmap(jax.random.fold_in)(state.slot_keys(self.slots)[places.slot], places.image)

        def per_image(slot: PyTree) -> tuple[jax.Array, jax.Array]:
            contribution, logits = self._rule.per_slot(model, state)(slot)
            return ravel_pytree(contribution)[0].astype(pending.sums.dtype), logits

        def add_images(so_far: PyTree, contributions: jax.Array, keep: jax.Array) -> PyTree:
            usable = keep & jnp.isfinite(squared_norms(contributions))
            return so_far[0] + jnp.where(usable[:, None], contributions, 0), so_far[1] + usable

        (sums, images), logits = isolated_sum(
            per_image, add_images, (pending.sums, pending.images), (inputs, keys), mask
        )
        _, unravel = ravel_pytree(pending.total)
        means = jax.vmap(unravel)(sums / jnp.maximum(images, 1)[:, None])
        complete = self._rule.clip_and_sum(model, means, places.last)
        total = optax.tree.add(pending.total, optax.tree.cast_like(complete, pending.total))
        # `where`, not a product with the mask, so that one person's infinity cannot make the next one's NaN.
        sums, images = jnp.where(places.last[:, None], 0, sums), jnp.where(places.last, 0, images)
        return Pending(total, sums, images), logits

    def finish(self, params: PyTree, state: AdapterState, pending: Pending) -> AdapterState:
        """Slots that nobody filled count as masked."""
        model = PerExampleModel(self.adapter._apply_fn, params)
        return self.adapter._absorb(model, state, pending.total, self.slots)
