"""The loss of a certified model: its sender and head, joined by noise distributed as in a real release.

`frozen_encoder` minimises it without privacy, and `dp_sgd` with.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from nvdp_jax._networks.nvib import kl_dirichlet, kl_gaussian
from nvdp_jax._networks.pooling import Head, Packed, PoolingNetwork, SendersLogits
from nvdp_jax._privacy.limits import Sampler
from nvdp_jax._privacy.mechanisms import RESPONSE, Mechanism
from nvdp_jax._privacy.posteriors import Sample
from nvdp_jax._tasks import Loss, Task, squared_error
from nvdp_jax._training.optimisation import is_finite, warm_up_then_decay

_DRAWS = 8  # of noise for each row of a batch; they cost little beside the row's tokens
_KL_WEIGHT = 1e-3
_WEIGHT_DECAY = 0.1
_EARLY_SHARE = 0.4  # of the steps, during which a mechanism may train under less noise than it releases


class TokenBatch(NamedTuple):
    tokens: Packed
    goals: jax.Array | np.ndarray  # [rows, outputs]
    dropout: Any = None  # [rows, H]: multiplies each row's states


class Weights(NamedTuple):
    """The Flax variables of a trained model's two networks."""

    sender: Any
    head: Any


@dataclasses.dataclass(frozen=True)
class CertifiedObjective:
    """Hashable, so that it can be a static argument of `jit`."""

    sender: PoolingNetwork
    head: Head | SendersLogits
    row_loss: Loss

    @classmethod
    def of(
        cls, mechanism: Mechanism, task: Task | int, *, paired: bool, averaged: bool = False
    ) -> "CertifiedObjective":
        """Given a width in place of a task, the head learns to reconstruct each row's mean state."""
        outputs, loss = (task, squared_error) if isinstance(task, int) else (task.outputs, task.loss)
        head = SendersLogits(outputs) if mechanism.name == RESPONSE else Head(outputs)
        return cls(PoolingNetwork(mechanism, paired=paired, averaged=averaged), head, loss)

    @functools.partial(jax.jit, static_argnums=(0, 1))
    def init(self, width: int, seed: int) -> tuple[Any, jax.Array]:
        """The first parameters for an encoder of this width, and an unused key."""
        sender_key, head_key, key = jax.random.split(jax.random.key(seed), 3)
        token = Packed(np.zeros((1, width)), np.zeros(1, int), np.zeros(1, bool))
        posterior: Any
        posterior, sender = self.sender.init_with_output(sender_key, token, 1)
        head = self.head.init(head_key, Sample(posterior.mean))
        return {"sender": sender["params"], "head": head.get("params", {})}, key

    def loss(
        self, params: Any, key: jax.Array, batch: TokenBatch, *, constants: Any, sampler: Sampler
    ) -> jax.Array:
        """The batch's mean loss over several draws of a release. `constants` standardise the states."""
        variables = {"params": params["sender"], "constants": constants}
        posterior: Any = self.sender.apply(variables, batch.tokens, len(batch.goals), batch.dropout)
        copies = jax.tree.map(lambda field: jnp.broadcast_to(field, (_DRAWS, *field.shape)), posterior)
        outputs: Any = self.head.apply({"params": params["head"]}, sampler(key, copies))
        total = self.row_loss(outputs, batch.goals).mean()
        if self.sender.mechanism.name == "nvib":
            total += _KL_WEIGHT * jnp.mean(kl_gaussian(posterior) + kl_dirichlet(posterior))
        return total

    def sampler_schedule(self, steps: int) -> Callable[[int], Sampler]:
        """For each step, the noise that it trains under."""
        mechanism = self.sender.mechanism
        early, real = mechanism.training_sampler(warm_up=True), mechanism.training_sampler()
        return lambda step: early if step < _EARLY_SHARE * steps else real


def adamw(peak_rate: float, steps: int) -> optax.GradientTransformation:
    # Flattened, AdamW compiles as one kernel instead of one for each tensor.
    return optax.flatten(optax.adamw(warm_up_then_decay(peak_rate, steps), weight_decay=_WEIGHT_DECAY))


def trained_weights(params: Any, constants: Any) -> Weights:
    if not is_finite(params):
        raise ValueError("training gave weights that are not finite; check the encoder's checkpoint")
    return Weights({"params": params["sender"], "constants": constants}, {"params": params["head"]})
