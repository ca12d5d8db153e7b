"""Reading from tensorflow-datasets, on small sets built here under the real ones' names."""

import io

import numpy as np
import pytest
import tensorflow_datasets as tfds
from PIL import Image

from _dp_io.tables import reading


def test_imagenet_c_is_read_with_its_labels(benchmark, prepare_tfds, tmp_path):
    def png(shade):
        Image.new("RGB", (4, 4), (shade,) * 3).save(encoded := io.BytesIO(), "PNG")
        return io.BytesIO(encoded.getvalue())

    features = {"image": tfds.features.Image(), "label": tfds.features.ClassLabel(num_classes=1000)}
    rows = [{"image": png(shade), "label": 4 * shade} for shade in (10, 20, 249)]
    prepare_tfds(tmp_path, "imagenet2012_corrupted", "fog_5", features, {"validation": rows})
    source = benchmark("sources.imagenet").SOURCES["tfds"]
    data = source(tmp_path, "fog")
    found = sorted((np.asarray(image)[0, 0, 0], label) for image, label in map(data.read, range(data.size)))
    assert found == [(10, 40), (20, 80), (249, 996)]
    with pytest.raises(FileNotFoundError, match="no prepared imagenet2012_corrupted/snow_5"):
        source(tmp_path, "snow")


def test_glue_is_read_with_named_classes(benchmark, prepare_tfds, tmp_path, monkeypatch):
    features = {
        "sentence": tfds.features.Text(),
        "label": tfds.features.ClassLabel(names=["negative", "positive"]),
    }
    splits = {
        "train": [{"sentence": "café", "label": 1}, {"sentence": "dull", "label": 0}],
        "validation": [{"sentence": "unlabelled", "label": -1}],
    }
    prepare_tfds(tmp_path, "glue", "sst2", features, splits)
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    _, training, scored = benchmark("sources.glue").load("tfds", "SST-2")
    assert sorted(reading.read(training).texts(["sentence", "label"])) == [
        ("café", "positive"),
        ("dull", "negative"),
    ]
    assert reading.read(scored).cells("label", option="") == [None]
    with pytest.raises(ValueError, match="tfds:glue/rte:train is not prepared"):
        reading.read("tfds:glue/rte:train")
