"""The default for a model with many classes, or a short stream: Tent, within a distance of the source."""

import dataclasses

import jax
import optax

from tta_jax._core import parameters
from tta_jax._core.adapter import AdapterState
from tta_jax._core.parameters import Adapted, PyTree
from tta_jax._core.per_example_model import PerExampleModel
from tta_jax._default import batch_norm, coherent_loss, step_size
from tta_jax._methods.private_rule import PrivateRule


@dataclasses.dataclass(frozen=True, kw_only=True)
class BoundedRule(PrivateRule):
    """A private method whose parameters stay within `radius` of the source model."""

    radius: float
    batch_norm_optimizer: optax.GradientTransformation | None  # None treats such a network as any other
    limits: (
        step_size.Limits | None
    )  # if given, and noise sets the rate, `coherent_loss` replaces the method's
    forgetting: float  # the share of the way back to the source model that each update goes

    def _optimizer_for_batch_norm(self, model: PerExampleModel) -> optax.GradientTransformation | None:
        return self.batch_norm_optimizer if parameters.has_batch_norm(model.params) else None

    def contribution(
        self, model: PerExampleModel, state: AdapterState, example: PyTree, key: jax.Array
    ) -> tuple[Adapted, jax.Array]:
        drift = self.limits and self.limits.drift_allowed_by_noise(optax.tree.size(state.adapted))
        if drift and not parameters.has_batch_norm(model.params):
            return coherent_loss.gradient(model, state.adapted, example, drift)
        gradient, logits = super().contribution(model, state, example, key)
        if self._optimizer_for_batch_norm(model):
            gradient = batch_norm.weighted_by_confidence(gradient, logits, self.privacy.clip_norm)
        return gradient, logits

    def update(self, model: PerExampleModel, state: AdapterState, mean: Adapted) -> AdapterState:
        state = state.descend(self._optimizer_for_batch_norm(model) or self.optimizer, mean)
        source = model.source(state.adapted)
        adapted = optax.incremental_update(source, state.adapted, self.forgetting)
        return state.replace(adapted=step_size.within(self.radius, adapted, source))
