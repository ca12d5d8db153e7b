import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file, save_file

import tta_jax
from _dp_io import checkpoints

CHECKPOINTS = ["hf_vit", "hf_convnext", "timm_vit", "timm_convnext"]


@pytest.fixture
def copy_of(golden, tmp_path):
    return lambda name: shutil.copytree(golden / name, tmp_path / name)


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_pixels_logits_and_labels_match_the_checkpoints_own_library(golden, name):
    expected = load_file(golden / "expected.safetensors")
    classifier = tta_jax.load_classifier(golden / name)
    pixels = np.stack([classifier.preprocess(Image.open(golden / file)) for file in ("tall.png", "wide.png")])
    np.testing.assert_allclose(pixels, expected[f"{name}.pixels"], atol=1e-6)
    logits = jax.jit(classifier.apply)(classifier.params, pixels)
    np.testing.assert_allclose(logits, expected[f"{name}.logits"], atol=1e-5)
    assert classifier.labels == ("cat", "dog, hound", "=fox")


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_saving_keeps_the_layout_and_writes_the_given_values(golden, tmp_path, name):
    classifier = tta_jax.load_classifier(golden / name)
    classifier.save(jax.tree.map(lambda x: 2 * np.asarray(x), classifier.params), tmp_path)
    source, source_metadata = checkpoints.read_tensors(golden / name / "model.safetensors")
    saved, saved_metadata = checkpoints.read_tensors(tmp_path / "model.safetensors")
    np.testing.assert_equal(saved, {key: 2 * value for key, value in source.items()})
    assert saved_metadata == source_metadata
    for path in (golden / name).glob("*.json"):
        assert (tmp_path / path.name).read_bytes() == path.read_bytes()
    with pytest.raises(FileExistsError):
        classifier.save(classifier.params, tmp_path)


def test_a_half_precision_checkpoint_keeps_its_type_except_where_that_would_lose_the_update(
    copy_of, tmp_path
):
    weights = copy_of("hf_vit") / "model.safetensors"
    save_file({key: value.astype(jnp.bfloat16) for key, value in load_file(weights).items()}, weights)
    classifier = tta_jax.load_classifier(weights.parent)
    classifier.params["final_norm"]["scale"] += 1e-4
    classifier.save(classifier.params, tmp_path / "out")
    saved, _ = checkpoints.read_tensors(tmp_path / "out" / "model.safetensors")
    assert [key for key, value in saved.items() if value.dtype != jnp.bfloat16] == ["vit.layernorm.weight"]
    np.testing.assert_array_equal(saved["vit.layernorm.weight"], classifier.params["final_norm"]["scale"])


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("hf_vit", {"num_hidden_layers": 3}, "vit.encoder.layer.2.* is missing"),
        ("hf_vit", {"num_hidden_layers": 1}, "vit.encoder.layer.1.* not supported"),
        ("hf_vit", {"num_hidden_layers": 10**9}, "over the limit of 1,000"),
        ("timm_convnext", {"model_args": {"depths": [1, 10**9]}}, "over the limit of 1,000"),
        ("hf_vit", {"num_attention_heads": 0}, "zero"),
        ("hf_vit", {"intermediate_size": 5}, "has shape .*, but the settings imply"),
        ("hf_vit", {"image_size": 32}, "preprocessing gives images of size"),
        ("hf_vit", {"id2label": {"1": "a"}}, "lacks '0'"),
        ("timm_vit", {"num_classes": 0, "label_names": None}, "no classification head"),
        ("hf_vit", {"num_channels": 4}, "takes 4 channels"),
    ],
)
def test_an_unsupported_or_inconsistent_checkpoint_is_refused_by_name(copy_of, name, changes, cause):
    folder = copy_of(name)
    edit_config(folder, **changes)
    with pytest.raises(ValueError, match=f"{name}.*{cause}"):
        tta_jax.load_classifier(folder)


def test_quantised_weights_are_refused(copy_of):
    weights = copy_of("hf_vit") / "model.safetensors"
    save_file({key: value.astype(np.int8) for key, value in load_file(weights).items()}, weights)
    with pytest.raises(ValueError, match="is int8; quantised weights are not supported"):
        tta_jax.load_classifier(weights.parent)


@pytest.mark.parametrize("file", ["config.json", "preprocessor_config.json", "model.safetensors"])
def test_a_damaged_or_missing_file_is_named(copy_of, file):
    path = copy_of("hf_vit") / file
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ValueError, match=file):
        tta_jax.load_classifier(path.parent)
    path.unlink()
    with pytest.raises(FileNotFoundError, match=file):
        tta_jax.load_classifier(path.parent)


def test_photos_as_people_save_them_give_the_same_pixels(golden, tmp_path):
    classifier = tta_jax.load_classifier(golden / "hf_vit")
    grey = Image.open(golden / "tall.png").convert("L")
    turned = Image.Exif()
    turned[0x0112] = 6  # the camera was held on its side
    grey.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "turned.png", exif=turned)
    Image.fromarray(np.asarray(grey).astype(np.uint16) * 257).save(tmp_path / "deep.png")
    grey.convert("P").save(tmp_path / "palette.gif")
    grey.convert("RGBA").save(tmp_path / "alpha.webp", lossless=True)
    grey.convert("CMYK").save(tmp_path / "print.tiff")
    for path in tmp_path.iterdir():
        np.testing.assert_array_equal(
            classifier.preprocess(Image.open(path)), classifier.preprocess(grey), path.name
        )


def test_a_sliver_is_refused_before_it_is_enlarged(golden):
    with pytest.raises(ValueError, match="times as long"):
        tta_jax.load_classifier(golden / "timm_vit").preprocess(Image.new("RGB", (1, 50_000)))
