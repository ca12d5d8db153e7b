"""The two starts of the NVIB layer in the authors' code, to set against the one that `train` uses."""

import dataclasses
from typing import Any

import flax.linen as nn
import jax
from flax import traverse_util

from nvdp_jax._networks.nvib import NVIB
from nvdp_jax._published.paper_networks import TokenNetwork
from nvdp_jax._training.fine_tuning_objectives import PaperObjective

_LOADING_DEVIATION = 0.02  # the `initializer_range` of BERT and RoBERTa


@dataclasses.dataclass(frozen=True)
class IdentityStart(PaperObjective):
    """The layer as the authors define it: deviations of 0.1, and a log pseudo-count whose bias is -10."""

    def init(self, key: jax.Array, states: jax.Array, mask: jax.Array) -> Any:
        assert isinstance(self.network, TokenNetwork)
        layer = NVIB(self.network.width, self.network.width // self.network.heads)
        return super().init(key, states, mask) | {"nvib": layer.init(key, states)["params"]}


@dataclasses.dataclass(frozen=True)
class RandomStart(PaperObjective):
    """What `from_pretrained` overwrites that with: small random weights, and biases of 0."""

    def init(self, key: jax.Array, states: jax.Array, mask: jax.Array) -> Any:
        params = super().init(key, states, mask)
        layer = traverse_util.flatten_dict(params["nvib"])
        initializers = {"kernel": nn.initializers.normal(_LOADING_DEVIATION), "bias": nn.initializers.zeros}
        drawn = {
            path: initializers[path[-1]](jax.random.fold_in(key, index), array.shape)
            for index, (path, array) in enumerate(layer.items())
        }
        return params | {"nvib": traverse_util.unflatten_dict(drawn)}


STARTS = {"ours": PaperObjective, "identity": IdentityStart, "random": RandomStart}
