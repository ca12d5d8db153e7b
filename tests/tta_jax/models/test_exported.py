"""Checkpoints that run as exported graphs, tested without PyTorch through exports that are already cached.

tests/oracles/make_exported_golden.py made them. `test_exported_with_pytorch.py` tests the export itself.
"""

import gzip
import json
import shutil
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file, save_file

import tta_jax
from _dp_io import checkpoints, hub
from _dp_nn.graphs import export_cache
from tta_jax._commands import earlier_runs, inspecting
from tta_jax.models._pytorch import worker

EXPORTED = Path(__file__).parent / "exported"
CONFIG, WEIGHTS = "config.json", "model.safetensors"


class ExportStarted(Exception):
    pass


@pytest.fixture
def cached_only(exports, monkeypatch):
    def refuse(request):
        raise ExportStarted

    shutil.copytree(EXPORTED / "cache", exports)
    monkeypatch.setattr(worker, "run", refuse)
    return exports


@pytest.fixture
def resnet(tmp_path):
    return shutil.copytree(EXPORTED / "resnet", tmp_path / "resnet")


def edit_config(folder, **changes):
    (folder / CONFIG).write_text(json.dumps(json.loads((folder / CONFIG).read_text()) | changes))


@pytest.mark.usefixtures("cached_only")
@pytest.mark.parametrize("name", ["resnet", "dinov2"])
def test_logits_are_those_of_transformers_and_saving_keeps_the_checkpoints_names(golden, tmp_path, name):
    classifier, source = tta_jax.load_classifier(EXPORTED / name), load_file(EXPORTED / name / WEIGHTS)
    pixels = np.stack([classifier.preprocess(Image.open(golden / file)) for file in ("tall.png", "wide.png")])
    logits = jax.jit(classifier.apply)(classifier.params, pixels)
    np.testing.assert_allclose(logits, load_file(EXPORTED / "logits.safetensors")[name], atol=1e-5)
    assert classifier.labels == ("cat", "dog, hound", "=fox")

    classifier.save(jax.tree.map(lambda x: 2 * np.asarray(x), classifier.params), tmp_path)
    unused = ("num_batches_tracked", "mask_token")
    expected = {key: t if key.endswith(unused) else 2 * t for key, t in source.items()}
    saved = load_file(tmp_path / WEIGHTS)
    np.testing.assert_equal(saved, expected)
    assert {key: t.dtype for key, t in saved.items()} == {key: t.dtype for key, t in source.items()}


@pytest.mark.usefixtures("cached_only")
def test_a_half_precision_source_and_its_adapted_output_share_one_export(resnet, tmp_path):
    tensors = load_file(resnet / WEIGHTS)
    save_file({k: t.astype(np.float16) if t.ndim else t for k, t in tensors.items()}, resnet / WEIGHTS)
    edit_config(resnet, dtype="float16")
    classifier, moved = tta_jax.load_classifier(resnet), "resnet.embedder.embedder.normalization.weight"
    params = {**classifier.params, moved: np.asarray(classifier.params[moved]) + 1e-5}
    classifier.save(params, tmp_path / "out")
    assert [k for k, t in load_file(tmp_path / "out" / WEIGHTS).items() if t.dtype == np.float32] == [moved]
    np.testing.assert_array_equal(tta_jax.load_classifier(tmp_path / "out").params[moved], params[moved])


@pytest.mark.usefixtures("cached_only")
@pytest.mark.parametrize("change", ["setting", "tensor", "input size"])
def test_whatever_could_change_the_graph_is_exported_anew(resnet, change):
    if change == "setting":
        edit_config(resnet, hidden_act="gelu")
    elif change == "tensor":
        save_file(load_file(resnet / WEIGHTS) | {"classifier.1.bias": np.zeros(4)}, resnet / WEIGHTS)
    else:
        (resnet / "preprocessor_config.json").write_text('{"size": 20}')
    with pytest.raises(ExportStarted):
        tta_jax.load_classifier(resnet)


