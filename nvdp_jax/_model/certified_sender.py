"""The owner's half of a certified model: a row's states, pooled to a few slots within public limits."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from _dp_io import formats, messages
from _dp_io.privacy_record import PrivacyRecord
from nvdp_jax import _stored
from nvdp_jax._columns.input_columns import Items
from nvdp_jax._divergences.empirical import Empirical, measure
from nvdp_jax._model.receiver import Receiver
from nvdp_jax._networks.pooling import Packed, Sender, sender_shapes
from nvdp_jax._privacy.limits import PAPERS_ORDER, Bounds
from nvdp_jax._privacy.mechanisms import Mechanism
from nvdp_jax._privacy.posteriors import Posterior, Sample, clip_posterior
from nvdp_jax.encoders._encoder import Encoder


@dataclasses.dataclass(frozen=True, eq=False)
class PooledSender:
    network: Sender
    variables: Any = dataclasses.field(repr=False)
    training: PrivacyRecord | None = None

    @property
    def row_shape(self) -> tuple[int, int]:
        return self.network.mechanism.slots, self.network.mechanism.dim

    def record(self, *, no_privacy: bool = False, seeded: bool = False) -> PrivacyRecord:
        return self.network.mechanism.record(no_privacy=no_privacy, seeded=seeded, training=self.training)

    def to_dict(self) -> dict[str, Any]:
        network = self.network
        settings = {
            "mechanism": network.mechanism.to_dict(),
            "paired": network.paired,
            "averaged": network.averaged,
        }
        return settings | ({"training": self.training.to_dict()} if self.training else {})

    @classmethod
    def read(cls, stored: Mapping[str, Any], source: Path, weights: Path, encoder: Encoder) -> "PooledSender":
        with formats.parsing(source):
            network = Sender(
                Mechanism.from_dict(stored["mechanism"]),
                bool(stored.get("paired")),
                bool(stored.get("averaged")),
            )
            training = PrivacyRecord.of_training(stored, source=source)
        variables = _stored.read_variables(weights, sender_shapes(network, width=encoder.width))
        return cls(network, variables, training)

    def encode(self, encoder: Encoder, items: Items, layers: tuple[int, ...]) -> Posterior:
        """Unusable rows stay at the fixed point, which is all zeros before clipping."""
        mechanism = self.network.mechanism
        shape = (len(items), *self.row_shape)
        mean, log_std = np.zeros((2, *shape), np.float32)
        fields: Any = (mean, log_std, np.zeros(shape[:2], np.float32) if mechanism.weighted else None)
        for batch in encoder.encode(items, layers):
            found = _send(self.network, self.variables, batch.states, batch.mask, batch.second)
            lanes = np.flatnonzero(batch.usable)
            for field, values in zip(fields, found, strict=True):
                if field is not None:
                    field[np.take(batch.rows, lanes)] = np.asarray(values)[lanes]
        return Posterior(*fields)

    def per_person(self, max_rows: int) -> "PooledSender":
        """The sender whose epsilon is split over a person's rows. Its means stay the same."""
        network = self.network
        return dataclasses.replace(
            self, network=network.clone(mechanism=network.mechanism.per_person(max_rows))
        )

    def draw(
        self, posterior: Posterior, *, no_privacy: bool, insecure_seed: int | None
    ) -> tuple[Sample, PrivacyRecord]:
        return self.network.mechanism.draw(
            posterior, no_privacy=no_privacy, insecure_seed=insecure_seed, training=self.training
        )

    def outputs(
        self, posterior: Posterior, receiver: Receiver, *, no_privacy: bool, insecure_seed: int | None
    ) -> Iterator[np.ndarray]:
        """The receiver's outputs for one release."""
        yield receiver._outputs(self.draw(posterior, no_privacy=no_privacy, insecure_seed=insecure_seed)[0])

    def measure(self, posterior: Posterior) -> Empirical | None:
        mechanism = self.network.mechanism
        if not isinstance(mechanism.limits, Bounds):
            return None
        with messages.busy("Comparing all pairs"):
            return measure(
                clip_posterior(posterior, mechanism.limits), order=PAPERS_ORDER, delta=mechanism.delta
            )


@functools.partial(jax.jit, static_argnums=0)
def _send(sender: Sender, variables: Any, states: np.ndarray, mask: np.ndarray, second: np.ndarray) -> Any:
    """Each row's posterior, one row at a time.

    In a batch, the last lanes round differently, and the lengths of other rows decide a row's lane.
    """

    def send_row(row: Packed) -> Any:
        return jax.tree.map(lambda field: field[0], sender.apply(variables, row, 1))

    return jax.lax.map(send_row, Packed(states, jnp.where(mask, 0, -1), second))
