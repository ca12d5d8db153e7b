"""Checkpoints as transformers and timm save them with other settings. The expected values are theirs."""

import json
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file, save_file

import tta_jax

GOLDEN = Path(__file__).parents[1] / "golden"
VARIANTS = {
    case["name"]: case for case in map(json.loads, (GOLDEN / "variants.jsonl").read_text().splitlines())
}
CONFIG, PROCESSOR, WEIGHTS = "config.json", "preprocessor_config.json", "model.safetensors"


@pytest.fixture
def copy_of(tmp_path):
    return lambda name: shutil.copytree(GOLDEN / name, tmp_path / name)


def read(path):
    return json.loads(path.read_text())


def edit(path, changes, without=()):
    path.write_text(
        json.dumps({key: value for key, value in read(path).items() if key not in without} | changes)
    )


def checked_pixels(classifier, case):
    pixels = np.stack([classifier.preprocess(Image.open(GOLDEN / file)) for file in ("tall.png", "wide.png")])
    assert list(pixels.shape[1:]) == list(classifier.input_shape) == case["shape"]
    rows, columns = case["steps"]
    np.testing.assert_allclose(pixels[:, ::rows, ::columns].ravel(), case["pixels"], atol=2e-6)
    return pixels


@pytest.mark.parametrize("name", [name for name, case in VARIANTS.items() if "settings" in case])
def test_each_image_processor_gives_the_pixels_of_transformers(copy_of, name):
    folder = copy_of(VARIANTS[name]["base"])
    (folder / PROCESSOR).write_text(json.dumps(VARIANTS[name]["settings"]))
    checked_pixels(tta_jax.load_classifier(folder), VARIANTS[name])


@pytest.mark.parametrize("name", ["border", "oblong border", "oblong centre"])
def test_each_crop_mode_gives_the_pixels_of_timm(copy_of, name):
    (path := copy_of("timm_convnext") / CONFIG).write_text(json.dumps(VARIANTS[name]["config"]))
    checked_pixels(tta_jax.load_classifier(path.parent), VARIANTS[name])


@pytest.mark.parametrize("alone", [True, False])
def test_a_nested_processor_takes_precedence_and_is_saved(copy_of, tmp_path, alone):
    folder, case = copy_of("hf_vit"), VARIANTS["vit, CLIP"]
    (folder / "processor_config.json").write_text(json.dumps({"image_processor": case["settings"]}))
    if alone:
        (folder / PROCESSOR).unlink()
    classifier = tta_jax.load_classifier(folder)
    checked_pixels(classifier, case)
    classifier.save(classifier.params, tmp_path / "out")
    checked_pixels(tta_jax.load_classifier(tmp_path / "out"), case)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"image_processor_type": "DonutImageProcessor"}, "DonutImageProcessor is not supported"),
        ({"auto_map": {"AutoImageProcessor": "own.Processor"}}, "code of its own.*own.Processor"),
        ({"size": {"shortest_edge": 16, "longest_edge": 20}, "do_center_crop": True}, "longest_edge"),
        ({"size": {"max_height": 16, "max_width": 16}}, "max_height"),
        ({"size": {"shortest_edge": 16}}, "keeps each image's proportions"),
        ({"do_pad": True, "pad_size": 20}, "pad_size=20"),
        ({"use_square_size": True}, "use_square_size"),
    ],
)
def test_a_processor_that_cannot_be_reproduced_is_refused_by_name(copy_of, changes, cause):
    edit((folder := copy_of("hf_vit")) / PROCESSOR, changes)
    with pytest.raises(ValueError, match=cause):
        tta_jax.load_classifier(folder)


def test_a_convnext_that_does_not_resize_takes_only_images_of_its_size(copy_of):
    edit((folder := copy_of("hf_convnext")) / PROCESSOR, {"do_resize": False, "do_normalize": False})
    classifier, image = tta_jax.load_classifier(folder), Image.open(GOLDEN / "tall.png")
    square = image.crop((0, 0, 32, 32))
    np.testing.assert_allclose(classifier.preprocess(square), np.asarray(square) / 255, atol=1e-6)
    with pytest.raises(ValueError, match="not 32 x 32 pixels"):
        classifier.preprocess(image)


