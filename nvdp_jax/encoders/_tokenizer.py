"""Text to token ids, with padding and truncation set here, whatever the checkpoint stored."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers

from _dp_io import files

FILE_NAME = "tokenizer.json"
_CHARACTERS_PER_TOKEN = 100  # far above real text; it bounds the work that one huge row can cause


class Tokens(NamedTuple):
    ids: list[int]
    types: list[int]
    cut: bool


class Tokenizer:
    def __init__(self, folder: Path, *, max_tokens: int, vocab_size: int) -> None:
        path = folder / FILE_NAME
        self._stored = files.read_json(path)
        self._max_tokens = max_tokens
        truncation = {"max_length": max_tokens, "strategy": "LongestFirst", "direction": "Right", "stride": 0}
        try:
            self._whole, self._cutting = self._build(None), self._build(truncation)
        except Exception as error:  # before version 1, tokenizers raises bare Exceptions
            raise ValueError(f"{path} is not a usable tokenizer: {error}") from error
        if max(self._whole.get_vocab().values(), default=vocab_size) >= vocab_size:
            raise ValueError(f"the tokens of {path} do not fit the encoder's vocabulary of {vocab_size}")

    def _build(self, truncation: dict[str, Any] | None) -> Any:
        # The JSON is the same in every version of tokenizers, while the methods changed in version 1.
        settings = {**self._stored, "padding": None, "truncation": truncation}
        built: Any = tokenizers.Tokenizer.from_str(json.dumps(settings))
        return built.compile() if hasattr(built, "compile") else built

    def __call__(self, texts: tuple[str, ...]) -> Tokens:
        """The unpadded tokens of one text or one pair, cut to the encoder's length."""
        kept = tuple(text[: _CHARACTERS_PER_TOKEN * self._max_tokens] for text in texts)
        batch = [kept[0] if len(kept) == 1 else kept]
        (encoding,) = self._whole.encode_batch(batch)
        if too_long := len(encoding.ids) > self._max_tokens:
            (encoding,) = self._cutting.encode_batch(batch)
        return Tokens(encoding.ids, encoding.type_ids, cut=too_long or kept != texts)

    def write(self, folder: Path) -> None:
        (folder / FILE_NAME).write_text(json.dumps(self._stored), encoding="utf-8")
