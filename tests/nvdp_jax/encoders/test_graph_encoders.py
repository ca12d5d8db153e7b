"""A stored graph encoder, against the states that transformers gave for it. None of this needs PyTorch."""

import dataclasses
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import nvdp_jax
from _dp_io import checkpoints
from nvdp_jax._training import fine_tuning
from nvdp_jax.encoders._load import identify, load

DATA = Path(__file__).parents[1] / "data"
STORED = DATA / "graph_v1"
EXPECTED, _METADATA = checkpoints.read_tensors(DATA / "graph_v1_states.safetensors")
CASES = [tuple(case) for case in json.loads(_METADATA["cases"])]


@pytest.fixture(scope="module")
def encoder():
    return load(STORED, trained=True)


def states(encoder, cases, layers):
    return {
        row: batch.states[index, batch.mask[index]]
        for batch in encoder.encode([encoder.prepare(case) for case in cases], layers)
        for index, row in enumerate(batch.rows)
    }


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_bytes()) | changes))
    return folder


def only_onnx(folder, change=lambda graph: None):
    """A checkpoint with the stored graph in the layout of Optimum, which has the top states alone."""
    shutil.copytree(STORED, folder, ignore=shutil.ignore_patterns("model.onnx*"))
    model = onnx.load(STORED / "model.onnx")
    model.graph.node.append(
        onnx.helper.make_node("Identity", [model.graph.output[-1].name], ["last_hidden_state"])
    )
    del model.graph.output[1:]
    model.graph.output[0].name = "last_hidden_state"
    model.doc_string = model.graph.node[0].doc_string = "/home/owner/export.py"
    change(model.graph)
    (folder / "onnx").mkdir()
    onnx.save(model, folder / "onnx" / "model.onnx")
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    config = {"model_type": "mpnet", "vocab_size": 41, "pad_token_id": 1, "max_position_embeddings": 26}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def test_ids_and_padded_states_are_those_of_transformers_on_each_row_alone(encoder):
    assert (encoder.audio, encoder.width, encoder.depth, encoder.heads) == (False, 8, 2, 2)
    items = [encoder.prepare(case) for case in CASES]
    np.testing.assert_equal([item.ids for item in items], [EXPECTED[f"ids_{row}"] for row in range(4)])
    assert [item.cut for item in items] == [False, False, False, True]
    for row, found in states(encoder, CASES, (0, 2)).items():
        np.testing.assert_allclose(found, EXPECTED[str(row)][[0, 2]].mean(0), atol=1e-5)


def test_a_row_keeps_its_bits_beside_other_rows_and_beside_one_that_is_not_finite(encoder):
    (name,) = (name for name in encoder.params if "word_embeddings" in name)
    poisoned = encoder.params[name].at[encoder.prepare(("bad",)).ids[1]].set(np.nan)
    spoiled = dataclasses.replace(encoder, params=encoder.params | {name: poisoned})
    alone = states(spoiled, CASES[:1], (0, 2))[0]
    beside = states(spoiled, [CASES[0], ("a bad film",), ("a very dull plot",)], (0, 2))
    np.testing.assert_array_equal(beside[0], alone)
    assert [len(found) for found in beside.values()] == [5, 0, 6]


def test_a_written_copy_runs_in_onnx_runtime(encoder, tmp_path):
    encoder.write(tmp_path / "copy")
    ids = EXPECTED["ids_2"][None]
    session = onnxruntime.InferenceSession(tmp_path / "copy" / "model.onnx")
    found = session.run(None, {"input_ids": ids, "attention_mask": np.ones_like(ids)})
    np.testing.assert_allclose(np.concatenate(found), EXPECTED["2"], atol=1e-5)


def test_an_onnx_file_alone_gives_its_top_states_and_its_copy_names_no_path(tmp_path):
    load(only_onnx(tmp_path / "source")).write(tmp_path / "copy")
    assert not any(b"/home/owner" in path.read_bytes() for path in (tmp_path / "copy").iterdir())
    copy = load(tmp_path / "copy", trained=True)
    assert (copy.depth, copy.max_tokens) == (1, 24)
    np.testing.assert_allclose(states(copy, CASES[3:], (1,))[0], EXPECTED["3"][2], atol=1e-5)
    with pytest.raises(ValueError, match="between 1 and 1"):
        next(copy.encode([], (0,)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda graph: setattr(graph.input[0].type.tensor_type.shape.dim[1], "dim_value", 8), "exactly 8"),
        (lambda graph: setattr(graph.output[0], "name", "input_ids"), "no last_hidden_state"),
    ],
)
def test_an_onnx_file_that_cannot_encode_texts_is_refused(tmp_path, change, message):
    with pytest.raises(ValueError, match=f"source.*{message}"):
        load(only_onnx(tmp_path / "source", change))


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "vit", "image_size": 224},
        {"model_type": "whisper", "vocab_size": 9, "num_mel_bins": 80},
        {"model_type": "gpt2", "vocab_size": 9, "architectures": ["GPT2LMHeadModel"]},
    ],
)
def test_what_is_no_text_encoder_is_refused_by_its_settings_alone(tmp_path, config):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=f"model type '{config['model_type']}': it is not a text encoder"):
        identify(tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"format_version": 2}, "has format version 2"), ({"pad_token_id": -1}, "is damaged: pad_token_id")],
)
def test_a_later_or_damaged_copy_is_refused(tmp_path, changes, message):
    with pytest.raises(ValueError, match=message):
        load(edit_config(shutil.copytree(STORED, tmp_path / "copy"), **changes), trained=True)


def test_the_transformer_of_sentence_transformers_may_be_in_a_subfolder_but_not_outside(tmp_path):
    def list_module(path):
        modules = [{"path": path, "type": "sentence_transformers.models.Transformer"}]
        (tmp_path / "modules.json").write_text(json.dumps(modules))

    inner = shutil.copytree(DATA / "bert", tmp_path / "0_Transformer")
    (inner / "sentence_bert_config.json").write_text('{"max_seq_length": 10}')
    list_module(inner.name)
    assert load(tmp_path).max_tokens == 10
    list_module("../other")
    with pytest.raises(ValueError, match="outside its own"):
        load(tmp_path)


def test_fine_tuning_is_refused(encoder):
    fine_tuning.require_tunable(DATA / "bert")
    with pytest.raises(ValueError, match="frozen graph"):
        fine_tuning.require_tunable(STORED)
    with pytest.raises(ValueError, match="frozen graph"):
        nvdp_jax.train(DATA / "reviews.csv", encoder=encoder, release_epsilon=8, fine_tune=True)


def test_a_trained_model_loads_and_releases_without_pytorch(encoder, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    rows = [{"text": "good film", "label": "liked"}, {"text": "bad plot", "label": "disliked"}]
    nvdp_jax.train(rows, encoder=encoder, release_epsilon=8, dim=2, epochs=1).save(tmp_path / "model")
    nvdp_jax.Model.load(tmp_path / "model").release(rows).save(tmp_path / "release")
    assert len(checkpoints.read_tensors(tmp_path / "release")[0]["z"]) == len(rows)
