"""A checkpoint's tokenizer, gathered into one `tokenizer.json` from the files that its libraries read.

transformers 5 takes little more than the vocabulary from `tokenizer.json`, and rebuilds the rest from the
tokenizer's class and `tokenizer_config.json`. sentence-transformers adds its own length and lower-casing.
"""

import dataclasses
from pathlib import Path

from _dp_io import checks, files, formats, messages
from nvdp_jax.encoders._text import tokenizer_classes
from nvdp_jax.encoders._text.tokenizer_classes import Json, content

_TOKENIZER, _SETTINGS = "tokenizer.json", "tokenizer_config.json"
_SPECIAL_TOKENS, _ADDED_TOKENS = "special_tokens_map.json", "added_tokens.json"
_WORD_PIECES, _BPE_VOCABULARY, _MERGES = "vocab.txt", "vocab.json", "merges.txt"
_SENTENCE_SETTINGS = ("sentence_bert_config.json", "sentence_roberta_config.json")
_OLD_VOCABULARIES = (_WORD_PIECES, _BPE_VOCABULARY, _MERGES)
FILES = (_TOKENIZER, _SETTINGS, _SPECIAL_TOKENS, _ADDED_TOKENS, *_OLD_VOCABULARIES, *_SENTENCE_SETTINGS)
VOCABULARIES = (_TOKENIZER, _WORD_PIECES, _BPE_VOCABULARY)  # a tokenizer has one of these
_GENERIC = "PreTrainedTokenizer"  # the class that uses tokenizer.json as it stands
_GENERIC_NAMES = (_GENERIC, "TokenizersBackend")


@dataclasses.dataclass(frozen=True, kw_only=True)
class TokenizerFiles:
    pipeline: Json  # in the format of tokenizer.json; it alone decides the ids
    settings: Json  # what transformers needs to build the same tokenizer, and nothing that holds a path
    usual_length: int | None = None  # the most tokens that the checkpoint says it takes

    @property
    def cuts_left(self) -> bool:
        return self.settings.get("truncation_side") == "left"

    def write(self, folder: Path) -> None:
        (folder / _TOKENIZER).write_text(files.to_json(self.pipeline), encoding="utf-8")
        if self.settings:
            files.write_json(folder / _SETTINGS, self.settings)


def read_saved(folder: Path) -> TokenizerFiles:
    """The tokenizer that a model was trained with. It is never rebuilt, since its ids must not change."""
    return TokenizerFiles(
        pipeline=files.read_json(folder / _TOKENIZER), settings=_read_optional(folder / _SETTINGS)
    )


def read_checkpoint(folder: Path, config: Json, built: Json | None = None) -> TokenizerFiles:
    """The tokenizer that transformers builds for a checkpoint whose `config.json` is `config`.

    `built` is the pipeline that transformers itself made, if it was asked. Otherwise it is rebuilt here.
    """
    settings, sentence = _read_optional(folder / _SETTINGS), _read_sentence_settings(folder)
    if "added_tokens_decoder" not in settings:  # as saved before transformers 4.34, and again since 5
        settings |= _read_optional(folder / _SPECIAL_TOKENS)
    earlier_tokens, stored = _read_optional(folder / _ADDED_TOKENS), built or _read_pipeline(folder)
    with formats.parsing(f"the tokenizer of {folder}"):
        if sentence.get("max_seq_length") is not None:
            settings["model_max_length"] = sentence["max_seq_length"]
        settings |= _tokenizer_arguments(sentence)
        if dict(stored.get("truncation") or {}).get("direction") == "Left":
            settings.setdefault("truncation_side", "left")
        name = settings.get("tokenizer_class") or config.get("tokenizer_class")
        name = str(name or f"{config['model_type'].title()}Tokenizer").removesuffix("Fast")
        if built:
            pipeline = _fitted(built, settings, config["vocab_size"])
        else:
            pipeline = _build(folder, name, stored, settings, earlier_tokens, config["vocab_size"])
        if sentence.get("do_lower_case"):
            steps = [{"type": "Lowercase"}, *filter(None, [pipeline.get("normalizer")])]
            pipeline["normalizer"] = {"type": "Sequence", "normalizers": steps}
            # When transformers loads our copy, any other class would rebuild it without that step.
            settings["tokenizer_class"] = f"{_GENERIC}Fast"
        length = settings.get("model_max_length", settings.get("max_len"))
        length = None if length is None else int(checks.positive("its length", length))
        return TokenizerFiles(pipeline=pipeline, settings=_portable(settings), usual_length=length)


def sentence_arguments(folder: Path) -> Json:
    """The switches and tokens that sentence-transformers passes to a tokenizer. None of them names a file."""
    with formats.parsing(f"the tokenizer of {folder}"):
        arguments = _portable(_tokenizer_arguments(_read_sentence_settings(folder)))
    return {key: value for key, value in arguments.items() if not isinstance(value, dict)}


def _read_sentence_settings(folder: Path) -> Json:
    return next(filter(None, (_read_optional(folder / name) for name in _SENTENCE_SETTINGS)), {})


def _tokenizer_arguments(sentence: Json) -> Json:
    return dict(sentence.get("tokenizer_args") or sentence.get("processor_kwargs") or {})


def _fitted(built: Json, settings: Json, vocab_size: int) -> Json:
    """A pipeline of transformers' own, without the added tokens that the encoder has no embedding for."""
    added = [token for token in built["added_tokens"] if token["id"] < vocab_size]
    if settings.get("split_special_tokens"):  # transformers keeps this switch outside the pipeline
        added = _without_special(added, len(_vocabulary(built["model"])))
    return built | {"added_tokens": added}


