"""The networks that `fine_tuning` trains above an encoder, each with its loss.

Parameters under "receiver" have a faster rate of their own. `remaining` is the share of steps still to come.
"""

import dataclasses
from typing import Any

import flax.linen as nn
import jax

from nvdp_jax._networks.pooling import masked_mean
from nvdp_jax._published.paper_networks import PublishedNetwork, TokenNetwork
from nvdp_jax._tasks import Loss

Losses = tuple[jax.Array, jax.Array]  # for each row: the loss for training, and that for choosing an epoch


@dataclasses.dataclass(frozen=True)
class LinearProbe:
    """A linear head on the mean state, through which a certified model's encoder is fine-tuned."""

    outputs: int
    loss: Loss

    def init(self, key: jax.Array, states: jax.Array, mask: jax.Array) -> Any:
        dense = nn.Dense(self.outputs, kernel_init=nn.initializers.zeros)
        return {"receiver": dense.init(key, states[:, 0])}

    def losses(
        self, params: Any, key: jax.Array, states: jax.Array, mask: jax.Array, goals: Any, remaining: float
    ) -> Losses:
        outputs: Any = nn.Dense(self.outputs).apply(params["receiver"], masked_mean(states, mask))
        losses = self.loss(outputs, goals)
        return losses, losses


@dataclasses.dataclass(frozen=True)
class PaperObjective:
    """A published network's task loss, plus KL terms whose weight falls linearly to 0."""

    network: PublishedNetwork
    loss: Loss

    def init(self, key: jax.Array, states: jax.Array, mask: jax.Array) -> Any:
        params = self.network.init(key, key, states, mask)["params"]
        if isinstance(self.network, TokenNetwork):
            return self.network.centred(params, states, mask)
        return params

    def losses(
        self, params: Any, key: jax.Array, states: jax.Array, mask: jax.Array, goals: Any, remaining: float
    ) -> Losses:
        found: Any = self.network.apply({"params": params}, key, states, mask)
        task_loss = self.loss(found.outputs, goals)
        total = task_loss + remaining * self.network.paper.kl_weight * found.kl
        if found.receiver_outputs is not None:
            total += self.loss(found.receiver_outputs, goals)
        return total, task_loss


Objective = LinearProbe | PaperObjective
