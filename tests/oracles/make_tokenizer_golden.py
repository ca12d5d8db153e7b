"""Writes the ids and lengths that sentence-transformers gives for edited copies of the tiny encoders.

Run it with the `oracles` extra installed, after make_encoder_golden.py:
python tests/oracles/make_tokenizer_golden.py
"""

import json
import shutil
import tempfile
from pathlib import Path

from sentence_transformers.sentence_transformer.modules import Transformer

DATA = Path(__file__).parents[1] / "nvdp_jax" / "data"
MAX_TOKENS = 24
TEXTS = [
    ["The Films, a café: 好good [MASK] zebra <mask> <ent> fine"],
    ["good film", "A bad plot"],
    ["the plot " + "very " * 30 + "dull"],
    ["the " + "good " * 20 + "film", "a " + "bad " * 25 + "plot"],
]
SETTINGS, PIPELINE, SENTENCE = "tokenizer_config.json", "tokenizer.json", "sentence_bert_config.json"
BERT, ROBERTA = (json.loads((DATA / name / PIPELINE).read_bytes()) for name in ("bert", "roberta"))
NO_TEMPLATE = {PIPELINE: {"post_processor": None}}
CASED = {PIPELINE: {"normalizer": BERT["normalizer"] | {"lowercase": False}}}
GENERIC = {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": "[PAD]"}
PIECES = [
    "<s>",
    "<pad>",
    "</s>",
    "<unk>",
    "<mask>",
    "▁",
    "▁good",
    "good",
    "▁film",
    "▁very",
    "▁bad",
    "the",
    "a",
]
UNIGRAM = {
    "model": {"type": "Unigram", "unk_id": 3, "vocab": [[piece, -1.0] for piece in PIECES]},
    "added_tokens": [],
    "normalizer": None,
    "post_processor": None,
}
# Two words make room for added tokens, whose ids must stay within the encoder's vocabulary.
SHORTER = {"model": BERT["model"] | {"vocab": dict(list(BERT["model"]["vocab"].items())[:-2])}}

# For each file, an object is merged into it, a text replaces it, and None removes it.
CASES = {
    "bert": {
        "cased by the settings": {SETTINGS: {"do_lower_case": False}},
        "uncased by the settings": CASED | {SETTINGS: {"do_lower_case": True}},
        "uncased by default": CASED,
        "accents kept": {SETTINGS: {"strip_accents": False}},
        "Chinese not split": {SETTINGS: {"tokenize_chinese_chars": False}},
        "no template": NO_TEMPLATE,
        "no normaliser": {PIPELINE: {"normalizer": None, "pre_tokenizer": None}},
        "other special tokens": {SETTINGS: {"cls_token": "[MASK]", "unk_token": "[PAD]"}},
        "a map of special tokens": {"special_tokens_map.json": {"sep_token": {"content": "[MASK]"}}},
        "special tokens split": {SETTINGS: {"split_special_tokens": True}},
        "tokens added in the settings": {
            PIPELINE: SHORTER,
            SETTINGS: {"added_tokens_decoder": {"35": {"content": "zebra", "special": False}}},
        },
        "tokens added in a file": {PIPELINE: SHORTER, "added_tokens.json": {"<ent>": 36, "zebra": 35}},
        "further special tokens": {PIPELINE: SHORTER, SETTINGS: {"additional_special_tokens": ["<ent>"]}},
        "cut on the left": {SETTINGS: {"truncation_side": "left"}},
        "cut on the left by the file": {PIPELINE: {"truncation": BERT["truncation"] | {"direction": "Left"}}},
        "the tokenizer's length": {SETTINGS: {"model_max_length": 11}},
        "no length": {SETTINGS: {"model_max_length": int(1e30)}},
        "the sentence length": {SETTINGS: {"model_max_length": 11}, SENTENCE: {"max_seq_length": 16}},
        "sentence arguments": {SENTENCE: {"tokenizer_args": {"model_max_length": 9, "do_lower_case": False}}},
        "sentence lower-casing": {SETTINGS: {"do_lower_case": False}, SENTENCE: {"do_lower_case": True}},
        "the generic class": CASED | {SETTINGS: GENERIC | {"do_lower_case": True}},
        "the generic class without a template": NO_TEMPLATE | {SETTINGS: GENERIC},
        "DistilBERT's class": NO_TEMPLATE | {SETTINGS: {"tokenizer_class": "DistilBertTokenizerFast"}},
        "XLM-R's class": {PIPELINE: UNIGRAM, "config.json": {"tokenizer_class": "XLMRobertaTokenizer"}},
        "a vocabulary alone": {PIPELINE: None, "vocab.txt": "\r\n".join(BERT["model"]["vocab"]) + "\r\n"},
    },
    "roberta": {
        "no template": NO_TEMPLATE,
        "a prefix space": {SETTINGS: {"add_prefix_space": True}},
        "a mask that takes its space": {
            PIPELINE: {"added_tokens": []},
            "special_tokens_map.json": {"mask_token": {"content": "<mask>", "lstrip": True}},
        },
        "cut on the left": {SETTINGS: {"truncation_side": "left"}},
        "sentence lower-casing": {
            "sentence_roberta_config.json": {"do_lower_case": True, "max_seq_length": 20}
        },
        "a vocabulary alone": {
            PIPELINE: None,
            "vocab.json": ROBERTA["model"]["vocab"],
            "merges.txt": "#version: 0.2\n" + "".join(f"{a} {b}\n" for a, b in ROBERTA["model"]["merges"]),
        },
    },
}


def expected(encoder, edits):
    with tempfile.TemporaryDirectory() as scratch:
        folder = shutil.copytree(DATA / encoder, Path(scratch, encoder))
        for name, edit in edits.items():
            path = folder / name
            if edit is None:
                path.unlink()
            elif isinstance(edit, str):
                path.write_bytes(edit.encode())
            else:
                path.write_text(json.dumps((json.loads(path.read_bytes()) if path.exists() else {}) | edit))
        module = Transformer.load(str(folder))
    length = min(module.max_seq_length, MAX_TOKENS)  # it overlooks the two positions that RoBERTa reserves
    rows = [module.tokenizer(*texts, truncation=True, max_length=length) for texts in TEXTS]
    return {
        "length": length,
        "ids": [row["input_ids"] for row in rows],
        "second_text_starts": [row.sequence_ids().index(1) for row in rows if 1 in row.sequence_ids()],
    }


if __name__ == "__main__":
    cases = [
        {"name": f"{encoder}: {name}", "encoder": encoder, "edits": edits, "texts": TEXTS}
        | expected(encoder, edits)
        for encoder, named in CASES.items()
        for name, edits in named.items()
    ]
    lines = "".join(json.dumps(case) + "\n" for case in cases)
    (DATA / "tokenizer_cases.jsonl").write_text(lines, encoding="utf-8")