@pytest.mark.usefixtures("cached_only")
@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("hf_vit", {"hidden_act": "mish"}),
        ("hf_vit", {"patch_size": [4, 8]}),
        ("timm_vit", {"architecture": "vit_base_patch16_clip_224"}),
        ("timm_convnext", {"model_args": {"use_grn": True}}),
        ("timm_convnext", {"model_args": {"patch_size": 8}}),
    ],
)
def test_a_variant_that_the_tuned_modules_do_not_compute_is_exported(golden, tmp_path, name, changes):
    edit_config(folder := shutil.copytree(golden / name, tmp_path / name), **changes)
    with pytest.raises(ExportStarted):
        tta_jax.load_classifier(folder)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"architectures": ["Dinov2Model"]}, "Dinov2Model, which has no head"),
        ({"architectures": ["BertForSequenceClassification"]}, "no head for image classification"),
        ({"id2label": None, "num_labels": 0}, "no classification head"),
        ({"auto_map": {"AutoModelForImageClassification": "own.Net"}}, "code of its own.*own.Net"),
        ({"quantization_config": {"bits": 8}}, "quantised"),
    ],
)
def test_what_cannot_be_adapted_is_refused_before_the_weights_are_read(resnet, changes, cause):
    edit_config(resnet, **changes)
    (resnet / WEIGHTS).unlink()
    with pytest.raises(ValueError, match=f"resnet.*{cause}"):
        tta_jax.load_classifier(resnet)


def test_without_pytorch_the_message_names_the_extra(resnet, tmp_path, monkeypatch, exports):
    (tmp_path / "torch.py").write_text("raise ModuleNotFoundError")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ValueError, match=r"resnet: exporting .* pip install 'dp-jax\[torch\]'$"):
        tta_jax.load_classifier(resnet)
    assert not exports.exists()
    (resnet / WEIGHTS).rename(resnet / "pytorch_model.bin")
    with pytest.raises(ValueError, match=r"reading pytorch_model.bin needs the `torch` extra"):
        tta_jax.load_classifier(resnet)


@pytest.mark.parametrize(
    "damage",
    [lambda b: b"", lambda b: b[:-3], lambda b: b[:12] + bytes([b[12] ^ 1]) + b[13:], gzip.decompress],
)
def test_a_damaged_entry_of_the_cache_is_replaced(exports, damage):
    export_cache.cached("model", lambda: b"first export")
    (entry,) = exports.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert export_cache.cached("model", lambda: b"second export") == b"second export"
    assert export_cache.cached("model", lambda: b"third export") == b"second export"


def test_a_cache_that_cannot_be_written_only_costs_time(exports):
    exports.write_text("a file is in the way")
    assert export_cache.cached("model", lambda: b"export") == b"export"


@pytest.mark.parametrize("absolute", [False, True])
def test_a_shard_outside_the_models_folder_is_refused(resnet, tmp_path, absolute):
    outside = (resnet / WEIGHTS).rename(tmp_path / WEIGHTS)
    index = {"weight_map": {"any": str(outside) if absolute else f"../{WEIGHTS}"}}
    (resnet / f"{WEIGHTS}.index.json").write_text(json.dumps(index))
    with pytest.raises(ValueError, match="outside its folder"):
        checkpoints.read_weights(resnet)


@pytest.mark.usefixtures("cached_only")
def test_pytorchs_files_are_fetched_only_where_there_are_no_safetensors(resnet, monkeypatch):
    wanted = set()
    monkeypatch.setattr(hub, "locate", lambda _, names: wanted.update(names) or resnet)
    tta_jax.load_classifier("owner/resnet")
    assert not any(name.endswith(".bin") for name in wanted)
    (resnet / WEIGHTS).unlink()
    with pytest.raises(FileNotFoundError, match=WEIGHTS):
        tta_jax.load_classifier("owner/resnet")
    assert "pytorch_model.bin" in wanted


@pytest.mark.usefixtures("cached_only")
def test_an_exported_checkpoints_earlier_run_counts_and_its_statistics_cannot_be_chosen(resnet, golden):
    shutil.copy(golden.parent / "adapted_v1" / "privacy.json", resnet)
    classifier = tta_jax.load_classifier(resnet)
    assert earlier_runs.read(classifier, "image").private
    chosen = inspecting.matching(["*normalization*"], classifier.params)
    assert {name.rpartition(".")[2] for name in classifier.params if chosen((name,))} == {"weight", "bias"}
