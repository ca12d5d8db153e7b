"""Steps that move each layer's statistics on the stream towards those on the reference images."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import dp_jax
from dp_jax._shared import deviation_of_sum
from tta_jax._core import parameters
from tta_jax._core.adapter import AdapterState
from tta_jax._core.parameters import Adapted, PyTree
from tta_jax._core.per_example_model import ApplyFn, PerExampleModel
from tta_jax._default import step_size
from tta_jax._default.alignment import distance
from tta_jax._default.alignment.calibration import Calibration, calibrate
from tta_jax._default.alignment.reference_images import ReferenceImages

_MOMENTUM = 0.5
_STEP = 2.0  # over the stiffness. With this momentum, steps diverge from 6
_CHANGE_FROM_NOISE = 0.15  # of the logits' size, by the end of the stream


class StepsState(NamedTuple):
    """It stands in an `AdapterState` as the optimiser's state."""

    velocity: Adapted
    calibration: Calibration


@dataclasses.dataclass(frozen=True, eq=False)
class AligningSteps:
    """Each step also goes part of the way back to the source model, which bounds the distance from it.

    Only the parameters that `start` was given move. A state may hold others, such as the head's bias.
    """

    apply_fn: ApplyFn
    images: ReferenceImages
    updates: int  # in the stream; or for a service, how many the model should reflect
    _last: list[tuple[list[PyTree], Calibration]] = dataclasses.field(default_factory=list, init=False)

    def start(self, params: PyTree, source: Adapted) -> StepsState:
        # A copy, so that a caller may donate the state.
        calibration = jax.tree.map(jnp.copy, self._calibration(params, source))
        return StepsState(optax.tree.zeros_like(source), calibration)

    def _calibration(self, params: PyTree, source: Adapted) -> Calibration:
        """It is slow, so it is measured again only for other parameters, or under `jit`."""
        leaves = jax.tree.leaves(params)
        for last_leaves, calibration in self._last:
            if list(map(id, last_leaves)) == list(map(id, leaves)):
                return calibration
        calibration = calibrate(PerExampleModel(self.apply_fn, params), source, self.images)
        if isinstance(calibration.stiffness, jax.core.Tracer):
            return calibration
        if not calibration.stiffness > 0:
            raise ValueError(
                "the reference images give nothing to align with: they are all the same, or the adapted "
                "parameters do not change the model's output"
            )
        self._last[:] = [(leaves, calibration)]
        return calibration

    def gradient(
        self, model: PerExampleModel, state: AdapterState, example: PyTree, clip_norm: float
    ) -> tuple[Adapted, jax.Array]:
        """What one example gives before clipping, and its logits."""
        velocity, calibration = state.optimizer
        current = PerExampleModel(model.apply_fn, parameters.merge(model.params, state.adapted))
        moving = {name: state.adapted[name] for name in velocity}
        direction, logits = distance.direction(current, moving, example, calibration.targets)
        # Every image, shifted or not, pulls towards making all images alike. The baseline is that pull. With
        # it taken off, an unshifted stream leaves the model about where it is, whatever its classes.
        groups = distance.groups(logits)
        baseline = jax.tree.map(lambda x: jnp.tensordot(groups, x, 1), calibration.baseline)
        gradient = optax.tree.scale(clip_norm, optax.tree.sub(direction, baseline))
        return optax.tree.zeros_like(state.adapted) | gradient, logits

    def descend(
        self,
        model: PerExampleModel,
        state: AdapterState,
        mean: Adapted,
        privacy: dp_jax.Gaussian,
        clip_norm: float,
    ) -> AdapterState:
        """`mean` comes from `privacy`, in which the gradients have a part of the norm, `clip_norm`."""
        velocity, calibration = state.optimizer
        velocity = optax.incremental_update(velocity, {name: mean[name] for name in velocity}, _MOMENTUM)
        noise = deviation_of_sum(privacy, self.response()[::-1]) * privacy.clip_norm / clip_norm
        step = optax.tree.mul(velocity, calibration.targets.units)
        moving = {name: state.adapted[name] for name in velocity}
        moving = optax.incremental_update(model.source(moving), moving, 1 / self.updates)
        moving = optax.tree.add_scale(moving, -_rate(calibration, noise) / clip_norm, step)
        moved = state.replace(adapted=state.adapted | moving, optimizer=StepsState(velocity, calibration))
        return optax.tree.cast_like(moved, state)

    def response(self) -> np.ndarray:
        """How far a mean of size 1 has moved the parameters, for a rate of 1, after 1, 2, ... updates."""
        kept = 1 - 1 / max(self.updates, 3)  # the formula needs it to differ from the momentum
        ages = np.arange(1, min(self.updates, step_size.MAX_UPDATES) + 1)
        return (1 - _MOMENTUM) * (kept**ages - _MOMENTUM**ages) / (kept - _MOMENTUM)

    def best_correlation(self) -> float:
        """The correlation that leaves the least noise in the last parameters, to three decimals.

        A correlation L leaves the variance (a + (a - c) L^2 - 2 b L) / (1 - L^2), with the sums below.
        """
        response, candidates = self.response(), np.arange(1000) / 1000
        a, b, c = response @ response, response[1:] @ response[:-1], response[-1] ** 2
        variances = (a + (a - c) * candidates**2 - 2 * b * candidates) / (1 - candidates**2)
        return float(candidates[variances.argmin()])


def _rate(calibration: Calibration, noise: float) -> jax.Array:
    """The largest rate that is stable and keeps the noise small. It is 0 if the probes failed under `jit`."""
    inverse = jnp.maximum(calibration.stiffness / _STEP, calibration.fragility * noise / _CHANGE_FROM_NOISE)
    return jnp.where(inverse > 0, 1 / inverse, 0)
