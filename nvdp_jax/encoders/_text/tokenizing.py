"""Turning text into token ids. The padding and the length that tokenizer.json may store are ignored."""

import dataclasses
import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tokenizers

from nvdp_jax.encoders._inputs import Inputs, Item, ReaderOptions
from nvdp_jax.encoders._text import tokenizer_files
from nvdp_jax.encoders._text.bert import Bert

_CHARACTERS_PER_TOKEN = 100  # far above real text; it bounds the work that one huge row can cause


@dataclasses.dataclass(frozen=True, kw_only=True, slots=True, eq=False)
class Tokens(Item):
    ids: np.ndarray
    types: np.ndarray
    second_from: int  # the index at which a pair's second text starts; for a single text, its length


class Vocabulary(NamedTuple):
    """The limits on a network's inputs. `Bert` has the same three."""

    vocab_size: int
    type_vocab_size: int
    max_tokens: int


class Tokenizer:
    """The `Reader` for text. `built` is the finished tokenizer.json, where transformers has made it."""

    def __init__(
        self, network: Bert | Vocabulary, options: ReaderOptions, built: dict[str, Any] | None = None
    ) -> None:
        folder = options.source.locate(tokenizer_files.FILES)
        if options.trained:
            source = tokenizer_files.read_saved(folder)
        else:
            source = tokenizer_files.read_checkpoint(folder, options.config, built)
        default = min(filter(None, (source.usual_length, options.default_at_most)), default=None)
        self.max_tokens = limit = min(options.max_tokens or default or network.max_tokens, network.max_tokens)
        self._source, self._last_type = source, network.type_vocab_size - 1
        try:
            self._whole = self._build(None)
            single, special = (len(self._whole.encode_batch([row])[0].ids) for row in ("", ("", "")))
        except Exception as error:  # before version 1, tokenizers raises bare Exceptions
            raise ValueError(f"what {folder} holds is not a usable tokenizer: {error}") from error
        ids = [*self._whole.get_vocab().values(), *self._whole.encode_batch([("", "")])[0].ids]
        if max(ids, default=network.vocab_size) >= network.vocab_size:
            raise ValueError(
                f"the tokens of {folder} do not fit the encoder's vocabulary of {network.vocab_size}"
            )
        if limit <= special:
            raise ValueError(f"max_tokens must be above the encoder's {special} special tokens, got {limit}")
        self._opening_second = max(special - single - 1, 0)  # RoBERTa opens a second text with a separator
        side = "Left" if source.cuts_left else "Right"
        self._cutting = self._build(
            {"max_length": limit, "strategy": "LongestFirst", "direction": side, "stride": 0}
        )

    def _build(self, truncation: dict[str, Any] | None) -> Any:
        # The JSON is the same in every version of tokenizers, while the methods changed in version 1.
        settings = {**self._source.pipeline, "padding": None, "truncation": truncation}
        built: Any = tokenizers.Tokenizer.from_str(json.dumps(settings))
        return built.compile() if hasattr(built, "compile") else built

    def prepare(self, cells: tuple[str, ...]) -> Tokens | None:
        """The unpadded tokens of one text or one pair, cut to `max_tokens`; None if a text is blank."""
        if not all(text.strip() for text in cells):
            return None
        characters = _CHARACTERS_PER_TOKEN * self.max_tokens
        part = slice(-characters, None) if self._source.cuts_left else slice(characters)
        kept = tuple(text[part].encode(errors="replace").decode() for text in cells)  # no surrogates
        batch = [kept[0] if len(kept) == 1 else kept]
        (encoding,) = self._whole.encode_batch(batch)
        if too_long := len(encoding.ids) > self.max_tokens:
            (encoding,) = self._cutting.encode_batch(batch)
        if not (ids := encoding.ids):
            return None
        return Tokens(
            length=len(ids),
            cut=too_long or any(len(text) > characters for text in cells),
            key=hashlib.sha256(json.dumps(cells).encode()).digest(),
            ids=np.array(ids, np.int32),
            types=np.minimum(encoding.type_ids, self._last_type).astype(np.int8),
            second_from=len(ids) if len(kept) == 1 else self._end_of_first(kept, ids),
        )

    def _end_of_first(self, texts: tuple[str, ...], pair: list[int]) -> int:
        """The index after the separator that closes the first text. RoBERTa's segment ids do not tell."""
        if self._source.cuts_left:  # the texts keep their ends, so the second is matched backwards
            alone = self._whole.encode_batch([texts[1]])[0].ids
            shared = _first_difference(alone[::-1], pair[::-1], default=len(alone))
            return len(pair) - shared - self._opening_second
        alone = self._whole.encode_batch([texts[0]])[0].ids
        return _first_difference(alone, pair, default=len(alone) - 1) + 1

    def collate(self, items: Sequence[Tokens], mask: np.ndarray) -> Inputs:
        second, ids, types = np.zeros_like(mask), np.zeros_like(mask, np.int32), np.zeros_like(mask, np.int32)
        for row, item in enumerate(items):
            ids[row, : item.length], types[row, : item.length] = item.ids, item.types
            second[row, item.second_from : item.length] = True
        return Inputs(mask, second, ids=ids, types=types)

    def write(self, folder: Path) -> None:
        self._source.write(folder)


def _first_difference(one: list[int], other: list[int], *, default: int) -> int:
    return next((index for index, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), default)
