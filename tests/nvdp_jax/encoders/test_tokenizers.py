"""A checkpoint's ids are those of transformers, and a saved model keeps the ids that it was trained with."""

import dataclasses
import json
import shutil
from pathlib import Path

import pytest

from nvdp_jax import Model
from nvdp_jax.encoders._load import load

DATA = Path(__file__).parents[1] / "data"
CASES = [json.loads(line) for line in (DATA / "tokenizer_cases.jsonl").read_text("utf-8").splitlines()]
SETTINGS, PIPELINE = "tokenizer_config.json", "tokenizer.json"


def edit(folder, edits):
    """For each file, an object is merged into it, a text replaces it, and None removes it."""
    for name, change in edits.items():
        path = folder / name
        if change is None:
            path.unlink()
        elif isinstance(change, str):
            path.write_bytes(change.encode())
        else:
            path.write_text(json.dumps((json.loads(path.read_bytes()) if path.exists() else {}) | change))
    return folder


def edited(name, tmp_path, edits):
    return edit(shutil.copytree(DATA / name, tmp_path / name), edits)


def ids(encoder, texts):
    return [encoder.prepare(tuple(cells)).ids.tolist() for cells in texts]


@pytest.mark.parametrize("case", CASES, ids=[case["name"] for case in CASES])
def test_ids_and_length_are_those_of_transformers_and_survive_saving(tmp_path, case):
    encoder = load(edited(case["encoder"], tmp_path, case["edits"]))
    assert (encoder.max_tokens, ids(encoder, case["texts"])) == (case["length"], case["ids"])
    encoder.write(tmp_path / "copy")
    for copy in (load(tmp_path / "copy"), load(tmp_path / "copy", max_tokens=case["length"], trained=True)):
        assert ids(copy, case["texts"]) == case["ids"]


@pytest.mark.parametrize(("name", "separators"), [("bert", 0), ("roberta", 1)])
def test_a_pair_that_is_cut_on_the_left_still_parts_between_its_texts(tmp_path, name, separators):
    (case,) = (case for case in CASES if case["name"] == f"{name}: cut on the left")
    encoder = load(edited(name, tmp_path, case["edits"]))
    pairs = [encoder.prepare(tuple(cells)) for cells in case["texts"] if len(cells) == 2]
    assert [pair.second_from + separators for pair in pairs] == case["second_text_starts"]


def test_max_tokens_may_pass_the_stated_length_and_a_ceiling_only_lowers_it(tmp_path):
    folder = edited("bert", tmp_path, {"sentence_bert_config.json": {"max_seq_length": 10}})
    options = [{"max_tokens": 20}, {"max_tokens": 99}, {"default_at_most": 20}, {"default_at_most": 8}]
    assert [load(folder, **option).max_tokens for option in options] == [20, 24, 10, 8]


def test_a_first_release_model_keeps_the_ids_that_it_was_trained_with(tmp_path):
    """That release copied these settings, but tokenised by tokenizer.json alone."""
    folder = edited("model_v1_cap", tmp_path, {})
    settings = {"do_lower_case": False, "model_max_length": 5, "split_special_tokens": True}
    left = {"direction": "Left", "max_length": 6, "strategy": "LongestFirst", "stride": 0}
    edit(folder / "encoder", {SETTINGS: settings, PIPELINE: {"post_processor": None, "truncation": left}})
    Model.load(folder).save(tmp_path / "again")
    for saved in (folder, tmp_path / "again"):
        assert ids(Model.load(saved)._encoder, [["The [MASK] " + "a " * 30]]) == [[5, 4] + [6] * 22]


def test_a_saved_model_keeps_its_checkpoints_settings(tmp_path):
    edits = {SETTINGS: {"do_lower_case": False, "truncation_side": "left", "model_max_length": 4}}
    encoder = load(edited("bert", tmp_path, edits))
    dataclasses.replace(Model.load(DATA / "model_v1_cap"), _encoder=encoder).save(tmp_path / "model")
    assert ids(Model.load(tmp_path / "model")._encoder, [["a good The film"]]) == [[2, 1, 7, 3]]


@pytest.mark.parametrize(
    ("edits", "warning"),
    [
        ({SETTINGS: {"tokenizer_class": "HerbertTokenizer"}}, "transformers' ids may differ"),
        (
            {SETTINGS: {"tokenizer_class": "TokenizersBackend"}, PIPELINE: {"post_processor": None}},
            "no template",
        ),
    ],
)
def test_a_doubtful_tokenizer_is_pointed_out(tmp_path, capsys, edits, warning):
    load(edited("bert", tmp_path, edits))
    assert warning in capsys.readouterr().err


@pytest.mark.parametrize(
    ("edits", "message"),
    [
        ({PIPELINE: None}, "has no tokenizer.json"),
        (
            {PIPELINE: None, "vocab.txt": "a", SETTINGS: {"tokenizer_class": "Other"}},
            "needs a tokenizer.json",
        ),
        ({SETTINGS: {"model_max_length": "long"}}, "its length must be"),
        ({SETTINGS: {"added_tokens_decoder": {"5": 7}}}, "tokenizer of .* is damaged"),
        ({SETTINGS: {"do_lower_case": "yes"}}, "not a usable tokenizer"),
        ({SETTINGS: {"cls_token": "[NEW]"}}, "do not fit the encoder's vocabulary"),
    ],
)
def test_unusable_tokenizer_files_get_one_message(tmp_path, edits, message):
    with pytest.raises((ValueError, OSError), match=message):
        load(edited("bert", tmp_path, edits))
