"""The networks that `fine_tuning` trains above an encoder, each with its loss."""

import dataclasses
from typing import Any, Protocol

import flax.linen as nn
import jax

from nvdp_jax._networks.pooling import masked_mean
from nvdp_jax._published.paper_networks import PublishedNetwork, TokenNetwork
from nvdp_jax._tasks import Loss

Losses = tuple[jax.Array, jax.Array]  # for each row: the loss for training, and that for choosing an epoch


class Objective(Protocol):
    """A hashable network with its loss. Its parameters under "receiver" have a faster rate of their own."""

    def init(self, key: jax.Array, states: jax.Array, mask: jax.Array) -> Any: ...

    def losses(
        self, params: Any, key: jax.Array, states: jax.Array, mask: jax.Array, goals: Any, remaining: float
    ) -> Losses:
        """`remaining` is the share of the training steps that is still to come."""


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
        return self.network.init(key, key, states, mask)["params"]

    def losses(
        self, params: Any, key: jax.Array, states: jax.Array, mask: jax.Array, goals: Any, remaining: float
    ) -> Losses:
        found: Any = self.network.apply({"params": params}, key, states, mask)
        task_loss = self.loss(found.outputs, goals)
        kl = remaining * self.network.paper.kl_weight * found.kl
        return task_loss + kl + self._receiver_loss(found, goals), task_loss

    def _receiver_loss(self, found: Any, goals: jax.Array) -> jax.Array | float:
        return 0.0  # the network's own head is the receiver


class TokenObjective(PaperObjective):
    """For the token-level network, which has pseudo-counts to centre and a separate receiver to train."""

    network: TokenNetwork

    def init(self, key: jax.Array, states: jax.Array, mask: jax.Array) -> Any:
        return self.network.centred(super().init(key, states, mask), states, mask)

    def _receiver_loss(self, found: Any, goals: jax.Array) -> jax.Array:
        return self.loss(found.receiver_outputs, goals)
