"""A pretrained encoder: it maps rows of text or audio to one state for each token or frame."""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from _dp_io import messages
from _dp_nn.local_devices import LocalDevices
from nvdp_jax.encoders._architecture import Architecture
from nvdp_jax.encoders._graph.checkpoint import GraphArchitecture
from nvdp_jax.encoders._graph.network import GraphNetwork
from nvdp_jax.encoders._inputs import Inputs, Item, Reader
from nvdp_jax.encoders._isolation import isolated_states
from nvdp_jax.encoders._transformer import Transformer

Network = Transformer | GraphNetwork

_TOKENS_PER_BATCH = 512


class EncodedBatch(NamedTuple):
    """The states of the input rows `rows`, followed by padding rows up to the bucket's fixed size.

    All states are finite. A row whose states were not is unusable, and its mask is all False, as for padding.
    """

    rows: list[int]
    states: np.ndarray  # [B, T, H]
    mask: np.ndarray  # [B, T]; True keeps
    second: np.ndarray  # [B, T]; True on a pair's second text

    @property
    def usable(self) -> np.ndarray:
        """Whether each of `rows` has tokens."""
        return np.asarray(self.mask[: len(self.rows)].any(axis=1))


class LengthBucket(NamedTuple):
    """Rows that are computed together, padded to the shape [size, length]."""

    rows: list[int]
    size: int
    length: int


def by_length(lengths: Mapping[int, int], size_for: Callable[[int], int]) -> Iterator[LengthBucket]:
    """Groups rows by their padded length, so that few shapes are compiled.

    `lengths` maps each row to its padded length, and rows of one length keep its order. `size_for` gives a
    bucket's size from its length alone.
    """
    rows_of_length = defaultdict(list)
    for row, length in lengths.items():
        rows_of_length[length].append(row)
    for length, rows in rows_of_length.items():
        size = size_for(length)
        for start in range(0, len(rows), size):
            yield LengthBucket(rows[start : start + size], size, length)


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Encoder:
    """A Hugging Face checkpoint with its preprocessing. For audio, a token is a frame."""

    architecture: Architecture | GraphArchitecture
    network: Network
    params: Any = dataclasses.field(repr=False)
    reader: Reader

    @property
    def audio(self) -> bool:
        return self.architecture.audio

    @property
    def width(self) -> int:
        return self.network.hidden_size

    @property
    def depth(self) -> int:
        return self.network.num_hidden_layers

    @property
    def heads(self) -> int:
        return self.network.num_attention_heads

    @property
    def max_tokens(self) -> int:
        return self.reader.max_tokens

    def prepare(self, cells: tuple[str, ...]) -> Item | None:
        """One text, a pair, or the path of a clip, cut to `max_tokens`. None if its content is unusable."""
        if not 1 <= len(cells) <= (1 if self.audio else 2):
            takes = "one clip" if self.audio else "one text or a pair"
            raise ValueError(f"this encoder takes {takes} a row, got {len(cells)} columns")
        return self.reader.prepare(cells)

    def collate(self, items: Sequence[Item], *, rows: int, length: int) -> Inputs:
        """A batch of shape [rows, length], with `items` in its first slots and padding in the rest."""
        lengths = np.zeros(rows, int)
        lengths[: len(items)] = [item.length for item in items]
        if len(items) > rows or not lengths.max() <= length <= self.max_tokens:
            raise ValueError(f"{rows} rows of length {length} do not suit these items and this encoder")
        return self.reader.collate(items, np.arange(length) < lengths[:, None])

    def bucket(self, length: int, least_step: int = 16) -> int:
        """The padded length for a row of this length: 16, 32, 48, 64, 96, 128, 192, ... or `max_tokens`.

        Smaller steps pad less, and need more programs compiled.
        """
        step = max(least_step, (1 << (length - 1).bit_length()) // 4)
        return min(-(-length // step) * step, self.max_tokens)

    def encode(self, items: Sequence[Item | None], layers: Sequence[int]) -> Iterator[EncodedBatch]:
        """The mean of the states of `layers` for each item, at the highest precision. Skips None.

        The shapes that a row is computed under depend on its own length alone, and what its neighbours hold
        does not change its states. The operator is warned of rows whose states are not finite.
        """
        layers, devices = tuple(layers), LocalDevices()
        params = devices.copy(self.network.up_to(self.params, layers))  # cut once, not for every batch
        usable = {row: item for row, item in enumerate(items) if item is not None}
        lengths = {row: self.bucket(item.length, 16 if self.audio else 4) for row, item in usable.items()}
        buckets = by_length(lengths, lambda length: devices.count * max(1, _TOKENS_PER_BATCH // length))

        def forward(inputs: Inputs) -> np.ndarray:
            return np.asarray(_states(self.network, layers, params, devices.split(inputs)))

        failures = 0
        for rows, size, length in messages.progress(list(buckets), "Encoding"):
            inputs = self.collate([usable[row] for row in rows], rows=size, length=length)
            states, failed = isolated_states(forward, inputs, len(rows))
            failures += failed.sum()
            yield EncodedBatch(rows, states, inputs.mask & ~failed[:, None], inputs.second & ~failed[:, None])
        if failures:
            messages.warn(
                f"the encoder's states are not finite for {failures} of {len(items)} rows, which count as "
                "unusable; check its checkpoint"
            )

    def write(self, folder: Path) -> None:
        """Makes `folder`, for `load` to read. A lowered `max_tokens` is not stored.

        transformers can read it too, unless the encoder is a graph.
        """
        folder.mkdir()
        self.architecture.write(folder, self.network, self.params)
        self.reader.write(folder)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _states(network: Network, layers: tuple[int, ...], params: Any, inputs: Inputs) -> jax.Array:
    with jax.default_matmul_precision("highest"):
        return network.states(params, inputs, layers)
