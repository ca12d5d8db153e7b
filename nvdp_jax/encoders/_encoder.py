"""A pretrained encoder: rows of text or audio in, one state a token or frame out."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from _dp_io import messages
from _dp_nn.local_devices import LocalDevices
from nvdp_jax.encoders._checkpoint import Layout
from nvdp_jax.encoders._inputs import Inputs, Item
from nvdp_jax.encoders._isolation import isolated_states
from nvdp_jax.encoders._parts import by_length
from nvdp_jax.encoders._transformer import Network

__all__ = ["Batch", "Encoder", "Inputs", "Item", "Network"]

_TOKENS_PER_BATCH = 512


class Batch(NamedTuple):
    """The states of the input rows `rows`, followed by filler rows up to the bucket's fixed size.

    All states are finite. A row whose own were not is unusable, and has no tokens, like filler.
    """

    rows: list[int]
    states: np.ndarray  # [B, T, H]
    mask: np.ndarray  # [B, T]; True keeps
    second: np.ndarray  # [B, T]; True on a pair's second text

    @property
    def usable(self) -> np.ndarray:
        """Whether each of `rows` has tokens."""
        return np.asarray(self.mask[: len(self.rows)].any(axis=1))


class Reader(Protocol):
    """What stands between a table's cells and a network: a tokenizer, or a reader of clips."""

    max_tokens: int

    def prepare(self, cells: tuple[str, ...]) -> Item | None: ...

    def collate(self, items: Sequence[Any], mask: np.ndarray) -> Inputs: ...

    def write(self, folder: Path) -> None: ...


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Encoder:
    """A Hugging Face checkpoint with its preprocessing. For audio, a token is a frame."""

    audio: bool
    network: Network
    params: Any = dataclasses.field(repr=False)
    reader: Reader
    layout: Layout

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
        """`items`, then filler rows, padded to [rows, length]."""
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

    def encode(self, items: Sequence[Item | None], layers: Sequence[int]) -> Iterator[Batch]:
        """The mean of the states of `layers` for each item, at the highest precision. Skips None.

        The shapes that a row is computed under depend on its own length alone, and what its neighbours hold
        does not change its states. The operator is warned of rows whose states are not finite.
        """
        layers, devices = tuple(layers), LocalDevices()
        params = devices.copy(self.network.up_to(self.params, layers))  # cut once, not for every batch
        usable = {row: item for row, item in enumerate(items) if item is not None}
        lengths = {row: self.bucket(item.length, 16 if self.audio else 4) for row, item in usable.items()}
        plan = list(by_length(lengths, lambda length: devices.count * max(1, _TOKENS_PER_BATCH // length)))

        def forward(inputs: Inputs) -> np.ndarray:
            return np.asarray(_states(self.network, layers, params, devices.split(inputs)))

        failures = 0
        for rows, size, length in messages.progress(plan, "Encoding"):
            inputs = self.collate([usable[row] for row in rows], rows=size, length=length)
            states, failed = isolated_states(forward, inputs, len(rows))
            failures += failed.sum()
            yield Batch(rows, states, inputs.mask & ~failed[:, None], inputs.second & ~failed[:, None])
        if failures:
            messages.warn(
                f"the encoder's states are not finite for {failures} of {len(items)} rows, which count as "
                "unusable; check its checkpoint"
            )

    def write(self, folder: Path) -> None:
        """Makes `folder`, for `load` or transformers to read. A lowered `max_tokens` is not stored."""
        folder.mkdir()
        self.layout.write(folder, self.network, self.params)
        self.reader.write(folder)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _states(network: Network, layers: tuple[int, ...], params: Any, inputs: Inputs) -> jax.Array:
    with jax.default_matmul_precision("highest"):
        return network.states(params, inputs, layers)
