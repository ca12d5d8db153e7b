import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from _dp_io import checkpoints
from nvdp_jax.encoders._text import TextEncoder

DATA = Path(__file__).parent / "data"
GOLDEN, _METADATA = checkpoints.read_tensors(DATA / "bert_states.safetensors")
CASES = [tuple(case) for case in json.loads(_METADATA["cases"])]


def states(encoder, texts, layers):
    found = {
        row: batch.states[index, batch.mask[index]]
        for batch in encoder.encode(texts, layers)
        for index, row in enumerate(batch.rows)
    }
    return [found.get(row) for row in range(len(texts))]


@pytest.fixture
def folder(tmp_path):
    return Path(shutil.copytree(DATA / "bert", tmp_path / "bert"))


def edit_tensors(folder, change):
    path = folder / "model.safetensors"
    checkpoints.write_tensors(path, change(checkpoints.read_tensors(path)[0]))


def test_states_of_texts_pairs_and_cut_rows_match_transformers(capsys):
    for index, found in enumerate(states(TextEncoder(DATA / "bert"), CASES, (2,))):
        np.testing.assert_allclose(found, GOLDEN[str(index)][2], atol=1e-5)
    assert "2 of 6 rows were cut to the encoder's 24 tokens" in capsys.readouterr().err


def test_layers_are_numbered_as_in_transformers_and_averaged():
    (found,) = states(TextEncoder(DATA / "bert"), CASES[:1], (0, 1))
    np.testing.assert_allclose(found, GOLDEN["0"][:2].mean(axis=0), atol=1e-5)


def test_a_rows_shapes_depend_on_its_own_length_alone():
    batches = TextEncoder(DATA / "bert").encode([CASES[0], None, CASES[4], CASES[0]], (2,))
    assert {tuple(batch.rows): batch.mask.shape for batch in batches} == {(0, 3): (64, 8), (2,): (21, 24)}


def test_a_text_is_cut_only_past_the_limit():
    tokenizer = TextEncoder(DATA / "bert").tokenizer
    assert [tokenizer(("a " * words,)).cut for words in (22, 23)] == [False, True]
    assert tokenizer(("a" + " " * 10**6 + "film",)).cut


def test_task_prefixes_and_older_tensor_names_load(folder):
    def older(name):
        return "bert." + name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")

    edit_tensors(folder, lambda tensors: {older(name): value for name, value in tensors.items()})
    (found,) = states(TextEncoder(folder), CASES[:1], (2,))
    np.testing.assert_allclose(found, GOLDEN["0"][2], atol=1e-5)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_checkpoints_run_in_float32(folder, dtype):
    edit_tensors(folder, lambda tensors: {name: value.astype(dtype) for name, value in tensors.items()})
    (found,) = states(TextEncoder(folder), CASES[:1], (2,))
    assert found.dtype == np.float32
    np.testing.assert_allclose(found, GOLDEN["0"][2], atol=0.1)


def test_a_written_encoder_has_the_sources_tensors(tmp_path):
    TextEncoder(DATA / "bert").write(tmp_path / "copy")
    source, copy = (
        checkpoints.read_tensors(root / "model.safetensors")[0] for root in (DATA / "bert", tmp_path / "copy")
    )
    np.testing.assert_equal(copy, {name: value for name, value in source.items() if "pooler" not in name})


def test_a_missing_tensor_is_an_error(folder):
    lost = "encoder.layer.1.output.dense.bias"
    edit_tensors(folder, lambda tensors: {name: value for name, value in tensors.items() if name != lost})
    with pytest.raises(ValueError, match=f"lacks the tensor {lost}"):
        TextEncoder(folder)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("config.json", {"model_type": "roberta"}, "model type 'roberta'"),
        ("config.json", {"hidden_act": "relu"}, "hidden_act 'relu'"),
        ("config.json", {"position_embedding_type": "relative_key"}, "'relative_key'"),
        ("config.json", {"is_decoder": True}, "is_decoder"),
        ("config.json", {"hidden_size": None}, "hidden_size in"),
        ("config.json", {"num_attention_heads": 5}, "not a multiple"),
        ("config.json", {"intermediate_size": 21}, "has shape"),
        ("config.json", {"vocab_size": 30}, "do not fit the encoder's vocabulary"),
        ("tokenizer.json", {"model": 7}, "not a usable tokenizer"),
    ],
)
def test_a_checkpoint_that_we_would_compute_wrongly_is_refused_by_name(folder, name, change, message):
    (folder / name).write_text(json.dumps(json.loads((folder / name).read_bytes()) | change))
    with pytest.raises(ValueError, match=message):
        TextEncoder(folder)


@pytest.mark.pretrained
def test_minilm_matches_transformers(tmp_path):
    import torch
    import transformers

    name = "sentence-transformers/all-MiniLM-L6-v2"
    texts = [
        ("It's a charming, often affecting journey: naïve, 好 🙂",),
        ("Who?", "Nobody."),
        ("so dull " * 400,),
    ]
    encoder = TextEncoder(name)
    encoder.write(tmp_path / "copy")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    last, inner = states(encoder, texts, (6,)), states(encoder, texts, (4, 5))
    for source in (name, tmp_path / "copy"):
        model = transformers.AutoModel.from_pretrained(source).eval()
        for row, text in enumerate(texts):
            inputs = tokenizer(*text, truncation=True, max_length=512, return_tensors="pt")
            with torch.no_grad():
                layers = torch.cat(model(**inputs, output_hidden_states=True).hidden_states).numpy()
            np.testing.assert_allclose(last[row], layers[6], atol=1e-4, rtol=0)
            np.testing.assert_allclose(inner[row], layers[4:6].mean(axis=0), atol=1e-4, rtol=0)
