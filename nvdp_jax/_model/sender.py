"""What a `Model` needs from its sender: the part that turns an encoder's states into a release."""

from typing import Any, NamedTuple, Protocol

import numpy as np

from _dp_io.privacy_record import PrivacyRecord
from accounting._shared import costs
from nvdp_jax._columns.input_columns import Items
from nvdp_jax._divergences.empirical import Empirical
from nvdp_jax._model.receiver import Receiver
from nvdp_jax._privacy.posteriors import Sample
from nvdp_jax._published.token_divergences import TokenEmpirical
from nvdp_jax.encoders._encoder import Encoder


class Outputs(NamedTuple):
    """[N, outputs] for one draw of the noise."""

    receiver: np.ndarray  # from the release alone
    own: np.ndarray | None = None  # from a head that also reads the clean states, if the sender has one


class Sender(Protocol):
    """`CertifiedSender` and the `PaperSender`s implement it. `encoded` is whatever their `encode` returns."""

    @property
    def variables(self) -> Any:
        """The Flax variables to store."""

    @property
    def row_shape(self) -> tuple[int, int]:
        """A released row's number of components, and their length."""

    @property
    def always_noisy(self) -> bool:
        """Whether the noise is part of the network, so that `no_privacy` cannot remove it."""

    def record(self, *, no_privacy: bool = False, seeded: bool = False) -> PrivacyRecord:
        """The guarantee of one release."""

    def cost(self) -> costs.Cost:
        """What a ledger charges for one release."""

    def per_person(self, max_rows: int) -> "Sender":
        """The sender whose epsilon is split over a person's rows."""

    def to_dict(self) -> dict[str, Any]:
        """Its keys in the model's settings file."""

    def encode(self, encoder: Encoder, items: Items, layers: tuple[int, ...]) -> Any:
        """The slow work that does not depend on the noise, done once for any number of draws."""

    def draw(
        self, encoded: Any, *, no_privacy: bool, insecure_seed: int | None
    ) -> tuple[Sample, PrivacyRecord]:
        """One release, with its guarantee."""

    def outputs(
        self, encoded: Any, receiver: Receiver, *, no_privacy: bool, insecure_seed: int | None
    ) -> Outputs:
        """What the heads make of one release."""

    def measure(self, encoded: Any) -> Empirical | TokenEmpirical | None:
        """The divergences between the rows, if this sender's noise has any to measure."""
