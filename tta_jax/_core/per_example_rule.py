"""What all private rules share: each example gives a vector of its own, which is clipped and then summed."""

import abc
import dataclasses
from collections.abc import Callable

import jax
import optax

import dp_jax
from dp_jax._shared import factored, isolated_sum
from tta_jax._core import low_rank_backward, microbatch
from tta_jax._core.adapter import AdapterState, Rule
from tta_jax._core.parameters import Adapted, PyTree
from tta_jax._core.per_example_model import PerExampleModel


@dataclasses.dataclass(frozen=True, kw_only=True)
class PerExampleRule(Rule):
    privacy: dp_jax.Gaussian
    select: Callable[[PyTree], Adapted]
    microbatch_size: int | None
    ghost_clipping: bool
    approximate_gradients: bool = False

    @abc.abstractmethod
    def contribution(
        self, model: PerExampleModel, state: AdapterState, example: PyTree, key: jax.Array
    ) -> tuple[PyTree, jax.Array]:
        """What one example gives before clipping, and its logits. `key` is its public randomness."""

    @abc.abstractmethod
    def clip_and_sum(self, model: PerExampleModel, contributions: PyTree, keep: jax.Array) -> PyTree:
        """The sum of the contributions kept, each clipped to the mechanism's norm."""

    def per_slot(self, model: PerExampleModel, state: AdapterState) -> low_rank_backward.Gradient:
        """`contribution` as a function of the pair of an example and its key, perhaps approximated."""

        def exact(slot: PyTree) -> tuple[PyTree, jax.Array]:
            return self.contribution(model, state, *slot)

        return low_rank_backward.approximated(exact) if self.approximate_gradients else exact

    def gather(
        self, model: PerExampleModel, state: AdapterState, inputs: PyTree, mask: jax.Array
    ) -> tuple[PyTree, ...]:
        per_example = self.per_slot(model, state)

        def add(total: PyTree, contributions: PyTree, keep: jax.Array) -> PyTree:
            return optax.tree.add(
                total, optax.tree.cast_like(self.clip_and_sum(model, contributions, keep), total)
            )

        total, logits = isolated_sum(
            factored(per_example) if self.ghost_clipping else per_example,
            add,
            self.zeros(state.adapted),
            (inputs, state.slot_keys(mask.size)),
            mask,
            microbatch_size=microbatch.size_for(inputs, self.microbatch_size),
        )
        return total, state.memory, logits
