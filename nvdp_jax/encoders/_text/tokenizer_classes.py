"""The steps that transformers' tokenizer classes put around a vocabulary, in the format of tokenizer.json."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

Json = dict[str, Any]


class TokenizerClass(NamedTuple):
    names: tuple[str, ...]  # each is followed by "Tokenizer" in a checkpoint
    algorithm: str
    special_tokens: Json  # unless the settings name others
    # Given the stored pipeline, the settings and the tokens' ids, it gives the steps that the class replaces.
    steps: Callable[[Json, Json, Mapping[str, int]], Json]


def find(name: str, model: Json) -> TokenizerClass | None:
    """The class called `name`, if it is known here and `model` is of its algorithm."""
    algorithm = _algorithm(model)
    for kind in _CLASSES:
        if name.removesuffix("Tokenizer") in kind.names and kind.algorithm == algorithm:
            return kind
    return None


def _algorithm(model: Json) -> Any:
    """Older files do not name their algorithm, but their fields show it."""
    if "type" in model:
        return model["type"]
    if "merges" in model:
        return "BPE"
    return "Unigram" if isinstance(model["vocab"], list) else "WordPiece"


def content(token: str | Json) -> str:
    """The text of a token, which settings store alone or with flags."""
    return token if isinstance(token, str) else token["content"]


def _bert(stored: Json, settings: Json, ids: Mapping[str, int]) -> Json:
    return {
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": settings.get("tokenize_chinese_chars", True),
            "strip_accents": settings.get("strip_accents"),
            "lowercase": settings.get("do_lower_case", True),
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "model": {
            "type": "WordPiece",
            "vocab": stored["model"]["vocab"],
            "unk_token": content(settings["unk_token"]),
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
        },
        "post_processor": {
            "type": "BertProcessing",
            **_ends(settings["cls_token"], settings["sep_token"], ids),
        },
    }


def _roberta(stored: Json, settings: Json, ids: Mapping[str, int]) -> Json:
    prefix_space = bool(settings.get("add_prefix_space"))
    return {
        "normalizer": None,
        "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": prefix_space, "trim_offsets": True},
        "model": {"type": "BPE", "vocab": stored["model"]["vocab"], "merges": stored["model"]["merges"]},
        "post_processor": _roberta_template(settings["cls_token"], settings["sep_token"], ids),
    }


def _xlm_roberta(stored: Json, settings: Json, ids: Mapping[str, int]) -> Json:
    """XLM-RoBERTa's tokenizer, which multilingual checkpoints of the type `bert` use."""
    normalizer = stored.get("normalizer") or {}
    character_maps = (
        step for step in normalizer.get("normalizers", [normalizer]) if "precompiled_charsmap" in step
    )
    scheme = "always" if settings.get("add_prefix_space", True) else "never"
    spaces = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": True}
    return {
        "normalizer": next(character_maps, None),
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, spaces]},
        "post_processor": _roberta_template(settings["bos_token"], settings["eos_token"], ids),
    }


def _roberta_template(start: str | Json, end: str | Json, ids: Mapping[str, int]) -> Json:
    return {
        "type": "RobertaProcessing",
        **_ends(start, end, ids),
        "trim_offsets": True,
        "add_prefix_space": False,
    }


def _ends(start: str | Json, end: str | Json, ids: Mapping[str, int]) -> Json:
    return {"cls": [content(start), ids[content(start)]], "sep": [content(end), ids[content(end)]]}


_BERT_TOKENS = {f"{role}_token": f"[{role.upper()}]" for role in ("unk", "sep", "pad", "cls", "mask")}
_ROBERTA_TOKENS = {
    "bos_token": "<s>",
    "eos_token": "</s>",
    "unk_token": "<unk>",
    "sep_token": "</s>",
    "pad_token": "<pad>",
    "cls_token": "<s>",
    "mask_token": "<mask>",
}
_CLASSES = (
    TokenizerClass(("Bert", "DistilBert", "Electra"), "WordPiece", _BERT_TOKENS, _bert),
    TokenizerClass(("Roberta",), "BPE", _ROBERTA_TOKENS, _roberta),
    TokenizerClass(("XLMRoberta",), "Unigram", _ROBERTA_TOKENS, _xlm_roberta),
)
