"""A frozen text encoder: texts in, one state a token out."""

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from _dp_io import checkpoints, terminal
from nvdp_jax.encoders import _bert_checkpoint, _tokenizer
from nvdp_jax.encoders._bert import Bert, BertConfig

_SHORTEST_BUCKET = 8
_TOKENS_PER_BATCH = 512


class Batch(NamedTuple):
    """The states of the input rows `rows`, followed by filler rows up to the bucket's fixed size."""

    rows: list[int]
    states: np.ndarray  # [B, T, H]
    mask: np.ndarray  # [B, T]; True keeps


class TextEncoder:
    """A Hugging Face BERT checkpoint with its tokenizer, from a folder or a Hub id."""

    def __init__(self, id_or_dir: str | Path) -> None:
        folder = checkpoints.locate(id_or_dir, [_bert_checkpoint.CONFIG])
        self.config = _bert_checkpoint.read_config(folder, name=str(id_or_dir))
        folder = checkpoints.locate(id_or_dir, [_tokenizer.FILE_NAME, checkpoints.WEIGHTS])
        self.width = self.config.hidden_size
        self.max_tokens = self.config.max_position_embeddings
        self.tokenizer = _tokenizer.Tokenizer(
            folder, max_tokens=self.max_tokens, vocab_size=self.config.vocab_size
        )
        self.params = jax.device_put(_bert_checkpoint.read_params(folder, self.config))

    def write(self, folder: Path) -> None:
        folder.mkdir()
        _bert_checkpoint.write(folder, self.config, self.params)
        self.tokenizer.write(folder)

    def encode(self, texts: Sequence[tuple[str, ...] | None], layers: tuple[int, ...]) -> Iterator[Batch]:
        """The mean of the states of `layers` for each text or pair. Skips None, and warns of cut rows.

        The shapes that a row is computed under depend on its own length alone.
        """
        tokens = {row: self.tokenizer(text) for row, text in enumerate(texts) if text is not None}
        if cut := sum(item.cut for item in tokens.values()):
            terminal.warn(f"{cut} of {len(texts)} rows were cut to the encoder's {self.max_tokens} tokens")
        buckets = defaultdict(list)
        for row, item in tokens.items():
            power_of_two = 1 << (len(item.ids) - 1).bit_length()
            buckets[min(max(power_of_two, _SHORTEST_BUCKET), self.max_tokens)].append(row)
        plan = []
        for length, rows in buckets.items():
            size = max(1, _TOKENS_PER_BATCH // length)
            plan += [(rows[start : start + size], (size, length)) for start in range(0, len(rows), size)]
        for rows, shape in terminal.progress(plan, "Encoding"):
            ids, types, mask = np.zeros(shape, np.int32), np.zeros(shape, np.int32), np.zeros(shape, bool)
            for index, row in enumerate(rows):
                used = np.s_[index, : len(tokens[row].ids)]
                ids[used], types[used], mask[used] = tokens[row].ids, tokens[row].types, True
            yield Batch(rows, np.asarray(_states(self.config, layers, self.params, ids, types, mask)), mask)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _states(config: BertConfig, layers: tuple[int, ...], params: Any, *tokens: np.ndarray) -> jax.Array:
    with jax.default_matmul_precision("highest"):
        states: Any = Bert(config).apply({"params": params}, *tokens)
    return jnp.mean(jnp.stack([states[layer] for layer in layers]), axis=0)