def _build(folder: Path, name: str, stored: Json, settings: Json, earlier: Json, vocab_size: int) -> Json:
    """The pipeline that the class `name` makes of the `stored` one. `earlier` is added_tokens.json."""
    kind = tokenizer_classes.find(name, stored["model"])
    if kind is None and not (folder / _TOKENIZER).is_file():
        raise ValueError(f"a {name} needs a {_TOKENIZER}")
    if kind is None and name not in _GENERIC_NAMES:
        messages.warn(f"the {name} of {folder} is read from {_TOKENIZER} alone; transformers' ids may differ")
    settings = (kind.special_tokens if kind else {}) | settings
    own = {token["id"]: token for token in stored.get("added_tokens", [])}
    if "added_tokens_decoder" in settings:
        listed = {int(index): token for index, token in dict(settings["added_tokens_decoder"]).items()}
    else:
        special = set(map(content, _special_tokens(settings)))
        listed = {
            index: {"content": text, "special": text in special} for text, index in earlier.items()
        } | own
    tokens = [listed[index] for index in sorted(listed)]
    if kind is None:  # the generic class keeps those of tokenizer.json as well
        tokens = [*own.values(), *tokens]
    vocabulary = _vocabulary(stored["model"])
    added = _added_tokens(tokens, _special_tokens(settings), vocabulary)
    ids = vocabulary | {token["content"]: token["id"] for token in added}
    pipeline = stored | (kind.steps(stored, settings, ids) if kind else {})
    # A class's default, such as [MASK], may be a token that this encoder never had.
    added = [token for token in added if token["id"] < vocab_size or token["id"] in own]
    if settings.get("split_special_tokens"):
        added = _without_special(added, len(vocabulary))
    if not pipeline.get("post_processor"):
        messages.warn(f"the tokenizer of {folder} has no template, so texts get no [CLS] or [SEP] token")
    return pipeline | {"added_tokens": added}


def _special_tokens(settings: Json) -> list[str | Json]:
    named = [value for key, value in settings.items() if key.endswith("_token")]
    extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens") or []
    tokens = [*named, *(extra.values() if isinstance(extra, dict) else extra)]
    return [token for token in tokens if token and isinstance(token, str | dict)]


def _added_tokens(tokens: list[Json], special: list[str | Json], vocabulary: dict[str, int]) -> list[Json]:
    """The tokens that are matched whole. Those outside `vocabulary` are numbered on from it, in order."""
    by_text = {token["content"]: token for token in tokens}
    for token in special:
        by_text.setdefault(content(token), (token if isinstance(token, dict) else {}) | {"special": True})
    ids, added = dict(vocabulary), []
    for text, token in by_text.items():
        flags = {key: token.get(key, False) for key in ("single_word", "lstrip", "rstrip", "special")}
        flags["normalized"] = token.get("normalized", not flags["special"])
        added.append({"id": ids.setdefault(text, len(ids)), "content": text, **flags})
    return added


def _without_special(added: list[Json], first_new_id: int) -> list[Json]:
    """Leaves special tokens that occur in a text to be split like any other word."""
    kept = [token for token in added if not token["special"]]
    new_ids = [token["id"] for token in kept if token["id"] >= first_new_id]
    if new_ids != list(range(first_new_id, first_new_id + len(new_ids))):  # they would be renumbered
        raise ValueError("split_special_tokens is not supported where words were added after special tokens")
    return kept


def _vocabulary(model: Json) -> dict[str, int]:
    if isinstance(vocabulary := model["vocab"], list):  # Unigram's pairs of a piece and its score
        return {piece: index for index, (piece, _) in enumerate(vocabulary)}
    return dict(vocabulary)


def _read_pipeline(folder: Path) -> Json:
    """`tokenizer.json`, or else one that holds only the vocabulary of an older checkpoint."""
    if not (folder / _TOKENIZER).is_file():
        if (folder / _WORD_PIECES).is_file():
            vocabulary = {piece.rstrip(): index for index, piece in enumerate(_lines(folder / _WORD_PIECES))}
            return {"version": "1.0", "model": {"type": "WordPiece", "vocab": vocabulary}}
        if (folder / _MERGES).is_file():
            merges = [line for line in _lines(folder / _MERGES) if not line.startswith("#version")]
            model = {"type": "BPE", "vocab": files.read_json(folder / _BPE_VOCABULARY), "merges": merges}
            return {"version": "1.0", "model": model}
    stored = files.read_json(folder / _TOKENIZER)
    if not isinstance(stored.get("model"), dict):
        raise ValueError(f"{folder / _TOKENIZER} is not a usable tokenizer: it has no model")
    return stored


def _lines(path: Path) -> list[str]:
    with formats.parsing(path):  # not splitlines, which also splits at characters that can be tokens
        return path.read_text(encoding="utf-8").removesuffix("\n").split("\n")


def _read_optional(path: Path) -> Json:
    return files.read_json(path) if path.is_file() else {}


def _portable(settings: Json) -> Json:
    """The `settings` that cannot hold a path. transformers 5 wants a token that has flags marked as one."""
    return {
        key: value | {"__type": "AddedToken"} if isinstance(value, dict) else value
        for key, value in settings.items()
        if isinstance(value, int) or key in ("tokenizer_class", "truncation_side") or key.endswith("_token")
    }
