"""The default for a model with few classes: even out its predictions, and sharpen them within a bound.

Each example gives a gradient, a class histogram and a piece of evidence. Their squared norms share the one
clip norm, so a single noisy sum pays for all three.
"""

import dataclasses
import math
import warnings
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from dp_jax._shared import clip_and_sum, local_copy
from tta_jax._core import class_scores, parameters
from tta_jax._core.adapter import AdapterState
from tta_jax._core.parameters import Adapted, PyTree
from tta_jax._core.per_example_model import PerExampleModel
from tta_jax._core.per_example_rule import PerExampleRule
from tta_jax._default import class_offsets, step_size
from tta_jax._methods import losses

_TEMPERATURE = 2.0  # lets confident examples, which are mostly right, have a gradient too
# The learning rate is the radius within which the parameters stay, times the lesser of two factors:
_RADII_AN_UPDATE = 0.3  # an update moves them this share of the radius, if all its gradients agree
_NOISE_AN_UPDATE = 0.4  # and its noise moves them at most this share


class Parts(NamedTuple):
    """What one example gives. `class_offsets.statistics` explains the last two."""

    gradient: PyTree
    excess: Any
    evidence: Any


@dataclasses.dataclass(frozen=True, kw_only=True)
class BalancingRule(PerExampleRule):
    classes: int
    balanced: bool

    def _norms(self, has_head_bias: bool) -> Parts:
        """Each part's clip norm. Their squares add up to the square of the mechanism's."""
        if not has_head_bias:  # there is nowhere to apply class offsets
            shares = Parts(gradient=1.0, excess=0.0, evidence=0.0)
        elif self.balanced:  # even classes were declared, so they need no evidence
            shares = Parts(gradient=0.3, excess=0.7, evidence=0.0)
        else:
            shares = Parts(gradient=0.2, excess=0.4, evidence=0.4)
        return Parts(*(self.privacy.clip_norm * math.sqrt(share) for share in shares))

    def start(self, params: PyTree) -> tuple[Adapted, optax.OptState, class_offsets.Balance]:
        if not (bias := parameters.head_bias(params, self.classes)) and self.balanced:
            warnings.warn(
                f"balanced=True has no effect: no single dense layer has a bias for {self.classes} classes",
                stacklevel=3,
            )
        return self.select(params) | bias, optax.EmptyState(), class_offsets.start(self.classes)

    def zeros(self, adapted: Adapted) -> Parts:
        evidence = None if self.balanced else jnp.zeros((), jnp.float32)
        return Parts(optax.tree.zeros_like(adapted), jnp.zeros(self.classes, jnp.float32), evidence)

    def contribution(
        self, model: PerExampleModel, state: AdapterState, example: PyTree, key: jax.Array
    ) -> tuple[Parts, jax.Array]:
        bias = {name: state.adapted[name] for name in parameters.head_bias(model.params, self.classes)}
        balance, norms = state.memory, self._norms(bool(bias))

        def loss(adapted: Adapted) -> tuple[jax.Array, jax.Array]:
            logits = model.logits(adapted | bias, example)  # only the histogram moves the head's bias
            return losses.entropy(logits / _TEMPERATURE), logits

        gradient, logits = jax.grad(loss, has_aux=True)(local_copy(state.adapted, example))
        full = class_scores.class_logits(logits)
        if len(full) != self.classes:
            raise ValueError(f"classes={self.classes}, but the model has {len(full)}")
        excess, evidence = class_offsets.statistics(balance, full - balance.applied)
        parts = Parts(gradient, excess * norms.excess, None if self.balanced else evidence * norms.evidence)
        return parts, logits

    def clip_and_sum(self, model: PerExampleModel, contributions: Parts, keep: jax.Array) -> Parts:
        norms = self._norms(bool(parameters.head_bias(model.params, self.classes)))
        return Parts._make(
            clip_and_sum(part, norm, keep) if norm else jax.tree.map(lambda x: jnp.zeros_like(x[0]), part)
            for part, norm in zip(contributions, norms, strict=True)
        )

    def update(self, model: PerExampleModel, state: AdapterState, mean: Parts) -> AdapterState:
        bias, window = parameters.head_bias(model.params, self.classes), self.privacy.batch_size
        norms, balance = self._norms(bool(bias)), state.memory
        # The last batch may take a window past its size. Masked slots count too, so the count is public.
        slots = state.window.filled if state.window else window
        mean = optax.tree.scale(window / slots, mean)
        noise = self.privacy.noise_multiplier * self.privacy.clip_norm / slots
        if norms.excess:
            balance = class_offsets.step(balance, mean.excess / norms.excess)
            sampling = jax.lax.rsqrt(jnp.float32(self.classes * slots))
            balance = class_offsets.apply_shrunk(balance, jnp.hypot(noise / norms.excess, sampling))
        if norms.evidence:
            balance = class_offsets.keep_if_safe(
                balance, mean.evidence / norms.evidence, noise / norms.evidence
            )

        # With the classes declared even, the histogram prevents collapse, so the parameters may go further.
        radius = step_size.radius(self.classes) * (2 if self.balanced and bias else 1)
        by_path = _RADII_AN_UPDATE * math.sqrt(optax.tree.size(state.adapted)) / norms.gradient
        rate = radius / jnp.maximum(1 / by_path, noise / _NOISE_AN_UPDATE)
        moved = optax.tree.add_scale(state.adapted, -rate, mean.gradient)
        adapted = step_size.within(radius, moved | bias, model.source(moved))
        for name, source in bias.items():
            offset = balance.applied if source.size > 1 else jnp.diff(balance.applied)
            adapted[name] = source + offset
        return optax.tree.cast_like(state.replace(adapted=adapted, memory=balance), state)
