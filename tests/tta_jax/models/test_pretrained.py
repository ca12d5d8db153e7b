import shutil

import numpy as np
import pytest
from PIL import Image

import tta_jax

pytestmark = [pytest.mark.pretrained, pytest.mark.optimised]


def test_transformers_loads_an_adapted_vit_and_agrees_with_our_logits(golden, photos, tmp_path):
    import transformers

    out = tmp_path / "out"
    tta_jax.adapt_folder(
        photos,
        model="google/vit-base-patch16-224",
        out=out,
        epsilon=10,
        method="tent",
        batch_size=10,
        window=1,
    )
    images = [Image.open(golden / name) for name in ("tall.png", "wide.png")]
    ours = tta_jax.load_classifier(out)
    pixels = transformers.ViTImageProcessorPil.from_pretrained(out)(images, return_tensors="pt")
    theirs = (
        transformers.AutoModelForImageClassification.from_pretrained(out)(**pixels).logits.detach().numpy()
    )
    np.testing.assert_allclose(
        ours.apply(ours.params, np.stack([*map(ours.preprocess, images)])), theirs, atol=1e-3
    )
    assert ours.labels[0] == "tench, Tinca tinca"


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_transformers_loads_the_adapted_weights_of_a_half_precision_checkpoint(
    golden, photos, tmp_path, dtype
):
    import transformers

    load = transformers.AutoModelForImageClassification.from_pretrained
    source = shutil.copytree(golden / "hf_vit", tmp_path / "source")
    load(golden / "hf_vit", dtype=dtype).save_pretrained(source)
    tta_jax.adapt_folder(photos, model=source, out=tmp_path / "out", epsilon=10)
    adapted = tta_jax.load_classifier(tmp_path / "out").params["final_norm"]["scale"]
    assert not np.array_equal(adapted, adapted.astype(dtype))
    np.testing.assert_array_equal(load(tmp_path / "out").vit.layernorm.weight.detach().float(), adapted)
