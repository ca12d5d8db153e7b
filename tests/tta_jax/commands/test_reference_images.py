"""`--reference-images`, with a ledger, people, a work folder and a service."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

import accounting
import tta_jax
from tta_jax._cli import main

MODEL = {"model": "model.onnx", "mean": 0.5, "std": 0.25}
PIXELS = np.random.default_rng(0).integers(0, 256, (192, 2, 2, 3), np.uint8)
DIM = [Image.fromarray(x // 2) for x in PIXELS[64:]]


@pytest.fixture(autouse=True)
def _workplace(tmp_path, monkeypatch, onnx_model):
    """A folded network of 50 classes, 64 public images, and 128 dim ones of 64 people."""
    monkeypatch.chdir(tmp_path)
    onnx_model(
        """(float[N, 3, 2, 2] x) => (float[N, 50] logits) {
            y = Conv(x, kernel, bias) z = Relu(y) flat = Flatten(z) logits = MatMul(flat, head)
        }""",
        kernel=(4, 3, 1, 1),
        bias=(4,),
        head=(16, 50),
    )
    for index, image in enumerate([*map(Image.fromarray, PIXELS[:64]), *DIM]):
        path = tmp_path / ("public" if index < 64 else f"photos/p{index // 2}") / f"{index}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        image.save(path)


def error_on_dim_images(adapted):
    """How far the logits are from those of the images before they were dimmed, relative to the source's."""
    source, adapted = (
        tta_jax.load_classifier("model.onnx", mean=0.5, std=0.25),
        tta_jax.load_classifier(adapted),
    )
    bright, dim = (np.stack([*map(source.preprocess, x)]) for x in (map(Image.fromarray, PIXELS[64:]), DIM))
    wanted = source.apply(source.params, bright)
    after, before = (np.linalg.norm(model.apply(model.params, dim) - wanted) for model in (adapted, source))
    return after / before


def test_a_run_undoes_the_shift_pays_once_and_pins_its_reference_images(tmp_path):
    options = {
        "epsilon": 10,
        "out": "out",
        "work": "work",
        "ledger": "book",
        "budget": 11,
        "group_by": "folder",
    }
    result = tta_jax.adapt_folder("photos", reference_images="public", **MODEL, **options)
    assert error_on_dim_images("out") < 0.9
    assert result.verdict is not None
    assert result.privacy["epsilon"] == pytest.approx(10)
    assert accounting.epsilon(result.privacy["mechanism"]["noise_multiplier"], delta=1e-6) <= 10
    assert "the images given as --reference-images" in result.privacy["not_covered"]
    assert "public" not in json.dumps(result.privacy)

    Image.fromarray(255 - PIXELS[0]).save(tmp_path / "public" / "0.png")
    with pytest.raises(ValueError, match="differs in its reference_images"):
        tta_jax.adapt_folder("photos", reference_images="public", **MODEL, **options)


def test_a_service_undoes_the_shift_and_cannot_drop_its_reference_images(capsys):
    # Balance cannot act on 50 classes, so it does not displace the reference images.
    with tta_jax.LiveAdapter("state", epsilon=10, balanced=True, reference_images="public", **MODEL) as live:
        assert "same mix of classes" in capsys.readouterr().err
        live.predict(DIM)
        live.export("out")
        assert "no protection" not in capsys.readouterr().err
        live.predict([Image.open("public/7.png")])
        assert "no protection" in capsys.readouterr().err
    assert error_on_dim_images("out") < 0.8
    with pytest.raises(ValueError, match="differs in its reference_images"):
        tta_jax.LiveAdapter("state", epsilon=10, balanced=True, **MODEL)


@pytest.mark.parametrize(
    ("change", "options", "cause"),
    [
        (lambda: shutil.copy("photos/p40/80.png", "public/renamed.png"), [], "used without noise"),
        (lambda: shutil.move("public/0.png", "0.png"), [], "at least 64 readable images"),
        (lambda: None, ["--trainable", "kernel/scale"], "adapt some biases too"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_charged(run_command, tmp_path, change, options, cause):
    change()
    usual = "--model model.onnx --mean 0.5 --std 0.25 --epsilon 1 --out out --ledger book --budget 2 --work w"
    outcome = run_command(main, "adapt", "photos", *usual.split(), "--reference-images", "public", *options)
    assert outcome.status == 2
    assert cause in outcome.err
    assert not (tmp_path / "book").exists()
    assert not (tmp_path / "out").exists()