@pytest.mark.parametrize("name", ["timm_vit", "timm_convnext"])
def test_timm_model_arguments_give_the_logits_of_timm(copy_of, name):
    folder, case = copy_of(name), VARIANTS[name]
    (folder / CONFIG).write_text(json.dumps(case["config"]))
    tensors = load_file(GOLDEN / name / WEIGHTS)
    save_file({key: t for key, t in tensors.items() if not key.endswith(case["needless"])}, folder / WEIGHTS)
    classifier = tta_jax.load_classifier(folder)
    logits = jax.jit(classifier.apply)(classifier.params, checked_pixels(classifier, case))
    np.testing.assert_allclose(logits, case["logits"], atol=1e-5)


@pytest.mark.parametrize(
    ("outer", "inner", "labels"),
    [
        (None, ["a", "b", "c"], "abc"),
        (None, {"2": "c", "0": "a"}, "a1c"),
        (["x", "y", "z"], ["a", "b", "c"], "xyz"),
        (["old", "head"], None, "012"),
    ],
)
def test_timm_label_names_are_found_in_either_place(copy_of, capsys, outer, inner, labels):
    path = copy_of("timm_vit") / CONFIG
    edit(
        path, {"label_names": outer, "pretrained_cfg": read(path)["pretrained_cfg"] | {"label_names": inner}}
    )
    assert tta_jax.load_classifier(path.parent).labels == tuple(labels)
    assert ("do not fit" in capsys.readouterr().err) == (labels == "012")


@pytest.mark.parametrize(
    ("name", "original"), [("hf_vit_shards", "hf_vit"), ("timm_vit_wrapped", "timm_vit")]
)
def test_other_tensor_names_and_shards_load_and_the_names_are_kept(tmp_path, name, original):
    classifier = tta_jax.load_classifier(GOLDEN / name)
    jax.tree.map(
        np.testing.assert_array_equal, classifier.params, tta_jax.load_classifier(GOLDEN / original).params
    )
    classifier.save(classifier.params, tmp_path)
    source = {key: t for path in (GOLDEN / name).glob("*.safetensors") for key, t in load_file(path).items()}
    assert source.keys() != load_file(GOLDEN / original / WEIGHTS).keys()
    np.testing.assert_equal(load_file(tmp_path / WEIGHTS), source)


@pytest.mark.parametrize(
    ("name", "stored", "declared", "expected"),
    [
        ("hf_vit", "bfloat16", {"dtype": "bfloat16"}, {"dtype": "float32"}),
        ("hf_vit", "float16", {"torch_dtype": "float16"}, {"torch_dtype": "float32"}),
        ("hf_vit", "float32", {"dtype": "bfloat16"}, {"dtype": "float32"}),
        ("timm_vit", "bfloat16", {}, {"dtype": "float32"}),
    ],
)
def test_the_saved_config_names_a_type_that_holds_the_adapted_weights(
    copy_of, tmp_path, name, stored, declared, expected
):
    edit((folder := copy_of(name)) / CONFIG, declared, without=["dtype"])
    tensors = load_file(GOLDEN / name / WEIGHTS)
    save_file({key: tensor.astype(jnp.dtype(stored)) for key, tensor in tensors.items()}, folder / WEIGHTS)
    classifier = tta_jax.load_classifier(folder)
    classifier.params["final_norm"]["scale"] += 1e-4
    classifier.save(classifier.params, tmp_path / "out")
    assert read(tmp_path / "out" / CONFIG) == read(folder / CONFIG) | expected


@pytest.mark.parametrize("name", ["hf_vit", "hf_convnext", "timm_vit_wrapped"])
def test_the_problem_type_marks_a_multi_label_head_and_refuses_a_regression(copy_of, name):
    folder = copy_of(name)
    assert not tta_jax.load_classifier(folder).multi_label
    edit(folder / CONFIG, {"problem_type": "multi_label_classification"})
    assert tta_jax.load_classifier(folder).multi_label
    edit(folder / CONFIG, {"problem_type": "regression"})
    with pytest.raises(ValueError, match="problem_type is 'regression'"):
        tta_jax.load_classifier(folder)


def test_a_lone_output_is_a_sigmoid_unless_it_is_a_regression(copy_of):
    folder, tensors = copy_of("hf_vit"), load_file(GOLDEN / "hf_vit" / WEIGHTS)
    save_file({key: t[:1] if "classifier" in key else t for key, t in tensors.items()}, folder / WEIGHTS)
    edit(folder / CONFIG, {"id2label": {"0": "ill"}, "problem_type": "multi_label_classification"})
    assert tta_jax.load_classifier(folder).labels == ("not ill", "ill")
    edit(folder / CONFIG, {"problem_type": "regression"})
    with pytest.raises(ValueError, match="problem_type is 'regression'"):
        tta_jax.load_classifier(folder)
