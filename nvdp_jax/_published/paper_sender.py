"""The owner's half of a published model, whose releases have no certificate."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from _dp_io import checks, formats, messages
from _dp_io.privacy_record import PrivacyRecord
from nvdp_jax import _stored
from nvdp_jax._columns.input_columns import Items
from nvdp_jax._model.receiver import Receiver
from nvdp_jax._privacy.limits import PAPERS_ORDER
from nvdp_jax._privacy.posteriors import Sample
from nvdp_jax._published import paper_networks
from nvdp_jax._published.paper_networks import Network, Paper, Pass, TokenNetwork
from nvdp_jax._published.token_divergences import TokenEmpirical, measure_tokens
from nvdp_jax._tasks import Loss
from nvdp_jax.encoders._encoder import Batch, Encoder

_NOT_COVERED = "everything: the published model has no certificate"


@dataclasses.dataclass(frozen=True)
class PaperObjective:
    network: Network
    loss: Loss

    def init(self, key: jax.Array, states: jax.Array, mask: jax.Array) -> Any:
        params = self.network.init(key, key, states, mask)["params"]
        return (
            self.network.centred(params, states, mask) if isinstance(self.network, TokenNetwork) else params
        )

    def losses(
        self, params: Any, key: jax.Array, states: jax.Array, mask: jax.Array, goals: jax.Array, left: float
    ) -> tuple[jax.Array, jax.Array]:
        found: Any = self.network.apply({"params": params}, key, states, mask)
        own = self.loss(found.outputs, goals)
        total = own + left * self.network.paper.kl_weight * found.kl
        if isinstance(self.network, TokenNetwork):
            total += self.loss(found.receiver_outputs, goals)
        return total, own


class Encoded(NamedTuple):
    rows: int
    batches: list[Batch]


@dataclasses.dataclass(frozen=True, eq=False)
class PaperSender:
    """A token-level row has a slot for the prior and for each token allowed. Padding has a weight of 0."""

    network: Network
    max_tokens: int
    delta: float  # of the Bayesian epsilon
    non_finite_steps: int
    variables: Any = dataclasses.field(repr=False)

    @property
    def row_shape(self) -> tuple[int, int]:
        tokens = isinstance(self.network, TokenNetwork)
        return (1 + self.max_tokens, self.network.width) if tokens else (1, paper_networks.VIB_DIM)

    def record(self, *, no_privacy: bool = False, seeded: bool = False) -> PrivacyRecord:
        return PrivacyRecord(
            epsilon=math.inf,
            delta=self.delta,
            adjacency="replace_one",
            unit="row",
            mechanism=dataclasses.asdict(self.network.paper),
            not_covered=(_NOT_COVERED,),
        )

    def to_dict(self) -> dict[str, Any]:
        return {
            "mechanism": dataclasses.asdict(self.network.paper),
            "outputs": self.network.outputs,
            "delta": self.delta,
            "non_finite_steps": self.non_finite_steps,
        }

    @classmethod
    def read(cls, stored: Mapping[str, Any], source: Path, weights: Path, encoder: Encoder) -> "PaperSender":
        with formats.parsing(source):
            outputs, delta = (
                checks.integer("outputs", stored["outputs"]),
                checks.probability("delta", stored["delta"]),
            )
            paper, skipped = Paper(**stored["mechanism"]), stored["non_finite_steps"]
        network = paper_networks.network(paper, outputs=outputs, width=encoder.width, heads=encoder.heads)
        key, states = jax.random.key(0), jnp.zeros((1, 1, encoder.width))
        like = jax.eval_shape(network.init, key, key, states, jnp.ones((1, 1), bool))
        return cls(network, encoder.max_tokens, delta, skipped, _stored.read_variables(weights, like))

    def encode(self, encoder: Encoder, items: Items, layers: tuple[int, ...]) -> Encoded:
        """Unusable rows have no tokens."""
        batches = list(encoder.encode(items, layers))
        if empty := [row for row, item in enumerate(items) if item is None]:
            none = np.zeros((len(empty), 1), bool)
            batches.append(Batch(empty, np.zeros((len(empty), 1, encoder.width), np.float32), none, none))
        return Encoded(len(items), batches)

    def draw(
        self, encoded: Encoded, *, no_privacy: bool, insecure_seed: int | None
    ) -> tuple[Sample, PrivacyRecord]:
        """The noise is part of the model, so `no_privacy` does not remove it."""
        z = np.zeros((encoded.rows, *self.row_shape), np.float32)
        log_pi = np.full(z.shape[:2], -np.inf, np.float32) if isinstance(self.network, TokenNetwork) else None
        for batch, found in self._passes(encoded, insecure_seed):
            drawn: Any = found.sample
            rows, slots = len(batch.rows), drawn.z.shape[1]
            z[batch.rows, :slots] = drawn.z[:rows]
            if log_pi is not None:
                log_pi[batch.rows, :slots] = drawn.log_pi[:rows]
        if log_pi is not None:
            z[log_pi == -np.inf] = 0
        return Sample(jnp.asarray(z), None if log_pi is None else jnp.asarray(log_pi)), self.record()

    def outputs(
        self, encoded: Encoded, receiver: Receiver, *, no_privacy: bool, insecure_seed: int | None
    ) -> Iterator[np.ndarray]:
        """The receiver's outputs for one release, then the model's own, which also read the clean states."""
        theirs = np.empty((encoded.rows, receiver._task.outputs), np.float32)
        own = np.empty((encoded.rows, self.network.outputs), np.float32)
        for batch, found in self._passes(encoded, insecure_seed):
            theirs[batch.rows] = receiver._outputs(found.sample)[: len(batch.rows)]
            own[batch.rows] = found.outputs[: len(batch.rows)]
        yield from (theirs, own) if isinstance(self.network, TokenNetwork) else (theirs,)

    def measure(self, encoded: Encoded) -> TokenEmpirical | None:
        if not self.network.paper.noisy:
            return None
        rows = {}
        for batch, found in self._passes(encoded, 0):
            for index, row in enumerate(batch.rows):
                used = np.s_[index, : 1 + batch.mask[index].sum()]
                rows[row] = jax.tree.map(lambda field, used=used: field[used].copy(), found.posterior)
        with messages.busy("Comparing all pairs"):
            ordered = [rows[row] for row in range(encoded.rows)]
            return measure_tokens(
                ordered, order=PAPERS_ORDER, delta=self.delta, padded_slots=self.row_shape[0]
            )

    def _passes(self, encoded: Encoded, insecure_seed: int | None) -> Iterator[tuple[Batch, Pass]]:
        random = np.random.default_rng(insecure_seed)
        for batch in encoded.batches:
            key = jax.random.key(random.integers(2**31))
            yield batch, jax.device_get(_pass(self.network, self.variables, key, batch.states, batch.mask))


@functools.partial(jax.jit, static_argnums=0)
def _pass(network: Network, variables: Any, key: jax.Array, states: jax.Array, mask: jax.Array) -> Any:
    found: Any = network.apply(variables, key, states, mask)
    return found._replace(kl=None)  # only training needs it, and it is slow to compile
