"""The sender of a certified model: it pools a row's states to a few vectors within public limits."""

import dataclasses
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import msgspec
import numpy as np

from _dp_io import formats, messages
from _dp_io.privacy_record import PrivacyRecord
from _dp_nn import tensor_map
from accounting._shared import costs
from nvdp_jax._columns.input_columns import Items
from nvdp_jax._divergences.empirical import Empirical, measure
from nvdp_jax._model.receiver import Receiver
from nvdp_jax._networks.pooling import Packed, PoolingNetwork, ProjectionNetwork, SenderNetwork, sender_shapes
from nvdp_jax._privacy.limits import PAPERS_ORDER
from nvdp_jax._privacy.mechanisms import Mechanism
from nvdp_jax._privacy.posteriors import Posterior, Sample
from nvdp_jax.encoders._vectors import AnyEncoder


class _Settings(msgspec.Struct):
    mechanism: dict[str, Any]
    paired: bool = False
    averaged: bool = False
    projection: bool = False


@dataclasses.dataclass(frozen=True, eq=False)
class CertifiedSender:
    """Turns an encoder's states into a release. The noise is added after the network, by its mechanism."""

    network: SenderNetwork
    variables: Any = dataclasses.field(repr=False)
    training: PrivacyRecord | None = None  # the guarantee of the weights, if DP-SGD trained them

    always_noisy = False  # so `no_privacy` can leave the noise out

    @property
    def row_shape(self) -> tuple[int, int]:
        return self.network.mechanism.slots, self.network.mechanism.dim

    def record(self, *, no_privacy: bool = False, seeded: bool = False) -> PrivacyRecord:
        return self.network.mechanism.record(no_privacy=no_privacy, seeded=seeded, training=self.training)

    def cost(self) -> costs.Cost:
        return self.network.mechanism.cost()

    def to_dict(self) -> dict[str, Any]:
        """Its keys in the model's settings file."""
        network = self.network
        keys: dict[str, Any] = {"mechanism": network.mechanism.to_dict()}
        if isinstance(network, ProjectionNetwork):
            keys["projection"] = True
        else:
            keys |= {"paired": network.paired, "averaged": network.averaged}
        return keys | ({"training": self.training.to_dict()} if self.training else {})

    @property
    def covariance(self) -> np.ndarray | None:
        """Of a projection's training rows, without noise. Releases carry it, for `fit --clean-inputs`."""
        return np.asarray(self.variables["constants"]["covariance"]) if self._projects else None

    @property
    def _projects(self) -> bool:
        return isinstance(self.network, ProjectionNetwork)

    @classmethod
    def read(
        cls, stored: Mapping[str, Any], source: Path, weights: Path, encoder: AnyEncoder
    ) -> "CertifiedSender":
        settings = formats.decode(stored, _Settings, source=source)
        with formats.parsing(source):
            mechanism = Mechanism.from_dict(settings.mechanism)
            training = PrivacyRecord.of_training(stored, source=source)
        network: SenderNetwork = ProjectionNetwork(mechanism)
        if not settings.projection:
            network = PoolingNetwork(mechanism, paired=settings.paired, averaged=settings.averaged)
        variables = tensor_map.read_variables(weights, sender_shapes(network, width=encoder.width))
        return cls(network, variables, training)

    def encode(self, encoder: AnyEncoder, items: Items, layers: tuple[int, ...]) -> Posterior:
        """Each row's posterior. That of an unusable row is all zeros, which clips to the placeholder."""
        mechanism = self.network.mechanism
        shape = (len(items), *self.row_shape)
        mean, log_std = np.zeros((2, *shape), np.float32)
        fields: Any = (mean, log_std, np.zeros(shape[:2], np.float32) if mechanism.weighted else None)
        for batch in encoder.encode(items, layers):
            found = _send(self.network, self.variables, batch.states, batch.mask, batch.second)
            usable = np.flatnonzero(batch.usable)
            for field, values in zip(fields, found, strict=True):
                if field is not None:
                    field[np.take(batch.rows, usable)] = np.asarray(values)[usable]
        return Posterior(*fields)

    def per_person(self, max_rows: int) -> "CertifiedSender":
        """The sender whose epsilon is split over a person's rows. Its means stay the same."""
        return self.with_mechanism(self.network.mechanism.per_person(max_rows))

    def with_mechanism(self, mechanism: Mechanism) -> "CertifiedSender":
        """The same weights, under a mechanism that takes the same means."""
        return dataclasses.replace(self, network=self.network.clone(mechanism=mechanism))

    def draw(
        self, posterior: Posterior, *, no_privacy: bool, insecure_seed: int | None
    ) -> tuple[Sample, PrivacyRecord]:
        return self.network.mechanism.draw(
            posterior, no_privacy=no_privacy, insecure_seed=insecure_seed, training=self.training
        )

    def outputs(
        self, posterior: Posterior, receiver: Receiver, *, no_privacy: bool, insecure_seed: int | None
    ) -> tuple[np.ndarray, None]:
        """The receiver's outputs for one release, and those of a head that reads the clean states, if any."""
        if no_privacy and (answers := receiver._answers) is not None:
            # That head allows for the noise, so it would overrule a true answer for a commoner class.
            return np.nan_to_num(np.asarray(posterior.mean)[:, 0, answers]), None
        sample, _ = self.draw(posterior, no_privacy=no_privacy, insecure_seed=insecure_seed)
        return receiver._outputs(sample), None

    def measure(self, posterior: Posterior) -> Empirical | None:
        mechanism = self.network.mechanism
        if (clipped := mechanism.measured(posterior)) is None:
            return None
        with messages.busy("Comparing all pairs"):
            return measure(clipped, order=PAPERS_ORDER, delta=mechanism.delta)


@functools.partial(jax.jit, static_argnums=0)
def _send(
    sender: SenderNetwork, variables: Any, states: np.ndarray, mask: np.ndarray, second: np.ndarray
) -> Any:
    """Each row's posterior, one row at a time.

    In a batched product the last positions round differently, and other rows' lengths decide a row's
    position, so one row could change the bits of another.
    """

    def send_row(row: Packed) -> Any:
        return jax.tree.map(lambda field: field[0], sender.apply(variables, row, 1))

    return jax.lax.map(send_row, Packed(states, jnp.where(mask, 0, -1), second))
