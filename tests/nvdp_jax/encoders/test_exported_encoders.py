"""Text encoders that PyTorch exports, against transformers. With `-s`, some print their errors."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from _dp_nn.graphs import export_cache
from nvdp_jax.encoders._graph import worker
from nvdp_jax.encoders._load import load

pytestmark = pytest.mark.pretrained
torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

DATA = Path(__file__).parents[1] / "data"
TINY = {
    "vocab_size": 40,
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 24,
    "max_position_embeddings": 160,
    "pad_token_id": 0,
}
KINDS = {
    "albert": {"embedding_size": 8},
    "bart": {"encoder_ffn_dim": 24, "decoder_ffn_dim": 24, "decoder_attention_heads": 2},
    "deberta-v2": {"relative_attention": True, "position_buckets": 16, "pos_att_type": ["p2c", "c2p"]},
    "distilbert": {"hidden_dim": 24},
    "electra": {"embedding_size": 8},
    "modernbert": {"local_attention": 8},
    "t5": {"d_kv": 8, "d_ff": 24},
}
SENTENCES = [
    ("It's charming: naïve, 好 🙂",),
    ("My parcel has not arrived, and nobody answers the  phone.",),
    ("Die Rechnung wurde zweimal abgebucht.",),
    ("Who?", "Nobody."),
    ("The app crashes when I open the settings.", "Settings make it crash."),
    ("The support was slow, but in the end they refunded the whole order. " * 50,),
]


@pytest.fixture(autouse=True)
def _empty_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(export_cache, "folder", lambda: tmp_path / "exports")


@pytest.fixture
def _in_this_process(monkeypatch):
    monkeypatch.setattr(worker, "run", lambda request: worker._export(**json.loads(json.dumps(request))))


def tiny(kind, folder, **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **TINY | KINDS.get(kind, {}) | settings)
    model = transformers.AutoModel.from_config(config).requires_grad_(False)
    for parameter in model.parameters():
        parameter += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(DATA / "bert").save_pretrained(folder)
    return folder


def greatest_error(encoder, source, cases, layers, dtype=torch.float32):
    """Checks the ids too. transformers gets each row alone, without padding."""
    model = transformers.AutoModel.from_pretrained(source, dtype=dtype).eval().requires_grad_(False)
    model = model.get_encoder() if model.config.is_encoder_decoder else model
    tokenizer, errors = transformers.AutoTokenizer.from_pretrained(source), []
    items = [encoder.prepare(case) for case in cases]
    for batch in encoder.encode(items, layers):
        for index, row in enumerate(batch.rows):
            inputs = tokenizer(
                *cases[row], truncation=True, max_length=encoder.max_tokens, return_tensors="pt"
            )
            assert items[row].ids.tolist() == inputs["input_ids"][0].tolist()
            result = model(**inputs, output_hidden_states=True)
            expected = torch.cat([*result.hidden_states[:-1], result.last_hidden_state])
            expected = expected[-1:] if encoder.depth == 1 else expected[list(layers)]
            errors.append(np.abs(batch.states[index, batch.mask[index]] - expected.mean(0).numpy()).max())
    assert len(errors) == len(cases)
    return max(errors)


@pytest.mark.usefixtures("_in_this_process")
@pytest.mark.parametrize("kind", KINDS)
def test_tiny_encoders_match_transformers_after_saving(tmp_path, kind):
    source = tiny(kind, tmp_path / kind)
    load(source).write(tmp_path / "copy")
    cases = [("good film", "a very bad plot"), ("very " * 200,)]
    assert greatest_error(load(tmp_path / "copy", trained=True), source, cases, (1, 2)) < 1e-5


def test_a_copy_names_no_path_and_neither_it_nor_a_second_start_needs_pytorch(tmp_path):
    source = tiny("distilbert", tmp_path / "source")
    (source / "sentence_bert_config.json").write_text('{"max_seq_length": 10}')
    load(source).write(tmp_path / "copy")
    for path in (tmp_path / "copy").iterdir():
        assert not any(str(folder).encode() in path.read_bytes() for folder in (tmp_path, sys.prefix))
    program = """
import pathlib, sys
sys.modules["torch"] = sys.modules["transformers"] = None
from _dp_nn.graphs import export_cache
from nvdp_jax.encoders._graph import worker
from nvdp_jax.encoders._load import load
export_cache.folder, worker.run = lambda: pathlib.Path("exports"), None
assert load("source").max_tokens == load("copy").max_tokens == 10
"""
    subprocess.run([sys.executable, "-c", program], check=True, cwd=tmp_path)


@pytest.mark.usefixtures("_in_this_process")
def test_a_checkpoints_own_code_is_never_run(tmp_path):
    source = tiny("distilbert", tmp_path / "source")
    (source / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    own = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config", "AutoModel": "own.Model"}}
    (source / "config.json").write_text(json.dumps(TINY | own))
    with pytest.raises(ValueError, match="own code is never run"):
        load(source)
    assert not (tmp_path / "ran").exists()


@pytest.mark.usefixtures("_in_this_process")
def test_a_graph_that_holds_only_for_the_traced_length_is_refused(tmp_path, monkeypatch):
    kind = transformers.models.distilbert.modeling_distilbert.FFN
    usual = kind.forward
    monkeypatch.setattr(kind, "forward", lambda self, x: usual(self, x) if x.shape[1] < 100 else x)
    with pytest.raises(ValueError, match="differs from PyTorch on a text of 160 tokens"):
        load(tiny("distilbert", tmp_path / "source"))


@pytest.mark.optimised
@pytest.mark.parametrize(
    ("name", "length"),
    [
        ("sentence-transformers/all-mpnet-base-v2", 384),
        ("FacebookAI/xlm-roberta-base", 512),
        ("distilbert/distilbert-base-uncased", 512),
    ],
)
def test_downloaded_encoders_match_transformers(name, length):
    encoder = load(name)
    assert encoder.max_tokens == length
    for layers in (encoder.depth,), (encoder.depth - 2, encoder.depth - 1):
        error = greatest_error(encoder, name, SENTENCES, layers)
        print(f"{name}, layers {layers}: {error:.1e}")
        if error >= 1e-4:  # in XLM-R's lower layers, PyTorch's own rounding is as large as that
            error = greatest_error(encoder, name, SENTENCES, layers, torch.float64)
            print(f"{name}, layers {layers}, against float64: {error:.1e}")
        assert error < 1e-4


@pytest.mark.optimised
def test_a_downloaded_onnx_encoder_matches_its_source():
    encoder = load("Xenova/all-MiniLM-L6-v2")
    error = greatest_error(encoder, "sentence-transformers/all-MiniLM-L6-v2", SENTENCES, (1,))
    print(f"Xenova/all-MiniLM-L6-v2: {error:.1e}")
    assert error < 1e-4
