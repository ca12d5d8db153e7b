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
