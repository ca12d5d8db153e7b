import io
import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow_datasets as tfds
from PIL import Image

FOLDER = Path(__file__).parents[2] / "examples" / "frameworks"


@pytest.mark.parametrize("name", ["plain_jax", "linen", "nnx", "haiku"])
def test_each_example_learns_privately_and_adapts(name, monkeypatch, capsys, tmp_path, prepare_tfds):
    def png(row):
        Image.fromarray(np.uint8(8 * (row + 1)).reshape(8, 8)).save(encoded := io.BytesIO(), "PNG")
        return io.BytesIO(encoded.getvalue())

    monkeypatch.syspath_prepend(FOLDER)
    monkeypatch.setattr(sys, "argv", [name])
    if name == "linen":
        data = runpy.run_path(str(FOLDER / "digits.py"))["TRAINING"]
        rows = [{"image": png(image), "label": label} for image, label in zip(*data.values(), strict=True)]
        features = {
            "image": tfds.features.Image(shape=(8, 8, 1)),
            "label": tfds.features.ClassLabel(num_classes=10),
        }
        prepare_tfds(tmp_path, "digits", "all", features, {"train": rows})
        sys.argv.append(str(tmp_path / "digits" / "all" / "1.0.0"))
    runpy.run_path(str(FOLDER / f"with_{name}.py"))
    out = capsys.readouterr().out
    clean, shifted, adapted = map(float, re.findall(r": ([\d.]+)%", out))
    assert re.findall(r"epsilon ([\d.]+)", out)[-2:] == ["8.00", "10.00"]
    assert clean > 75
    assert "Adaptation moved 3 of" in out
    assert adapted > shifted + 3
