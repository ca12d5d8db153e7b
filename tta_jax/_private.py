"""The private form of every method (DP-TTA, arXiv 2606.01908).

An example's contribution depends only on that example, public values and earlier noisy gradients.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import optax

import dp_jax
from dp_jax import _clipping
from tta_jax._adapter import AdapterState
from tta_jax._methods import Method
from tta_jax._model import Model
from tta_jax._parameters import Adapted

PyTree = Any


def uphill(adapted: Adapted, gradient: Adapted, rho: float) -> Adapted:
    """SAR's point: a distance `rho` from `adapted`, along `gradient`."""
    return optax.tree.add_scale(adapted, rho / (optax.tree.norm(gradient) + 1e-12), gradient)


@dataclasses.dataclass(frozen=True, kw_only=True)
class PrivateRule:
    method: Method
    optimizer: optax.GradientTransformation
    privacy: dp_jax.Gaussian
    select: Callable[[PyTree], Adapted]
    microbatch_size: int | None

    def start(self, params: PyTree) -> tuple[Adapted, optax.OptState, PyTree]:
        adapted = self.select(params)
        last_gradient = self.zeros(adapted) if self.method.rho else None
        return adapted, self.optimizer.init(adapted), last_gradient

    def zeros(self, adapted: Adapted) -> Adapted:
        return optax.tree.zeros_like(adapted)

    def gather(
        self, model: Model, state: AdapterState, inputs: PyTree, mask: jax.Array
    ) -> tuple[PyTree, ...]:
        loss, point = self._objective(model, state)
        gradient = dp_jax.clipped_grad(loss, self.privacy, microbatch_size=self.microbatch_size, has_aux=True)
        clipped, logits = gradient(point, (inputs, state.slot_keys(mask.size)), mask=mask)
        return clipped.total, state.memory, logits

    def each(self, model: Model, state: AdapterState, inputs: PyTree, keys: jax.Array) -> tuple[PyTree, ...]:
        loss, point = self._objective(model, state)
        return jax.vmap(jax.grad(loss, has_aux=True), (None, 0))(point, (inputs, keys))

    def clipped(self, model: Model, state: AdapterState, rows: Adapted, keep: jax.Array) -> Adapted:
        return _clipping.clip_and_sum(rows, self.privacy.clip_norm, keep)

    def _objective(self, model: Model, state: AdapterState) -> tuple[Callable[..., Any], Adapted]:
        """One example's loss with its logits, and the point at which to take its gradient."""
        method = self.method

        def loss(point: Adapted, slot: PyTree) -> tuple[jax.Array, jax.Array]:
            example, key = slot
            logits = model.logits(point, example)
            value, _ = method.score(logits, model.shuffled_logits(point, example, key, method.grid))
            # SAR predicts where the parameters really are.
            return value, model.logits(state.adapted, example) if method.rho else logits

        # This batch's own gradient would let one example move every other example's term.
        return loss, uphill(state.adapted, state.memory, method.rho) if method.rho else state.adapted

    def update(self, model: Model, state: AdapterState, mean: Adapted) -> AdapterState:
        gradient = self.method.penalised(mean, state.adapted, model.source(state.adapted))
        return state.descend(self.optimizer, gradient).replace(memory=mean if self.method.rho else None)
