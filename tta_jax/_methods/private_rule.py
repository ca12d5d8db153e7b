"""The private form of every method (DP-TTA, arXiv 2606.01908).

An example's contribution depends only on that example, public values and earlier noisy gradients.
"""

import dataclasses

import jax
import optax

from dp_jax._shared import clip_and_sum, local_copy
from tta_jax._core.adapter import AdapterState
from tta_jax._core.parameters import Adapted, PyTree
from tta_jax._core.per_example_model import PerExampleModel
from tta_jax._core.per_example_rule import PerExampleRule
from tta_jax._methods.method import FullMethod


def uphill(adapted: Adapted, gradient: Adapted, rho: float) -> Adapted:
    """SAR's point: a distance `rho` from `adapted`, along `gradient`."""
    return optax.tree.add_scale(adapted, rho / (optax.tree.norm(gradient) + 1e-12), gradient)


@dataclasses.dataclass(frozen=True, kw_only=True)
class PrivateRule(PerExampleRule):
    method: FullMethod
    optimizer: optax.GradientTransformation

    def start(self, params: PyTree) -> tuple[Adapted, optax.OptState, PyTree]:
        adapted = self.select(params)
        last_gradient = self.zeros(adapted) if self.method.rho else None
        return adapted, self.optimizer.init(adapted), last_gradient

    def zeros(self, adapted: Adapted) -> Adapted:
        return optax.tree.zeros_like(adapted)

    def contribution(
        self, model: PerExampleModel, state: AdapterState, example: PyTree, key: jax.Array
    ) -> tuple[Adapted, jax.Array]:
        method = self.method

        def loss(point: Adapted) -> tuple[jax.Array, jax.Array]:
            value, _, logits = method.evaluate(model, point, example, key)
            # SAR takes its gradient at a perturbed point, but predicts with the unperturbed parameters.
            return value, model.logits(state.adapted, example) if method.rho else logits

        # SAR's direction uphill is the last noisy gradient. This batch's own gradient would let one example
        # change every other example's contribution.
        point = uphill(state.adapted, state.memory, method.rho) if method.rho else state.adapted
        return jax.grad(loss, has_aux=True)(local_copy(point, example))

    def clip_and_sum(self, model: PerExampleModel, contributions: Adapted, keep: jax.Array) -> Adapted:
        return clip_and_sum(contributions, self.privacy.clip_norm, keep)

    def update(self, model: PerExampleModel, state: AdapterState, mean: Adapted) -> AdapterState:
        gradient = self.method.penalised(mean, state.adapted, model.source(state.adapted))
        return state.descend(self.optimizer, gradient).replace(memory=mean if self.method.rho else None)
