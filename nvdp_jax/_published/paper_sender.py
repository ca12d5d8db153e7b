"""The sender of the published models, whose releases have no certificate."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import msgspec
import numpy as np

from _dp_io import checks, formats, messages
from _dp_io.privacy_record import PrivacyRecord
from _dp_nn import tensor_map
from nvdp_jax._columns.input_columns import Items
from nvdp_jax._model.receiver import Receiver
from nvdp_jax._model.stored_settings import NonNegative, Positive
from nvdp_jax._privacy.limits import PAPERS_ORDER
from nvdp_jax._privacy.posteriors import Sample
from nvdp_jax._published import paper_networks
from nvdp_jax._published.paper_networks import ForwardPass, PublishedNetwork, PublishedOptions, TokenNetwork
from nvdp_jax._published.token_divergences import TokenEmpirical, measure_tokens
from nvdp_jax.encoders._encoder import EncodedBatch, Encoder
from nvdp_jax.encoders._vectors import AnyEncoder


class _Settings(msgspec.Struct, kw_only=True):
    mechanism: PublishedOptions
    outputs: Positive
    delta: float
    non_finite_steps: NonNegative

    def __post_init__(self) -> None:
        checks.probability("delta", self.delta)


class Encoded(NamedTuple):
    rows: int
    batches: list[EncodedBatch]


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class PaperSender:
    """Has the methods of `CertifiedSender`. Its noise is part of its network, so `no_privacy` leaves it in.

    A `TokenNetwork`'s row has a component for the prior and one for each token allowed, and its padding has a
    weight of 0. A `VibNetwork`'s row is one vector.
    """

    network: PublishedNetwork
    variables: Any = dataclasses.field(repr=False)
    max_tokens: int
    delta: float  # of the Bayesian epsilon
    non_finite_steps: int

    covariance = None  # only a projection has one

    @property
    def _per_token(self) -> bool:
        return isinstance(self.network, TokenNetwork)

    @property
    def row_shape(self) -> tuple[int, int]:
        return (1 + self.max_tokens, self.network.width) if self._per_token else (1, paper_networks.VIB_DIM)

    @property
    def always_noisy(self) -> bool:
        return self.network.paper.noisy

    def record(self, *, no_privacy: bool = False, seeded: bool = False) -> PrivacyRecord:
        return PrivacyRecord(
            epsilon=math.inf,
            delta=self.delta,
            adjacency="replace_one",
            unit="row",
            mechanism=dataclasses.asdict(self.network.paper),
            not_covered=("everything: the published model has no certificate",),
        )

    def cost(self) -> NoReturn:
        raise ValueError("a published model has no epsilon to charge; leave out --ledger")

    def per_person(self, max_rows: int) -> NoReturn:
        raise ValueError("a published model has no epsilon to split; leave out --group-by")

    def to_dict(self) -> dict[str, Any]:
        return {
            "mechanism": dataclasses.asdict(self.network.paper),
            "outputs": self.network.outputs,
            "delta": self.delta,
            "non_finite_steps": self.non_finite_steps,
        }

    @classmethod
    def read(cls, stored: Mapping[str, Any], source: Path, weights: Path, encoder: Encoder) -> "PaperSender":
        settings = formats.decode(stored, _Settings, source=source)
        network = paper_networks.network(
            settings.mechanism, outputs=settings.outputs, width=encoder.width, heads=encoder.heads
        )
        key, states = jax.random.key(0), jnp.zeros((1, 1, encoder.width))
        like = jax.eval_shape(network.init, key, key, states, jnp.ones((1, 1), bool))
        return cls(
            network=network,
            variables=tensor_map.read_variables(weights, like),
            max_tokens=encoder.max_tokens,
            delta=settings.delta,
            non_finite_steps=settings.non_finite_steps,
        )

    def encode(self, encoder: AnyEncoder, items: Items, layers: tuple[int, ...]) -> Encoded:
        """Unusable rows form a last batch that has no tokens."""
        batches = list(encoder.encode(items, layers))
        if unusable := [row for row, item in enumerate(items) if item is None]:
            states = np.zeros((len(unusable), 1, encoder.width), np.float32)
            no_tokens = np.zeros((len(unusable), 1), bool)
            batches.append(EncodedBatch(unusable, states, mask=no_tokens, second=no_tokens))
        return Encoded(len(items), batches)

    def draw(
        self, encoded: Encoded, *, no_privacy: bool, insecure_seed: int | None
    ) -> tuple[Sample, PrivacyRecord]:
        z = np.zeros((encoded.rows, *self.row_shape), np.float32)
        log_pi = np.full(z.shape[:2], -np.inf, np.float32)
        for batch, found in self._passes(encoded, insecure_seed):
            rows, components = len(batch.rows), found.sample.z.shape[1]
            z[batch.rows, :components] = found.sample.z[:rows]
            if found.sample.log_pi is not None:
                log_pi[batch.rows, :components] = found.sample.log_pi[:rows]
        if not self._per_token:
            return Sample(jnp.asarray(z)), self.record()
        z[log_pi == -np.inf] = 0
        return Sample(jnp.asarray(z), jnp.asarray(log_pi)), self.record()

    def outputs(
        self, encoded: Encoded, receiver: Receiver, *, no_privacy: bool, insecure_seed: int | None
    ) -> tuple[np.ndarray, np.ndarray | None]:
        if not self._per_token:
            sample, _ = self.draw(encoded, no_privacy=no_privacy, insecure_seed=insecure_seed)
            return receiver._outputs(sample), None
        from_release = np.empty((encoded.rows, receiver._task.outputs), np.float32)
        own = np.empty((encoded.rows, self.network.outputs), np.float32)
        for batch, found in self._passes(encoded, insecure_seed):
            from_release[batch.rows] = receiver._outputs(found.sample)[: len(batch.rows)]
            own[batch.rows] = found.outputs[: len(batch.rows)]
        return from_release, own

    def measure(self, encoded: Encoded) -> TokenEmpirical | None:
        if not self.always_noisy:
            return None
        posteriors = {}
        for batch, found in self._passes(encoded, insecure_seed=0):  # a posterior holds no noise
            for index, row in enumerate(batch.rows):
                used = np.s_[index, : 1 + batch.mask[index].sum()]
                posteriors[row] = jax.tree.map(lambda field, used=used: field[used].copy(), found.posterior)
        with messages.busy("Comparing all pairs"):
            ordered = [posteriors[row] for row in range(encoded.rows)]
            return measure_tokens(
                ordered, order=PAPERS_ORDER, delta=self.delta, padded_slots=self.row_shape[0]
            )

    def _passes(
        self, encoded: Encoded, insecure_seed: int | None
    ) -> Iterator[tuple[EncodedBatch, ForwardPass]]:
        random = np.random.default_rng(insecure_seed)
        for batch in encoded.batches:
            key = jax.random.key(random.integers(2**31))
            yield batch, jax.device_get(_pass(self.network, self.variables, key, batch.states, batch.mask))


@functools.partial(jax.jit, static_argnums=0)
def _pass(
    network: PublishedNetwork, variables: Any, key: jax.Array, states: jax.Array, mask: jax.Array
) -> Any:
    found: Any = network.apply(variables, key, states, mask)
    return found._replace(kl=None)  # only training needs it, and it is slow to compile
